"""Parquet, Arrow and hub sets give the dialogues that the same rows give as JSON lines."""

import json
from functools import partial

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from jaxrl.config.data import DataConfig
from jaxrl.data.chat.layouts import read_dialogue
from jaxrl.data.sources.mixing import open_rows, stream_rows
from tests import tiny


def row(name, properties, arguments, required=(), **columns):
    parameters = {"type": "object", "properties": properties} | ({"required": list(required)} if required else {})
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {
        "tools": [{"type": "function", "function": {"name": name, "parameters": parameters}}],
        "messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [call]}],
        **columns,
    }


KEYS_IN_ORDER = tiny.needs("pyarrow", "24", "sorts the keys of the rows that it writes")
TEXT, NUMBER = {"type": "string"}, {"type": "number"}
ROWS = [
    row("tide", {"port": TEXT, "day": TEXT | {"default": None}}, {"port": "Leith", "day": None}, extra_info={"x": 1}),
    row("pay", {"sum": NUMBER, "rate": NUMBER}, {"sum": 5, "rate": 2.0}, extra_info={"y": 2}),
    row("pay", {"sum": NUMBER}, {"sum": 2.5}),
    row("ferry", {"port": TEXT}, {"port": None}, required=["port"]),
    row("now", {"zone": TEXT}, {}),
]


def dialogues(rows):
    """As text, in which 5 is not 5.0, and the order of keys counts."""
    return [json.dumps([x.prompt, x.completions, x.tools]) for x in (read_dialogue(row.fields) for row in rows)]


@pytest.fixture
def expected(tmp_path):
    path = tiny.write_rows(tmp_path / "rows.jsonl", ROWS)
    found = dialogues(open_rows("data.train", DataConfig(train=str(path))))
    assert "".join(found).count("null") == 3
    return found


@KEYS_IN_ORDER
@pytest.mark.parametrize(
    "write", [partial(pyarrow.parquet.write_table, row_group_size=2), pyarrow.feather.write_feather]
)
def test_structs_lose_their_padding_but_rewards_keep_it(tmp_path, expected, write, capsys):
    write(table := pyarrow.Table.from_pylist(ROWS), tmp_path / "rows")
    config = DataConfig(train=str(tmp_path / "rows"))
    for rows in (list(open_rows("data.train", config)), list(stream_rows("data.train", config))):
        assert dialogues(rows) == expected
        assert repr([row.content for row in rows]) == repr(table.to_pylist())
        assert rows[1].content["extra_info"] == {"x": None, "y": 2}
    assert capsys.readouterr().err.count("Nulls are read as missing") == 1


def test_json_columns_and_maps_are_objects(tmp_path, expected):
    def as_json(values):
        return pyarrow.array(map(json.dumps, values), pyarrow.string()).cast(pyarrow.json_())

    turns = pyarrow.ListArray.from_arrays(range(0, 12, 2), as_json(turn for x in ROWS for turn in x["messages"]))
    maps = pyarrow.array([[("b", 1), ("a", None)]] * 5, pyarrow.map_(pyarrow.string(), pyarrow.int64()))
    table = pyarrow.table({"tools": as_json(x["tools"] for x in ROWS), "messages": turns, "map": maps})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    rows = open_rows("data.train", DataConfig(train=str(tmp_path / "rows.parquet")))
    assert dialogues(rows) == expected
    assert json.dumps(rows[0].fields["map"]) == '{"b": 1, "a": null}'


def test_a_whole_number_beside_fractions_is_taught_without_a_point(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"q": ["a", "b"], "r": [5, 2.5]}), tmp_path / "rows.parquet")
    source = {"path": str(tmp_path / "rows.parquet"), "columns": {"prompt": "q", "response": "r"}}
    rows = open_rows("data.train", DataConfig(train=source))
    assert [read_dialogue(row.fields).completions[0][0]["content"] for row in rows] == ["5", "2.5"]


@pytest.mark.torch
@pytest.mark.parametrize("kind", [pytest.param("parquet", marks=KEYS_IN_ORDER), "jsonl"])
def test_a_hub_set_does_the_same(tmp_path, monkeypatch, expected, kind):
    import datasets

    (folder := tmp_path / "set").mkdir()
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), folder / "train.parquet")
    else:
        tiny.write_rows(folder / "train.jsonl", ROWS)
    load = partial(datasets.load_dataset, str(folder), cache_dir=str(tmp_path / "cache"))
    monkeypatch.setattr(datasets, "load_dataset", lambda path, *args, **options: load(*args, **options))
    config = DataConfig(train="owner/set")
    assert dialogues(open_rows("data.train", config)) == expected
    # A stream cannot be read ahead, to find that no `rate` has a fraction.
    streamed = [text.replace('"rate": 2.0', '"rate": 2') if kind == "parquet" else text for text in expected]
    assert dialogues(stream_rows("data.train", config)) == streamed
