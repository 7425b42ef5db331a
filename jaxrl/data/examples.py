"""From rows to tokenised examples. A row that cannot be one is named and counted, never cut or guessed at."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from converters.errors import InputError
from jaxrl.config import DataConfig
from jaxrl.data.dialogue import Dialogue
from jaxrl.data.encoding import PolicyEncoder, Text
from jaxrl.data.layouts import read_dialogue
from jaxrl.data.messages import Message
from jaxrl.data.pictures import IMAGE_COLUMNS, PictureFinder
from jaxrl.data.scored_text import ScoreEncoder
from jaxrl.data.sources import Row, read_rows
from jaxrl.engine import Ints, Scene, common_prefix

Item = TypeVar("Item")

MAX_BAD_SHARE = 0.25
AUTO_TOKENS = {"max_prompt_tokens": 512, "max_tokens": 2048}  # beside the pictures'


@dataclass(frozen=True)
class Example:
    row: Row
    dialogue: Dialogue
    ids: Ints  # the prompt, or all that the answers share and the loss does not read
    answers: tuple[Text, ...] = ()  # what follows `ids`
    scene: Scene = Scene()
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
        return len(self.ids) + max((len(answer.ids) for answer in self.answers), default=0)

    @property
    def largest_tile(self) -> tuple[int, int]:
        return max((grid for picture in self.scene.pictures for grid in picture.grids), key=math.prod, default=(0, 0))


Encode = Callable[[Row, Dialogue], Example]


@dataclass(frozen=True)
class Dataset:
    examples: list[Example]
    bad_rows: list[Row]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for example in self.examples:
            # Pictures go by their content, so that they may move.
            columns = {name: value for name, value in example.columns.items() if name not in IMAGE_COLUMNS}
            digest.update(example.ids.tobytes() + json.dumps(columns, sort_keys=True, default=repr).encode())
            digest.update("".join(image.digest for image in example.dialogue.images).encode())
            digest.update(b"".join(array.tobytes() for answer in example.answers for array in answer))
        return digest.hexdigest()

    def longest(self, count: int) -> list[Example]:
        """A batch of the longest rows, and the one with the largest picture."""
        examples = self.examples
        places = sorted(range(len(examples)), key=lambda place: -examples[place].tokens)[:count]
        widest = max(range(len(examples)), key=lambda place: math.prod(examples[place].largest_tile))
        if examples[widest].scene.pictures and widest not in places and count > 1:
            places[-1] = widest
        return [replace(examples[place], place=place) for place in (places * count)[:count]]

    def split(self, held_out: int) -> tuple["Dataset", "Dataset"]:
        """By a hash of the prompt: jobs on the same file hold out the same rows, and no prompt is on both sides."""
        keys = [hashlib.sha256(_question(example.dialogue).encode()).digest() for example in self.examples]
        held = set(sorted(keys)[:held_out])
        train, rest = (
            [x for key, x in zip(keys, self.examples, strict=True) if (key in held) == side] for side in (0, 1)
        )
        if not train:
            raise InputError(f"data.eval_size: holding out {held_out} of {len(keys)} rows leaves none to train on.")
        return Dataset(train, self.bad_rows), Dataset(rest, [])


def read_dataset(key: str, files: Sequence[Path], config: DataConfig, encode: Encode, sees: bool = False) -> Dataset:
    return Dataset(*read_usable(key, files, config, encode, sees))


def read_usable(
    key: str, files: Sequence[Path], config: DataConfig, encode: Callable[[Row, Dialogue], Item], sees: bool
) -> tuple[list[Item], list[Row]]:
    """What `encode` makes of each row, and the bad rows. `sees` is whether the model takes pictures."""
    usable, bad = [], []
    for row, dialogue in _dialogues(files, PictureFinder(sees, config.image_dir)):
        try:
            if not dialogue:
                raise InputError(row.problem)
            usable.append(encode(row, dialogue))
        except InputError as error:
            if config.on_bad_row == "error":
                raise InputError(f"{row}: {error}. Mend the row, or set data.on_bad_row=skip.") from None
            bad.append(replace(row, content=None, problem=str(error)))

    total = len(bad) + len(usable)
    if not total:
        raise InputError(f"{key}: there are no rows in {', '.join(map(str, files))}.")
    if len(bad) > MAX_BAD_SHARE * total:
        first = "".join(f"\n  {row}: {row.problem}" for row in bad[:3])
        raise InputError(
            f"{key}: {len(bad)} of {total} rows are bad; at most {MAX_BAD_SHARE:.0%} may be skipped.{first}"
        )
    return usable, bad


def as_prompt(config: DataConfig, encoder: PolicyEncoder, row: Row, dialogue: Dialogue) -> Example:
    """To sample from. The row's own answer is left aside."""
    if dialogue.is_raw and not dialogue.prompt[0]["content"]:
        raise InputError("it is plain text, with no prompt")
    ids = encoder.prompt(dialogue)
    if not len(ids):
        raise InputError("its prompt has no tokens")
    scene = encoder.scene(dialogue)
    _require_within(len(ids), scene, config, "max_prompt_tokens")
    return Example(row, dialogue, ids, scene=scene)


