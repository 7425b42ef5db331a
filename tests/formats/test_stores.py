"""Requests to an object store, and the local copies of what it holds."""

import sys

import fsspec
import pytest

from jaxrl.errors import InputError
from jaxrl.formats.stores import Store, fetch, is_url
from tests.stand_in_store import StandInFileSystem


def contents(folder):
    return {file.relative_to(folder).as_posix(): file.read_text() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def requests(monkeypatch):
    made = []
    monkeypatch.setattr(StandInFileSystem, "on_request", staticmethod(lambda *request: made.append(request)))
    return made


def test_a_url_is_told_from_a_path_and_a_hubs_name():
    assert all(map(is_url, ["gs://bucket/run", "abfs://container@account.dfs.core.windows.net/run"]))
    assert not any(map(is_url, ["Qwen/Qwen3-8B", "/runs/gs://x", "C://runs", "gs:/bucket", None]))


def test_a_copy_follows_the_store_and_downloads_only_what_has_changed(store, requests):
    for name in ("model/a", "model/b", "model/deep/c", "model-2/d", "model/deep/"):
        store.file(name).write_text("1")
    assert contents(fetch("key", f"{store.url}/model", lambda name: name != "b")) == {"a": "1", "deep/c": "1"}
    Store("key", f"{store.url}/model").write("a", b"2")
    store.file("model/deep/c").unlink()
    assert contents(fetch("key", f"{store.url}/model/")) == {"a": "2", "b": "1"}
    requests.clear()
    (fetch("key", f"{store.url}/model") / "b").write_text("")
    assert contents(fetch("key", f"{store.url}/model")) == {"a": "2", "b": "1"}
    assert [path for verb, path in requests if verb == "get"] == ["bucket/model/b"]


def test_one_object_is_copied_under_its_own_name(store):
    store.file("data/rows.jsonl").write_text("{}")
    copy = fetch("key", f"{store.url}/data/rows.jsonl")
    assert copy.name == "rows.jsonl" and copy.read_text() == "{}"


def test_a_cut_download_leaves_no_file_and_a_passing_fault_is_retried(store, monkeypatch):
    def cut(self, path, local):
        if faults:
            open(local, "w").close()  # noqa: PTH123
            raise faults.pop()
        whole(self, path, local)

    store.file("data/rows").write_text("whole")
    whole, faults = StandInFileSystem.get_file, [OSError("reset at https://host/rows?sig=k3y, AccountKey=k3y")] * 7
    monkeypatch.setattr(StandInFileSystem, "get_file", cut)
    with pytest.raises(InputError, match=r"key: cannot download stand-in://bucket/data/rows \(reset at") as error:
        fetch("key", f"{store.url}/data")
    assert "k3y" not in str(error.value) and not list((store.folder / "cache").rglob("*rows*"))
    assert contents(fetch("key", f"{store.url}/data")) == {"rows": "whole"}


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("stand-in://bucket/none", "there is nothing at stand-in://bucket/none"),
        ("stand-in://", "names no bucket"),
        ("stand-in://me:k3y/k3y@bucket/a", "cannot hold credentials"),
        ("stand-in://bucket/a?sig=k3y", "cannot hold credentials"),
        ("stand-in://bucket/odd", "holds an object named ../a"),
        ("nowhere://bucket/a", "not a known kind of store"),
        ("https://127.0.0.1/a", "not an object store"),
    ],
)
def test_a_bad_url_is_refused(store, url, message):
    store.file("odd/../a").touch()
    with pytest.raises(InputError, match=message) as error:
        fetch("key", url)
    assert "k3y" not in str(error.value)


@pytest.mark.parametrize(("scheme", "library", "extra"), [("gs", "gcsfs", "gcs"), ("s3", "s3fs", "s3")])
def test_a_missing_library_is_named_by_its_extra(monkeypatch, scheme, library, extra):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules[fsspec.get_filesystem_class.__module__]._registry, scheme, raising=False)
    with pytest.raises(InputError, match=rf"pip install 'jaxrl\[{extra}\]'"):
        Store("key", f"{scheme}://bucket/run")
