"""What every reward is given, what it must return, and their weighted sum."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxrl.config.schedules import Clock
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Floats
from jaxrl.engine.phases import phase
from jaxrl.errors import StepError, log

ROWS_NAMED = 32


class RewardError(StepError):
    """A reward failed on the completions of a step."""


@dataclass(frozen=True)
class Completion:
    """What a model wrote for the prompt of an example."""

    example: Example
    ids: list[int]  # the stop token included
    text: str


@dataclass
class Feedback:
    """What the rewards report about one rollout, beside their sum."""

    clock: Clock
    rewards: dict[str, Floats] = field(default_factory=dict)  # by name, unweighted; NaN where one does not apply
    metrics: dict[str, list[float]] = field(default_factory=dict)
    columns: dict[str, list[Any]] = field(default_factory=dict)  # a value per completion


@dataclass(frozen=True)
class Reward:
    name: str
    weight: float
    score: Callable[[Sequence[Completion], Feedback], Any]  # a number per completion; None where it does not apply
    fingerprints: Callable[[], dict[str, str]] = dict  # by config key. The call fetches a model's weights


def rows_of(completions: Sequence[Completion]) -> str:
    """Names the rows of some completions, for a message."""
    by_file: dict[str, set[int]] = {}
    for completion in completions:
        by_file.setdefault(completion.example.row.file, set()).add(completion.example.row.number)
    return "; ".join(
        f"{file}, row{'s' * (len(rows) > 1)} {', '.join(map(str, sorted(rows)[:ROWS_NAMED]))}"
        + (f" and {len(rows) - ROWS_NAMED} more" if len(rows) > ROWS_NAMED else "")
        for file, rows in by_file.items()
    )


@phase("rewards")
def total_reward(rewards: Sequence[Reward], completions: Sequence[Completion], feedback: Feedback) -> Floats:
    """The weighted sum of the rewards for each completion. Each reward's scores also go into `feedback`."""
    total = np.zeros(len(completions))
    for reward in rewards:
        scores = _checked(reward.name, reward.score(completions, feedback), completions)
        feedback.rewards[reward.name] = scores
        total += reward.weight * np.nan_to_num(scores)
    if rewards and all(np.isnan(scores).all() for scores in feedback.rewards.values()):
        log.warning(f"every reward returned None for every completion at step {feedback.clock.step}. They count as 0.")
    return total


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
