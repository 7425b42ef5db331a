"""Formats, declared layouts, mixes, and sets that are too large to check before the run."""

import csv
import gzip
import io
import json
import sys
from collections import Counter
from functools import partial
from types import SimpleNamespace

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import jaxrl
from jaxrl.cli import check, main
from jaxrl.config.data import DataConfig
from jaxrl.data import row_sets
from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.data.chat.layouts import read_dialogue
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.data.examples import as_demonstration, as_pair, as_prompt
from jaxrl.data.reader import Reader
from jaxrl.data.sources import json_rows
from jaxrl.data.sources.columns import KNOWN
from jaxrl.data.sources.mixing import open_rows, stream_rows
from jaxrl.errors import InputError
from jaxrl.trainer.saved_models import open_model
from tests import tiny

ROWS = [{"prompt": 'Say "é", then;\nstop', "answer": "007"}, {"prompt": "NA", "answer": "1.50"}]
SEEDED = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


def table(rows=ROWS, header=("prompt", "answer"), **dialect):
    writer = csv.writer(text := io.StringIO(), **dialect)
    writer.writerows([header, *(row.values() for row in rows)])
    return text.getvalue()


def columnar(write):
    write(pyarrow.Table.from_pylist(ROWS), file := io.BytesIO())
    return file.getvalue()


def arrow_stream(rows, file):
    with pyarrow.ipc.new_stream(file, rows.schema) as writer:
        writer.write(rows)


