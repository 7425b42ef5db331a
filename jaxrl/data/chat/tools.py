"""Tools and tool calls, in the form that transformers gives a chat template: objects, and never JSON text."""

import json
from typing import Any

from jaxrl.data.sources.limits import TOO_DEEP, TOO_MANY, has_too_many_values, is_too_deep
from jaxrl.errors import InputError, as_input_error

Call = dict[str, Any]
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")  # OpenAI's, Llama 3's, LangChain's and Anthropic's
SCHEMA_KEYS = ("parameters", "input_schema")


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
    """The tools of a row. Each may be OpenAI's object, or only its function."""
    what = f"each of `{column}`"
    return [_with_function(tool, SCHEMA_KEYS, what) for tool in _listed(cell, f"`{column}`")] or None


def read_calls(value: object) -> list[Call]:
    """The calls of one turn. Each may be OpenAI's object, or only a `name` with its `arguments`."""
    calls = [_with_function(call, ARGUMENT_KEYS, "a tool call") for call in _listed(value, "a tool call")]
    for call in calls:
        if "arguments" not in call["function"] and (others := other_keys(call)):
            raise InputError(f"a tool call has `{others[0]}`, and no `arguments`")
        if not isinstance(call["function"].setdefault("arguments", {}), dict):
            raise InputError("`arguments` in a tool call should be an object")
    return calls


def other_keys(call: Call) -> list[str]:
    """The keys of a call that say nothing of what is called, and how."""
    known = ("id", "index", "type", "function", "name", "arguments")
    return [key for key, value in (call | call["function"]).items() if key not in known and value is not None]


def _listed(value: Any, what: str) -> list[Any]:
    if not (value := parsed(value, what)):
        return []
    return [parsed(item, what) for item in (value if isinstance(value, list) else [value])]


def _with_function(item: object, keys: tuple[str, ...], what: str) -> dict[str, Any]:
    """A tool or a call as an object with a `function`, in which any of `keys` is parsed and named as the first."""
    if not isinstance(item, dict):
        raise InputError(f"{what} should be an object")
    if item.get("function") is None:
        function = {key: value for key, value in item.items() if key not in ("id", "type", "function")}
        item = {key: item[key] for key in item.keys() & {"id"}} | {"type": "function", "function": function}
    function = parsed(item["function"], what)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"{what} should have a `name`")
    if keys[0] in item and keys[0] not in function:  # beside the function, and not in it
        function, item = function | {keys[0]: item[keys[0]]}, {key: item[key] for key in item if key != keys[0]}
    given = next((key for key in keys if function.get(key) is not None), keys[0])
    value = parsed(function.get(given), f"`{given}` in {what}")
    renamed = {keys[0] if key == given else key: value if key == given else part for key, part in function.items()}
    function = {key: part for key, part in renamed.items() if key != keys[0] or part is not None}
    with as_input_error(f"{what} holds a value that JSON has no form for", TypeError, ValueError):
        json.dumps(function)  # transformers would write the name of its type
    return item | {"function": function}
