"""Undoes what Arrow's types do to rows, so that they give the dialogue that they would give as JSON.

Arrow has one type for a column. So each object gets the other rows' keys as null, and 5 becomes 5.0 beside a 2.5.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import date
from typing import Any

import pyarrow
import pyarrow.compute
from pyarrow import types

from jaxrl.data.sources.json_rows import DECODER
from jaxrl.data.sources.limits import has_too_many_values, is_too_deep
from jaxrl.errors import warn_once

Keys = tuple[str, ...]  # the way to a value in a row, on which lists take no step
TOOL_COLUMNS = ("tools", "functions")


class ArrowValues:
    """Restores the rows of one table. `read` gives batches with the columns that it is asked for."""

    def __init__(
        self, name: str, schema: Any, read: Callable[[list[str]], Iterable[Any]], is_json_parsed: bool = False
    ) -> None:
        self._name, self._is_json_parsed = name, is_json_parsed
        self._types = {field.name: field.type for field in schema if _may_differ(field.type)}
        self._widened = _fractional(schema, read)

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        tools = [self._column(row, key, {}) for key in TOOL_COLUMNS if key in row]
        parameters = dict(_parameters(tools))
        return {key: self._column(row, key, parameters) for key in row}

    def _column(self, row: dict[str, Any], key: str, parameters: dict[str, Any]) -> Any:
        return self._value(row[key], self._types[key], (key,), parameters) if key in self._types else row[key]

    def _value(self, value: Any, kind: Any, keys: Keys, parameters: dict[str, Any], called: Any = None) -> Any:
        if isinstance(kind, pyarrow.JsonType):
            return value if self._is_json_parsed else _parsed(value)
        if isinstance(value, float):
            return int(value) if value.is_integer() and abs(value) < 2**53 and keys in self._widened else value
        if isinstance(value, date):  # Arrow's JSON reader takes a text that looks like one for a timestamp
            if "arguments" in keys or "content" in keys:
                warn_once(f"{self._name} stores times in messages as timestamps, which are read as ISO text.")
            return value.isoformat().removesuffix("T00:00:00")
        if types.is_map(kind) and isinstance(value, list):
            return {key: self._value(item, kind.item_type, keys, parameters) for key, item in value}
        if _is_list(kind) and isinstance(value, list):
            return [self._value(item, kind.value_type, keys, parameters) for item in value]
        if not (types.is_struct(kind) and isinstance(value, dict)):
            return value
        restored, schema = {}, parameters.get(name) if isinstance(name := value.get("name"), str) else None
        for field in kind:
            if (item := value.get(field.name)) is not None:
                restored[field.name] = self._value(item, field.type, (*keys, field.name), parameters, schema)
            elif _is_written(field, keys, called, value):
                restored[field.name] = None
            elif keys[0] in TOOL_COLUMNS or "arguments" in keys:
                warn_once(
                    f"{self._name} stores tools in Arrow's structs, which keep one order of keys for all rows, and "
                    "cannot tell a null from a missing key. Nulls are read as missing. JSON text would keep both."
                )
        return restored


def leaves(array: Any, keys: Keys) -> Iterator[tuple[Keys, Any]]:
    """The flat arrays that hold all the values of an array."""
    if isinstance(array, pyarrow.ExtensionArray):
        yield from leaves(array.storage, keys)
    elif types.is_map(array.type):
        start, end = (array.offsets[place].as_py() for place in (0, -1))
        yield from leaves(array.keys[start:end], keys)
        yield from leaves(array.items[start:end], keys)
    elif _is_list(array.type):
        yield from leaves(array.flatten(), keys)
    elif types.is_struct(array.type) and array.type.num_fields:
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from leaves(child, (*keys, field.name))
    else:
        yield keys, array


def _is_written(field: Any, keys: Keys, called: Any, siblings: dict[str, Any]) -> bool:
    """Whether a null was written in this row. A key that is null in all rows was written in some."""
    is_always_null = types.is_null(field.type)
    if keys[-1] != "arguments":
        return is_always_null
    if not isinstance(called, dict):
        return is_always_null and sum(item is None for item in siblings.values()) == 1
    names = called.get("properties" if is_always_null else "required")
    return isinstance(names, dict | list) and field.name in names


def _parameters(columns: list[Any]) -> Iterator[tuple[str, Any]]:
    """The name of each of a row's tools, and the schema of its parameters."""
    for tools in map(_parsed, columns):
        for tool in map(_parsed, tools if isinstance(tools, list) else ()):
            function = tool.get("function", tool) if isinstance(tool, dict) else None
            if isinstance(function, dict) and isinstance(function.get("name"), str):
                yield function["name"], _parsed(function.get("parameters"))


def _parsed(value: Any) -> Any:
    if isinstance(value, str) and not has_too_many_values(value):
        with suppress(ValueError, RecursionError):
            return value if is_too_deep(parsed := DECODER.decode(value)) else parsed
    return value


def _fractional(schema: Any, read: Callable[[list[str]], Iterable[Any]]) -> set[Keys]:
    """The fields that hold a fraction, which makes floats of their integers. In any other, 5.0 was written so."""
    floats = {keys for field in schema if _may_differ(field.type) for keys in _floats(field.type, (field.name,))}
    found, has_batches = set[Keys](), False
    for batch in read(sorted({keys[0] for keys in floats})) if floats else ():
        has_batches = True
        for name in {keys[0] for keys in floats - found}:
            for keys, values in leaves(batch[name], (name,)):
                if keys in floats and types.is_float64(values.type):
                    is_fraction = pyarrow.compute.greater(values, pyarrow.compute.floor(values))
                    found |= {keys} if pyarrow.compute.any(is_fraction).as_py() else set()
        if found == floats:
            break
    return found if has_batches else floats  # a hub's stream cannot be read ahead


def _floats(kind: Any, keys: Keys) -> Iterator[Keys]:
    if types.is_float64(kind):
        yield keys
    elif types.is_struct(kind):
        for field in kind:
            yield from _floats(field.type, (*keys, field.name))
    elif types.is_map(kind) or _is_list(kind):
        yield from _floats(kind.item_type if types.is_map(kind) else kind.value_type, keys)


def _may_differ(kind: Any) -> bool:
    """Whether a column can hold anything to restore. A bare list of numbers is no part of a dialogue."""
    if _is_list(kind):
        return not types.is_floating(kind.value_type) and _may_differ(kind.value_type)
    return types.is_nested(kind) or types.is_float64(kind) or isinstance(kind, pyarrow.JsonType)


def _is_list(kind: Any) -> bool:
    return types.is_nested(kind) and hasattr(kind, "value_type") and not types.is_map(kind)
