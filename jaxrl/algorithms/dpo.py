"""DPO (Rafailov et al. 2023) on the pairs in the data, with the IPO and hinge losses too."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxrl.algorithms.base import Algorithm, Experience, given_answers
from jaxrl.algorithms.losses import PREFERENCE_LOSSES, wins
from jaxrl.config.algorithms import DpoConfig
from jaxrl.config.roles import REFERENCE
from jaxrl.config.schedules import Clock, scheduled
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Array, Namespace
from jaxrl.engine.objective import Objective, TokenOutputs


class DpoTargets(NamedTuple):
    weight: Array  # [pairs]: 1 / (pairs in the optimiser step)
    reference_logprobs: Array  # [pairs, 2, tokens], the chosen answer first
    scale: Array  # [pairs, 2]: 1, or for IPO 1 / (tokens in the answer)


def dpo_loss(
    preference_loss: Callable[..., Array],
    xp: Namespace,
    out: TokenOutputs,
    targets: DpoTargets,
    scalars: Mapping[str, Array],
) -> tuple[Array, dict[str, Array]]:
    log_ratio = targets.scale * xp.sum(out.logprobs - targets.reference_logprobs, axis=-1)  # [pairs, 2]
    chosen, rejected, beta = log_ratio[:, 0], log_ratio[:, 1], scalars["beta"]
    loss = preference_loss(xp, chosen - rejected, 1 - scalars["label_smoothing"], beta)
    terms = {"accuracy": wins(xp, chosen - rejected), "chosen_score": beta * chosen, "rejected_score": beta * rejected}
    return xp.sum(targets.weight * loss), {name: xp.sum(targets.weight * term) for name, term in terms.items()}


LOSSES = {name: partial(dpo_loss, preference_loss) for name, preference_loss in PREFERENCE_LOSSES.items()}


class Dpo(Algorithm):
    settings: DpoConfig

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        settings, batch = self.settings, given_answers(examples)
        targets = DpoTargets(
            weight=np.full(len(examples), 1 / len(examples), np.float32),
            reference_logprobs=self.engine.forward(REFERENCE, batch).logprobs,
            scale=(1 / batch.mask.sum(-1) if settings.loss == "ipo" else np.ones(batch.lengths.shape)).astype(
                np.float32
            ),
        )
        beta = scheduled(settings.beta, clock)
        scalars = {"beta": beta, "label_smoothing": settings.label_smoothing}
        return Experience([Objective(batch, LOSSES[settings.loss], targets, scalars)], {"beta": beta})
