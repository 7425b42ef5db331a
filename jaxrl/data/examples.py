"""From rows to tokenised examples. A row that cannot be one is named and counted, never cut or guessed at."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrl.config.data import DataConfig
from jaxrl.data.chat.dialogue import Dialogue
from jaxrl.data.chat.encoding import PolicyEncoder, Text
from jaxrl.data.chat.messages import Message
from jaxrl.data.chat.score_encoding import ScoreEncoder
from jaxrl.data.sources.row import Row
from jaxrl.engine.arrays import Ints
from jaxrl.engine.sequences import PromptImages, common_prefix
from jaxrl.errors import InputError

AUTO_TOKENS = {"max_prompt_tokens": 512, "max_tokens": 2048}  # beside the images'
# Past these, a row is refused before it is tokenised.
MOST_CHARACTERS_PER_TOKEN, MOST_TURNS = 200, 1000


@dataclass(frozen=True)
class Example:
    row: Row
    dialogue: Dialogue
    ids: Ints  # the prompt, or all that the answers share and the loss does not read
    completions: tuple[Text, ...] = ()  # what follows `ids`
    prompt_images: PromptImages = PromptImages()
    place: int = 0  # in the training data, once a step has drawn it

    @property
    def prompt(self) -> str | list[Message]:
        """For reward functions and logs: messages where the row's own `prompt` is, and otherwise the last turn."""
        turns = self.dialogue.prompt
        return turns if isinstance(self.row.content.get("prompt"), list) else turns[-1]["content"]

    @property
    def columns(self) -> dict[str, Any]:
        """The rest of the row, for reward functions."""
        return {name: value for name, value in self.row.content.items() if name != "prompt"}

    @property
    def tokens(self) -> int:
        return len(self.ids) + max((len(answer.ids) for answer in self.completions), default=0)

    @property
    def largest_tile(self) -> tuple[int, int]:
        return max((grid for image in self.prompt_images.images for grid in image.grids), key=math.prod, default=(0, 0))


Encode = Callable[[Row, Dialogue], Example]


def as_prompt(config: DataConfig, encoder: PolicyEncoder, row: Row, dialogue: Dialogue) -> Example:
    """To sample from. The row's own answer is left aside."""
    if dialogue.is_raw and not dialogue.prompt[0]["content"]:
        raise InputError("it is plain text, with no prompt")
    _require_short(dialogue.prompt, config, "max_prompt_tokens")
    ids = encoder.prompt_ids(dialogue)
    if not len(ids):
        raise InputError("its prompt has no tokens")
    prompt_images = encoder.prompt_images(dialogue)
    _require_within(len(ids), prompt_images, config, "max_prompt_tokens")
    return Example(row, dialogue, ids, prompt_images=prompt_images)


def as_demonstration(config: DataConfig, encoder: PolicyEncoder, row: Row, dialogue: Dialogue) -> Example:
    """Of a pair, the chosen answer."""
    answer = dialogue.completions[0] if dialogue.completions else []
    taught = [*dialogue.prompt, *answer] if dialogue.teaches_history and not answer else answer
    if not any(turn["content"].strip() or "tool_calls" in turn for turn in taught if turn["role"] == "assistant"):
        raise InputError("it has no answer to learn: no `completion`, `output` or turn of the assistant with text")
    if row.fields.get("label") is False:
        raise InputError("it has no answer to learn: its `label` marks this one as bad")
    _require_short([*dialogue.prompt, *answer], config, "max_tokens")
    if len(dialogue.prompt) > 16:  # finding each turn's tokens takes time that grows with the square of their number
        _require_within(len(encoder.prompt_ids(dialogue)), encoder.prompt_images(dialogue), config, "max_tokens")
    text = encoder.sequence(dialogue, answer, dialogue.teaches_history)
    return _answered(config, row, dialogue, [text], encoder.prompt_images(dialogue))


def as_pair(config: DataConfig, encoder: PolicyEncoder | ScoreEncoder, row: Row, dialogue: Dialogue) -> Example:
    if len(dialogue.completions) != 2:
        raise InputError("it has no `chosen` and `rejected` answers")
    _require_short([*dialogue.prompt, *dialogue.completions[0], *dialogue.completions[1]], config, "max_tokens")
    chosen, rejected = (encoder.sequence(dialogue, answer) for answer in dialogue.completions)
    if np.array_equal(chosen.ids, rejected.ids):
        raise InputError("its chosen and rejected answers are the same")
    return _answered(config, row, dialogue, [chosen, rejected], encoder.prompt_images(dialogue))


def _answered(
    config: DataConfig, row: Row, dialogue: Dialogue, texts: Sequence[Text], prompt_images: PromptImages
) -> Example:
    _require_within(max(len(text.ids) for text in texts), prompt_images, config, "max_tokens")
    start = min(common_prefix(texts[0].ids, texts[-1].ids), *(int(text.loss_mask.argmax()) for text in texts))
    if not start:
        raise InputError("it has no prompt: its answers do not follow any token that they share")
    if config.max_prompt_tokens != "auto":
        _require_within(start, prompt_images, config, "max_prompt_tokens")
    answers = tuple(Text(text.ids[start:], text.loss_mask[start:]) for text in texts)
    return Example(
        row, dialogue, texts[0].ids[:start], answers, prompt_images._replace(prefix=min(prompt_images.prefix, start))
    )


def _require_short(turns: list[Message], config: DataConfig, key: str) -> None:
    limit, characters = getattr(config, key), sum(len(turn["content"]) for turn in turns)
    limit = AUTO_TOKENS[key] if limit == "auto" else limit
    if len(turns) > MOST_TURNS:
        raise InputError(f"it has {len(turns):,} messages, and at most {MOST_TURNS:,} are read")
    if characters > MOST_CHARACTERS_PER_TOKEN * limit:
        raise InputError(f"{characters:,} characters is far above data.{key} ({limit})")


def _require_within(tokens: int, prompt_images: PromptImages, config: DataConfig, key: str) -> None:
    seen, limit = sum(image.tokens for image in prompt_images.images), getattr(config, key)
    limit = AUTO_TOKENS[key] + seen if limit == "auto" else limit
    if tokens > limit:
        hint = f". Its images take {seen}, which data.max_image_pixels can lower" if seen else ""
        raise InputError(f"{tokens} tokens is above data.{key} ({limit}){hint}")
