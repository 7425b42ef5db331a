"""From rows to tokenised examples. A row that cannot be one is named and counted, never cut or guessed at."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from jaxrl.config.data import AUTO_TOKENS, DataConfig
from jaxrl.data.chat.encoding import PolicyEncoder, Renderer
from jaxrl.data.chat.messages import COMPLETION, LABEL, MOST_MESSAGES, PROMPT, REJECTED, Dialogue, Message
from jaxrl.data.chat.score_encoding import ScoreEncoder
from jaxrl.data.chat.weights import is_desirable, require_good, require_unweighted
from jaxrl.data.sources.row import Row
from jaxrl.engine.arrays import Ints
from jaxrl.engine.pools import image_pool
from jaxrl.engine.sequences import PromptImages, TokenSequence, common_prefix
from jaxrl.errors import InputError
from jaxrl.formats.stores import StoreError

MANY_TURNS = 16
MOST_CHARACTERS_PER_TOKEN = 200  # past this, a row is refused before it is tokenised


@dataclass(frozen=True)
class Example:
    """A usable row with its tokens."""

    row: Row
    dialogue: Dialogue
    ids: Ints  # the prompt, or all that its sequences share and the loss does not read
    sequences: tuple[TokenSequence, ...] = ()  # where the row gives its own completions: one, or chosen and rejected
    prompt_images: PromptImages = PromptImages()
    place: int = 0  # in the training data, once a step has drawn it

    @property
    def prompt(self) -> str | list[Message]:
        """The prompt as rewards and logs get it: messages if the row's `prompt` is, and otherwise the last turn."""
        turns, given = self.dialogue.prompt, self.row.content.get("prompt")
        if not isinstance(given, list):
            return turns[-1]["content"]
        # Calls stay as the row has them, with their arguments as JSON text if they are so there.
        typed = [turn["tool_calls"] for turn in given if isinstance(turn, dict) and turn.get("tool_calls")]
        if len(typed) != sum("tool_calls" in turn for turn in turns):
            return turns
        return [turn | {"tool_calls": typed.pop(0)} if "tool_calls" in turn else turn for turn in turns]

    @property
    def columns(self) -> dict[str, Any]:
        """The rest of the row, for reward functions."""
        return {name: value for name, value in self.row.content.items() if name != "prompt"}

    @property
    def tokens(self) -> int:
        """The length of its longest sequence, or else of its prompt."""
        return max((len(sequence.ids) for sequence in self.sequences), default=len(self.ids))

    @property
    def largest_tile(self) -> tuple[int, int]:
        return max((grid for image in self.prompt_images.images for grid in image.grids), key=math.prod, default=(0, 0))


def as_prompt(
    config: DataConfig, encoder: PolicyEncoder, row: Row, dialogue: Dialogue, may_be_empty: bool = False
) -> Example:
    """Reads a row as a prompt to sample from, and leaves its own completion aside."""
    dialogue = encoder.fitted(dialogue)
    if dialogue.is_raw and not dialogue.prompt[0]["content"] and not may_be_empty:
        raise InputError("it is plain text, with no prompt")
    _require_short(dialogue, (), config, "max_prompt_tokens")
    ids = encoder.prompt_ids(dialogue)
    if not len(ids) and not may_be_empty:
        raise InputError("its prompt has no tokens")
    prompt_images = encoder.prompt_images(dialogue)
    _require_within(len(ids), prompt_images, config, "max_prompt_tokens")
    return Example(row, dialogue, ids, prompt_images=prompt_images)


def as_demonstration(config: DataConfig, encoder: PolicyEncoder, row: Row, dialogue: Dialogue) -> Example:
    """Reads a row as a sequence to learn. Of a pair, that is the chosen one."""
    dialogue = encoder.fitted(dialogue)
    completion = dialogue.completions[0] if dialogue.completions else []
    taught = [*dialogue.prompt, *completion] if dialogue.teaches_history and not completion else completion
    if not any(turn["content"].strip() or "tool_calls" in turn for turn in taught if turn["role"] == "assistant"):
        why = dialogue.why_no_completion or "no `completion`, `output` or turn of the assistant with text"
        raise InputError(f"it has no completion to learn: {why}")
    require_good(row)
    require_unweighted(row)
    _require_short(dialogue, [completion], config, "max_tokens")
    _require_few_tokens(encoder, dialogue, [completion], config)
    sequence = encoder.sequence(dialogue, completion, dialogue.teaches_history)
    return _with_sequences(config, row, dialogue, [sequence], encoder.prompt_images(dialogue))


def as_pair(config: DataConfig, encoder: PolicyEncoder | ScoreEncoder, row: Row, dialogue: Dialogue) -> Example:
    if len(dialogue.completions) != 2:
        raise InputError("it has no `chosen` and `rejected` completions")
    require_unweighted(row)
    example = _with_completions(config, encoder, row, dialogue)
    if np.array_equal(example.sequences[0].ids, example.sequences[1].ids):
        raise InputError("its chosen and rejected completions are the same")
    return example


def as_labelled(config: DataConfig, encoder: PolicyEncoder, row: Row, dialogue: Dialogue) -> Example:
    """Reads a row as a completion that is desirable or not. A pair is one of each."""
    if len(dialogue.completions) == 2:
        return as_pair(config, encoder, row, replace(dialogue, labels=(True, False)))
    if not dialogue.completions:
        why = dialogue.why_no_completion or "no `completion`, `output` or last turn of the assistant"
        raise InputError(f"it has no completion to judge: {why}")
    require_unweighted(row)
    return _with_completions(config, encoder, row, replace(dialogue, labels=(is_desirable(row),)))


