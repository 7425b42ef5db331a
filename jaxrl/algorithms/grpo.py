"""GRPO (Shao et al. 2024): each completion is judged against its group, and the KL is a term of the loss.

Dr. GRPO, DAPO and GSPO are settings of it.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    model_validator,
)

from jaxrl.algorithms.advantages import group_advantages
from jaxrl.algorithms.base import Experience, MinibatchConfig, OnlineAlgorithm, OnlyUpdate, minibatches, register
from jaxrl.algorithms.losses import bounded_exp, clipped_policy_loss, is_clipped
from jaxrl.config.roles import POLICY
from jaxrl.config.schedules import Clock
from jaxrl.engine.arrays import Floats, Namespace
from jaxrl.engine.objective import LossAndMetrics, LossVariant, Objective, Segments, Targets, TokenOutputs
from jaxrl.rollout.rollout import Rollout

VARIANTS: dict[str, dict[str, Any]] = {
    "dr_grpo": {"beta": 0, "scale_advantages": False, "average": "constant"},
    "dapo": {"beta": 0, "average": "token", "clip_range_high": 0.28, "skip_truncated": True, "skip_tied_groups": True},
    "gspo": {"beta": 0, "ratio": "sequence", "clip_range": 3e-4, "clip_range_high": 4e-4},
}


class GrpoConfig(MinibatchConfig):
    name: Literal["grpo"] = "grpo"
    variant: Literal["grpo", "dr_grpo", "dapo", "gspo"] = "grpo"
    """The paper whose [defaults](grpo.md) the other settings take: `grpo`, `dr_grpo`, `dapo` or `gspo`."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """The number of completions that are sampled for each prompt, at least 2."""
    beta: NonNegativeFloat = 0.04
    """The weight of the KL to the reference, which is a term of the loss. 0 turns it off."""
    kl_correction: bool = True
    """Which gradient the KL term has. `true` gives it that of KL(policy, reference), and `false`, as in GRPO's paper,
    that of KL(reference, policy)."""
    scale_advantages: bool = True
    """`true` divides each advantage by the standard deviation of its group's scores."""
    average: Literal["sequence", "token", "constant"] = "sequence"
    """How the tokens' losses are averaged. `sequence` averages within each completion and then over completions,
    `token` over all tokens, and `constant` divides by completions times `rollout.max_new_tokens`."""
    ratio: Literal["token", "sequence"] = "token"
    """Which probability ratio is clipped: each `token`'s own, or with `sequence` their geometric mean."""
    clip_range_high: PositiveFloat | None = None
    """How far the probability ratio may rise above 1 before it is clipped. `null` uses `clip_range`."""
    skip_truncated: bool = False
    """Whether the loss leaves out each completion that `rollout.max_new_tokens` cut short."""
    skip_tied_groups: bool = False
    """Whether the loss leaves out each group whose completions all have the same score."""

    @property
    def sampled_roles(self) -> tuple[str, ...]:
        return (POLICY,) * self.group_size

    @property
    def needs_old_pass(self) -> bool:
        return self.updates_per_step > 1

    @model_validator(mode="before")
    @classmethod
    def _variant_sets_the_defaults(cls, given: Any) -> Any:
        return VARIANTS.get(str(given.get("variant")), {}) | given if isinstance(given, dict) else given


def grpo_loss(ratio: str, xp: Namespace, out: TokenOutputs, targets: Targets, segments: Segments) -> LossAndMetrics:
    moved, clip = out.logprobs - targets["old_logprobs"], (targets["clip_range"], targets["clip_range_high"])
    log_ratio = segments.broadcast(segments.sum(moved) * targets["inverse_length"]) if ratio == "sequence" else moved
    terms = {"policy_loss": clipped_policy_loss(xp, log_ratio, targets["advantages"], *clip)}
    if "reference_logprobs" in targets:
        gap = targets["reference_logprobs"] - out.logprobs
        # The ratio starts at 1, but its gradient turns that of KL(reference, policy) into that of KL(policy, reference)
        terms["kl_loss"] = (bounded_exp(xp, gap) - gap - 1) * bounded_exp(xp, targets["kl_correction"] * moved)
    sums = {name: xp.sum(targets["weight"] * segments.sum(term)) / targets["divisor"] for name, term in terms.items()}
    watched = {"clip_fraction": is_clipped(xp, log_ratio, *clip), "update_kl": moved**2 / 2}
    means = {name: segments.sequence_mean(segments.sum(x) * targets["inverse_length"]) for name, x in watched.items()}
    return sums["policy_loss"] + targets["beta"] * sums.get("kl_loss", 0), sums | means


@register(GrpoConfig)
class Grpo(OnlineAlgorithm):
    settings: GrpoConfig

    def learn_from(self, rollout: Rollout, clock: Clock) -> Experience:
        old, reference, metrics = self.old_logprobs(rollout)
        objectives = list(self.objectives(rollout, old, reference, clock))
        return Experience(objectives, {"tied_groups": rollout.tied_share} | metrics, rollout)

    def objectives(self, rollout: Rollout, old: Floats, reference: Floats | None, clock: Clock) -> Iterator[Objective]:
        settings, batch, kept = self.settings, rollout.kept_batch, rollout.kept
        teaches = (kept & ~(rollout.tied & settings.skip_tied_groups)[:, None])[kept]
        counted, lengths = teaches & (rollout.stopped[kept] | (not settings.skip_truncated)), batch.loss_lengths
        # The weight of each completion's tokens, and what it adds to the divisor of its update.
        weight, shares = {
            "sequence": (counted / lengths, teaches),
            "token": (counted, counted * lengths),
            "constant": (counted, teaches * self.worker.settings.max_new_tokens),
        }[settings.average]
        divisors = np.bincount(batch.groups, shares).astype(int)
        advantages = batch.broadcast(group_advantages(rollout.scores, settings.scale_advantages)[kept])
        per_token = {"old_logprobs": old, "advantages": advantages}
        if reference is not None:
            per_token["reference_logprobs"] = reference
        loss = LossVariant(grpo_loss, settings.ratio)
        objective = Objective(
            batch,
            loss if settings.needs_old_pass else OnlyUpdate(loss),
            per_token,
            per_sequence={"weight": weight, "inverse_length": 1 / lengths},
        )
        scalars = settings.model_dump(include={"beta", "kl_correction", "clip_range"})
        scalars["clip_range_high"] = settings.clip_range_high or settings.clip_range
        for groups in minibatches(settings, len(divisors), self.seed, clock.step):
            yield replace(objective.take(groups), scalars=scalars | {"divisor": max(divisors[groups].sum(), 1)})
