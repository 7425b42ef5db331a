"""A row as its file has it."""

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
    declared: dict[str, Any] | None = None  # its columns under our names, where its layout was declared

    def __str__(self) -> str:
        return f"{self.file}, row {self.number}"

    @property
    def fields(self) -> Any:
        """What its dialogue is read from. Rewards get its `content`."""
        return self.content if self.declared is None else self.declared


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        within = (each.values() if type(each) is dict else each for each in level if type(each) in (dict, list))
        if not (level := [item for items in within for item in items if type(item) is not str]):
            return False
    return True
