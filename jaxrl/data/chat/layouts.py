"""Reads a row as a prompt, its images and its completions. The row's keys say which layout it has."""

import json
import math
import os
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from jaxrl.data.chat.messages import IMAGES, MARK, Dialogue, Message, as_text, assistant, read_messages, user
from jaxrl.data.sources.columns import LAYOUTS, MEDIA_COLUMNS
from jaxrl.errors import InputError, as_input_error

Content = dict[str, Any]
IMAGE_COLUMNS = ("images", "image")
SIDED_COLUMNS = tuple(f"{side}_{column}" for side in ("chosen", "rejected") for column in IMAGE_COLUMNS)


def read_dialogue(row: object) -> Dialogue:
    if not isinstance(row, dict):
        raise InputError('a row should be an object such as {"prompt": "Hello"}')
    for column in MEDIA_COLUMNS:
        if row.get(column):
            raise InputError(f"it has `{column}`, and only text and images can be read")
    # A table that joins several sets fills the others' columns with null, and pandas with NaN.
    content = {key: cell for key, cell in row.items() if cell is not None}
    content = {key: cell for key, cell in content.items() if not (isinstance(cell, float) and math.isnan(cell))}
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
        dialogue = with_system(dialogue, as_text(content.get("system", ""), "system"))
        _check_prompt(dialogue.prompt, key or "chosen", has_images=bool(column_cells(content)))
    return replace(dialogue, tools=_tools(content), enable_thinking=_thinking(content))


def with_system(dialogue: Dialogue, system: str | None) -> Dialogue:
    """The dialogue with `system` as its first turn, unless that is empty, or it is raw or has a system turn."""
    if not system or dialogue.is_raw or any(turn["role"] == "system" for turn in dialogue.prompt[:1]):
        return dialogue
    return replace(dialogue, prompt=[{"role": "system", "content": system}, *dialogue.prompt])


def with_completion(row: Content, dialogue: Dialogue, text: str) -> Content:
    """The row with `text` as its completion, in the `prompt` and `completion` layout. It replaces a pair."""
    is_text = len(dialogue.prompt) == 1 and not isinstance(row.get("prompt"), list)
    written: Content = {"prompt": dialogue.prompt[0]["content"] if is_text else dialogue.prompt, "completion": text}
    written |= {"images": [image.as_cell() for image in dialogue.images]} if dialogue.images else {}
    replaced = (*written, *IMAGE_COLUMNS, "chosen", "rejected")
    return written | {key: cell for key, cell in row.items() if key not in replaced}


def column_cells(content: Content) -> list[Any]:
    """The images in a row's `images` or `image` column. Null, an empty list and empty text all mean none."""
    value: Any = next((content[name] for name in IMAGE_COLUMNS if content.get(name)), [])
    return value if isinstance(value, list) else [value]


def image_cells(content: Content, dialogue: Dialogue) -> list[Any]:
    """The images of a row's prompt: those in its column, or else those in its messages."""
    if any(map(content.get, SIDED_COLUMNS)) or any(IMAGES in turn for turn in chain(*dialogue.completions)):
        raise InputError("a completion has images of its own. Images belong to the prompt, which a pair shares")
    held, listed = [cell for turn in dialogue.prompt for cell in turn.get(IMAGES, ())], column_cells(content)
    if held and len(held) != len(listed) and (listed or None in held):
        raise InputError(f"its messages have {len(held)} images, and its `images` {len(listed)}")
    return listed or held


def marked_prompt(dialogue: Dialogue, images: int) -> list[Message]:
    """The prompt with a mark for each image. If it has none, they start the first user's turn."""
    turns = [{key: value for key, value in turn.items() if key != IMAGES} for turn in dialogue.prompt]
    marks = sum(turn["content"].count(MARK) for turn in turns if turn["role"] != "assistant")
    if images and not marks and any(MARK in turn["content"] for turn in chain(*dialogue.completions)):
        raise InputError(f"its {MARK} marks are in a completion. Images belong to the prompt")
    if not marks:
        first = next((turn for turn in turns if turn["role"] == "user"), turns[0])
        first["content"] = MARK * images + first["content"]
    elif marks != images:
        raise InputError(f"its prompt marks {marks} images, and it has {images}")
    return turns


