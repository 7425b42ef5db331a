"""Reads messages as OpenAI, sharegpt, ms-swift, LLaMA-Factory and Anthropic write them."""

import json
import re
from itertools import filterfalse
from typing import Any

from jaxrl.data.chat.messages import MARK, MOST_MESSAGES, Message
from jaxrl.data.chat.thoughts import CLOSE, THOUGHT_KEYS
from jaxrl.data.chat.tools import ARGUMENT_KEYS, other_keys, parsed, read_calls
from jaxrl.data.chat.weights import WEIGHT_KEYS, is_trained
from jaxrl.data.sources.table_rows import MESSAGES, parse_cell
from jaxrl.errors import InputError

ROLES = ("system", "user", "assistant", "tool", "developer", "ipython")
OTHER_NAMES = {"human": "user"} | dict.fromkeys(("gpt", "bot", "model"), "assistant")
OTHER_NAMES |= dict.fromkeys(("observation", "observations", "function", "function_response", "tool_response"), "tool")
CALL_ROLES = ("function_call", "tool_call")  # whose content is the JSON of a call
IMAGE_PARTS = ("image", "image_url", "input_image")
IMAGE_KEYS = ("image", "image_url", "path", "url", "value", "source", "base64")  # where such a part holds its image
RESULT_PARTS = ("text", "input_text", *IMAGE_PARTS, "video", "video_url", "audio", "audio_url")
TEXT_KEYS = ("text", "value", "refusal")
THOUGHT_PARTS, CALL_PARTS = ("reasoning", "thinking"), ("tool_call", "tool_use")
# A message has these two keys only while its row is read.
IMAGES = "images"  # the cells of its images. None stands for one in the row's column
UNREAD = "unread keys of its parts"


def read_messages(value: object, key: str) -> list[Message]:
    value = parse_cell(value)
    if not isinstance(value, list) or not value:
        raise InputError(f"`{key}` should be a list of messages")
    if len(value) > MOST_MESSAGES:
        raise InputError(f"it has {len(value):,} messages, and at most {MOST_MESSAGES:,} are read")
    messages: list[Message] = []
    for turn in (turn for item in value for turn in _as_turns(item, key)):
        message = _message(turn)
        if turn["role"] in CALL_ROLES and messages and messages[-1]["role"] == "assistant":
            message = _joined(messages.pop(), message)
        messages.append(message)
    return messages


def spelt_messages(cell: object) -> object:
    """The messages that a text spells in JSON or in Python, as a table's cell does, or else the cell itself."""
    if not isinstance(cell, str) or not MESSAGES.match(cell):
        return cell
    value, roles = parse_cell(cell), (*ROLES, *OTHER_NAMES, *CALL_ROLES)
    turns = value if isinstance(value, list) else [value]
    return value if all(isinstance(x, dict) and x.get("role", x.get("from")) in roles for x in turns) else cell


def as_text(value: object, key: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"`{key}` should be text")
    try:
        return str(value).encode().decode()
    except UnicodeEncodeError:
        raise InputError("its text holds half of a surrogate pair, probably a cut emoji") from None


def _as_turns(item: object, key: str) -> list[Message]:
    """An item of a conversation as turns with a `role`, and with no null."""
    turn = {name: value for name, value in item.items() if value is not None} if isinstance(item, dict) else {}
    if "role" not in turn and isinstance(item, dict) and "from" in turn and "value" in item:
        turn = {"role": turn.pop("from"), "content": turn.pop("value", None), **turn}
    elif "role" not in turn and {"human", "assistant"} <= turn.keys():  # a round of ms-swift's sharegpt
        return [
            {"role": "user", "content": turn.pop("human")},
            {"role": "assistant", "content": turn.pop("assistant"), **turn},
        ]
    if not isinstance(turn.get("role"), str):
        raise InputError(f"each message in `{key}` should have `role` and `content`, or `from` and `value`")
    parts = turn["content"] if isinstance(turn.get("content"), list) else []
    results, rest = list(filter(_is_result, parts)), list(filterfalse(_is_result, parts))
    if not results:
        return [turn]
    return list(map(_tool_turn, results)) + ([turn | {"content": rest}] if rest else [])


def _is_result(part: object) -> bool:
    """Whether a part is a tool's result, which Anthropic puts in the user's turn."""
    return isinstance(part, dict) and part.get("type") == "tool_result"


def _tool_turn(part: dict[str, Any]) -> Message:
    names = {"tool_use_id": "tool_call_id"}
    kept = {names.get(key, key): value for key, value in part.items() if key != "type" and value is not None}
    return {"role": "tool", "content": ""} | kept


