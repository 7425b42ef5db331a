"""Data on an object store gives what the same files give on a disk."""

import gzip
import json
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxrl.config.data import DataConfig
from jaxrl.data.sources.digests import files_digest
from jaxrl.data.sources.mixing import open_rows, stream_rows
from jaxrl.data.sources.paths import data_files
from jaxrl.errors import InputError
from tests import tiny
from tests.stand_in_store import StandInFileSystem


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "set" / "parts").mkdir(parents=True)
    tiny.write_rows(folder / "train-0.jsonl", [{"prompt": "a"}, {"prompt": "b"}])
    (folder / "train-1.csv.gz").write_bytes(gzip.compress(b"prompt;answer\r\nc;1\r\n"))
    pq.write_table(pa.table({"prompt": ["d"]}), folder / "test.parquet")
    tiny.write_rows(folder / ".hidden.jsonl", [{"prompt": "e"}])
    (folder / "README.md").write_text("A set.")
    return folder.parent


def rows_of(**settings):
    return list(open_rows("data.train", DataConfig(**settings)))


@pytest.mark.parametrize(
    ("path", "settings", "prompts"),
    [
        ("/parts/train-0.jsonl", {}, "ab"),
        ("/parts/test.parquet", {}, "d"),
        ("", {"split": "train"}, "abc"),
        ("/", {"split": "test", "subset": "parts"}, "d"),
        ("", {"split": "train", "folder": "parts"}, "abc"),
        ("/parts/train-?.*", {}, "abc"),
        ("/**/*.jsonl", {}, "ab"),
        ("/*/*", {"split": "test"}, "d"),
    ],
)
def test_files_folders_and_globs_give_the_same_rows_under_their_urls(store, folder, path, settings, prompts):
    url = store.put(folder, "set")
    local, remote = (rows_of(train={"path": f"{place}{path}"} | settings) for place in (folder, url))
    assert "".join(row.content["prompt"] for row in local) == prompts
    assert remote == [replace(row, file=row.file.replace(str(folder), url)) for row in local]


@pytest.mark.parametrize(
    ("path", "message"),
    [("/none.jsonl", "does not exist"), ("/*.jsonl", "no data file matches"), ("/parts/*", "holds several splits")],
)
def test_a_wrong_path_is_refused_alike(store, folder, path, message):
    for place in (folder, store.put(folder, "set")):
        with pytest.raises(InputError, match=message) as refusal:
            rows_of(train=f"{place}{path}")
        assert f"{place}{path}" in str(refusal.value)


def test_a_stream_downloads_a_file_when_it_gets_there_and_notices_a_change(store, folder, tmp_path, monkeypatch):
    config, requests = DataConfig(train=store.put(folder, "set") + "/parts/train-*"), []
    monkeypatch.setattr(StandInFileSystem, "on_request", lambda _, verb, path: requests.append((verb, path)))
    digest = files_digest(data_files("data.train", config))
    assert [next(stream_rows("data.train", config)).content for _ in range(2)] == [{"prompt": "a"}] * 2
    assert [path for verb, path in requests if verb == "get"] == ["bucket/set/parts/train-0.jsonl"]

    store.put(tiny.write_rows(tmp_path / "new", [{"prompt": "x"}, {"prompt": "y"}]), "set/parts/train-0.jsonl")
    assert next(stream_rows("data.train", config)).content == {"prompt": "x"}
    assert files_digest(data_files("data.train", config)) != digest


def test_dataset_info_may_lie_on_a_store_or_name_one(store, folder):
    entries = {"near": {"file_name": "parts/train-0.jsonl"}, "far": {"cloud_file_name": f"{store.url}/set/*/*.jsonl"}}
    (folder / "dataset_info.json").write_text(json.dumps(entries))
    for registry in (store.put(folder, "set"), str(folder)):
        rows = rows_of(train=["near", "far"], dataset_info=registry)
        assert [row.content["prompt"] for row in rows] == list("abab")
