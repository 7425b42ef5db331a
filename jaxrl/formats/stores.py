"""Object stores, such as gs://, s3:// and az://, through fsspec. Each library finds its own credentials."""

import hashlib
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, TypeVar

from filelock import FileLock

from jaxrl.errors import HIDDEN, InputError, as_input_error
from jaxrl.formats.files import flush_to_disk, read_json_object, write_json

T = TypeVar("T")
R = TypeVar("R")

SCHEME = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
EXTRAS = {"gs": "gcs", "gcs": "gcs", "s3": "s3", "s3a": "s3", "az": "azure", "abfs": "azure", "abfss": "azure"}
SECRET_IN_URL = re.compile(r"^[^/]*//[^/@]*:[^@]*@|\?.*=")  # Azure's container@account is no secret
SECRET_IN_ERROR = re.compile(r"((?:key|sig|signature|token|secret|password|credential)\w*[\"']?\s*[=:]\s*)\S+", re.I)
VERSION_KEYS = ("generation", "ETag", "etag", "mtime", "created")  # what GCS, S3, Azure and others call it
RETRY_SECONDS: tuple[float, ...] = (1, 4, 15)  # on top of each library's own retries
THREADS = 8
COPY_SECONDS = 3600  # that a store may take to finish a copy which it has accepted
INCOMPLETE = ".incomplete"  # marks a folder while it is written or deleted, since a store cannot rename one


class StoreError(InputError):
    """A request to an object store has failed, and so have its retries."""


@contextmanager
def suppress_refusals() -> Iterator[None]:
    """Suppresses an InputError, but not a store's failure, which says nothing about the input."""
    try:
        yield
    except StoreError:
        raise
    except InputError:
        pass


class Object(NamedTuple):
    size: int
    version: str  # changes whenever the content does


@dataclass(frozen=True)
class HostPath(os.PathLike[str]):
    """A path in the user's cache, on whichever host uses it. Those of two hosts are not the same folder."""

    place: PurePosixPath

    def __fspath__(self) -> str:
        return str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxrl", self.place).absolute())


def is_url(location: object) -> bool:
    """Whether a location is the URL of a store, and so neither a path nor a hub's name."""
    return isinstance(location, str) and bool(SCHEME.match(location))


def local_path(key: str, name: str | os.PathLike[str]) -> Path:
    """The path of something that is to be written locally. A URL would otherwise become a folder such as ./gs:/."""
    if found := re.match(r"([a-z][a-z0-9+.-]+):/(/?)", os.fspath(name)):
        problem = "must be a local path" if found[2] else "has lost one of its two slashes, as a URL does in a Path"
        raise InputError(f"{key}: {found[0]}... {problem}.")
    return Path(name).expanduser()


def cache_place(kind: str, url: str) -> PurePosixPath:
    """The place in the cache that stands for a URL. It ends with the URL's last name, in a folder of its own."""
    url = url.rstrip("/")
    name = re.sub(r"^\.+", "_", url.rpartition("/")[2])
    return PurePosixPath(kind, hashlib.sha256(url.encode()).hexdigest()[:16], name)


