"""From rows to tokenised examples. A row that cannot be one is named and counted, never cut or guessed at."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from converters.errors import InputError
from jaxrl.config import DataConfig
from jaxrl.data.encoding import PolicyEncoder, Text
from jaxrl.data.layouts import Dialogue, read_dialogue
from jaxrl.data.messages import Message
from jaxrl.data.sources import Row, read_rows
from jaxrl.engine import Ints, common_prefix

Item = TypeVar("Item")

MAX_BAD_SHARE = 0.25
SAMPLED_PROMPT_TOKENS = 512  # data.max_prompt_tokens on auto


@dataclass(frozen=True)
class Example:
    row: Row
    dialogue: Dialogue
    ids: Ints  # the prompt, or all that the answers share and the loss does not read
    answers: tuple[Text, ...] = ()  # what follows `ids`

    @property
    def prompt(self) -> str | list[Message]:
        """For reward functions and logs: messages where the row's own `prompt` is, and otherwise the last turn."""
        turns = self.dialogue.prompt
        return turns if isinstance(self.row.content.get("prompt"), list) else turns[-1]["content"]

    @property
    def columns(self) -> dict[str, Any]:
        """The rest of the row, for reward functions."""
        return {name: value for name, value in self.row.content.items() if name != "prompt"}


Encode = Callable[[Row, Dialogue], Example]


@dataclass(frozen=True)
class Dataset:
    examples: list[Example]
    bad_rows: list[Row]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for example in self.examples:
            digest.update(example.ids.tobytes() + json.dumps(example.columns, sort_keys=True).encode())
            digest.update(b"".join(array.tobytes() for answer in example.answers for array in answer))
        return digest.hexdigest()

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


def read_dataset(key: str, files: Sequence[Path], config: DataConfig, encode: Encode) -> Dataset:
    return Dataset(*read_usable(key, files, config, encode))


def read_usable(
    key: str, files: Sequence[Path], config: DataConfig, encode: Callable[[Row, Dialogue], Item]
) -> tuple[list[Item], list[Row]]:
    """What `encode` makes of each row, and the bad rows."""
    usable, bad = [], []
    for row in (row for file in files for row in read_rows(file)):
        try:
            if row.problem:
                raise InputError(row.problem)
            usable.append(encode(row, read_dialogue(row.content)))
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
    limit = config.max_prompt_tokens
    _require_within(len(ids), "max_prompt_tokens", SAMPLED_PROMPT_TOKENS if limit == "auto" else limit)
    return Example(row, dialogue, ids)


def as_demonstration(config: DataConfig, encoder: PolicyEncoder, row: Row, dialogue: Dialogue) -> Example:
    """Of a pair, the chosen answer."""
    answer = dialogue.answers[0] if dialogue.answers else []
    taught = [*dialogue.prompt, *answer] if dialogue.teaches_history and not answer else answer
    if not any(turn["content"].strip() or "tool_calls" in turn for turn in taught if turn["role"] == "assistant"):
        raise InputError("it has no answer to learn: no `completion`, `output` or turn of the assistant with text")
    if row.content.get("label") is False:
        raise InputError("it has no answer to learn: its `label` marks this one as bad")
    return _answered(config, row, dialogue, [encoder.answer(dialogue, answer, dialogue.teaches_history)])


def as_pair(
    config: DataConfig, encode: Callable[[Dialogue, list[Message]], Text], row: Row, dialogue: Dialogue
) -> Example:
    if len(dialogue.answers) != 2:
        raise InputError("it has no `chosen` and `rejected` answers")
    chosen, rejected = (encode(dialogue, answer) for answer in dialogue.answers)
    if np.array_equal(chosen.ids, rejected.ids):
        raise InputError("its chosen and rejected answers are the same")
    return _answered(config, row, dialogue, [chosen, rejected])


def _question(dialogue: Dialogue) -> str:
    """Plain text has no prompt, and goes by all of itself."""
    return json.dumps(dialogue.prompt if dialogue.prompt[-1]["content"] else [dialogue.prompt, dialogue.answers])


def _answered(config: DataConfig, row: Row, dialogue: Dialogue, texts: Sequence[Text]) -> Example:
    _require_within(max(len(text.ids) for text in texts), "max_tokens", config.max_tokens)
    start = min(common_prefix(texts[0].ids, texts[-1].ids), *(int(text.wanted.argmax()) for text in texts))
    if not start:
        raise InputError("it has no prompt: its answers do not follow any token that they share")
    if config.max_prompt_tokens != "auto":
        _require_within(start, "max_prompt_tokens", config.max_prompt_tokens)
    return Example(row, dialogue, texts[0].ids[:start], tuple(Text(x.ids[start:], x.wanted[start:]) for x in texts))


def _require_within(tokens: int, key: str, limit: int) -> None:
    if tokens > limit:
        raise InputError(f"{tokens} tokens is above data.{key} ({limit})")
