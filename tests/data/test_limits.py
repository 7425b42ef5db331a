"""What the readers refuse or pass over, and the memory that they take to do so."""

import gzip
import json
import subprocess
import sys
import tracemalloc

import psutil
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from jaxrl.config.data import DataConfig
from jaxrl.data.sources.limits import MAX_ROW_CHARACTERS, MAX_ROW_VALUES
from jaxrl.data.sources.mixing import open_rows, stream_rows
from jaxrl.errors import InputError

MB = 2**20
GOOD = '{"prompt": "a"}\n'


def outcome(path, most_mb, mix="join", **source):
    """The refusal, or else each row's problem. Python's memory must stay within `most_mb`."""
    tracemalloc.start()
    try:
        sets = [{"path": str(path), **source}, *[str(path)] * (mix != "join")]
        found = str([row.problem for row in open_rows("data.train", DataConfig(train=sets, mix=mix))])
    except InputError as error:
        found = str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < most_mb * MB
    return found


@pytest.mark.parametrize(
    ("name", "start"),
    [("a.jsonl", GOOD + '{"prompt": "'), ("a.json", '[{"prompt": "'), ("a.csv", "prompt\n"), ("a.tsv", "prompt\ta\n")],
)
def test_a_line_of_gigabytes_is_refused_unread(tmp_path, name, start):
    with (tmp_path / name).open("w") as file:
        file.write(start)
        file.truncate(2**33)  # it takes no room on the disk
    assert "over 67,108,864 characters" in outcome(tmp_path / name, 250)


@pytest.mark.parametrize(
    ("name", "form", "piece"),
    [("a.jsonl", '{"x": [%s0]}', "[],"), ("a.json", '[{"x": [%s0]}]', "null,"), ("a.csv", "prompt\n%s", ",")],
)
def test_a_row_of_too_many_values_is_not_parsed(tmp_path, name, form, piece):
    (tmp_path / name).write_text(form % (piece * (MAX_ROW_VALUES + 9)))
    assert "over 4,194,304 values" in outcome(tmp_path / name, 100)


@pytest.mark.parametrize("piece", [b"\n", b"{}\n", b"a"])
def test_a_gzip_bomb_is_refused_before_its_rows_are_parsed(tmp_path, piece):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(GOOD.encode()) + gzip.compress(piece * 2**21) * 2000)
    assert "compression bomb" in outcome(tmp_path / "a.jsonl.gz", 100)


def test_what_users_bring_is_within_the_limits(tmp_path):
    schema = {"type": "string"}
    for _ in range(25):
        schema = {"type": "object", "properties": {"inner": schema}}
    tools = {"prompt": "a", "tools": [{"type": "function", "function": {"name": "f", "parameters": schema}}]}
    transcript = {"messages": [{"role": "tool", "content": json.dumps(list(range(500)))}] * 1000}
    photos = {"prompt": "a", "images": ["data:image/jpeg;base64," + "QUJD" * 1_500_000] * 4}
    (tmp_path / "a.json").write_text(json.dumps([tools, transcript, photos]))
    assert [row.problem for row in stream_rows("data.train", DataConfig(train=str(tmp_path / "a.json")))] == [None] * 3
    # One long system prompt makes a file shrink far more than most do.
    system = " ".join(str(n * n) for n in range(700))
    lines = "".join(json.dumps({"system": system, "prompt": str(n)}) + "\n" for n in range(4000))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    assert len(lines) > 2**24 and len(open_rows("data.train", DataConfig(train=str(tmp_path / "a.jsonl.gz")))) == 4000


@pytest.mark.parametrize("depth", [70, 100_000])
def test_deep_nesting_costs_a_row(tmp_path, depth):
    (tmp_path / "a.jsonl").write_text(GOOD + '{"x": ' + "[" * depth + "]" * depth + "}")
    assert outcome(tmp_path / "a.jsonl", 10).startswith("[None, '") and "nested" in outcome(tmp_path / "a.jsonl", 10)


FUNCTIONS = """
def itself():
    row = {"prompt": "a"}
    row["left"] = row["right"] = row
    return [row] * 100
def doubled():
    value = ()
    for _ in range(50):
        value = (value, value)
    return [{"prompt": "a", "x": value}] * 100
def repeated():
    return [{"prompt": "a", "x": [["a" * 10**6] * 1000] * 1000}]
"""


@pytest.mark.parametrize(
    ("name", "problem"), [("itself", "holds itself"), ("doubled", "values"), ("repeated", "characters")]
)
def test_shared_parts_of_a_functions_row_are_counted_and_not_expanded(tmp_path, name, problem):
    (tmp_path / "rows.py").write_text(FUNCTIONS)
    found = outcome(f"{tmp_path}/rows.py:{name}", 10)
    assert problem in found and "None" not in found


