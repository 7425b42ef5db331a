"""Online DPO (Guo et al. 2024): DPO on a pair of the policy's own completions, which the rewards label."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from jaxrl.algorithms.advantages import win_probabilities
from jaxrl.algorithms.base import Experience, OnlineAlgorithm, register
from jaxrl.algorithms.losses import PREFERENCE_LOSSES
from jaxrl.config.algorithm import AlgorithmConfig
from jaxrl.config.fields import PositiveSchedule
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.config.schedules import Clock, scheduled
from jaxrl.engine.arrays import Floats, Namespace
from jaxrl.engine.objective import Loss, LossAndMetrics, LossVariant, Objective, Segments, Targets, TokenOutputs
from jaxrl.rollout.rollout import Rollout


class OnlinePairConfig(AlgorithmConfig):
    """The settings that online DPO shares with XPO."""

    beta: PositiveSchedule = 0.1
    """The weight of the KL to the reference, above 0. It may be a [schedule](xpo.md#schedules)."""
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """The preference loss: `sigmoid` (DPO's own) or `ipo`."""
    labels: Literal["hard", "bradley_terry"] = "bradley_terry"
    """How two scores become a preference. `hard` prefers the higher score. `bradley_terry` prefers it with probability
    sigmoid(score difference), or with a [pairwise reward](judges.md#labels) by that reward's own probability."""

    couples_groups = True


class OnlineDpoConfig(OnlinePairConfig):
    name: Literal["online_dpo"] = "online_dpo"

    @property
    def sampled_roles(self) -> tuple[str, ...]:
        return POLICY, POLICY


def online_dpo_loss(
    kind: str, xp: Namespace, out: TokenOutputs, targets: Targets, segments: Segments
) -> LossAndMetrics:
    log_ratios = segments.sum(out.logprobs - targets["reference_logprobs"])
    (first, second), (first_wins, _) = segments.pairs(log_ratios), segments.pairs(targets["wins"])
    loss = PREFERENCE_LOSSES[kind](xp, first - second, first_wins, targets["beta"])
    metrics = {"kl": segments.sequence_mean(log_ratios), "entropy": segments.token_mean(out.entropy)}
    return segments.pair_mean(loss), metrics


@dataclass(frozen=True)
class _WithSamplerGap:
    """Compares the sampler's log-prob of each token with that of the role that wrote it."""

    loss: Loss

    def __call__(self, xp: Namespace, out: TokenOutputs, targets: Targets, segments: Segments) -> LossAndMetrics:
        loss, metrics = self.loss(xp, out, targets, segments)
        logprobs = xp.where(targets["by_policy"] > 0, out.logprobs, targets["reference_logprobs"])
        return loss, metrics | {"sampler_gap": segments.token_mean(xp.abs(logprobs - targets["sampler_logprobs"]))}


@register(OnlineDpoConfig)
class OnlineDpo(OnlineAlgorithm):
    settings: OnlinePairConfig

    def learn_from(self, rollout: Rollout, clock: Clock) -> Experience:
        scalars = {"beta": scheduled(self.settings.beta, clock)}
        objective = self.labelled(rollout, LossVariant(online_dpo_loss, self.settings.loss), scalars)
        objective = self.with_sampler_gap(objective, rollout.kept_logprobs)
        return Experience([objective], scalars | {"tied_groups": rollout.tied_share}, rollout)

    def labelled(self, rollout: Rollout, loss: Loss, scalars: dict[str, float]) -> Objective:
        per_token = {"reference_logprobs": self.engine.forward(REFERENCE, rollout.kept_batch).logprobs}
        wins = win_probabilities(rollout.scores, self.settings.labels, rollout.is_pairwise)[rollout.kept]
        return Objective(rollout.kept_batch, loss, per_token, {"wins": wins}, scalars)

    def with_sampler_gap(self, objective: Objective, sampler_logprobs: Floats) -> Objective:
        """With a server, the update's own pass also measures how far that server is from the trainer."""
        if not self.worker.settings.server:
            return objective
        by_policy = np.resize([role == POLICY for role in self.settings.sampled_roles], len(objective.batch))
        added = {"sampler_logprobs": sampler_logprobs, "by_policy": objective.batch.broadcast(by_policy)}
        return replace(objective, loss=_WithSamplerGap(objective.loss), per_token={**objective.per_token, **added})
