"""Messages as chat templates take them, from OpenAI's form or from sharegpt's."""

import json
from typing import Any

from converters.errors import InputError

Message = dict[str, Any]

# Some templates, Qwen's among them, silently leave out a message of any other role.
ROLES = ("system", "user", "assistant", "tool", "developer", "ipython")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def read_messages(value: object, key: str) -> list[Message]:
    if not isinstance(value, list) or not value:
        raise InputError(f"`{key}` should be a list of messages")
    return [_message(turn, key) for turn in value]


def as_text(value: object, key: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"`{key}` should be text")
    try:
        return str(value).encode().decode()
    except UnicodeEncodeError:
        raise InputError("its text holds half of a surrogate pair, probably a cut emoji") from None


def _message(turn: object, key: str) -> Message:
    if isinstance(turn, dict) and "role" not in turn and {"from", "value"} <= turn.keys():
        turn = {"role": turn["from"], "content": turn["value"], "weight": turn.get("weight")}
    if not isinstance(turn, dict) or not isinstance(turn.get("role"), str):
        raise InputError(f"each message in `{key}` should have `role` and `content`, or `from` and `value`")
    message = {name: value for name, value in turn.items() if value is not None}
    role = SHAREGPT_ROLES.get(turn["role"], turn["role"])
    if role == "function_call":
        return assistant("") | {"tool_calls": _calls(_content(message))}
    if role not in ROLES:
        raise InputError(f"the role {role!r} is not one of {', '.join(ROLES)}")
    return message | {"role": role, "content": _content(message)}


def _content(message: Message) -> str:
    content = message.get("content", "" if message.get("tool_calls") else None)
    parts = content if isinstance(content, list) else [content]
    return "".join(as_text(part.get("text") if isinstance(part, dict) else part, "content") for part in parts)


def _calls(text: str) -> list[dict[str, Any]]:
    try:
        calls = json.loads(text)
        return [
            {"type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}
            for call in (calls if isinstance(calls, list) else [calls])
        ]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError("a function_call turn should be JSON with `name` and `arguments`") from None
