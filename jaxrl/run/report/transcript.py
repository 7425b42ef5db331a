"""An episode's messages as the report shows them. Long texts and long episodes lose their middle."""

import json
from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

from jaxrl.data.chat.messages import MARK, Message
from jaxrl.data.chat.thoughts import answer_of, from_channels, thought_of
from jaxrl.formats.files import Record
from jaxrl.run.folder import THUMBNAILS
from jaxrl.run.logs import shortened, shortened_message

UNFOLDED = 3  # messages at either end
MOST_FOLDED = 24  # messages between them
MOST_CALLS = 8  # of a turn
MOST_IMAGES = 8  # of a transcript


class Turn(NamedTuple):
    heading: str
    text: str
    is_by_model: bool = False
    is_error: bool = False
    thought: str = ""
    calls: tuple[str, ...] = ()
    images: tuple[str, ...] = ()  # the paths of thumbnails. One is empty where the page has no room, or there is none
    reward: float | None = None


class Folded(NamedTuple):
    start: list[Turn]
    middle: list[Turn]
    left_out: int
    end: list[Turn]

    @classmethod
    def of(cls, turns: list[Turn]) -> "Folded":
        if len(turns) <= 2 * UNFOLDED + 1:
            return cls(turns, [], 0, [])
        middle = turns[UNFOLDED:-UNFOLDED]
        return cls(turns[:UNFOLDED], middle[:MOST_FOLDED], len(middle[MOST_FOLDED:]), turns[-UNFOLDED:])


class Transcript:
    """The `prompt` and the `replies` of an episode, which is a `sample`'s own or the best or the worst within it."""

    def __init__(self, sample: Record, episode: Record) -> None:
        messages = episode["messages"]
        by_model = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        start = _prompt_length(sample)
        numbers = {place: number for number, place in enumerate((x for x in by_model if x >= start), 1)}
        images = chain(_thumbnails(sample, episode, start)[:MOST_IMAGES], repeat(""))
        turns = [
            _model_turn(x, numbers.get(place)) if x["role"] == "assistant" else _reply(x, images, place >= start)
            for place, x in enumerate(messages)
        ]
        self.prompt, self.replies = Folded.of(turns[:start]), Folded.of(turns[start:])


def _thumbnails(sample: Record, episode: Record, start: int) -> list[str]:
    """One for each mark. A best or worst episode with none of its own may share those of the sample's prompt."""
    if isinstance(names := episode.get(THUMBNAILS), list):
        return list(map(str, names))
    ours, theirs = (list(map(shortened_message, x.get("messages", [])[:start])) for x in (episode, sample))
    count = sum(message["content"].count(MARK) for message in ours if message["role"] != "assistant")
    return sample.get(THUMBNAILS, [])[:count] if ours == theirs else []


def _prompt_length(sample: Record) -> int:
    """The messages in the prompt of each episode of the sample's group. Some may be the assistant's."""
    by_model = [place for place, message in enumerate(sample.get("messages", ())) if message["role"] == "assistant"]
    return next(iter(by_model[-int(sample.get("turns") or 0) :]), 0)


def _model_turn(message: Message, number: int | None) -> Turn:
    """`number` counts the episode's turns, and is None for one in the prompt."""
    message, calls = from_channels(message), message.get("tool_calls", [])
    more = [f"and {len(calls) - MOST_CALLS} more calls"] if calls[MOST_CALLS:] else []
    return Turn(
        f"turn {number}" if number else "assistant",
        shortened(answer_of(message).strip()),
        is_by_model=True,
        thought=shortened(thought_of(message)),
        calls=(*(shortened(_call(call.get("function"))) for call in calls[:MOST_CALLS]), *more),
        reward=message.get("reward"),
    )


def _reply(message: Message, images: Iterator[str], is_after_prompt: bool) -> Turn:
    heading, is_error, text = message["role"], bool(message.get("error")), message["content"]
    if heading == "tool":
        heading = ("error" if is_error else "result") + (f" of {name}" if (name := message.get("name")) else "")
    elif is_after_prompt:
        heading = "observation"
    shown = tuple(islice(images, text.count(MARK)))[:MOST_IMAGES]
    return Turn(shortened(heading), shortened(text.replace(MARK, "").strip()), is_error=is_error, images=shown)


def _call(function: Any) -> str:
    match function:
        case {"name": name, "arguments": dict(arguments)}:
            listed = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())
            return f"{name}({', '.join(listed)})"
    return json.dumps(function, ensure_ascii=False)
