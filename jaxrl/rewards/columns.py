"""Finds a row's value by the name of its column, or by a path into one, such as `reward_model.ground_truth`."""

from collections.abc import Collection
from typing import Any

from jaxrl.data.examples import Example


def column_of(path: str, columns: Collection[str]) -> str:
    """The column in which a path starts. A column's own name may have a dot."""
    return path if path in columns else path.partition(".")[0]


def cell(example: Example, path: str) -> Any:
    """The value at the path, or None where the row has none."""
    value: Any = example.columns
    for key in [path] if path in value else path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value