def _single(content: Content, key: str) -> Dialogue:
    completion_key = next((name for name in LAYOUTS[key] if name in content), None)
    if key == "prompt" and not completion_key and "messages" in content:
        key = "messages"  # as in UltraChat, whose `prompt` repeats the first turn
    prompt = _prompt(content, key)
    if not LAYOUTS[key]:
        if prompt[-1]["role"] != "assistant":
            return Dialogue(prompt, teaches_history=True)
        return Dialogue(prompt[:-1], (prompt[-1:],), teaches_history=True)
    if not completion_key:
        return Dialogue(prompt)
    value = content[completion_key]
    if isinstance(value, list) and len(value) == 2 and all(isinstance(text, str) for text in value):
        completions = tuple([assistant(as_text(text, completion_key))] for text in value)  # LLaMA-Factory up to 0.7.1
        return Dialogue(prompt, completions if key == "instruction" else ())
    try:
        return Dialogue(prompt, (_completion(value, completion_key),), teaches_history=key == "instruction")
    except InputError:
        return Dialogue(prompt)  # it may be any value that a reward function compares completions with


def _pair(content: Content, key: str | None) -> Dialogue:
    for side in ("chosen", "rejected"):
        if side not in content:
            raise InputError(f"it is half of a pair, with no `{side}`")
    margin = _margin(content["margin"]) if "margin" in content else None
    if not key and isinstance(content["chosen"], str):
        return replace(_split_texts(*(as_text(content[side], side) for side in ("chosen", "rejected"))), margin=margin)

    chosen, rejected = (_turns(content[side], side) for side in ("chosen", "rejected"))
    if key and chosen[0]["role"] == "assistant":
        prompt = _prompt(content, key)
    else:
        # Each side is the whole conversation. A `prompt` beside them, as in UltraFeedback, only repeats it.
        prompt = []
        while min(len(chosen), len(rejected)) > 1 and chosen[0] == rejected[0]:
            prompt.append(chosen.pop(0))
            rejected.pop(0)
        if chosen[0].get(IMAGES) != rejected[0].get(IMAGES):
            raise InputError("its two sides have different images. A pair shares its prompt, and the images in that")
    return Dialogue(prompt, (_completion(chosen, "chosen"), _completion(rejected, "rejected")), margin=margin)


def _margin(value: object) -> float:
    with suppress(ValueError):
        if math.isfinite(margin := float(as_text(value, "margin"))):
            return margin
    raise InputError("`margin` should be a number")


def _split_texts(chosen: str, rejected: str) -> Dialogue:
    """Reads a pair of whole texts. Its prompt is the start that they share, up to the last whole word."""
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
    turns = []
    for question, reply in history:
        turns += [user(as_text(question, "history")), assistant(as_text(reply, "history"))]
    parts = [as_text(content.get(name, ""), name) for name in ("instruction", "input")]
    return [*turns, user("\n".join(filter(None, parts)))]


def _turns(value: object, key: str) -> list[Message]:
    if isinstance(value, list | dict):
        return read_messages(value if isinstance(value, list) else [value], key)
    return [assistant(as_text(value, key))]


def _completion(value: object, key: str) -> list[Message]:
    turns = _turns(value, key)
    if turns[0]["role"] != "assistant" or turns[-1]["role"] != "assistant":
        raise InputError(f"after the prompt, `{key}` should start and end with the assistant's turn")
    return turns


def _check_prompt(prompt: list[Message], key: str, has_images: bool) -> None:
    asked = [turn for turn in prompt if turn["role"] == "user"] or prompt
    if not any(turn["content"].strip() or has_images for turn in asked if turn["role"] != "assistant"):
        raise InputError(f"the prompt in `{key}` is empty")
    if prompt[-1]["role"] == "assistant":
        raise InputError(f"the prompt in `{key}` ends with the assistant's turn, so there is nothing to answer")


def _tools(content: Content) -> list[Any] | None:
    tools = content.get("tools") or []
    with as_input_error("`tools` is not valid JSON", ValueError, RecursionError):
        tools = json.loads(tools) if isinstance(tools, str) else tools
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError("`tools` should be a list of objects")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def _thinking(content: Content) -> bool | None:
    """The row's `enable_thinking`, from TRL's column `chat_template_kwargs`."""
    given = content.get("chat_template_kwargs") or {}
    if isinstance(given, dict) and all(
        value is None or (key == "enable_thinking" and type(value) is bool) for key, value in given.items()
    ):
        return given.get("enable_thinking")
    raise InputError("`chat_template_kwargs` may hold only `enable_thinking`, as true or false")
