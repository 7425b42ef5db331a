"""A row as its file has it, the limits on its size, and a store for many rows."""

import hashlib
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jaxrl.errors import as_input_error

MAX_ROW_CHARACTERS = 2**26  # room for a few photos in base64
MAX_DEPTH = 64
IN_MEMORY = 2**26  # bytes of one spool, above which it moves to a temporary file


@dataclass(frozen=True)
class Row:
    file: str
    number: int  # from 1: the line in JSONL and CSV, and otherwise the item
    content: Any = None
    problem: str | None = None  # why it is a bad row
    declared: dict[str, Any] | None = None  # its columns under the standard names, if its set declares a layout

    def __str__(self) -> str:
        return f"{self.file}, row {self.number}"

    @property
    def fields(self) -> Any:
        """The columns that the row's dialogue is read from. Rewards get its `content`."""
        return self.content if self.declared is None else self.declared


def numbered(file: str, contents: Iterable[Any]) -> Iterator[Row]:
    return (Row(file, number, content) for number, content in enumerate(contents, 1))


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        nested = (item.values() if type(item) is dict else item for item in level if type(item) in (dict, list))
        if not (level := [item for items in nested for item in items if type(item) is not str]):
            return False
    return True


class Spool(Sequence[Row]):
    """A copy of some rows for random access, which later edits to their files cannot change."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends, digest = array("q", [0]), hashlib.sha256()
        for row in rows:
            digest.update(ascii(row.content).encode())
            try:
                packed = pickle.dumps((row.file, row.number, row.content, row.problem))
            except (pickle.PicklingError, TypeError, AttributeError) as error:  # from a function
                packed = pickle.dumps((row.file, row.number, None, f"it holds a value that cannot be stored ({error})"))
            with as_input_error(f"{row.file} cannot be indexed", OSError, advice="Set TMPDIR, or data.streaming=true"):
                self._ends.append(self._ends[-1] + self._file.write(packed))
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        self._file.seek(self._ends[index])
        return Row(*pickle.loads(self._file.read(self._ends[index + 1] - self._ends[index])))
