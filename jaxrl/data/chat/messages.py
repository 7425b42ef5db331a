"""The dialogue that every row is read into, and its messages.

Messages are read in OpenAI's form or in sharegpt's, and written as chat templates take them.
"""

import json
from dataclasses import dataclass
from typing import Any

from jaxrl.data.images.files import ImageFile
from jaxrl.errors import InputError, as_input_error

Message = dict[str, Any]

# Some templates, Qwen's among them, silently leave out a message of any other role.
ROLES = ("system", "user", "assistant", "tool", "developer", "ipython")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
MARK = "<image>"  # where an image stands in a message's text
IMAGE_PARTS = ("image", "image_url", "input_image")
IMAGE_KEYS = ("image", "image_url", "path", "url")  # where such a part holds its image
IMAGES = "images"  # the key of a message's images while a row is read. None stands for one in the row's column


@dataclass(frozen=True)
class Dialogue:
    """A prompt and its completions, as messages."""

    prompt: list[Message]  # it ends before the assistant's turn
    completions: tuple[list[Message], ...] = ()  # none, one, or the chosen and the rejected
    teaches_history: bool = False  # whether SFT learns the assistant's turns in the prompt too
    is_raw: bool = False  # text with no turns, which takes no template
    tools: list[Any] | None = None
    margin: float | None = None
    enable_thinking: bool | None = None
    images: tuple[ImageFile, ...] = ()  # the prompt has a mark for each

    @property
    def has_tools(self) -> bool:
        turns = (turn for messages in (self.prompt, *self.completions) for turn in messages)
        return bool(self.tools) or any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns)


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
    if role not in (*ROLES, "function_call"):
        raise InputError(f"the role {role!r} is not one of {', '.join(ROLES)}")
    text, images = _read_content(message.get("content", "" if message.get("tool_calls") else None))
    if role == "function_call":
        return assistant("") | {"tool_calls": _calls(text)}
    return message | {"role": role, "content": text} | ({IMAGES: images} if images else {})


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


def _read_content(content: object) -> tuple[str, list[object]]:
    """A message's text, with a mark for each image, and the cells of those images."""
    text, images = "", []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            text += as_text(part, "content")
        elif part.get("type") in IMAGE_PARTS:
            text += MARK
            images.append(next((part[key] for key in IMAGE_KEYS if part.get(key) is not None), None))
        elif part.get("text") is not None:
            text += as_text(part["text"], "content")
        else:
            raise InputError(f"a message has a part of type {part.get('type')!r}, which is neither text nor an image")
    return text, images


def _calls(text: str) -> list[dict[str, Any]]:
    problem = "a function_call turn should be JSON with `name` and `arguments`"
    with as_input_error(problem, ValueError, TypeError, KeyError, RecursionError):
        calls = json.loads(text)
        return [
            {"type": "function", "function": {"name": call["name"], "arguments": call["arguments"]}}
            for call in (calls if isinstance(calls, list) else [calls])
        ]
