"""A stand-in for an object store, at stand-in://bucket, which other processes can reach too.

Whole objects appear at once. It has no renaming, appending, folders or locks. Each object is a file in one folder,
which the environment names. The `store` fixture sets it up; a process that `warm` forks needs `before=store.connect`.
"""

import io
import os
import uuid
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

import fsspec
import pytest

from jaxrl.formats import stores

SCHEME, VARIABLE = "stand-in", "STAND_IN_STORE"
BUCKET = f"{SCHEME}://bucket"


class StandInFileSystem(fsspec.AbstractFileSystem):
    protocol = SCHEME

    @staticmethod
    def on_request(verb, path):
        """Comes before each `list`, `get`, `put` and `delete`. A test replaces it to count, fail or die."""

    def find(self, path, maxdepth=None, withdirs=False, detail=False, **_):
        self.on_request("list", path := self._strip_protocol(path))
        found = {}
        for file in sorted(_objects().iterdir()):
            if f"{(name := unquote(file.name))}/".startswith(f"{path}/"):
                try:
                    stat = file.stat()
                except FileNotFoundError:
                    continue
                found[name] = {"name": name, "type": "file", "size": stat.st_size, "etag": str(stat.st_mtime_ns)}
        return found if detail else list(found)

    def ls(self, path, detail=True, **_):
        path, entries = self._strip_protocol(path), {}
        for name, info in self.find(path, detail=True).items():
            child = "/".join(name.split("/")[: path.count("/") + 2])
            entries[child] = info if child == name else {"name": child, "type": "directory", "size": 0}
        if not entries:
            raise FileNotFoundError(path)
        return list(entries.values()) if detail else list(entries)

    def cat_file(self, path, start=None, end=None, **_):
        return self._file("get", path).read_bytes()[start:end]

    def get_file(self, rpath, lpath, **_):
        Path(lpath).write_bytes(self.cat_file(rpath))

    def pipe_file(self, path, value, **_):
        file, arriving = self._file("put", path), _objects().with_name(uuid.uuid4().hex)
        arriving.write_bytes(value)
        arriving.replace(file)

    def put_file(self, lpath, rpath, **_):
        self.pipe_file(rpath, Path(lpath).read_bytes())

    def cp_file(self, path1, path2, **_):
        self.pipe_file(path2, self.cat_file(path1))

    def rm_file(self, path):
        self._file("delete", path).unlink()

    def _open(self, path, mode="rb", **_):
        assert mode == "rb", "Objects are written whole."
        return io.BytesIO(self.cat_file(path))

    def _file(self, verb, path):
        self.on_request(verb, path := self._strip_protocol(path))
        if not path.startswith("bucket/"):
            raise FileNotFoundError(path)
        return _objects() / quote(path, safe="")


@dataclass(frozen=True)
class StandIn:
    folder: Path
    url = BUCKET

    @property
    def variables(self):
        """What a new interpreter needs to find the store. It gets a cache of its own too."""
        paths = [self.folder / "site", Path(__file__).parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
        cache, path = str(self.folder / "cache"), os.pathsep.join(map(str, paths))
        return {VARIABLE: str(self.folder), "XDG_CACHE_HOME": cache, "PYTHONPATH": path}

    def connect(self, cache=None):
        """Lets this process reach the store. A `cache` of its own makes it another host, or one with an empty disk."""
        fsspec.register_implementation(SCHEME, StandInFileSystem, clobber=True)
        os.environ.update(self.variables | ({"XDG_CACHE_HOME": str(cache)} if cache else {}))
        stores.RETRY_SECONDS = (0, 0, 0)

    def put(self, path, name):
        """Copies a file or a folder to `name` in the bucket, and returns its URL."""
        for file in filter(Path.is_file, [path, *path.rglob("*")]):
            self.file((name / file.relative_to(path)).as_posix()).write_bytes(file.read_bytes())
        return f"{BUCKET}/{name}"

    def get(self, name, folder):
        """Copies the folder `name` of the bucket, and returns the copy."""
        for below in self.names(name):
            (folder / below).parent.mkdir(parents=True, exist_ok=True)
            (folder / below).write_bytes(self.file(f"{name}/{below}").read_bytes())
        return folder

    def names(self, folder):
        names, prefix = (unquote(file.name) for file in (self.folder / "objects").iterdir()), f"bucket/{folder}/"
        return sorted(name.removeprefix(prefix) for name in names if name.startswith(prefix))

    def file(self, name):
        """The file that holds an object, for a test to read, damage or delete."""
        return self.folder / "objects" / quote(f"bucket/{name}", safe="")


@pytest.fixture
def store(tmp_path_factory, monkeypatch):
    """An empty bucket, and an empty cache."""
    store = StandIn(tmp_path_factory.mktemp("store"))
    (store.folder / "objects").mkdir()
    (package := store.folder / "site" / "stand_in-0.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: stand-in\nVersion: 0\n")
    (package / "entry_points.txt").write_text(f"[fsspec.specs]\n{SCHEME} = {__name__}:StandInFileSystem\n")
    for name, value in store.variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(stores, "RETRY_SECONDS", ())  # so that it is put back
    store.connect()
    return store


def _objects():
    return Path(os.environ[VARIABLE], "objects")
