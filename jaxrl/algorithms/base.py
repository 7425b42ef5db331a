"""What the trainer asks of an algorithm, and the steps that several of them share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from jaxrl.config.algorithm import ALGORITHM_CONFIGS, AlgorithmConfig
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.config.schedules import Clock
from jaxrl.data.datasets import Dataset
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import AlgorithmState, Floats, Metrics
from jaxrl.engine.objective import Objective, TokenOutputs
from jaxrl.engine.protocol import Engine
from jaxrl.engine.sequences import Batch
from jaxrl.rollout.rollout import Rollout
from jaxrl.rollout.worker import RolloutWorker


@dataclass(frozen=True)
class Experience:
    """What `collect` hands the trainer."""

    objectives: Sequence[Objective]  # an optimiser step each; the step's metrics are their mean
    metrics: Metrics = field(default_factory=dict)
    rollout: Rollout | None = None
    replays: Sequence[Objective] = ()  # further optimiser steps on old data, which the metrics leave out


@dataclass
class Algorithm:
    settings: Any  # its AlgorithmConfig
    engine: Engine
    worker: RolloutWorker
    data: Dataset
    seed: int
    state: AlgorithmState = field(default_factory=dict)  # all that it passes to the next step; checkpoints hold it

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        """Turns a step's rows into the objectives of its updates."""
        raise NotImplementedError

    def eval_weight(self, batch: Batch) -> int:
        """How much a held-out row with these sequences counts in the mean loss."""
        return 1

    def batch_of(self, examples: Sequence[Example]) -> Batch:
        """The sequences that the data gives."""
        return Batch.of((example.sequences for example in examples), self.settings.couples_groups)

    def roll_out(self, examples: Sequence[Example], clock: Clock) -> Rollout:
        """Samples and scores a group of completions for each example."""
        return self.worker.roll_out(examples, self.settings.sampled_roles, clock, self.settings.couples_groups)

    def old_outputs(self, rollout: Rollout) -> tuple[TokenOutputs, Floats, Metrics]:
        """The policy's outputs before any update, the reference's log-probs, and the metrics that follow from them."""
        batch = rollout.batch
        # Not the sampler's log-probs: in bfloat16 they differ enough to start the ratio away from 1.
        old, reference = self.engine.forward(POLICY, batch), self.engine.forward(REFERENCE, batch).logprobs
        metrics = {
            "kl": float(batch.sum(old.logprobs - reference).mean()),
            "entropy": float(old.entropy.mean()),
            "sampler_gap": float(np.abs(old.logprobs - rollout.sampler_logprobs).mean()),
        }
        return old, reference, metrics


ALGORITHMS: dict[str, type[Algorithm]] = {}
AlgorithmClass = TypeVar("AlgorithmClass", bound=type[Algorithm])


def register(settings: type[AlgorithmConfig]) -> Callable[[AlgorithmClass], AlgorithmClass]:
    """Makes an algorithm available under the `name` of its settings."""

    def add(algorithm: AlgorithmClass) -> AlgorithmClass:
        name = settings.model_fields["name"].default
        ALGORITHM_CONFIGS[name], ALGORITHMS[name] = settings, algorithm
        return algorithm

    return add
