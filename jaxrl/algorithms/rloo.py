"""RLOO (Ahmadian et al. 2024): REINFORCE on whole answers, each with the mean of the others as its baseline."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl.algorithms.advantages import leave_one_out
from jaxrl.algorithms.base import Algorithm, Experience, rows_of
from jaxrl.algorithms.losses import clipped_policy_loss, is_clipped
from jaxrl.config.algorithms import RlooConfig
from jaxrl.config.roles import POLICY
from jaxrl.config.schedules import Clock
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Array, Namespace
from jaxrl.engine.objective import Objective, TokenOutputs


class RlooTargets(NamedTuple):
    weight: Array  # [prompts, group]: 1 / (answers in the optimiser step)
    old_logprobs: Array  # [prompts, group, tokens]
    advantages: Array  # [prompts, group]


def rloo_loss(
    xp: Namespace, out: TokenOutputs, targets: RlooTargets, scalars: Mapping[str, Array]
) -> tuple[Array, dict[str, Array]]:
    log_ratio, clip = xp.sum(out.logprobs - targets.old_logprobs, axis=-1), scalars["clip_range"]
    loss = clipped_policy_loss(xp, log_ratio, targets.advantages, clip, clip)
    terms = {"clip_fraction": is_clipped(xp, log_ratio, clip, clip), "update_kl": log_ratio**2 / 2}
    return xp.sum(targets.weight * loss), {name: xp.sum(targets.weight * term) for name, term in terms.items()}


class Rloo(Algorithm):
    settings: RlooConfig

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        settings = self.settings
        rollout = self.sampler.sample(examples, [POLICY] * settings.group_size, clock)
        old, reference, metrics = self.before_updates(rollout)
        returns = rollout.scores - settings.beta * (old.logprobs.astype(np.float64) - reference).sum(-1)
        targets = RlooTargets(np.ones(returns.shape), old.logprobs, leave_one_out(returns))

        objectives = []
        for rows in self.minibatches(len(examples), clock):
            part = rows_of(targets, rows)
            part = part._replace(weight=part.weight / part.weight.size)
            objectives.append(Objective(rollout.batch.take(rows), rloo_loss, part, {"clip_range": settings.clip_range}))
        return Experience(objectives, metrics | {"tied_groups": rollout.tied_share}, rollout)
