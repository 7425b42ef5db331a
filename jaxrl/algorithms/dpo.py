"""DPO (Rafailov et al. 2023) on the pairs in the data, with the IPO and hinge losses too."""

from collections.abc import Sequence
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from jaxrl.algorithms.base import Algorithm, Experience, register
from jaxrl.algorithms.losses import PAIR_METRICS, PREFERENCE_LOSSES, pair_metrics
from jaxrl.config.algorithm import AlgorithmConfig
from jaxrl.config.fields import PositiveSchedule
from jaxrl.config.roles import REFERENCE
from jaxrl.config.schedules import Clock, scheduled
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Namespace
from jaxrl.engine.objective import LossAndMetrics, LossVariant, Objective, Segments, Targets, TokenOutputs


class DpoConfig(AlgorithmConfig):
    name: Literal["dpo"] = "dpo"
    beta: PositiveSchedule = 0.1
    """The weight of the KL to the reference, above 0. It may be a [schedule](xpo.md#schedules)."""
    loss: Literal["sigmoid", "ipo", "hinge"] = "sigmoid"
    """The preference loss: `sigmoid` (DPO's own), `ipo` or `hinge`."""
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = 0.0
    """The share of preference labels that are taken to be wrong, from 0 to below 0.5."""

    rows, couples_groups = "pairs", True
    eval_metrics = PAIR_METRICS


def dpo_loss(kind: str, xp: Namespace, out: TokenOutputs, targets: Targets, segments: Segments) -> LossAndMetrics:
    log_ratios, beta = targets["scale"] * segments.sum(out.logprobs - targets["reference_logprobs"]), targets["beta"]
    chosen, rejected = segments.pairs(log_ratios)
    loss = PREFERENCE_LOSSES[kind](xp, chosen - rejected, 1 - targets["label_smoothing"], beta)
    return segments.pair_mean(loss), pair_metrics(xp, segments, beta * chosen, beta * rejected)


@register(DpoConfig)
class Dpo(Algorithm):
    settings: DpoConfig

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        settings, batch, beta = self.settings, self.batch_of(examples), scheduled(self.settings.beta, clock)
        objective = Objective(
            batch,
            LossVariant(dpo_loss, settings.loss),
            per_token={"reference_logprobs": self.engine.forward(REFERENCE, batch).logprobs},
            per_sequence={"scale": 1 / batch.loss_lengths if settings.loss == "ipo" else np.ones(len(batch))},
            scalars={"beta": beta, "label_smoothing": settings.label_smoothing},
        )
        return Experience([objective], {"beta": beta})
