"""What the trainer asks of an algorithm, and the steps that several of them share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from jaxrl.config.algorithm import ALGORITHM_CONFIGS, AlgorithmConfig
from jaxrl.config.roles import POLICY, REFERENCE, RoleConfig
from jaxrl.config.schedules import Clock
from jaxrl.data.datasets import Dataset
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import AlgorithmState, Floats, Indices, Metrics, Namespace
from jaxrl.engine.objective import Loss, LossAndMetrics, Objective, Segments, Targets, TokenOutputs
from jaxrl.engine.protocol import Engine
from jaxrl.engine.randomness import generator
from jaxrl.engine.sequences import Batch
from jaxrl.errors import log
from jaxrl.rollout.rollout import Rollout, RolloutWorker


@dataclass(frozen=True)
class Experience:
    """What `collect` hands the trainer."""

    objectives: Sequence[Objective]  # an optimiser step each, if any; the step's metrics are their mean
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

    def reference_logprobs(self, batch: Batch) -> Floats | None:
        """The reference's log-probs of the loss tokens, or None in a job that has no reference."""
        return self.engine.forward(REFERENCE, batch).logprobs if REFERENCE in self.settings.roles else None


class OnlineAlgorithm(Algorithm):
    """Learns from the completions that it samples, and leaves out those that no reward scored."""

    _has_warned = False

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        rollout = self.roll_out(examples, clock)
        unscored = f"no reward scored {np.isnan(rollout.scores).sum()} of the {rollout.scores.size} completions"
        if not rollout.kept.any():
            log.warning(f"step {clock.step} makes no update: {unscored}, which leaves nothing to train on.")
            return Experience([], rollout=rollout)
        if not (rollout.kept.all() or self._has_warned):
            log.warning(f"{unscored} at step {clock.step}. They are left out, and the metric `unscored` counts them.")
            self._has_warned = True
        return self.learn_from(rollout, clock)

    def learn_from(self, rollout: Rollout, clock: Clock) -> Experience:
        """Makes the objectives on the rollout's `kept_batch`, which is not empty."""
        raise NotImplementedError

    def roll_out(self, examples: Sequence[Example], clock: Clock) -> Rollout:
        """Samples and scores a group of completions for each example."""
        rollout = self.worker.roll_out(examples, self.settings.sampled_roles, clock)
        return replace(rollout, batch=replace(rollout.batch, coupled=self.settings.couples_groups))

    def old_outputs(self, rollout: Rollout) -> tuple[TokenOutputs, Floats | None, Metrics]:
        """The policy's outputs before any update, the reference's log-probs, and the metrics that follow from them."""
        batch = rollout.kept_batch
        # Not the sampler's log-probs: in bfloat16 they differ enough to start the ratio away from 1.
        old, reference = self.engine.forward(POLICY, batch), self.reference_logprobs(batch)
        metrics = {} if reference is None else {"kl": float(batch.sum(old.logprobs - reference).mean())}
        metrics["entropy"] = float(old.entropy.mean())
        metrics["sampler_gap"] = float(np.abs(old.logprobs - rollout.kept_logprobs).mean())
        return old, reference, metrics

    def old_logprobs(self, rollout: Rollout) -> tuple[Floats, Floats | None, Metrics]:
        """As `old_outputs` where the settings need that pass. Otherwise the log-probs are the sampler's.

        The loss must then be wrapped in `OnlyUpdate`, which gives the metrics.
        """
        if not self.settings.needs_old_pass:
            return rollout.kept_logprobs, self.reference_logprobs(rollout.kept_batch), {}
        old, reference, metrics = self.old_outputs(rollout)
        return old.logprobs, reference, metrics


@dataclass(frozen=True)
class OnlyUpdate:
    """Wraps the loss of a rollout's only update, whose own pass gives the old log-probs and their metrics.

    The target `old_logprobs` holds the sampler's.
    """

    loss: Loss

    def __call__(self, xp: Namespace, out: TokenOutputs, targets: Targets, segments: Segments) -> LossAndMetrics:
        loss, metrics = self.loss(xp, out, {**targets, "old_logprobs": out.constant_logprobs}, segments)
        if "reference_logprobs" in targets:
            metrics["kl"] = segments.sequence_mean(segments.sum(out.logprobs - targets["reference_logprobs"]))
        return loss, metrics | {
            "entropy": segments.token_mean(out.entropy),
            "sampler_gap": segments.token_mean(xp.abs(out.logprobs - targets["old_logprobs"])),
        }


class MinibatchConfig(AlgorithmConfig):
    """The settings of an algorithm that makes several clipped updates on each rollout."""

    epochs: PositiveInt = 1
    """The number of passes over each rollout."""
    minibatches: PositiveInt = 1
    """The number of updates into which each pass over a rollout is split."""
    clip_range: PositiveFloat = 0.2
    """How far the ratio of the new probability to that at the rollout may move from 1 before it is clipped."""
    beta: NonNegativeFloat = 0
    """The weight of the KL to the reference. 0 turns it off."""
    reference: bool = True
    """`false` [does without the reference](large-models.md#training-without-a-reference), which needs a `beta` of 0.
    That saves its weights and its pass in each step, and the run logs no `kl`."""

    @property
    def roles(self) -> dict[str, RoleConfig]:
        return {role: declared for role, declared in super().roles.items() if self.reference or role != REFERENCE}

    @property
    def needs_old_pass(self) -> bool:
        return True

    @property
    def updates_per_epoch(self) -> int:
        return self.minibatches

    @property
    def updates_per_step(self) -> int:
        return self.epochs * self.minibatches

    def check_job(self, batch_size: int, is_streaming: bool) -> None:
        if self.minibatches > batch_size:
            raise ValueError(f"algorithm.minibatches ({self.minibatches}) is above train.batch_size ({batch_size})")

    @model_validator(mode="after")
    def _beta_has_a_reference(self) -> Self:
        if self.beta and not self.reference:
            problem = f"beta is {self.beta:g}, and weighs the KL to the reference"
            raise ValueError(f"{problem}. Set algorithm.beta=0 or algorithm.reference=true")
        return self


def minibatches(settings: MinibatchConfig, groups: int, seed: int, step: int) -> Iterator[Indices]:
    """Yields the groups of each update. With fewer groups than minibatches, each group is one."""
    for epoch in range(settings.epochs):
        shuffle = generator(seed, "minibatches", step, epoch)
        # A whole batch keeps its order, and so is split and rounded as in the passes before.
        order = shuffle.permutation(groups) if settings.minibatches > 1 else np.arange(groups)
        yield from np.array_split(order, min(settings.minibatches, groups))


ALGORITHMS: dict[str, type[Algorithm]] = {}
AlgorithmClass = TypeVar("AlgorithmClass", bound=type[Algorithm])


def register(settings: type[AlgorithmConfig]) -> Callable[[AlgorithmClass], AlgorithmClass]:
    """Makes an algorithm available under the `name` of its settings."""

    def add(algorithm: AlgorithmClass) -> AlgorithmClass:
        name = settings.model_fields["name"].default
        ALGORITHM_CONFIGS[name], ALGORITHMS[name] = settings, algorithm
        return algorithm

    return add
