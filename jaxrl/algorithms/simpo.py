"""SimPO (Meng et al. 2024): the chosen completion's mean log-prob must beat the rejected one's by a margin."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from jaxrl.algorithms.base import Algorithm, Experience, register
from jaxrl.algorithms.losses import PAIR_METRICS, pair_metrics, sigmoid_preference_loss
from jaxrl.config.algorithm import AlgorithmConfig
from jaxrl.config.roles import POLICY, RoleConfig
from jaxrl.config.schedules import Clock
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Namespace
from jaxrl.engine.objective import LossAndMetrics, Objective, Segments, Targets, TokenOutputs


class SimpoConfig(AlgorithmConfig):
    name: Literal["simpo"] = "simpo"
    beta: PositiveFloat = 0.1
    """The factor from a completion's mean log-prob to its score, above 0."""
    gamma: NonNegativeFloat = 0.5
    """The score by which the chosen completion should beat the rejected one."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The share of preference labels that are taken to be wrong, from 0 to below 0.5."""

    rows, couples_groups = "pairs", True
    eval_metrics = PAIR_METRICS

    @property
    def roles(self) -> dict[str, RoleConfig]:
        return {POLICY: RoleConfig(is_trained=True)}


def simpo_loss(xp: Namespace, out: TokenOutputs, targets: Targets, segments: Segments) -> LossAndMetrics:
    chosen, rejected = segments.pairs(targets["beta"] * segments.sum(out.logprobs) * targets["inverse_length"])
    loss = sigmoid_preference_loss(xp, chosen - rejected - targets["gamma"], 1 - targets["label_smoothing"], beta=1)
    return segments.pair_mean(loss), pair_metrics(xp, segments, chosen, rejected)


@register(SimpoConfig)
class Simpo(Algorithm):
    settings: SimpoConfig

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        batch, scalars = self.batch_of(examples), self.settings.model_dump(exclude={"name"})
        return Experience([Objective(batch, simpo_loss, {}, {"inverse_length": 1 / batch.loss_lengths}, scalars)])
