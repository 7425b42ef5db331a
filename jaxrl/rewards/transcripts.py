"""An episode for a reward that reads plain text. No text within a message can pass for another turn."""

import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby

from jaxrl.data.chat.messages import Message
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.data.chat.wrapping import any_of
from jaxrl.errors import warn_once
from jaxrl.rewards.base import Completion


def plain_transcript(messages: Sequence[Message]) -> str:
    """Each text, call and result is indented under a heading, so only a heading can start a line."""
    sections = (section for message in messages for section in _sections(message))
    return "\n".join(f"{heading}:\n{textwrap.indent(text.strip(), '  ')}" for heading, text in sections)


def decoded_episode(tokenizer: Tokenizer, ids: Sequence[int], controls: bool) -> str:
    """The text of the ids. Whoever encodes it again finds a control token only where the ids have one."""
    added = tokenizer.inner.added_tokens_decoder
    runs = [(is_added, tokenizer.decode(list(run), controls)) for is_added, run in groupby(ids, added.__contains__)]
    safe = [text if is_added else without_controls(tokenizer, text) for is_added, text in runs]
    # Some tokenizers decode a run on its own with other spaces at its ends.
    return tokenizer.decode(ids, controls) if safe == [text for _, text in runs] else "".join(safe)


def without_controls(tokenizer: Tokenizer, text: str) -> str:
    """The text with a space after the first character of anything that spells one of the tokenizer's added tokens."""
    return re.sub(f"(?={any_of(list(tokenizer.added))})(.)", r"\1 ", text, flags=re.DOTALL)


def warn_of_unseen_images(name: str, completions: Sequence[Completion]) -> None:
    if any(completion.images for completion in completions):
        warn_once(f"the reward {name} does not see the images that tools and environments return.")


def _sections(message: Message) -> Iterator[tuple[str, str]]:
    calls = message.get("tool_calls", ())
    if message["content"].strip() or not calls:
        yield "tool result" if message["role"] == "tool" else message["role"], message["content"]
    for call in calls:
        yield "assistant's tool call", json.dumps(call["function"], ensure_ascii=False)
