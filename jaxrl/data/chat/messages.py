"""The dialogue that every row is read into, with its messages as chat templates take them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxrl.data.images.files import ImageFile

Message = dict[str, Any]

MOST_MESSAGES = 10_000  # in a row, and parts in a message
MARK = "<image>"  # where an image stands in a message's text
IMAGE = {"type": "image"}  # the part that stands for it, where a message has parts
PROMPT, COMPLETION, REJECTED, MARGIN = PARTS = ("prompt", "completion", "rejected", "margin")  # of a dialogue
LABEL = "label"  # a further part, which only KTO reads


@dataclass(frozen=True)
class Dialogue:
    """A prompt and its completions, as messages."""

    prompt: list[Message]  # it ends before the assistant's turn
    completions: tuple[list[Message], ...] = ()  # none, one, or the chosen and the rejected
    teaches_history: bool = False  # whether SFT learns the assistant's turns in the prompt too
    is_raw: bool = False  # text with no turns, which takes no template
    is_rendered: bool = False  # raw text that is in the template's format already
    is_text: bool = False  # whether the row gives its last question as a string, and not as a message
    tools: list[Any] | None = None
    margin: float | None = None
    labels: tuple[bool, ...] = ()  # whether each completion is desirable, where the algorithm reads that
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the chat template
    objects: Mapping[str, Any] = field(default_factory=dict)  # ms-swift's boxes and what they hold
    images: tuple[ImageFile, ...] = ()  # the prompt has a mark for each
    why_no_completion: str = ""  # if the row has a column for one
    parts: Mapping[str, str] = field(default_factory=dict)  # for each column that it is read from, the part it gives
    unread_keys: frozenset[str] = frozenset()  # those in the row's messages that are not in these

    @property
    def has_tools(self) -> bool:
        turns = (turn for messages in (self.prompt, *self.completions) for turn in messages)
        return bool(self.tools) or any(turn["role"] in ("tool", "ipython") or "tool_calls" in turn for turn in turns)


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def as_parts(turns: Sequence[Message], images: int) -> list[Message]:
    """The turns with their content as text and image parts, as a vision model's template takes it.

    The first `images` marks become images. Later ones, and those in an assistant's turn, stay text.
    """
    messages = []
    for turn in turns:
        first, *rest = turn["content"].split(MARK, images if turn["role"] != "assistant" else 0)
        images -= len(rest)
        parts = [{"type": "text", "text": first}]
        for text in rest:
            parts += [IMAGE, {"type": "text", "text": text}]
        messages.append(turn | {"content": [part for part in parts if part.get("text") != ""] or parts})
    return messages


def without_marks(turns: Sequence[Message], images: int) -> list[Message]:
    parted = as_parts(turns, images)
    return [turn | {"content": "".join(part.get("text", "") for part in turn["content"])} for turn in parted]