@pytest.fixture
def read(tmp_path):
    def read(name, content, source=(), **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(
            open_rows("data.train", DataConfig(train={"path": str(tmp_path / name), **dict(source)}, **settings))
        )

    return read


FILES = {
    "plain.csv": table(),
    "excel.csv": table(delimiter=";").encode("utf-8-sig"),
    "unicode.txt": table(delimiter="\t").encode("utf-16"),
    "titled.csv": "Prompts, March\r\n,\r\n" + table(header=(" Prompt", "ANSWER ")) + ",\r\n\r\n",
    "hinted.csv": "sep=|\n" + table(delimiter="|", quoting=csv.QUOTE_ALL),
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "packed.tsv.gz": gzip.compress(table(delimiter="\t").encode(), mtime=0),
    "packed.jsonl.gz": gzip.compress("\n".join(map(json.dumps, ROWS)).encode(), mtime=0),
    "cased.json": json.dumps([{key.title(): x for key, x in row.items()} for row in ROWS]),
    "two arrays.json": json.dumps(ROWS[:1]) + json.dumps(ROWS[1:]),
    "rows.parquet": columnar(pyarrow.parquet.write_table),
    "file.arrow": columnar(pyarrow.feather.write_feather),
    "stream.arrow": columnar(arrow_stream),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_as_people_save_it_gives_the_same_rows(read, name):
    assert [row.content for row in read(name, FILES[name])] == ROWS


def test_an_array_is_read_across_the_ends_of_its_chunks(read, monkeypatch):
    monkeypatch.setattr(json_rows, "CHUNK", 7)
    rows = [*ROWS * 9, {"prompt": "a", "late": 1e-12}]
    assert [row.content for row in read("rows.json", json.dumps(rows, indent=1))] == rows
    with pytest.raises(InputError, match="in line 8"):
        read("rows.json", json.dumps(rows, indent=1).replace('"1.50"', "oops", 1))


def test_quotes_in_a_plain_tsv_are_text_and_lists_in_cells_are_lists(read):
    assert read("a.tsv", 'prompt\tanswer\n"Hi" he said\t5" nail\n')[0].content == {
        "prompt": '"Hi" he said',
        "answer": '5" nail',
    }
    turns = [{"role": "user", "content": "it's"}]
    assert [row.content for row in read("a.csv", table([{1: turns}, {1: json.dumps(turns)}], ["messages"]))] == [
        {"messages": turns}
    ] * 2


def test_a_tsv_whose_quotes_are_read_as_text_gets_one_warning(read, capsys):
    read("quoted.tsv", table(delimiter="\t"))
    assert not capsys.readouterr().err
    for _ in range(2):
        read("plain.tsv", 'prompt\n"Hi" he said\n')
    assert capsys.readouterr().err.count("plain.tsv do not enclose whole cells") == 1


def test_a_function_gives_rows_and_a_fault_in_it_is_placed(tmp_path):
    (tmp_path / "rows.py").write_text(f"def good(): return {ROWS!a}\ndef bad(): yield 1 / 0")
    assert [row.content for row in open_rows("data.train", DataConfig(train=f"{tmp_path}/rows.py:good"))] == ROWS
    for name, message in (("bad", r"bad raised ZeroDivisionError.*rows.py, line 2"), ("gone", "has no function gone")):
        with pytest.raises(InputError, match=message):
            open_rows("data.train", DataConfig(train=f"{tmp_path}/rows.py:{name}"))


def test_cells_that_only_look_special_stay_as_they_are(read):
    assert len(read("a.tsv", 'prompt\tanswer\n"a\tb\nc\td"\n')) == 2
    assert read("a.csv", table([{1: "a", 2: '{"from": "Paris"}'}]))[0].content["answer"] == '{"from": "Paris"}'
    dialogue = read_dialogue(
        read("a.json", '{"instruction": "a", "input": NaN, "system": NaN, "output": 1.50}')[0].fields
    )
    assert [turn["content"] for turn in dialogue.prompt + dialogue.completions[0]] == ["a", "1.50"]
    row = read(
        "a.csv", table([{1: "a", 2: '[["b", "c"]]'}], ["q", "past"]), {"columns": {"prompt": "q", "history": "past"}}
    )[0]
    assert len(read_dialogue(row.fields).prompt) == 3
    with pytest.raises(InputError, match="one file, with no split test"):
        read("a.csv", table(), {"split": "test"})


def test_only_a_string_that_is_the_prompt_is_raw(read):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    reader = Reader(DataConfig(train="unread", raw_strings=True), lambda _, dialogue: dialogue.is_raw)
    rows = [{"prompt": "a"} | rest for rest in ({}, {"messages": turns}, {"chosen": turns, "rejected": turns})]
    assert list(reader.read(read("a.json", json.dumps(rows)))) == [True, False, False]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("gbk.csv", "prompt\na\n你好".encode("gbk"), "line 3: not valid UTF-8.*data.encoding"),
        ("headless.csv", "a,b\nc,d", "has no header"),
        ("twice.csv", "prompt,Prompt\na,b", "prompt appears twice"),
        ("open.csv", 'prompt\n"a\nb', "line 2: unexpected end"),
        ("book.xlsx", b"PK\x03\x04...", "a damaged workbook"),
        ("cut.jsonl.gz", FILES["packed.jsonl.gz"][:-12], "damaged"),
        ("cut.parquet", FILES["rows.parquet"][:-9], "damaged Parquet"),
    ],
    ids=lambda value: value if str(value).count(".") == 1 else "",
)
def test_an_unclear_file_is_refused_with_the_cause(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_the_named_setting_settles_it(read):
    assert read("a.csv", "prompt\n你好".encode("gbk"), encoding="gbk")[0].content == {"prompt": "你好"}
    assert "data.delimiter" in read("a.csv", "prompt\na, b")[0].problem
    assert read("a.csv", "prompt\na, b", delimiter=";")[0].content == {"prompt": "a, b"}


def test_declared_columns_and_tags_give_the_dialogue_and_rewards_keep_the_rest(read):
    def dialogue(row, **source):
        return read_dialogue(read("a.json", json.dumps([row]), source)[0].fields)

    expected = read_dialogue({"instruction": "a", "input": "b", "output": "c", "system": "d"})
    row = {"Q": "a", "context": "b", "A": "c", "system": "d", "prompt": "unrelated"}
    assert dialogue(row, columns={"prompt": "q", "query": "context", "response": "A"}) == expected
    turns = [{"who": who, "says": text} for who, text in (("boss", "d"), ("me", "a\nb"), ("bot", "c"))]
    tags = {"role_tag": "who", "content_tag": "says", "user_tag": "me", "assistant_tag": "bot", "system_tag": "boss"}
    found = dialogue({"chat": turns}, columns={"messages": "chat"}, tags=tags)
    assert [(x["role"], x["content"]) for x in found.prompt + found.completions[0]] == [
        ("system", "d"),
        ("user", "a\nb"),
        ("assistant", "c"),
    ]
    assert "no `q`" in read("a.json", json.dumps(ROWS), {"columns": {"prompt": "q"}})[0].problem


def test_dataset_info_reads_only_the_columns_that_it_maps_and_says_so(tmp_path, capsys):
    tiny.write_rows(tmp_path / "a.json", [{"instruction": "a", "input": "b", "output": "c", "images": ["x.png"]}] * 3)
    mapped = {
        "file_name": "a.json",
        "columns": {"prompt": "instruction", "response": "output"},
        "num_samples": 5,
        "file_sha1": "",
    }
    (tmp_path / "dataset_info.json").write_text(json.dumps({"plain": {"file_name": "a.json"}, "mapped": mapped}))
    rows = open_rows("data.train", DataConfig(train=["plain", "mapped"], dataset_info=str(tmp_path)))
    assert [read_dialogue(row.fields).prompt[0]["content"] for row in rows] == ["a\nb"] * 3 + ["a"] * 5
    reader = Reader(DataConfig(train="rows"), lambda row, dialogue: dialogue)
    reader.usable("data.train", rows)
    reader.unread.name(is_passed=lambda column: column != "input")  # a reward's images are not the model's
    assert "hold: `images`, `input`." in capsys.readouterr().err
    with pytest.raises(InputError, match=r"no set named maped. Did you mean mapped"):
        open_rows("data.train", DataConfig(train="maped", dataset_info=str(tmp_path)))


@pytest.mark.parametrize("mix", ["interleave_under", "interleave_over"])
def test_sets_are_capped_and_interleaved_by_weight_streamed_or_not(tmp_path, mix):
    a, b = (
        tiny.write_rows(tmp_path / f"{name}.jsonl", [{"prompt": name, "n": n} for n in range(600)]) for name in "ab"
    )
    config = DataConfig(train=[{"path": str(a), "weight": 3, "max_rows": 300}, str(b)], mix=mix)
    rows = [row.content for row in open_rows("data.train", config)]
    assert rows == [row.content for row in stream_rows("data.train", config)]
    counts = Counter(row["prompt"] for row in rows)
    assert (
        counts["a"] / counts["b"] == pytest.approx(3, rel=0.25)
        and max(x["n"] for x in rows if x["prompt"] == "a") == 299
    )
    assert counts["a"] == 300 if mix == "interleave_under" else counts["b"] == 600


def test_a_folder_of_several_splits_needs_one_named(tmp_path):
    (tmp_path / "data").mkdir()
    for split in ("train", "test"):
        tiny.write_rows(tmp_path / "data" / f"{split}-00000.jsonl", [{"prompt": split}])
    with pytest.raises(InputError, match="holds several splits"):
        open_rows("data.train", DataConfig(train=str(tmp_path)))
    assert [x.content for x in open_rows("data.train", DataConfig(train={"path": str(tmp_path), "split": "test"}))] == [
        {"prompt": "test"}
    ]


@pytest.fixture
def numbered(tmp_path):
    """Every tenth is bad."""
    rows = [
        {"prompt": " ".join(tiny.WORDS[int(digit)] for digit in str(n)), "completion": "a" * bool(n % 10)}
        for n in range(60)
    ]
    (tmp_path / "set").mkdir()
    return tiny.write_rows(tmp_path / "set" / "train.jsonl", rows)


@pytest.mark.parametrize("streaming", ["false", "true"])
@pytest.mark.parametrize("origin", ["file", pytest.param("hub", marks=pytest.mark.torch)])
def test_a_large_set_skips_bad_rows_as_they_come_and_resumes_exactly(
    configure, numbered, tmp_path, monkeypatch, origin, streaming
):
    monkeypatch.setattr(row_sets, "CHECKED_WHOLE", 10)
    monkeypatch.setattr(row_sets, "SAMPLE", 20)
    if origin == "hub":  # the real library, with a folder in place of the hub
        import datasets as library

        load = partial(library.load_dataset, str(numbered.parent), cache_dir=str(tmp_path / "cache"))
        monkeypatch.setattr(library, "load_dataset", lambda path, *args, **options: load(*args, **options))
    job = [*configure.using("sft"), f"data.train={numbered if origin == 'file' else 'owner/set'}", "data.eval_size=4"]
    job += [
        f"data.streaming={streaming}",
        "train.schedule=constant",
        "train.steps=9",
        "train.eval_every=4",
        "data.max_tokens=16",
        "train.rehearse=true",
    ]
    whole = jaxrl.train(configure(*job, f"output_dir={tmp_path / 'whole'}"))
    jaxrl.train(configure(*job, "train.steps=4"))
    run = jaxrl.train(configure(*job))
    assert tiny.outcome(run) == tiny.outcome(whole)
    bad = [row["row"] for row in tiny.read_rows(run / "bad_rows.jsonl")]
    assert len(bad) == len(set(bad)) > 3 and set(bad) <= set(range(1, 60, 10))
    job = configure.job(*job)
    assert not {x.prompt for x in job.eval.examples} & {x.prompt for step in range(1, 10) for x in job.examples(step)}


@pytest.mark.torch
def test_images_of_a_hub_set_are_left_undecoded(tmp_path, monkeypatch):
    import datasets as library

    features = library.Features({"prompt": library.Value("string"), "images": library.List(library.Image())})
    library.Dataset.from_list([{"prompt": "a", "images": [{"bytes": b"damaged", "path": None}]}], features).to_parquet(
        tmp_path / "set/a.parquet"
    )
    monkeypatch.setitem(
        sys.modules, "modelscope", SimpleNamespace(snapshot_download=lambda name, **_: tmp_path / "set")
    )
    monkeypatch.setattr(library.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    config = DataConfig(train="modelscope:owner/set")
    for rows in (open_rows("data.train", config), stream_rows("data.train", config)):
        assert next(iter(rows)).content["images"][0]["bytes"] == b"damaged"


def test_check_lists_bad_rows_lengths_and_the_trained_tokens(configure, numbered, capsys, monkeypatch):
    command = ["check", str(configure.path), *configure.using("sft"), f"data.train={numbered}"]
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert printed.count("it has no completion to learn") == 6 and "train.jsonl, row 51:" in printed
    assert "54 usable rows, and 6 bad" in printed and printed.partition("  tokens")[2].split()[:5] == list("67777")
    assert "read     '<user>':2 'b':5 '<end>':1 '<assistant>':3\n  TRAINED  'a':4 '<end>':1\n" in printed
    monkeypatch.setattr(check, "WORTH_PROCESSES", 10)
    assert main([*command, "data.on_bad_row=error"]) == 2 and capsys.readouterr().out.startswith(printed)


@pytest.fixture
def outcome_of(llama, tmp_path):
    tokenizer = Tokenizer(open_model("model.path", str(llama)))
    encoder = PolicyEncoder(tokenizer, tokenizer.template(), [tiny.EOS])

    def outcome_of(name, content, make, takes_images=False, **source):
        (tmp_path / name).write_bytes(content)
        config = DataConfig(train={"path": str(tmp_path / name), **source})
        try:
            dataset = row_sets.read_data(Reader(config, partial(make, config, encoder), takes_images)).train
        except InputError as error:
            assert name in str(error)
        else:
            assert dataset.fingerprint() and all(len(example.ids) for example in dataset.examples)

    return outcome_of


KEYS = st.sampled_from(
    [*sorted(KNOWN), "role", "content", "from", "value", "type", "tool_calls", "weight", "bytes", "path"]
)
LEAVES = st.sampled_from(
    [None, True, 0, 1.5, "", "a", "<image>", "user", "assistant", "function_call", "image", "\ud83d", "\0", "[]"]
)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3), max_leaves=8
)
TURNS = st.lists(
    st.fixed_dictionaries(
        {"role": st.sampled_from(["user", "assistant", "system", "tool"]), "content": LEAVES | VALUES}
    ),
    max_size=4,
)
MAKERS = st.sampled_from([as_prompt, as_demonstration, as_pair])


@settings(SEEDED, max_examples=400)
@given(
    st.dictionaries(st.sampled_from(["prompt", "messages", "chosen", "rejected"]) | KEYS, TURNS | VALUES, max_size=4),
    MAKERS,
    st.booleans(),
    st.sampled_from(["auto", "alpaca", "sharegpt"]),
)
def test_any_row_gives_an_example_or_a_named_error(outcome_of, row, make, takes_images, layout):
    outcome_of("a.jsonl", json.dumps(row).encode(), make, takes_images, layout=layout)


@settings(SEEDED, max_examples=400)
@given(st.sampled_from(list(FILES)), st.integers(0, 2000), st.integers(0, 9), st.binary(max_size=4))
def test_any_damage_to_a_file_gives_examples_or_a_named_error(outcome_of, name, place, removed, added):
    content = FILES[name] if isinstance(FILES[name], bytes) else FILES[name].encode()
    place %= len(content)
    outcome_of(name, content[:place] + added + content[place + removed :], as_prompt)
