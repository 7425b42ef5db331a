"""One step of training: from examples through `collect` and the updates to metrics."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxrl.config.schedules import learning_rate
from jaxrl.data.datasets import EXTRA_ROWS
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Metrics
from jaxrl.engine.objective import Objective
from jaxrl.engine.phases import take_seconds
from jaxrl.formats.files import Record
from jaxrl.trainer.job import Job


class Step(NamedTuple):
    metrics: Metrics
    samples: list[Record]  # the policy's scored completions, if it sampled any
    is_lost: bool  # whether every update was skipped


def take_step(job: Job, step: int, examples: Sequence[Example] = (), most_updates: int | None = None) -> Step:
    """Collects and updates, on the step's own examples unless it is given others."""
    started, clock, state = time.perf_counter(), job.clock(step), dict(job.algorithm.state)
    take_seconds()
    job.worker.sampler.take_metrics()
    examples = examples or job.examples(step)
    experience = job.algorithm.collect(examples, clock)
    # Before the updates, since an error after them would leave no finished step to save.
    rollout = experience.rollout
    rollout_metrics, samples = (rollout.metrics(), rollout.samples()) if rollout else ({}, [])
    if rollout and job.config.rollout.server:
        rollout_metrics |= rollout.staleness(job.engine.updates(), job.config.algorithm.updates_per_step)
    rate, objectives = learning_rate(job.config.train, clock), (*experience.objectives, *experience.replays)
    updates = [_update(job, objective, rate) for objective in objectives[:most_updates]]
    skipped = sum(not _is_applied(update) for update in updates)
    if skipped:  # the new state may hold what made them fail. The rows that were drawn stay used
        job.algorithm.state = state | {key: x for key, x in job.algorithm.state.items() if key == EXTRA_ROWS}

    fresh = updates[: len(experience.objectives)]
    fresh = list(filter(_is_applied, fresh)) or fresh[:1]
    tokens = int(rollout.lengths.sum()) if rollout else sum(map(_distinct_tokens, examples))
    trained = dict.fromkeys(("forward", "update"), rollout.trained_tokens if rollout else tokens)
    seconds, by_phase = time.perf_counter() - started, take_seconds()
    metrics = {
        "step": step,
        **rollout_metrics,
        **experience.metrics,
        **{name: float(np.mean([update[name] for update in fresh])) for name in (fresh[0] if fresh else ())},
        **({"skipped_updates": skipped} if skipped else {}),
        "learning_rate": rate,
        "tokens": tokens,
        "tokens_per_second": tokens / seconds,
        "seconds": seconds,
        **{f"seconds/{name}": spent for name, spent in by_phase.items()},
        **{f"tokens_per_second/{name}": trained.get(name, tokens) / spent for name, spent in by_phase.items()},
        **job.worker.sampler.take_metrics(),
    }
    return Step(metrics, samples, 0 < skipped == len(updates))


def _update(job: Job, objective: Objective, rate: float) -> Metrics:
    metrics = job.engine.update(objective, rate)
    if not _is_applied(metrics):
        job.algorithm.explain_skipped(objective)
    return metrics


def _distinct_tokens(example: Example) -> int:
    return len(example.ids) + sum(len(sequence.ids) - len(example.ids) for sequence in example.sequences)


def _is_applied(update: Metrics) -> bool:
    return all(math.isfinite(value) for name, value in update.items() if name == "loss" or name.endswith("grad_norm"))
