"""A row as its file has it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Row:
    file: str
    number: int  # from 1: the line in JSONL, CSV and a sheet, and otherwise the item
    content: Any = None
    problem: str | None = None  # why it is a bad row
    declared: dict[str, Any] | None = None  # its columns under the standard names, where `content` does not have them
    origins: dict[str, str] = field(default_factory=dict)  # its set's own names for those

    def __str__(self) -> str:
        return f"{self.file}, row {self.number}"

    @property
    def fields(self) -> Any:
        """The columns that the row's dialogue is read from. Rewards get its `content`."""
        return self.content if self.declared is None else self.declared


# By a file's name, what undoes the changes that its format made to a row's content. Readers fill it in.
Restorers = dict[str, Callable[[Any], Any]]


def numbered(file: str, contents: Iterable[Any]) -> Iterator[Row]:
    return (Row(file, number, content) for number, content in enumerate(contents, 1))
