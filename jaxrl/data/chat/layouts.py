"""Reads a row as a prompt, its images and its completions. The row's keys say which layout it has."""

import math
import os
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

from jaxrl.data.chat.grounding import PLACEHOLDER
from jaxrl.data.chat.message_formats import IMAGES, UNREAD, as_text, read_messages, spelt_messages
from jaxrl.data.chat.messages import (
    COMPLETION,
    LABEL,
    MARGIN,
    MARK,
    PROMPT,
    REJECTED,
    Dialogue,
    Message,
    assistant,
    user,
)
from jaxrl.data.chat.tools import parsed, read_tools
from jaxrl.data.chat.weights import VERDICT_COLUMNS, WEIGHT_COLUMNS, is_no, is_yes
from jaxrl.data.sources.columns import LAYOUTS, MEDIA_COLUMNS
from jaxrl.data.sources.table_rows import parse_cell
from jaxrl.errors import InputError

Content = dict[str, Any]
IMAGE_COLUMNS = ("images", "image")
SIDED_COLUMNS = tuple(f"{side}_{column}" for side in ("chosen", "rejected") for column in IMAGE_COLUMNS)
# The columns of a pair: TRL's, OpenAI's, LLaMA-Factory's newer ones, and those of several public sets.
PAIRS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_messages", "rejected_messages"),
    ("chosen_response", "rejected_response"),
)
# Where ms-swift finds a completion, after the columns of the layout itself.
COMPLETION_COLUMNS = (
    "response",
    "answer",
    "output",
    "targets",
    "target",
    "answer_key",
    "answers",
    "solution",
    "completion",
)
MESSAGE_COLUMNS = ("prompt", "completion", "chosen", "rejected", "rejected_response", "rejected_messages")
SCHEMA_KEYS = {"name", "description", "parameters", "strict"}  # of a function, as OpenAI has it


class Cells:
    """A row's cells, and the part of the dialogue that each gave. A column that gave none is named to the user."""

    def __init__(self, row: Content) -> None:
        self.content, self.parts = {key: cell for key, cell in row.items() if not is_absent(cell)}, dict[str, str]()

    def first(self, *columns: str) -> str | None:
        return next((column for column in columns if column in self.content), None)

    def take(self, column: str | None, part: str = PROMPT, default: Any = None) -> Any:
        if column is None or column not in self.content:
            return default
        self.parts[column] = part
        return self.content[column]


def is_absent(cell: object) -> bool:
    """A table that joins several sets fills the others' columns with null, and pandas with NaN."""
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def read_dialogue(row: object, may_be_empty: bool = False) -> Dialogue:
    if not isinstance(row, dict):
        raise InputError('a row should be an object such as {"prompt": "Hello"}')
    for column in MEDIA_COLUMNS:
        if row.get(column) and not is_absent(row[column]):
            raise InputError(f"it has `{column}`, and only text and images can be read")
    cells = Cells(row)
    if isinstance(inner := cells.content.get("input"), dict) and "messages" in inner:  # as in OpenAI's pairs
        cells.take("input")
        cells.content |= Cells(inner).content
    cells.content |= {key: spelt_messages(cells.content[key]) for key in MESSAGE_COLUMNS if key in cells.content}
    key, dialogue = _read_turns(cells)
    if not dialogue.is_raw:
        dialogue = _with_system_column(cells, dialogue)
        _check_prompt(dialogue.prompt, key, may_be_empty or bool(column_cells(cells.content)))
    dialogue = replace(dialogue, tools=_tools(cells), variables=_variables(cells))
    turns = [*dialogue.prompt, *chain(*dialogue.completions)]
    if cells.first("objects") and any(PLACEHOLDER.search(turn["content"]) for turn in turns):
        if not isinstance(objects := parsed(cells.take("objects"), "`objects`"), dict):
            raise InputError("`objects` should be an object with `ref` and `bbox`")
        dialogue = replace(dialogue, objects=objects)
    cells.take(next(filter(cells.content.get, IMAGE_COLUMNS), None))
    for column in (*VERDICT_COLUMNS, *WEIGHT_COLUMNS):
        if is_yes(cells.content.get(column)) and (column != "label" or cells.content[column] is True):
            cells.take(column, COMPLETION)
        elif column in VERDICT_COLUMNS and len(dialogue.completions) == 1:
            cells.take(column, LABEL)
    unread = {key for turn in turns for key in turn.pop(UNREAD, ())}
    unread |= {key for key, cell in cells.content.items() if key not in row and key not in cells.parts and cell != []}
    return replace(dialogue, parts=cells.parts, unread_keys=frozenset(unread))


def with_system(dialogue: Dialogue, system: str | None) -> Dialogue:
    """The dialogue with `system` as its first turn, unless that is empty, or it is raw or has a system turn."""
    if not system or dialogue.is_raw or any(turn["role"] in ("system", "developer") for turn in dialogue.prompt[:1]):
        return dialogue
    return replace(dialogue, prompt=[{"role": "system", "content": system}, *dialogue.prompt])


