"""Tools and tool calls, in the form that transformers gives a chat template: objects, and never JSON text."""

import json
from typing import Any

from jaxrl.data.sources.limits import TOO_DEEP, TOO_MANY, has_too_many_values, is_too_deep
from jaxrl.errors import InputError, as_input_error

Call = dict[str, Any]


def parsed(value: Any, what: str) -> Any:
    """What a JSON text spells, or else the value itself. Some exporters encode it twice."""
    for _ in range(2):
        if not isinstance(value, str):
            break
        if has_too_many_values(value):
            raise InputError(f"{what} has {TOO_MANY}")
        with as_input_error(f"{what} is not valid JSON", ValueError, RecursionError):
            value = json.loads(value.strip() or "null", strict=False)
        if is_too_deep(value):
            raise InputError(f"{what}: {TOO_DEEP}")
    return value


def read_tools(cell: object, column: str) -> list[dict[str, Any]] | None:
    tools = [parsed(tool, f"`{column}`") for tool in _listed(parsed(cell, f"`{column}`"))]
    return [_with_function(tool, "parameters", f"each of `{column}`") for tool in tools] or None


def read_calls(value: object) -> list[Call]:
    """The calls of one turn. Each may be OpenAI's object, or only a `name` with its `arguments`."""
    calls = [parsed(call, "a tool call") for call in _listed(parsed(value, "a tool call"))]
    return [_with_function(call, "arguments", "a tool call", default={}) for call in calls]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _with_function(item: object, key: str, what: str, default: object = None) -> dict[str, Any]:
    """A tool or a call as an object with a `function`, whose `key` is an object too."""
    if not isinstance(item, dict):
        raise InputError(f"{what} should be an object")
    if item.get("function") is None:
        outer = {name: item[name] for name in ("id",) if name in item}
        inner = {name: value for name, value in item.items() if name not in ("id", "function")}
        item = outer | {
            "type": "function",
            "function": {k: v for k, v in inner.items() if (k, v) != ("type", "function")},
        }
    function = parsed(item["function"], what)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"{what} should have a `name`")
    if default is not None and key not in function and "parameters" in function:  # as Llama 3 writes a call
        function = {key if name == "parameters" else name: value for name, value in function.items()}
    value = parsed(function.get(key), f"`{key}` in {what}")
    value = default if value is None else value
    if default is not None and not isinstance(value, dict):
        raise InputError(f"`{key}` in {what} should be an object")
    return item | {"function": function if value is None else function | {key: value}}
