"""The images that rows name may lie on an object store."""

import shutil
from dataclasses import replace

import pytest

from jaxrl.config.data import DataConfig
from jaxrl.data.reader import Reader
from jaxrl.data.sources.mixing import open_rows
from jaxrl.data.sources.row import Row
from jaxrl.formats.stores import StoreError
from tests.models import small
from tests.stand_in_store import StandInFileSystem


def rows_of(path):
    return list(open_rows("data.train", DataConfig(train=path)))


def images_of(rows, **settings):
    reader = Reader(DataConfig(**settings), lambda _, dialogue: dialogue.images, takes_images=True)
    return list(reader.read(rows))


def test_images_are_found_beside_their_rows_in_image_dir_and_by_their_urls(store, tmp_path):
    (folder := tmp_path / "set").mkdir()
    local = rows_of(str(small.save_rows(folder)))
    expected = [[(x.digest, x.open().tobytes()) for x in row] for row in images_of(local)]
    url = store.put(folder, "set")
    shutil.rmtree(folder)

    def naming(prefix):
        return [replace(x, content=x.content | {"images": [prefix + y for y in x.content["images"]]}) for x in local]

    for found in (
        images_of(rows_of(f"{url}/rows.jsonl")),
        images_of(naming("../"), image_dir=f"{url}/below"),
        images_of(naming(f"{url}/"), image_dir=store.url),
    ):
        assert [[(x.digest, x.open().tobytes()) for x in row] for row in found] == expected
        assert found[0][0].as_cell() == f"{url}/wide.png"


@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        ("none.png", "is not found in stand-in://bucket"),
        ("stand-in://bucket/none.png", "cannot be read (it does not exist)"),
        ("stand-in://me:secret@bucket/a.png", "cannot hold credentials"),
        ("memory://a.png", "those are not fetched"),
    ],
)
def test_an_image_that_cannot_be_had_makes_a_bad_row(store, cell, problem):
    (row,) = images_of([Row(f"{store.url}/rows.jsonl", 1, {"prompt": "a", "images": [cell]})])
    assert problem in row.problem and "secret" not in row.problem


def test_a_store_that_is_down_makes_no_bad_row(store, monkeypatch):
    monkeypatch.setattr(StandInFileSystem, "on_request", lambda *_: 1 / 0)
    with pytest.raises(StoreError):
        images_of([Row(f"{store.url}/rows.jsonl", 1, {"prompt": "a", "images": ["a.png"]})])
