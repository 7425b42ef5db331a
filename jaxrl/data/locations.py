"""Where data lies: at a `Path`, or at a `StorePath`, which has those of its methods that the readers use."""

import glob
import os
import posixpath
import re
from dataclasses import dataclass, field
from io import BufferedReader
from pathlib import Path
from typing import Literal

from jaxrl.formats.stores import Object, Store, fetch, is_url

WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class StorePath:
    """An object or a folder on an object store. `key` is the setting that errors blame."""

    key: str
    url: str
    listed: Object | None = field(default=None, compare=False)  # its size and version, if a listing gave it

    def __str__(self) -> str:
        return self.url

    def __truediv__(self, other: str) -> "Location":
        if is_url(other) or other.startswith("/"):
            return location_of(self.key, other)
        scheme, _, path = self.url.partition("://")
        return StorePath(self.key, f"{scheme}://{posixpath.normpath(f'{path}/{other}')}")

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    @property
    def parent(self) -> "StorePath":
        return StorePath(self.key, self.url.rpartition("/")[0])

    def absolute(self) -> "StorePath":
        return self

    def objects(self) -> dict[str, "StorePath"]:
        """All that lies under it, by its name below it. An object has itself under the name ""."""
        found = Store(self.key, self.url).objects().items()
        return {name: StorePath(self.key, f"{self.url}/{name}".rstrip("/"), listed) for name, listed in found}

    def version(self) -> str:
        """A text that changes whenever the object does."""
        return str(self.listed or Store(self.key, self.url).objects().get(""))

    def open(self, mode: Literal["rb"]) -> BufferedReader:
        """Opens this host's copy, which is downloaded if it is missing or out of date."""
        return fetch(self.key, self.url).open(mode)

    def read_bytes(self) -> bytes:
        """The content, of which no copy is kept."""
        if (content := Store(self.key, self.url).read("")) is None:
            raise FileNotFoundError("it does not exist")
        return content


Location = Path | StorePath


def location_of(key: str, text: str) -> Location:
    """The place that a setting or a row names. A URL is refused here if it holds credentials."""
    return StorePath(key, Store(key, text).url) if is_url(text) else Path(text)


def is_file(path: Location) -> bool:
    return "" in path.objects() if isinstance(path, StorePath) else os.path.isfile(path)  # noqa: PTH113  (Path's can raise)


def is_folder(path: Location) -> bool:
    return bool(path.objects().keys() - {""}) if isinstance(path, StorePath) else os.path.isdir(path)  # noqa: PTH112


def files_in(folder: Location, pattern: str) -> dict[str, Location]:
    """The files that match, by their names below `folder`, in order. As in a shell, hidden ones are left out."""
    found: dict[str, Location]
    if isinstance(folder, Path):
        names = glob.glob(pattern, root_dir=folder, recursive=True)  # noqa: PTH207  (Path.glob finds hidden files)
        found = {name: folder / name for name in names if not (folder / name).is_dir()}
    else:
        from fsspec.utils import glob_translate  # here, since it is slow to load

        matches = re.compile(glob_translate(pattern)).match
        found = {name: file for name, file in folder.objects().items() if matches(name) and "/." not in f"/{name}"}
    return dict(sorted(found.items(), key=lambda item: item[0].split("/")))


def split_glob(key: str, path: Location) -> tuple[Location, str]:
    """The folder before a path's first wildcard, and the pattern below it, which is empty if it has none."""
    text = str(path)
    if not (wildcard := WILDCARD.search(text)):
        return path, ""
    start = text.rfind("/", 0, wildcard.start()) + 1
    return location_of(key, text[:start]), text[start:]
