"""What every reward is given, and what it must return."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from jaxrl.config.schedules import Clock
from jaxrl.data.chat.messages import Message, assistant
from jaxrl.data.chat.thoughts import CLOSE, OPEN, answer_of, from_channels
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.data.examples import Example
from jaxrl.data.images.files import ImageFile
from jaxrl.engine.arrays import Floats
from jaxrl.errors import InputError

ROWS_NAMED = 32
FAILURE = "reward_failure/"  # before a reward's name, the column of its reasons for the completions that it failed on


class RewardError(InputError):
    """A reward failed on the completions of a step."""


@dataclass(frozen=True)
class Completion:
    """What a model wrote for the prompt of an example: one turn, or with tools or an environment an episode."""

    example: Example  # with what the environment's `reset` added to its prompt
    ids: list[int]  # all that follows the prompt, the stop token included
    text: str  # of the model's last turn
    messages: Sequence[Message] = ()  # of an episode, after its prompt. Their text has a mark for each of `images`
    images: tuple[ImageFile, ...] = ()  # from its tools and observations
    environment: object = None  # the user's instance that played it
    turn_rewards: Sequence[float | None] = ()  # the environment's, for each turn of the model
    last_turn_start: int = 0  # how many of `ids` come before the model's last turn

    @property
    def last_turn_length(self) -> int:
        return len(self.ids) - self.last_turn_start

    def answer(self, tokenizer: Tokenizer) -> str:
        """The text without its thought. It is empty if the thought, which the prompt may have opened, never ends."""
        if self.messages and "tool_calls" in self.messages[-1]:  # any thought has ended, and is not in the text
            return without_thought(self.text)
        before = [*self.example.ids[-8:], *self.ids[: self.last_turn_start]]
        is_opened = tokenizer.decode(before[-8:], controls=True).rstrip().endswith(OPEN)
        return "" if is_opened and CLOSE not in self.text else without_thought(self.text)


def without_thought(text: str) -> str:
    return answer_of(from_channels(assistant(text))).partition(OPEN)[0].strip()


@dataclass(frozen=True)
class Failure:
    """In place of a score that a reward could not work out. Unlike None, it leaves the completion with no sum."""

    reason: str  # it follows the reward's name in a sentence


@dataclass
class Feedback:
    """What the rewards report about one rollout, beside their sum."""

    clock: Clock
    rewards: dict[str, Floats] = field(default_factory=dict)  # by name, unweighted; NaN where one does not apply
    metrics: dict[str, list[float]] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)  # a value per completion

    @staticmethod
    def joined(parts: Sequence["Feedback"], sizes: Sequence[int]) -> "Feedback":
        """That of several rollouts, which have `sizes` completions, as if they were one."""
        whole = Feedback(parts[0].clock)
        for name in parts[0].rewards:
            whole.rewards[name] = np.concatenate([part.rewards[name] for part in parts])
        for name in dict.fromkeys(name for part in parts for name in part.metrics):
            whole.metrics[name] = [value for part in parts for value in part.metrics.get(name, ())]
        for name in dict.fromkeys(name for part in parts for name in part.columns):
            cells = (part.columns.get(name, [None] * size) for part, size in zip(parts, sizes, strict=True))
            whole.columns[name] = [cell for column in cells for cell in column]
        return whole

    def part(self, completions: slice) -> "Feedback":
        """That of some completions. The metrics belong to none of them, and stay whole."""
        rewards = {name: scores[completions] for name, scores in self.rewards.items()}
        columns = {name: cells[completions] for name, cells in self.columns.items()}
        return Feedback(self.clock, rewards, self.metrics, columns)

    @property
    def failures(self) -> dict[str, list[str | None]]:
        """For each reward that has failed on some completion, its reason for each completion, or None."""
        return {name: x for name in self.rewards if any(x := self.columns.get(FAILURE + name, []))}


@dataclass(frozen=True)
class Reward:
    name: str
    weight: float
    score: Callable[[Sequence[Completion], Feedback], Any]  # a number per completion; None where it does not apply
    fingerprints: Callable[[], dict[str, str]] = dict  # by config key. The call fetches a model's weights
    threads: int = 0  # that score parts of a rollout as it is sampled. With 0, the main thread scores it whole
    part_size: int | None = None  # the completions in such a part; None is a group
    columns: frozenset[str] | None = frozenset()  # those of a row that it is handed; None is all of them
    is_pairwise: bool = False  # whether it scores each completion of a pair by the chance that it is the better one
    is_held_out_only: bool = False  # as a pairwise reward is, where the algorithm samples no pairs

    @cached_property
    def free_threads(self) -> threading.Semaphore:
        """Holds the limit of `threads` over all the rollouts that are under way."""
        return threading.Semaphore(self.threads)

    def reads_column(self, name: str) -> bool:
        """Whether the reward is handed this column of a row, beside the prompt."""
        return self.columns is None or name in self.columns

    def checked_scores(self, completions: Sequence[Completion], feedback: Feedback) -> Floats:
        """A score for each completion, and NaN where the reward does not apply or has failed."""
        scores = self.score(completions, feedback)
        if isinstance(scores, list) and any(isinstance(score, Failure) for score in scores):
            feedback.columns[FAILURE + self.name] = [x.reason if isinstance(x, Failure) else None for x in scores]
            scores = [None if isinstance(score, Failure) else score for score in scores]
        checked = _checked(self.name, scores, completions)
        if self.is_pairwise and (outside := np.flatnonzero((checked < 0) | (checked > 1))).size:
            problem = f"returned {checked[outside[0]]:g} for {completions[outside[0]].example.row}"
            advice = "Return the probability, from 0 to 1, that each completion is the better one of its pair"
            raise RewardError(f"The pairwise reward {self.name} {problem}. {advice}.")
        return checked


def rows_of(completions: Sequence[Completion]) -> str:
    """Names the rows of some completions, for a message."""
    by_file: dict[str, set[int]] = {}
    for completion in completions:
        by_file.setdefault(completion.example.row.file, set()).add(completion.example.row.number)
    return "; ".join(
        f"{file}, {'rows' if len(rows) > 1 else 'row'} {', '.join(map(str, sorted(rows)[:ROWS_NAMED]))}"
        + (f" and {len(rows) - ROWS_NAMED} more" if len(rows) > ROWS_NAMED else "")
        for file, rows in by_file.items()
    )


def _checked(name: str, returned: Any, completions: Sequence[Completion]) -> Floats:
    scores = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(scores, list | tuple) or len(scores) != len(completions):
        found = f"{len(scores)} values" if isinstance(scores, list | tuple) else f"a {type(scores).__name__}"
        asked = f"{len(completions)} completions ({rows_of(completions)})"
        raise RewardError(f"The reward {name} returned {found} for {asked}. Return one for each.")
    for score, completion in zip(scores, completions, strict=True):
        with suppress(TypeError, ValueError, OverflowError):
            if score is None or math.isfinite(score):
                continue
        advice = "Return a finite number, or None where it does not apply"
        raise RewardError(f"The reward {name} returned {score!r} for {completion.example.row}. {advice}.")
    return np.array([np.nan if score is None else float(score) for score in scores])
