"""Reads messages in OpenAI's form or in sharegpt's, and writes them as chat templates take them."""

import json
from typing import Any

from jaxrl.errors import InputError

Message = dict[str, Any]

# Some templates, Qwen's among them, silently leave out a message of any other role.
ROLES = ("system", "user", "assistant", "tool", "developer", "ipython")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
MARK = "<image>"  # where an image stands in a message's text
IMAGE_PARTS = ("image", "image_url", "input_image")
IMAGES = "images"  # the key of a message's images while a row is read. None stands for one in the row's column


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
    held = [_cell(part) for part in _parts(message) if _is_image_part(part)]
    return message | {"role": role, "content": _content(message)} | ({IMAGES: held} if held else {})


def as_parts(turns: list[Message], images: int) -> list[Message]:
    """The turns with their content as text and image parts, as a vision model's template takes it.

    The first `images` marks become images. Later ones, and those in an assistant's turn, stay text.
    """
    messages = []
    for turn in turns:
        first, *rest = turn["content"].split(MARK, images if turn["role"] != "assistant" else 0)
        images -= len(rest)
        parts = [{"type": "text", "text": first}]
        for text in rest:
            parts += [{"type": "image"}, {"type": "text", "text": text}]
        messages.append(turn | {"content": [part for part in parts if part.get("text") != ""] or parts})
    return messages


def without_marks(turns: list[Message], images: int) -> list[Message]:
    parted = as_parts(turns, images)
    return [turn | {"content": "".join(part.get("text", "") for part in turn["content"])} for turn in parted]


def _parts(message: Message) -> list[Any]:
    content = message.get("content", "" if message.get("tool_calls") else None)
    return content if isinstance(content, list) else [content]


def _is_image_part(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") in IMAGE_PARTS


def _cell(part: dict[str, Any]) -> object:
    return next((part[key] for key in ("image", "image_url", "path", "url") if part.get(key) is not None), None)


def _content(message: Message) -> str:
    return "".join(map(_text_of, _parts(message)))


def _text_of(part: object) -> str:
    if _is_image_part(part):
        return MARK
    if isinstance(part, dict) and part.get("text") is None:
        raise InputError(f"a message has a part of type {part.get('type')!r}, which is neither text nor an image")
    return as_text(part["text"] if isinstance(part, dict) else part, "content")


def _calls(text: str) -> list[dict[str, Any]]:
    try:
        calls = json.loads(text)
        return [
            {"type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}
            for call in (calls if isinstance(calls, list) else [calls])
        ]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError("a function_call turn should be JSON with `name` and `arguments`") from None