def _message(turn: Message) -> Message:
    role = OTHER_NAMES.get(turn["role"], turn["role"])
    if role in CALL_ROLES:
        thought, calls = _thought_and_calls(turn.get("content"))
        turn, role = turn | {"content": thought, "tool_calls": calls}, "assistant"
    if role not in ROLES:
        raise InputError(f"the role {role!r} is not one of {', '.join(ROLES)}")
    message, content = turn | {"role": role}, turn.get("content")
    if content is None and "refusal" in message:
        content = message.pop("refusal")
    if role in ("tool", "ipython") and _is_data(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    calls = read_calls(message.get("tool_calls")) + read_calls(message.pop("function_call", None))
    message |= {"content": "", "tool_calls": calls}
    if isinstance(content, list) and len(content) > MOST_MESSAGES:
        raise InputError(f"a message has {len(content):,} parts, and at most {MOST_MESSAGES:,} are read")
    for part in content if isinstance(content, list) else [] if content is None and calls else [content]:
        _add_part(message, part)
    _set_aside(message, [key for call in calls for key in other_keys(call)])
    return {key: value for key, value in message.items() if value or key != "tool_calls"}


def _is_data(content: object) -> bool:
    """Whether a tool's result is a JSON value, and not the parts of a message."""
    parts = content if isinstance(content, list) else [content]
    is_parted = all(isinstance(x, dict) and (x.get("type") in RESULT_PARTS or x.keys() == {"text"}) for x in parts)
    return isinstance(content, list | dict | bool) and not (parts and is_parted)


def _add_part(message: Message, part: object) -> None:
    if not isinstance(part, dict):
        message["content"] += as_text(part, "content")
        return
    part = {key: value for key, value in part.items() if value is not None}
    kind = part.pop("type", None)

    def taken(*keys: str) -> Any:
        return next((part.pop(key) for key in keys if key in part), None)

    if kind in IMAGE_PARTS:
        message["content"] += MARK
        message[IMAGES] = [*message.get(IMAGES, ()), taken(*IMAGE_KEYS)]
    elif kind in THOUGHT_PARTS:
        thoughts = message.get(THOUGHT_KEYS[0], ""), taken(kind, *TEXT_KEYS)
        message[THOUGHT_KEYS[0]] = "".join(as_text(thought, kind) for thought in thoughts)
    elif kind in CALL_PARTS:
        call = taken("value") or {"id": taken("id"), "name": taken("name"), "arguments": taken(*ARGUMENT_KEYS)}
        message["tool_calls"] += read_calls(call)
    elif "text" in part or (kind in (None, "text", "refusal") and part.keys() & TEXT_KEYS):
        message["content"] += as_text(taken(*TEXT_KEYS), "content")
    else:
        keys = "".join(f", with `{key}`" for key in list(part)[:1])
        raise InputError(f"a message has a part of type {kind!r}{keys}, which is neither text nor an image")
    _set_aside(message, list(part))


def _set_aside(message: Message, keys: list[str]) -> None:
    """Notes the keys of a message's parts and calls that are not read."""
    if weights := [key for key in keys if key in WEIGHT_KEYS]:
        raise InputError(f"a part of a message has `{weights[0]}`, and a turn is learnt whole or not at all")
    if keys:
        message[UNREAD] = [*message.get(UNREAD, ()), *keys]


def _thought_and_calls(content: object) -> tuple[str, object]:
    """The content of a turn that is only calls. LLaMA-Factory lets a thought lead, and each call stand in tags."""
    if not isinstance(content, str):
        return "", content
    thought, close, rest = content.partition(CLOSE) if content.lstrip().startswith("<") else ("", "", content)
    thought, rest = (thought + close + "\n\n", rest) if close else ("", content)
    tagged = re.findall(r"<tool_call>(.*?)</tool_call>", rest, re.DOTALL) if rest.lstrip().startswith("<") else []
    calls = [call for text in tagged or [rest] for call in read_calls(parsed(text, "a function_call turn"))]
    if not calls:
        raise InputError("a function_call turn should be JSON with `name` and `arguments`")
    return thought, calls


def _joined(first: Message, second: Message) -> Message:
    """One turn from two: ms-swift gives a turn's text and each of its calls a message of its own."""
    if is_trained(first) != is_trained(second):
        keys = " and ".join(f"`{key}`" for key in WEIGHT_KEYS if key in first | second)
        raise InputError(f"a turn's text and its tool calls differ in {keys}, and a turn is learnt whole or not at all")
    calls = [*first.get("tool_calls", ()), *second["tool_calls"]]
    return second | first | {"content": first["content"] + second["content"], "tool_calls": calls}
