"""Online DPO (Guo et al. 2024): DPO on a pair of the policy's own answers, which the rewards label."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxrl.algorithms.base import Algorithm, Experience
from jaxrl.algorithms.losses import PREFERENCE_LOSSES
from jaxrl.config.algorithms import OnlinePairs
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.config.schedules import Clock, scheduled
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Array, Floats, Namespace
from jaxrl.engine.objective import Objective, TokenOutputs
from jaxrl.rollout.rollout import Rollout


class PairTargets(NamedTuple):
    weight: Array  # [pairs]: 1 / (pairs in the optimiser step)
    reference_logprobs: Array  # [pairs, 2, tokens]
    first_wins: Array  # [pairs]: the probability that the first answer is the better one


def online_dpo_loss(
    preference_loss: Callable[..., Array],
    xp: Namespace,
    out: TokenOutputs,
    targets: PairTargets,
    scalars: Mapping[str, Array],
) -> tuple[Array, dict[str, Array]]:
    log_ratio = xp.sum(out.logprobs - targets.reference_logprobs, axis=-1)  # [pairs, 2]
    loss = preference_loss(xp, log_ratio[:, 0] - log_ratio[:, 1], targets.first_wins, scalars["beta"])
    terms = {
        "kl": xp.mean(log_ratio, axis=-1),
        "entropy": xp.mean(xp.sum(out.entropy, axis=-1), axis=-1) / scalars["mean_length"],
    }
    return xp.sum(targets.weight * loss), {name: xp.sum(targets.weight * term) for name, term in terms.items()}


LOSSES = {name: partial(online_dpo_loss, preference_loss) for name, preference_loss in PREFERENCE_LOSSES.items()}


def first_wins(scores: Floats, labels: str) -> Floats:
    """[pairs, 2] -> [pairs]. A tie is 1/2 under either kind of label, so that it favours neither answer."""
    gap = scores[:, 0] - scores[:, 1]
    return (1 + (np.sign(gap) if labels == "hard" else np.tanh(gap / 2))) / 2  # (1 + tanh(x/2)) / 2 is sigmoid(x)


class OnlineDpo(Algorithm):
    settings: OnlinePairs

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        rollout, beta = self.sampler.sample(examples, [POLICY, POLICY], clock), scheduled(self.settings.beta, clock)
        scalars = {"beta": beta, "mean_length": float(rollout.batch.lengths.mean())}
        objective = Objective(rollout.batch, LOSSES[self.settings.loss], self.labelled(rollout), scalars)
        return Experience([objective], {"beta": beta, "tied_groups": rollout.tied_share}, rollout)

    def labelled(self, rollout: Rollout) -> PairTargets:
        pairs = len(rollout.scores)
        return PairTargets(
            weight=np.full(pairs, 1 / pairs, np.float32),
            reference_logprobs=self.engine.forward(REFERENCE, rollout.batch).logprobs,
            first_wins=first_wins(rollout.scores, self.settings.labels).astype(np.float32),
        )