def as_demonstration(config: DataConfig, encoder: PolicyEncoder, row: Row, dialogue: Dialogue) -> Example:
    """Of a pair, the chosen answer."""
    answer = dialogue.answers[0] if dialogue.answers else []
    taught = [*dialogue.prompt, *answer] if dialogue.teaches_history and not answer else answer
    if not any(turn["content"].strip() or "tool_calls" in turn for turn in taught if turn["role"] == "assistant"):
        raise InputError("it has no answer to learn: no `completion`, `output` or turn of the assistant with text")
    if row.content.get("label") is False:
        raise InputError("it has no answer to learn: its `label` marks this one as bad")
    text = encoder.answer(dialogue, answer, dialogue.teaches_history)
    return _answered(config, row, dialogue, [text], encoder.scene(dialogue))


def as_pair(config: DataConfig, encoder: PolicyEncoder | ScoreEncoder, row: Row, dialogue: Dialogue) -> Example:
    if len(dialogue.answers) != 2:
        raise InputError("it has no `chosen` and `rejected` answers")
    chosen, rejected = (encoder.answer(dialogue, answer) for answer in dialogue.answers)
    if np.array_equal(chosen.ids, rejected.ids):
        raise InputError("its chosen and rejected answers are the same")
    return _answered(config, row, dialogue, [chosen, rejected], encoder.scene(dialogue))


def _dialogues(files: Sequence[Path], finder: PictureFinder) -> Iterator[tuple[Row, Dialogue | None]]:
    """A row with no dialogue says why. Every picture is decoded here once, so that none can fail at step 500."""
    rows = (row for file in files for row in read_rows(file))
    if not finder.sees:
        yield from map(partial(_dialogue, finder), rows)
        return
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 16))
    try:
        yield from pool.map(partial(_dialogue, finder), rows)
    finally:
        pool.shutdown(cancel_futures=True)


def _dialogue(finder: PictureFinder, row: Row) -> tuple[Row, Dialogue | None]:
    try:
        return row, None if row.problem else finder.add_pictures(row, read_dialogue(row.content))
    except InputError as error:
        return replace(row, problem=str(error)), None


def _question(dialogue: Dialogue) -> str:
    """Plain text has no prompt, and goes by all of itself."""
    text = json.dumps(dialogue.prompt if dialogue.prompt[-1]["content"] else [dialogue.prompt, dialogue.answers])
    return text + "".join(image.digest for image in dialogue.images)


def _answered(config: DataConfig, row: Row, dialogue: Dialogue, texts: Sequence[Text], scene: Scene) -> Example:
    _require_within(max(len(text.ids) for text in texts), scene, config, "max_tokens")
    start = min(common_prefix(texts[0].ids, texts[-1].ids), *(int(text.wanted.argmax()) for text in texts))
    if not start:
        raise InputError("it has no prompt: its answers do not follow any token that they share")
    if config.max_prompt_tokens != "auto":
        _require_within(start, scene, config, "max_prompt_tokens")
    answers = tuple(Text(text.ids[start:], text.wanted[start:]) for text in texts)
    return Example(row, dialogue, texts[0].ids[:start], answers, scene._replace(prefix=min(scene.prefix, start)))


def _require_within(tokens: int, scene: Scene, config: DataConfig, key: str) -> None:
    seen, limit = sum(picture.tokens for picture in scene.pictures), getattr(config, key)
    limit = AUTO_TOKENS[key] + seen if limit == "auto" else limit
    if tokens > limit:
        hint = f". Its pictures take {seen}, which data.max_image_pixels can lower" if seen else ""
        raise InputError(f"{tokens} tokens is above data.{key} ({limit}){hint}")
