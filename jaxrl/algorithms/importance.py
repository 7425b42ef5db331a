"""Decoupled PPO: truncated importance weights for tokens from a stale or different sampler.

The clipped ratio stays that to the trainer's own policy at the start of the step. A weight covers the rest of the way.
"""

from dataclasses import dataclass, replace

from jaxrl.algorithms.base import OnlyUpdate
from jaxrl.algorithms.losses import bounded_exp
from jaxrl.engine.arrays import Array, Floats, Namespace
from jaxrl.engine.objective import Loss, LossAndMetrics, Objective, Segments, Targets, TokenOutputs

AUTO_IMPORTANCE_CAP = 2.0


def importance_weights(xp: Namespace, old_logprobs: Array, sampler_logprobs: Array, cap: Array) -> Array:
    return xp.clip(bounded_exp(xp, old_logprobs - sampler_logprobs), max=cap)


def with_importance_weights(objective: Objective, sampler_logprobs: Floats, cap: float) -> Objective:
    """Gives the objective's loss the target `importance`, a weight for each token, and logs those weights."""
    return replace(
        objective,
        loss=_ImportanceWeighted(objective.loss),
        per_token={**objective.per_token, "sampler_logprobs": sampler_logprobs},
        scalars={**objective.scalars, "importance_cap": cap},
    )


@dataclass(frozen=True)
class _ImportanceWeighted:
    loss: Loss

    def __call__(self, xp: Namespace, out: TokenOutputs, targets: Targets, segments: Segments) -> LossAndMetrics:
        old = xp.stop_gradient(out.logprobs) if isinstance(self.loss, OnlyUpdate) else targets["old_logprobs"]
        sampler, cap = targets["sampler_logprobs"], targets["importance_cap"]
        weights = importance_weights(xp, old, sampler, cap)
        loss, metrics = self.loss(xp, out, {**targets, "importance": weights}, segments)
        return loss, metrics | {
            "importance_weight": segments.token_mean(weights),
            "importance_truncated": segments.token_mean(xp.astype(weights >= cap, weights.dtype)),
        }
