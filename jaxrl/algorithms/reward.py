"""A reward model from pairs: the Bradley-Terry loss, with a margin and centring."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl.algorithms.base import Algorithm, Experience, given_answers
from jaxrl.algorithms.losses import softplus, wins
from jaxrl.config.algorithms import RewardModellingConfig
from jaxrl.config.schedules import Clock
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Array, Namespace
from jaxrl.engine.objective import Objective, TokenOutputs


class RewardTargets(NamedTuple):
    weight: Array  # [pairs]: 1 / (pairs in the optimiser step)
    margin: Array  # [pairs]


def reward_loss(
    xp: Namespace, out: TokenOutputs, targets: RewardTargets, scalars: Mapping[str, Array]
) -> tuple[Array, dict[str, Array]]:
    scores = xp.sum(out.values, axis=-1)  # [pairs, 2]: each text has one output, at its end
    chosen, rejected = scores[:, 0], scores[:, 1]
    loss = softplus(xp, targets.margin - (chosen - rejected)) + scalars["centering"] * (chosen + rejected) ** 2
    terms = {"accuracy": wins(xp, chosen - rejected), "chosen_score": chosen, "rejected_score": rejected}
    return xp.sum(targets.weight * loss), {name: xp.sum(targets.weight * term) for name, term in terms.items()}


class RewardModelling(Algorithm):
    settings: RewardModellingConfig

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        margins = [self.settings.margin if each.dialogue.margin is None else each.dialogue.margin for each in examples]
        targets = RewardTargets(np.full(len(examples), 1 / len(examples), np.float32), np.array(margins, np.float32))
        scalars = {"centering": self.settings.centering}
        return Experience([Objective(given_answers(examples), reward_loss, targets, scalars)])
