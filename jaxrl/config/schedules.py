"""Values that change with the step. They are worked out on the host, once for any engine."""

import math
from dataclasses import dataclass

from jaxrl.config import TrainConfig
from jaxrl.config.fields import Ramp, Schedule


@dataclass(frozen=True)
class Clock:
    """How far a run has come."""

    step: int  # from 1; 0 is the evaluation before training
    steps: int
    epoch: float  # passes over the data made before this step


def count_of(amount: float, whole: int) -> int:
    """The count that a setting stands for: `amount` itself, or below 1 that share of `whole`, rounded up."""
    return math.ceil(round(amount * whole, 9) if amount < 1 else amount)


def count_steps(train: TrainConfig, rows: int) -> int:
    # Rounded first: 0.1 * 3 is a hair above 0.3.
    return train.steps or math.ceil(round(train.epochs * rows / train.batch_size, 9))


def learning_rate(train: TrainConfig, clock: Clock) -> float:
    """The step's learning rate, by transformers' schedules. As there, a warm-up starts from zero."""
    done, warmup = clock.step - 1, count_of(train.warmup_steps, clock.steps)
    if done < warmup:
        return train.learning_rate * done / warmup
    progress = (done - warmup) / (clock.steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return train.learning_rate * factors[train.schedule]


def scheduled(schedule: Schedule, clock: Clock) -> float:
    if isinstance(schedule, Ramp):
        progress = (clock.step - 1) / max(clock.steps - 1, 1)
        return (1 - progress) * schedule.start + progress * schedule.end
    if isinstance(schedule, list):
        return schedule[min(int(clock.epoch), len(schedule) - 1)]
    return schedule