def with_completion(row: Content, dialogue: Dialogue, text: str) -> Content:
    """The row with `text` as its completion, in the `prompt` and `completion` layout. It replaces a pair."""
    is_text = len(dialogue.prompt) == 1 and not isinstance(row.get("prompt"), list)
    written: Content = {"prompt": dialogue.prompt[0]["content"] if is_text else dialogue.prompt, "completion": text}
    written |= {"images": [image.as_cell() for image in dialogue.images]} if dialogue.images else {}
    replaced = (*written, *IMAGE_COLUMNS, *chain(*PAIRS), *["history"] * ("history" in dialogue.parts))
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
        advice = f"To a vision model each {MARK} marks an image. Where it is text, write it otherwise, as <image >"
        raise InputError(f"its prompt marks {marks} images, and it has {images}. {advice}")
    return turns


def _read_turns(cells: Cells) -> tuple[str, Dialogue]:
    """The column of the prompt, and the row's prompt and completions."""
    # These two names are also used for a conversation's number and the like.
    is_list = {
        key: isinstance(parse_cell(cells.content.get(key)), list) for key in ("conversation", "context_messages")
    }
    key = cells.first(*(key for key in LAYOUTS if is_list.get(key, True)))
    has_completion = key and cells.first(*LAYOUTS[key])
    whole = (pair for pair in PAIRS if all(map(cells.content.get, pair)) and not has_completion)
    if sides := PAIRS[0] if cells.first(*PAIRS[0]) else next(whole, None):
        return key or sides[0], _pair(cells, key, sides)
    if key:
        dialogue = _single(cells, key)
        side = next(filter(cells.content.get, ("rejected_messages", "rejected_response")), None)
        return key, _with_rejected(cells, dialogue, side) if side and dialogue.completions else dialogue
    if cells.first("text"):
        return "text", _plain_text(assistant(as_text(cells.take("text", COMPLETION), "text")))
    found = ", ".join(map(str, cells.content)) or "none"
    raise InputError(f"it has none of the keys {', '.join(LAYOUTS)}, text or chosen (found: {found})")


def _plain_text(turn: Message) -> Dialogue:
    return Dialogue([user("")], ([turn],), is_raw=True)


def _single(cells: Cells, key: str) -> Dialogue:
    completion_key = cells.first(*LAYOUTS[key])
    if key == "prompt" and not completion_key and cells.first("messages"):
        key = "messages"  # as in UltraChat, whose `prompt` repeats the first turn
    dialogue = _prompt(cells, key)
    if not LAYOUTS[key]:
        _take_repeat(cells, turns := dialogue.prompt)
        end = max((number for number, turn in enumerate(turns, 1) if turn["role"] != "assistant"), default=0)
        if end == len(turns):
            return replace(dialogue, teaches_history=True)
        cells.take(key, COMPLETION)
        return _plain_text(turns[0]) if len(turns) == 1 else Dialogue(turns[:end], (turns[end:],), teaches_history=True)
    if not (completion_key := completion_key or cells.first(*COMPLETION_COLUMNS)):
        return dialogue
    value = cells.content[completion_key]
    if isinstance(value, list) and len(value) == 2 and all(isinstance(text, str) for text in value):
        if key != "instruction":
            return dialogue
        texts = cells.take(completion_key, REJECTED)  # a pair of LLaMA-Factory up to 0.7.1
        return replace(dialogue, completions=tuple([assistant(as_text(text, completion_key))] for text in texts))
    try:
        completion = _completion(_turns(value, completion_key), completion_key)
    except InputError as error:  # it may be any value that a reward function compares completions with
        return replace(dialogue, why_no_completion=str(error))
    cells.take(completion_key, COMPLETION)
    has_history = key == "instruction" or "history" in cells.parts
    return replace(dialogue, completions=(completion,), teaches_history=has_history)


def _pair(cells: Cells, key: str | None, sides: tuple[str, str]) -> Dialogue:
    for side in sides:
        if not cells.first(side):
            raise InputError(f"it is half of a pair, with no `{side}`")
    values = cells.take(sides[0], COMPLETION), cells.take(sides[1], REJECTED)
    if not key and isinstance(values[0], str):
        dialogue = _split_texts(*map(as_text, values, sides))
    else:
        chosen, rejected = map(_turns, values, sides)
        if key and chosen[0]["role"] == "assistant":
            completions = _completion(chosen, sides[0]), _completion(rejected, sides[1])
            dialogue = replace(_prompt(cells, key), completions=completions)
        else:
            dialogue = _split_conversations(chosen, rejected, sides)
            _take_repeat(cells, dialogue.prompt)
    return _with_margin(cells, dialogue)


def _with_rejected(cells: Cells, dialogue: Dialogue, side: str) -> Dialogue:
    """ms-swift's pair: a whole other conversation, or a completion in place of all that follows the last question."""
    chosen, rejected = [*dialogue.prompt, *dialogue.completions[0]], _turns(cells.take(side, REJECTED), side)
    if rejected[0]["role"] == "assistant":
        asked = max((number for number, turn in enumerate(chosen) if turn["role"] == "user"), default=0) + 1
        pair = Dialogue(chosen[:asked], (_completion(chosen[asked:], "messages"), _completion(rejected, side)))
    else:
        pair = _split_conversations(chosen, rejected, ("messages", side))
    return _with_margin(cells, replace(dialogue, prompt=pair.prompt, completions=pair.completions))


