"""RLOO (Ahmadian et al. 2024): REINFORCE on whole completions, each with the mean of the others as its baseline."""

from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
)

from jaxrl.algorithms.advantages import leave_one_out
from jaxrl.algorithms.base import Experience, MinibatchConfig, OnlineAlgorithm, OnlyUpdate, minibatches, register
from jaxrl.algorithms.losses import clipped_policy_loss, is_clipped
from jaxrl.config.roles import POLICY
from jaxrl.config.schedules import Clock
from jaxrl.engine.arrays import Namespace
from jaxrl.engine.objective import LossAndMetrics, Objective, Segments, Targets, TokenOutputs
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


def rloo_loss(xp: Namespace, out: TokenOutputs, targets: Targets, segments: Segments) -> LossAndMetrics:
    log_ratio, clip = segments.sum(out.logprobs - targets["old_logprobs"]), targets["clip_range"]
    loss = clipped_policy_loss(xp, log_ratio, targets["advantages"], clip, clip)
    terms = {"clip_fraction": is_clipped(xp, log_ratio, clip, clip), "update_kl": log_ratio**2 / 2}
    return segments.sequence_mean(loss), {name: segments.sequence_mean(term) for name, term in terms.items()}


@register(RlooConfig)
class Rloo(OnlineAlgorithm):
    settings: RlooConfig

    def learn_from(self, rollout: Rollout, clock: Clock) -> Experience:
        settings, batch = self.settings, rollout.kept_batch
        old, reference, metrics = self.old_logprobs(rollout)
        returns, per_token = rollout.scores.copy(), {"old_logprobs": old}
        if reference is not None:
            if settings.needs_old_pass:
                returns[rollout.kept] -= settings.beta * batch.sum(old - reference)
            else:
                per_token["reference_logprobs"] = reference  # for the metric alone, since beta is 0
        objective = Objective(
            batch,
            rloo_loss if settings.needs_old_pass else OnlyUpdate(rloo_loss),
            per_token,
            per_sequence={"advantages": leave_one_out(returns)[rollout.kept]},
            scalars={"clip_range": settings.clip_range},
        )
        objectives = list(map(objective.take, minibatches(settings, len(batch.members), self.seed, clock.step)))
        return Experience(objectives, metrics | {"tied_groups": rollout.tied_share}, rollout)
