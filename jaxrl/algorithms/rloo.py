"""RLOO (Ahmadian et al. 2024): REINFORCE on whole completions, each with the mean of the others as its baseline."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field, NonNegativeFloat

from jaxrl.algorithms.advantages import leave_one_out
from jaxrl.algorithms.base import Experience, OnlyUpdate, register
from jaxrl.algorithms.losses import is_clipped, weighted, with_gradient_of
from jaxrl.algorithms.minibatches import MinibatchAlgorithm, MinibatchConfig
from jaxrl.algorithms.policy_losses import PolicyLoss, clip_ranges, clipped
from jaxrl.config.roles import POLICY
from jaxrl.config.schedules import Clock
from jaxrl.engine.arrays import Namespace
from jaxrl.engine.objective import LossAndMetrics, LossVariant, Objective, Segments, Targets, TokenOutputs
from jaxrl.rollout.rollout import Rollout


class RlooConfig(MinibatchConfig):
    name: Literal["rloo"] = "rloo"
    group_size: Annotated[int, Field(ge=2)] = 4
    """The number of completions that are sampled for each prompt, at least 2."""
    beta: NonNegativeFloat = 0.05
    """The weight of the KL to the reference, which is taken from the reward. 0 turns it off."""

    @property
    def sampled_roles(self) -> tuple[str, ...]:
        return (POLICY,) * self.group_size

    @property
    def needs_old_pass(self) -> bool:
        # With a beta, an advantage depends on the log-probs of its whole group, which may span micro-batches.
        return self.updates_per_step > 1 or self.beta > 0


def rloo_loss(
    policy_loss: PolicyLoss, xp: Namespace, out: TokenOutputs, targets: Targets, segments: Segments
) -> LossAndMetrics:
    moved = out.logprobs - targets["old_logprobs"]
    log_ratio = segments.sum(moved)
    if "importance" in targets:  # the product of a long completion's weights would be all noise
        log_ratio = with_gradient_of(xp, log_ratio, segments.sum(weighted(targets, moved)))
    if policy_loss is clipped:  # its gradient comes through the ratio, which already sums over the tokens
        loss = clipped(xp, out, targets, log_ratio)
    else:
        per_token = {**targets, "advantages": segments.broadcast(targets["advantages"])}
        loss = segments.sum(weighted(targets, policy_loss(xp, out, per_token, segments.broadcast(log_ratio))))
    terms = {"clip_fraction": is_clipped(xp, log_ratio, *clip_ranges(targets)), "update_kl": log_ratio**2 / 2}
    return segments.sequence_mean(loss), {name: segments.sequence_mean(term) for name, term in terms.items()}


@register(RlooConfig)
class Rloo(MinibatchAlgorithm):
    settings: RlooConfig

    def learn_from(self, rollout: Rollout, clock: Clock) -> Experience:
        settings, batch = self.settings, rollout.kept_batch
        old, reference, metrics = self.old_logprobs(rollout)
        returns, per_token = rollout.scores.copy(), {"old_logprobs": old, "counts": np.ones_like(old)}
        if reference is not None:
            returns[rollout.kept] -= settings.beta * batch.sum(old - reference)
            per_token["reference_logprobs"] = reference
        loss = LossVariant(rloo_loss, self.policy_loss)
        objective = Objective(
            batch,
            loss if settings.needs_old_pass else OnlyUpdate(loss),
            per_token,
            per_sequence={"advantages": leave_one_out(returns)[rollout.kept]},
            scalars=settings.clip_ranges,
        )
        objectives = list(self.minibatches(objective, rollout, clock))
        return Experience(objectives, metrics | {"tied_groups": rollout.tied_share}, rollout)