def in_threads(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map`, for work that waits for a disk or a network. After an error, nothing further is begun."""
    with ThreadPoolExecutor(THREADS, "files") as pool:
        return list(pool.map(function, items))


class Store:
    """The objects under a URL, by their names below it. `key` is the setting that errors blame."""

    def __init__(self, key: str, url: str) -> None:
        import fsspec  # here, since it is slow to load

        scheme = url.partition(":")[0]
        if SECRET_IN_URL.search(url):
            raise InputError(f"{key}: a {scheme}:// URL cannot hold credentials. Put them in the environment.")
        if scheme.lower() in ("http", "https", "file", "local"):
            raise InputError(f"{key}: {scheme}:// is not an object store. Use a path, or gs://, s3:// or az://.")
        try:
            self._kind = fsspec.get_filesystem_class(scheme)
        except ImportError as error:
            advice = f"Run: pip install 'jaxrl[{EXTRAS[scheme]}]'" if scheme in EXTRAS else f"{error}."
            raise InputError(f"{key}: the library for {scheme}:// is not installed. {advice}") from error
        except ValueError:
            raise InputError(f"{key}: {scheme}:// is not a known kind of store. Use gs://, s3:// or az://.") from None
        self.key, self.url = key, url.rstrip("/")
        self._root: str = self._kind._strip_protocol(url).rstrip("/")
        if not self._root:
            raise InputError(f"{key}: {url} names no bucket.")

    @property
    def is_bucket(self) -> bool:
        return "/" not in self._root

    @property
    def file_system(self) -> Any:
        """fsspec keeps one for each process. It remembers no listing, since other hosts write too."""
        return self._kind(**self._kind._get_kwargs_from_urls(self.url), use_listings_cache=False)

    def objects(self, folder: str = "") -> dict[str, Object]:
        """Every object under `folder`, at any depth. A URL that names one object has it under the name ""."""
        found: dict[str, Any] = {}
        with suppress(FileNotFoundError):
            found = self._request("list", folder, _find)
        return {
            path.removeprefix(self._root).lstrip("/"): Object(info["size"], _version(info))
            for path, info in sorted(found.items())
            if info["type"] == "file" and not path.endswith("/")  # a console marks a folder with an empty object
        }

    def read(self, name: str) -> bytes | None:
        """An object's content, or None if there is none of that name."""
        with suppress(FileNotFoundError):
            return self._request("read", name, lambda fs, path: fs.cat_file(path))
        return None

    def download(self, name: str, file: Path) -> None:
        """The file gets its name once it is whole."""
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_name(f".{file.name}.partial")
        try:
            self._require("download", name, lambda fs, path: fs.get_file(path, str(partial)))
            flush_to_disk(partial)
            partial.replace(file)
        finally:
            partial.unlink(missing_ok=True)

    def write(self, name: str, content: bytes) -> None:
        self._require("write", name, lambda fs, path: fs.pipe_file(path, content))

    def upload(self, file: Path, name: str) -> None:
        self._require("write", name, lambda fs, path: fs.put_file(str(file), path))

    def copy(self, name: str, other: "Store", new_name: str) -> None:
        """Copies within the store, so that the content does not pass through this host."""
        self._require("copy", name, lambda fs, path: _copy(fs, path, other._path(new_name)))

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._request("delete", name, lambda fs, path: fs.rm_file(path))

    def begin(self, folder: str, but: Collection[str] = ()) -> None:
        """Marks a folder as incomplete, and empties it. Its JSON files go first, since loaders take it by those."""
        self.write(mark := str(PurePosixPath(folder, INCOMPLETE)), b"")
        names = self.objects(folder).keys() - {mark, *but}
        for is_json in (True, False):
            in_threads(self.delete, [name for name in names if name.endswith(".json") == is_json])

    def finish(self, folder: str) -> None:
        self.delete(str(PurePosixPath(folder, INCOMPLETE)))

    def remove(self, folder: str, but: Collection[str] = ()) -> None:
        self.begin(folder, but)
        self.finish(folder)

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _require(self, verb: str, name: str, request: Callable[[Any, str], object]) -> None:
        try:
            self._request(verb, name, request)
        except FileNotFoundError as error:
            raise self._failure(verb, name, "it or its bucket does not exist") from error

    def _request(self, verb: str, name: str, request: Callable[[Any, str], R]) -> R:
        """Makes a request, and again after a fault that may pass."""
        pauses = iter(RETRY_SECONDS)
        while True:
            try:
                return request(self.file_system, self._path(name))
            except FileNotFoundError:
                raise
            except Exception as error:  # each library has errors of its own
                if isinstance(error, PermissionError | ValueError) or (pause := next(pauses, None)) is None:
                    cause = str(error).strip().partition("\n")[0] or type(error).__name__
                    raise self._failure(verb, name, SECRET_IN_ERROR.sub(rf"\1{HIDDEN}", cause)) from None
            time.sleep(pause)

    def _failure(self, verb: str, name: str, cause: str) -> StoreError:
        return StoreError(f"{self.key}: cannot {verb} {self.url}{'/' * bool(name)}{name} ({cause}).")


def fetch(key: str, url: str, is_wanted: Callable[[str], bool] = lambda name: True) -> Path:
    """A local copy of the object or folder at `url`. Only what is new or has changed is downloaded.

    `is_wanted` picks among a folder's objects by their names below it. The copy has no file that the store has since
    changed or lost, wanted or not.
    """
    if not (objects := (store := Store(key, url)).objects()):
        raise InputError(f"{key}: there is nothing at {store.url}.")
    if INCOMPLETE in objects:
        raise InputError(f"{key}: {store.url} is incomplete. A job is writing it, or was killed while it did.")
    return keep_copy("downloads", store, objects, (name for name in objects if not name or is_wanted(name)))


def keep_copy(kind: str, store: Store, objects: dict[str, Object], wanted: Iterable[str]) -> Path:
    """Brings the cache's copy of a store's `objects` up to date, with at least the `wanted` ones."""
    copy = Path(HostPath(cache_place(kind, store.url)))
    with as_input_error(f"{store.key}: cannot keep a copy of {store.url} in {copy.parent}", OSError):
        copy.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(copy.parent / ".lock"):  # the ranks of a host share the copy
            _update_copy(store, objects, copy, wanted)
    return copy


def _update_copy(store: Store, objects: dict[str, Object], copy: Path, wanted: Iterable[str]) -> None:
    """Removes each file of `copy` that is not as in `objects`, and downloads the `wanted` ones that it then lacks."""
    record, known = copy.parent / ".versions.json", {}
    with suppress(InputError):
        known = read_json_object(record)
    for file in filter(Path.is_file, [copy, *copy.rglob("*")]):
        name = "" if file == copy else file.relative_to(copy).as_posix()
        if name not in objects or objects[name] != (file.stat().st_size, known.get(name)):
            file.unlink()
    for folder in sorted(filter(Path.is_dir, [copy, *copy.rglob("*")]), reverse=True):
        with suppress(OSError):  # unless it is empty
            folder.rmdir()
    # A file appears only when it is whole, so after a kill the record still holds for those that are there.
    write_json(record, {name: found.version for name, found in objects.items()})
    missing = [name for name in wanted if not (copy / name).exists()]
    if outside := [name for name in missing if ".." in PurePosixPath(name).parts]:
        raise InputError(f"{store.key}: {store.url} holds an object named {outside[0]}, which no folder can.")
    in_threads(lambda name: store.download(name, copy / name), missing)


def _find(fs: Any, path: str) -> dict[str, Any]:
    found = fs.find(path, detail=True)
    return found if isinstance(found, dict) else {name: fs.info(name) for name in found}  # adlfs, for a single object


def _copy(fs: Any, path: str, target: str) -> None:
    fs.cp_file(path, target)
    size, deadline = fs.size(path), time.monotonic() + COPY_SECONDS
    while fs.size(target) != size:  # Azure copies in the background, and the object is empty until it has
        if time.monotonic() > deadline:
            raise ValueError("the copy was never finished")
        time.sleep(1)


def _version(info: dict[str, Any]) -> str:
    return next((str(info[key]) for key in VERSION_KEYS if info.get(key)), "")
