"""A row as its file has it, and the limits on its size."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

MAX_ROW_CHARACTERS = 2**26  # room for a few photos in base64
MAX_DEPTH = 64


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
