"""From a row, in any of the layouts that users have, to a prompt and its answers. The row's keys say which it is."""

import json
import math
import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from jaxrl.data.chat.dialogue import Dialogue
from jaxrl.data.chat.image_marks import IMAGE_COLUMNS, column_cells
from jaxrl.data.chat.messages import IMAGES, Message, as_text, assistant, read_messages, user
from jaxrl.errors import InputError

Content = dict[str, Any]

MEDIA_COLUMNS = ("video", "videos", "audio", "audios")
# The key of the prompt in each layout, and the keys that may hold its answer.
LAYOUTS = {
    "prompt": ("completion", "response"),
    "instruction": ("output", "response"),
    "messages": (),
    "conversations": (),
    "question": ("answer", "response"),
    "problem": ("solution", "answer"),
    "query": ("response", "answer"),
    "input": ("output", "response"),
}


def read_dialogue(row: object) -> Dialogue:
    if not isinstance(row, dict):
        raise InputError('a row should be an object such as {"prompt": "Hello"}')
    for column in MEDIA_COLUMNS:
        if row.get(column):
            raise InputError(f"it has `{column}`, and only text and images can be read")
    # A table that joins several sets fills the others' columns with null, and pandas with NaN.
    content = {key: x for key, x in row.items() if x is not None and not (isinstance(x, float) and math.isnan(x))}
    key = next((key for key in LAYOUTS if key in content), None)
    if "chosen" in content or "rejected" in content:
        dialogue = _pair(content, key)
    elif key:
        dialogue = _single(content, key)
    elif "text" in content:
        dialogue = Dialogue([user("")], ([assistant(as_text(content["text"], "text"))],), is_raw=True)
    else:
        found = ", ".join(content) or "none"
        raise InputError(f"it has none of the keys {', '.join(LAYOUTS)}, text or chosen (found: {found})")
    if not dialogue.is_raw:
        prompt = _with_system(dialogue.prompt, content)
        _check(prompt, key or "chosen", has_images=bool(column_cells(content)))
        dialogue = replace(dialogue, prompt=prompt)
    return replace(dialogue, tools=_tools(content), enable_thinking=_thinking(content))


def with_completion(row: Content, dialogue: Dialogue, text: str) -> Content:
    """The row with `text` as its answer, in the layout that is looked for first. A pair gives way to it."""
    is_text = len(dialogue.prompt) == 1 and not isinstance(row.get("prompt"), list)
    own: Content = {"prompt": dialogue.prompt[0]["content"] if is_text else dialogue.prompt, "completion": text}
    own |= {"images": [image.as_cell() for image in dialogue.images]} if dialogue.images else {}
    return own | {key: x for key, x in row.items() if key not in (*own, *IMAGE_COLUMNS, "chosen", "rejected")}


def _single(content: Content, key: str) -> Dialogue:
    answer_key = next((name for name in LAYOUTS[key] if name in content), None)
    if key == "prompt" and not answer_key and "messages" in content:
        key = "messages"  # as in UltraChat, whose `prompt` repeats the first turn
    prompt = _prompt(content, key)
    if not LAYOUTS[key]:
        ends = [index for index, turn in enumerate(prompt) if turn["role"] == "assistant"]
        if not ends or ends[-1] < len(prompt) - 1:
            return Dialogue(prompt, teaches_history=True)
        return Dialogue(prompt[:-1], (prompt[-1:],), teaches_history=True)
    if not answer_key:
        return Dialogue(prompt)
    value = content[answer_key]
    if isinstance(value, list) and len(value) == 2 and all(isinstance(each, str) for each in value):
        answers = tuple([assistant(as_text(each, answer_key))] for each in value)  # LLaMA-Factory up to 0.7.1
        return Dialogue(prompt, answers if key == "instruction" else ())
    try:
        return Dialogue(prompt, (_answer(value, answer_key),), teaches_history=key == "instruction")
    except InputError:
        return Dialogue(prompt)  # it may be any value that a reward function checks answers against