def test_a_huge_cell_in_parquet_or_arrow_does_not_reach_python(tmp_path):
    table = pyarrow.table({"prompt": ["a", "a" * (MAX_ROW_CHARACTERS + 1), "b"]})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", compression="zstd", write_statistics=False)
    pyarrow.feather.write_feather(table, tmp_path / "a.arrow", compression="zstd")
    for name in ("a.parquet", "a.arrow"):
        assert outcome(tmp_path / name, 10) == "[None, 'it has over 67,108,864 bytes or 4,194,304 values', None]"
    nulls = pyarrow.ListArray.from_arrays([0, MAX_ROW_VALUES + 1], pyarrow.nulls(MAX_ROW_VALUES + 1))
    pyarrow.parquet.write_table(pyarrow.table({"x": nulls}), tmp_path / "b.parquet")
    assert "row group 1 has rows of over" in outcome(tmp_path / "b.parquet", 10)


def test_a_row_group_of_gigabytes_is_read_a_little_at_a_time(tmp_path):
    cells = pyarrow.DictionaryArray.from_arrays([0] * 1000, ["a" * 8 * MB])
    pyarrow.parquet.write_table(pyarrow.table({"prompt": cells}), tmp_path / "a.parquet", store_schema=False)
    before, rows = pyarrow.total_allocated_bytes(), stream_rows("data.train", DataConfig(train=str(tmp_path)))
    assert len(next(rows).content["prompt"]) == 8 * MB
    assert pyarrow.total_allocated_bytes() - before < 600 * MB


def test_repeats_are_counted_before_they_are_drawn(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(GOOD)
    assert "sample_rows would repeat over 50,000,000" in outcome(path, 10, sample_rows=10**12)
    assert outcome(path, 10, sample_rows=10**12, max_rows=2) == "[None, None]"
    assert "Raise the smallest weight" in outcome(path, 10, "interleave_over", weight=1e-12)


def test_a_key_that_is_repeated_with_another_value_makes_a_bad_row(tmp_path):
    rows = ['{"prompt": "a", "prompt": "a"}', '{"messages": [{"role": "user", "content": "a", "content": "b"}]}']
    for name, text in (("a.jsonl", "\n".join(rows)), ("a.json", f"[{', '.join(rows)}]")):
        (tmp_path / name).write_text(text)
        assert outcome(tmp_path / name, 10).startswith("""[None, "an object in it has the key 'content' twice""")


def test_what_a_table_passes_over_is_named_once(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("sep=,\nFirst draft,,\nprompt,,\na,b,\nprompt,,\nc,d,\n")
    assert outcome(tmp_path / "a.csv", 10) == "[None, None]"
    said = capsys.readouterr().err.splitlines()
    assert len(said) == 3 and "'First draft'" in said[0] and "column 2 of" in said[1] and "repeats its" in said[2]


def test_a_long_cell_reaches_pythons_parser_only_if_it_is_mostly_strings(tmp_path):
    (tmp_path / "a.csv").write_text(f"images\n[1{'+1' * 200_000}]\n['{'a' * 400_000}']\n")
    assert outcome(tmp_path / "a.csv", 30) == "[None, None]"
    cells = [row.content["images"] for row in open_rows("data.train", DataConfig(train=str(tmp_path / "a.csv")))]
    assert cells[0].startswith("[1+1") and cells[1] == ["a" * 400_000]


UNDER_A_CAP = """
import resource, sys, psutil, pyarrow.parquet
from jaxrl.config.data import DataConfig
from jaxrl.data.sources.mixing import open_rows
from jaxrl.errors import InputError
import jaxrl.data.sources.arrow_rows

resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 2**30,) * 2)
for path in sys.argv[1:]:
    try:
        print(open_rows("data.train", DataConfig(train=path))[0].problem)
    except InputError as error:
        print(error)
"""


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces the cap")
def test_files_that_unpack_to_gigabytes_are_refused_under_a_cap_of_one(tmp_path):
    with (tmp_path / "a.jsonl").open("w") as file:
        file.write(GOOD + '{"prompt": "')
        file.truncate(2**33)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b"a" * 2**21) * 2000)
    texts = pyarrow.DictionaryArray.from_arrays([0] * 4000, ["a" * 2**20])
    table = pyarrow.table({"prompt": pyarrow.ListArray.from_arrays([0, 4000], texts)})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet", dictionary_pagesize_limit=2**22)
    files = [str(tmp_path / name) for name in ("a.jsonl", "a.jsonl.gz", "a.parquet")]
    said = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *files], capture_output=True, text=True, check=True)
    causes = ("67,108,864 characters", "compression bomb", "over 67")
    assert [cause in line for cause, line in zip(causes, said.stdout.splitlines(), strict=True)] == [True] * 3