# For each kind of row that an algorithm takes: how it is read, and the parts of its dialogue that this uses.
READINGS: dict[str, tuple[Callable[..., Example], tuple[str, ...]]] = {
    "prompts": (as_prompt, (PROMPT,)),
    "demonstrations": (as_demonstration, (PROMPT, COMPLETION)),
    "pairs": (as_pair, (PROMPT, COMPLETION, REJECTED)),
    "labelled": (as_labelled, (PROMPT, COMPLETION, REJECTED, LABEL)),
}


def _with_completions(
    config: DataConfig, encoder: PolicyEncoder | ScoreEncoder, row: Row, dialogue: Dialogue
) -> Example:
    """The example with a sequence for each completion, whose loss mask covers that completion alone."""
    dialogue = encoder.fitted(dialogue)
    _require_short(dialogue, dialogue.completions, config, "max_tokens")
    _require_few_tokens(encoder, dialogue, dialogue.completions, config)
    sequences = [encoder.sequence(dialogue, completion) for completion in dialogue.completions]
    return _with_sequences(config, row, dialogue, sequences, encoder.prompt_images(dialogue))


def _with_sequences(
    config: DataConfig, row: Row, dialogue: Dialogue, sequences: Sequence[TokenSequence], images: PromptImages
) -> Example:
    _require_within(max(len(sequence.ids) for sequence in sequences), images, config, "max_tokens")
    start = min(common_prefix(sequences[0].ids, sequences[-1].ids), *(int(x.loss_mask.argmax()) for x in sequences))
    if not start:
        raise InputError("it has no prompt: its completions do not follow any token that they share")
    if config.max_prompt_tokens != "auto":
        _require_within(start, images, config, "max_prompt_tokens")
    images = images._replace(prefix=min(images.prefix, start))
    with_images = tuple(sequence._replace(prompt_images=images) for sequence in sequences)
    return Example(row, dialogue, sequences[0].ids[:start], with_images, images)


def token_limit(config: DataConfig, key: str, image_tokens: int = 0) -> int:
    """The value of data.max_prompt_tokens or data.max_tokens, with `auto` resolved."""
    limit = getattr(config, key)
    return AUTO_TOKENS[key] + image_tokens if limit == "auto" else limit


def _require_short(dialogue: Dialogue, completions: Sequence[list[Message]], config: DataConfig, key: str) -> None:
    turns = [*dialogue.prompt, *chain(*completions)]
    values = chain((dialogue.tools or "", dialogue.variables or "", dialogue.objects or ""), *map(dict.values, turns))
    limit, characters = token_limit(config, key), sum(len(str(value)) for value in values)
    if len(turns) > min(limit, MOST_MESSAGES):  # each takes a token at least
        raise InputError(f"it has {len(turns):,} messages: more than {MOST_MESSAGES:,}, or than data.{key} ({limit})")
    if characters > MOST_CHARACTERS_PER_TOKEN * limit:
        raise InputError(f"{characters:,} characters is far above data.{key} ({limit})")


def _require_few_tokens(
    encoder: Renderer, dialogue: Dialogue, completions: Sequence[list[Message]], config: DataConfig
) -> None:
    """Measures a long conversation first, since finding its turns takes time that grows with their square."""
    for turns in ([*dialogue.prompt, *completion] for completion in completions):
        if len(turns) > MANY_TURNS and encoder.is_chat(dialogue):
            # Up to its last prompt, which is no longer than the sequence.
            last = max(number for number, turn in enumerate(turns) if turn["role"] == "assistant")
            tokens = len(encoder.chat(dialogue, turns[:last], add_generation_prompt=True))
            _require_within(tokens, encoder.prompt_images(dialogue), config, "max_tokens")


def _require_within(tokens: int, images: PromptImages, config: DataConfig, key: str) -> None:
    if tokens > (limit := token_limit(config, key, images.tokens)):
        hint = f". Its images take {images.tokens}, which data.max_image_pixels can lower" if images.images else ""
        raise InputError(f"{tokens} tokens is above data.{key} ({limit}){hint}")


def prefetch_images(examples: Sequence[Example]) -> list[Example]:
    """Starts to decode the images in the background. The examples that it returns keep their pixels."""
    images = dict.fromkeys(image for example in examples for image in example.prompt_images.images)
    started = {image: replace(image, tiles=image_pool.submit(image.tiles).result) for image in images}

    def with_pixels(example: Example) -> Example:
        prompt = example.prompt_images._replace(images=tuple(map(started.__getitem__, example.prompt_images.images)))
        sequences = tuple(sequence._replace(prompt_images=prompt) for sequence in example.sequences)
        return replace(example, sequences=sequences, prompt_images=prompt)

    return list(map(with_pixels, examples))


def await_images(examples: Sequence[Example]) -> Sequence[Example]:
    for example in examples:
        for image in example.prompt_images.images:
            try:
                image.tiles()
            except StoreError:
                raise
            except InputError as error:
                raise InputError(f"{example.row}: {error}. Restore it, and run the same command again.") from None
    return examples
