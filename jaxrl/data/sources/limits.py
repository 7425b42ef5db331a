"""The limits on what is read. Each is checked before the memory that it guards is taken."""

import gzip
import io
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any, BinaryIO, TextIO

from jaxrl.errors import InputError

MAX_ROW_CHARACTERS = 2**26  # or bytes. There is room for ten photos in base64
MAX_ROW_VALUES = 2**22  # each takes up to 100 bytes once it is parsed
MAX_DEPTH = 64
MAX_REPEATS = 50_000_000  # the rows that sample_rows or interleaving may add to a set
# Data shrinks 3 to 30 times, and more under a long system prompt. One repeated byte shrinks 1,030 times.
MAX_EXPANSION, EXPANSION_WINDOW = 500, 2**24

TOO_LONG = f"over {MAX_ROW_CHARACTERS:,} characters"
TOO_MANY = f"over {MAX_ROW_VALUES:,} values"
TOO_DEEP = f"it is nested over {MAX_DEPTH} levels deep"
SCALARS = frozenset((int, float, bool, type(None)))


def bounded_lines(name: str, text: TextIO) -> Iterator[str]:
    """The lines of a text. One that is too long refuses the file, since its end may be far off."""
    number = 0
    while line := text.readline(MAX_ROW_CHARACTERS):
        number += 1
        if len(line) == MAX_ROW_CHARACTERS:
            raise InputError(f"{name}, line {number} has {TOO_LONG}. Keep images in files, and one row to a line.")
        yield line


def has_too_many_values(text: str, marks: str = ",[{") -> bool:
    """Whether parsing the text could give too many values. Each needs one of the `marks`."""
    return len(text) > MAX_ROW_VALUES and sum(map(text.count, marks)) > MAX_ROW_VALUES


def is_too_deep(value: Any) -> bool:
    """Whether a value that was parsed from text is nested too deeply."""
    level = [value]
    for _ in range(MAX_DEPTH):
        nested = (item.values() if type(item) is dict else item for item in level if type(item) in (dict, list))
        if not (level := [item for items in nested for item in items if type(item) is not str]):
            return False
    return True


def excess_of(value: Any) -> str | None:
    """The limit that a function's row is past, if any.

    Its parts may be shared or hold themselves, so each is visited once in a level, and counted as often as it occurs.
    """
    level, values, characters = {id(value): (value, 1)}, 0, 0
    for _ in range(MAX_DEPTH):
        below: dict[int, tuple[Any, int]] = {}
        for item, times in level.values():
            parts = _parts(item)
            if (values := values + times * len(parts)) > 2 * MAX_ROW_VALUES:  # keys count too
                return f"it has {TOO_MANY}, or holds itself"
            for part in parts:
                if isinstance(part, str | bytes | bytearray):
                    characters += times * len(part)
                elif type(part) not in SCALARS:
                    below[id(part)] = part, times + below.get(id(part), (part, 0))[1]
        if characters > MAX_ROW_CHARACTERS:
            return f"it has {TOO_LONG}"
        if not (level := below):
            return None
    return f"{TOO_DEEP}, or holds itself"


def _parts(item: Any) -> Any:
    if isinstance(item, list | tuple | set | frozenset | deque):
        return item
    if isinstance(item, dict | Mapping):
        return [*item, *item.values()]
    if is_dataclass(item) and not isinstance(item, type):
        return [getattr(item, field.name, None) for field in fields(item)]
    return [vars(item)] if isinstance(item, SimpleNamespace) else ()


def require_ordinary_expansion(name: str, packed: int, unpacked: int, least: int = EXPANSION_WINDOW) -> None:
    if unpacked >= least and unpacked > MAX_EXPANSION * packed:
        problem = f"{name} unpacks to over {MAX_EXPANSION} times its size, as a compression bomb does"
        raise InputError(f"{problem}. If it is sound, give its rows in a file that is not compressed.")


def open_gzip(name: str, packed: BinaryIO) -> BinaryIO:
    """The unpacked file. It is read a window ahead, so that a bomb is refused before any of it is parsed."""
    return io.BufferedReader(_Unpacked(name, packed), EXPANSION_WINDOW)


class _Unpacked(io.RawIOBase):
    def __init__(self, name: str, packed: BinaryIO) -> None:
        self._name, self._packed = name, packed
        # In small reads, so that the place in the packed file shows how much of it has been used.
        sips: Any = SimpleNamespace(read=lambda size: packed.read(min(size, 512)), seek=packed.seek)
        self._file = gzip.GzipFile(fileobj=sips, mode="rb")

    def readinto(self, buffer: Any) -> int:
        start, size = self._packed.tell(), self._file.readinto(buffer)
        require_ordinary_expansion(self._name, self._packed.tell() - start, size)
        return size

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True
