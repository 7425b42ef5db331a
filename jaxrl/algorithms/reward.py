"""A reward model from pairs: the Bradley-Terry loss, with a margin and centring."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import NonNegativeFloat

from jaxrl.algorithms.base import Algorithm, Experience, register
from jaxrl.algorithms.losses import PAIR_METRICS, pair_metrics, softplus
from jaxrl.config.algorithm import AlgorithmConfig
from jaxrl.config.roles import POLICY, RoleConfig
from jaxrl.config.schedules import Clock
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Namespace
from jaxrl.engine.objective import LossAndMetrics, Objective, Segments, Targets, TokenOutputs


class RewardModellingConfig(AlgorithmConfig):
    name: Literal["reward"] = "reward"
    margin: NonNegativeFloat = 0.0
    """The score by which the chosen completion should beat the rejected one. A row's own `margin` replaces it."""
    centering: NonNegativeFloat = 0.01
    """The weight of the loss term that keeps scores near zero."""

    rows, couples_groups = "pairs", True
    eval_metrics = PAIR_METRICS

    @property
    def roles(self) -> dict[str, RoleConfig]:
        return {POLICY: RoleConfig("score", is_trained=True)}


def reward_loss(xp: Namespace, out: TokenOutputs, targets: Targets, segments: Segments) -> LossAndMetrics:
    chosen, rejected = segments.pairs(segments.sum(out.values))  # a sequence has one loss token, at its end
    margin, _ = segments.pairs(targets["margin"])
    loss = softplus(xp, margin - (chosen - rejected)) + targets["centering"] * (chosen + rejected) ** 2
    return segments.pair_mean(loss), pair_metrics(xp, segments, chosen, rejected)


@register(RewardModellingConfig)
class RewardModelling(Algorithm):
    settings: RewardModellingConfig

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        margins = [self.settings.margin if row.dialogue.margin is None else row.dialogue.margin for row in examples]
        per_sequence, scalars = {"margin": np.repeat(margins, 2)}, {"centering": self.settings.centering}
        return Experience([Objective(self.batch_of(examples), reward_loss, {}, per_sequence, scalars)])