def _split_conversations(chosen: list[Message], rejected: list[Message], sides: tuple[str, str]) -> Dialogue:
    """Reads a pair of whole conversations. Its prompt is the turns that they share."""
    prompt = []
    while min(len(chosen), len(rejected)) > 1 and chosen[0] == rejected[0]:
        prompt.append(chosen.pop(0))
        rejected.pop(0)
    if chosen[0].get(IMAGES) != rejected[0].get(IMAGES):
        raise InputError("its two sides have different images. A pair shares its prompt, and the images in that")
    return Dialogue(prompt, (_completion(chosen, sides[0]), _completion(rejected, sides[1])))


def _take_repeat(cells: Cells, turns: list[Message]) -> None:
    """Counts a `prompt` beside whole conversations as read, if it only repeats a turn, as UltraFeedback's does."""
    if any(turn["content"] == cells.content.get("prompt") for turn in turns):
        cells.take("prompt")


def _with_margin(cells: Cells, dialogue: Dialogue) -> Dialogue:
    return replace(dialogue, margin=_margin(cells.take("margin", MARGIN))) if cells.first("margin") else dialogue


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


def _prompt(cells: Cells, key: str) -> Dialogue:
    value = cells.take(key)
    if key != "instruction" and (isinstance(value, list) or not LAYOUTS[key]):
        return Dialogue(read_messages(value, key))
    turns, history = [], parse_cell(cells.content.get("history")) or []
    is_paired = isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)
    # Outside alpaca the name may stand for anything, such as a game's moves.
    if is_paired and (key == "instruction" or all(isinstance(text, str) for text in chain(*history))):
        cells.take("history")
        for question, reply in history:
            turns += [user(as_text(question, "history")), assistant(as_text(reply, "history"))]
    elif key == "instruction":
        raise InputError("`history` should be a list of [user, assistant] pairs")
    texts = [as_text(value, key), as_text(cells.take("input", default=""), "input") if key == "instruction" else ""]
    return Dialogue([*turns, user("\n".join(filter(None, texts)))], is_text=True)


def _with_system_column(cells: Cells, dialogue: Dialogue) -> Dialogue:
    """The dialogue with the row's system prompt. One in its messages wins, and the column is then named as unread."""
    column = next(filter(cells.content.get, ("system", "system_prompt")), None)
    if not column:
        return dialogue
    dialogue = with_system(dialogue, system := as_text(cells.content[column], column))
    if any(turn["content"] == system for turn in dialogue.prompt[:1]):
        cells.take(column)
    return dialogue


def _turns(value: object, key: str) -> list[Message]:
    if isinstance(value, list | dict):
        return read_messages(value if isinstance(value, list) else [value], key)
    return [assistant(as_text(value, key))]


def _completion(turns: list[Message], key: str) -> list[Message]:
    if not turns or turns[0]["role"] != "assistant" or turns[-1]["role"] != "assistant":
        raise InputError(f"after the prompt, `{key}` should start and end with the assistant's turn")
    return turns


def _check_prompt(prompt: list[Message], key: str, may_be_empty: bool) -> None:
    asked = [turn for turn in prompt if turn["role"] == "user"] or prompt
    if not any(turn["content"].strip() or may_be_empty for turn in asked if turn["role"] != "assistant"):
        raise InputError(f"the prompt in `{key}` is empty")
    if prompt[-1]["role"] == "assistant":
        raise InputError(f"the prompt in `{key}` ends with the assistant's turn, so there is nothing to answer")


def _tools(cells: Cells) -> list[Any] | None:
    tools = read_tools(cells.take("tools"), "tools")
    if not tools and cells.first("functions"):
        with suppress(InputError):  # OpenAI's older name, which a set about code may use for something else
            functions = read_tools(cells.content["functions"], "functions") or []
            if all(tool["function"].keys() <= SCHEMA_KEYS for tool in functions) and cells.take("functions"):
                tools = functions or None
    if cells.first("rejected_tools") and read_tools(cells.take("rejected_tools", REJECTED), "rejected_tools") != tools:
        raise InputError("its `rejected_tools` differ from its tools, which a pair shares")
    return tools


def _variables(cells: Cells) -> Content:
    """The row's variables for the template: TRL's `chat_template_kwargs`, and verl's `enable_thinking`."""
    given = parsed(cells.take("chat_template_kwargs"), "`chat_template_kwargs`") or {}
    if not isinstance(given, dict):
        raise InputError("`chat_template_kwargs` should be an object")
    variables = {str(name): value for name, value in Cells(given).content.items()}
    thinking = variables.pop("enable_thinking", cells.take("enable_thinking", default=""))
    if is_yes(thinking) or is_no(thinking):
        return variables | {"enable_thinking": is_yes(thinking)}
    if thinking != "":
        raise InputError("`enable_thinking` should be true or false")
    return variables
