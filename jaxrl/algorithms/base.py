"""What the trainer asks of an algorithm, and the steps that several of them share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np

from jaxrl.algorithms.losses import weighted
from jaxrl.config.algorithm import ALGORITHM_CONFIGS, AlgorithmConfig
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.config.schedules import Clock
from jaxrl.config.user_code.loaded import LoadedFunction
from jaxrl.data.datasets import Dataset
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import AlgorithmState, Floats, Metrics, Namespace
from jaxrl.engine.objective import Loss, LossAndMetrics, Objective, Segments, Targets, TokenOutputs
from jaxrl.engine.protocol import Engine
from jaxrl.engine.sequences import Batch
from jaxrl.errors import log
from jaxrl.rollout.lookahead import Lookahead
from jaxrl.rollout.rollout import Rollout
from jaxrl.rollout.worker import RolloutWorker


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
    functions: Mapping[str, LoadedFunction] = field(default_factory=dict)  # the settings' `user_functions`
    lookahead: Lookahead | None = None  # where sampling runs ahead of training
    max_tokens: int = 0  # of a sequence that it puts together from the rows

    def check(self, batch_size: int) -> None:
        """Looks over the rows and the user's functions, and warns or raises an InputError. It needs no weights."""

    def explain_skipped(self, objective: Objective) -> None:
        """Warns of the cause of a loss or gradient that was not finite, if it can tell."""

    def for_dry_run(self, worker: RolloutWorker) -> Self:
        """A copy that samples through `worker`, and trains on the very examples that it is given."""
        return replace(self, worker=worker, state={}, lookahead=None)

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        """Turns a step's rows into the objectives of its updates."""
        raise NotImplementedError

    def eval_weight(self, batch: Batch) -> int:
        """How much a held-out row with these sequences counts in the mean loss."""
        return 1

    def eval_figures(self, batch: Batch, logprobs: Floats) -> dict[str, Floats]:
        """Its `eval_metrics` for each held-out completion that the policy sampled, with these log-probs."""
        raise NotImplementedError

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
        return self.learn_from(rollout, clock) if self.has_scores(rollout, clock) else Experience([], rollout=rollout)

    def has_scores(self, rollout: Rollout, clock: Clock) -> bool:
        """Whether there is anything to train on. It warns of the completions that have no score."""
        unscored = f"no reward scored {np.isnan(rollout.scores).sum()} of the {rollout.scores.size} completions"
        if not rollout.kept.any():
            log.warning(f"step {clock.step} makes no update: {unscored}, which leaves nothing to train on.")
            return False
        if not (rollout.kept.all() or self._has_warned):
            log.warning(f"{unscored} at step {clock.step}. They are left out, and the metric `unscored` counts them.")
            self._has_warned = True
        return True

    def learn_from(self, rollout: Rollout, clock: Clock) -> Experience:
        """Makes the objectives on the rollout's `kept_batch`, which is not empty."""
        raise NotImplementedError

    def roll_out(self, examples: Sequence[Example], clock: Clock) -> Rollout:
        """Samples and scores a group of completions for each example."""
        ahead, roles = self.lookahead, self.settings.sampled_roles
        rollout = ahead.take(0, len(examples)) if ahead else self.worker.roll_out(examples, roles, clock)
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
        loss, metrics = self.loss(xp, out, {**targets, "old_logprobs": xp.stop_gradient(out.logprobs)}, segments)
        if "reference_logprobs" in targets:
            log_ratio = weighted(targets, out.logprobs - targets["reference_logprobs"])
            metrics["kl"] = segments.sequence_mean(segments.sum(log_ratio))
        return loss, metrics | {
            "entropy": segments.token_mean(out.entropy),
            "sampler_gap": segments.token_mean(xp.abs(out.logprobs - targets["old_logprobs"])),
        }


ALGORITHMS: dict[str, type[Algorithm]] = {}
AlgorithmClass = TypeVar("AlgorithmClass", bound=type[Algorithm])


def register(settings: type[AlgorithmConfig]) -> Callable[[AlgorithmClass], AlgorithmClass]:
    """Makes an algorithm available under the `name` of its settings."""

    def add(algorithm: AlgorithmClass) -> AlgorithmClass:
        name = settings.model_fields["name"].default
        ALGORITHM_CONFIGS[name], ALGORITHMS[name] = settings, algorithm
        return algorithm

    return add