def _pair(content: Content, key: str | None) -> Dialogue:
    for side in ("chosen", "rejected"):
        if side not in content:
            raise InputError(f"it is half of a pair, with no `{side}`")
    margin = _margin(content["margin"]) if "margin" in content else None
    if not key and isinstance(content["chosen"], str):
        return replace(_split_texts(*(as_text(content[side], side) for side in ("chosen", "rejected"))), margin=margin)

    chosen, rejected = (_turns(content[side], side) for side in ("chosen", "rejected"))
    if key and chosen[0]["role"] == "assistant":
        return Dialogue(
            _prompt(content, key), (_answer(chosen, "chosen"), _answer(rejected, "rejected")), margin=margin
        )
    # Each side is the whole conversation. A `prompt` beside them, as in UltraFeedback, only repeats it.
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if chosen[shared].get(IMAGES) != rejected[shared].get(IMAGES):
        raise InputError("its two sides have different images. A pair shares its prompt, and the images in that")
    answers = (_answer(chosen[shared:], "chosen"), _answer(rejected[shared:], "rejected"))
    return Dialogue(chosen[:shared], answers, margin=margin)


def _margin(value: object) -> float:
    with suppress(ValueError):
        if math.isfinite(margin := float(as_text(value, "margin"))):
            return margin
    raise InputError("`margin` should be a number")


def _split_texts(chosen: str, rejected: str) -> Dialogue:
    """The prompt is what they share, up to the last whole word."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071  (these are not paths)
    end = max((index for index, character in enumerate(shared) if character.isspace()), default=0)
    if not end:
        raise InputError("it has no `prompt`, and its two texts do not start with one")
    return Dialogue([user(shared[:end])], ([assistant(chosen[end:])], [assistant(rejected[end:])]), is_raw=True)


def _prompt(content: Content, key: str) -> list[Message]:
    if key != "instruction":
        value = content[key]
        return read_messages(value, key) if isinstance(value, list) or not LAYOUTS[key] else [user(as_text(value, key))]
    history = content.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError("`history` should be a list of [user, assistant] pairs")
    turns = [
        turn(as_text(text, "history")) for pair in history for turn, text in zip((user, assistant), pair, strict=True)
    ]
    parts = [as_text(content.get(name, ""), name) for name in ("instruction", "input")]
    return [*turns, user("\n".join(filter(None, parts)))]


def _turns(value: object, key: str) -> list[Message]:
    if isinstance(value, list | dict):
        return read_messages(value if isinstance(value, list) else [value], key)
    return [assistant(as_text(value, key))]


def _answer(value: object, key: str) -> list[Message]:
    turns = _turns(value, key)
    if turns[0]["role"] != "assistant" or turns[-1]["role"] != "assistant":
        raise InputError(f"after the prompt, `{key}` should start and end with the assistant's turn")
    return turns


def _with_system(prompt: list[Message], content: Content) -> list[Message]:
    """A system turn wins over the column, and an empty column leaves the template's default."""
    system = as_text(content.get("system", ""), "system")
    has_own = any(turn["role"] == "system" for turn in prompt[:1])
    return [{"role": "system", "content": system}, *prompt] if system and not has_own else prompt


def _check(prompt: list[Message], key: str, has_images: bool) -> None:
    asked = [turn for turn in prompt if turn["role"] == "user"] or prompt
    if not any(turn["content"].strip() or has_images for turn in asked if turn["role"] != "assistant"):
        raise InputError(f"the prompt in `{key}` is empty")
    if prompt[-1]["role"] == "assistant":
        raise InputError(f"the prompt in `{key}` ends with the assistant's turn, so there is nothing to answer")


def _tools(content: Content) -> list[Any] | None:
    tools = content.get("tools") or []
    try:
        tools = json.loads(tools) if isinstance(tools, str) else tools
    except (ValueError, RecursionError):
        raise InputError("`tools` is not valid JSON") from None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError("`tools` should be a list of objects")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def _thinking(content: Content) -> bool | None:
    """From TRL's column."""
    given = content.get("chat_template_kwargs") or {}
    if isinstance(given, dict) and all(
        x is None or (key == "enable_thinking" and type(x) is bool) for key, x in given.items()
    ):
        return given.get("enable_thinking")
    raise InputError("`chat_template_kwargs` may hold only `enable_thinking`, as true or false")
