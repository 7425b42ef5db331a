"""GRPO (Shao et al. 2024): each completion is judged against its group, and the KL is a term of the loss.

Dr. GRPO, DAPO and GSPO are settings of it.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from jaxrl.algorithms.advantages import group_advantages
from jaxrl.algorithms.base import Experience, OnlyUpdate, register
from jaxrl.algorithms.dynamic_sampling import DynamicSampling
from jaxrl.algorithms.losses import bounded_exp, is_clipped, weighted, with_gradient_of
from jaxrl.algorithms.minibatches import MinibatchAlgorithm, MinibatchConfig
from jaxrl.algorithms.own_functions import check_advantages, own_advantages
from jaxrl.algorithms.policy_losses import PolicyLoss, clip_ranges
from jaxrl.config.roles import POLICY
from jaxrl.config.schedules import Clock
from jaxrl.config.user_code import UserFunction
from jaxrl.engine.arrays import Bools, Floats, Namespace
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
    advantages: UserFunction | None = None
    """[Your own function](own-loss.md#your-own-advantages) from scores to advantages: `file.py:name`,
    `package.module:name`, or from Python any callable. `null` takes each score less its group's mean."""
    scale_advantages: bool = True
    """`true` divides each advantage by the standard deviation of its group's scores. It does not apply to your own
    `advantages`."""
    average: Literal["sequence", "token", "constant"] = "sequence"
    """How the tokens' losses are averaged. `sequence` averages within each completion and then over completions,
    `token` over all tokens, and `constant` divides by completions times `rollout.max_new_tokens`."""
    ratio: Literal["token", "sequence"] = "token"
    """Which probability ratio is clipped: each `token`'s own, or with `sequence` their geometric mean."""
    skip_truncated: bool = False
    """Whether the loss leaves out each completion that `rollout.max_new_tokens` cut short."""
    skip_tied_groups: bool = False
    """Whether the loss leaves out each group whose completions all have the same score."""
    dynamic_sampling: bool = False
    """Whether [new prompts take the place](grpo.md#dynamic-sampling) of groups whose rewards are all the same, until
    the batch is full."""
    max_sampling_rounds: PositiveInt = 10
    """The most rounds of `dynamic_sampling` in a step, the first included. After them, tied groups fill the batch."""

    @property
    def user_functions(self) -> dict[str, UserFunction]:
        return super().user_functions | ({} if self.advantages is None else {"advantages": self.advantages})

    @property
    def sampled_roles(self) -> tuple[str, ...]:
        return (POLICY,) * self.group_size

    @property
    def needs_old_pass(self) -> bool:
        return self.updates_per_step > 1

    @property
    def may_learn_from_ties(self) -> bool:
        return self.advantages is not None and not self.skip_tied_groups

    @classmethod
    def defaults_for(cls, given: dict[str, Any]) -> dict[str, Any]:
        return VARIANTS.get(str(given.get("variant")), {}) | super().defaults_for(given)


def grpo_loss(
    variant: tuple[PolicyLoss, str], xp: Namespace, out: TokenOutputs, targets: Targets, segments: Segments
) -> LossAndMetrics:
    policy_loss, ratio = variant
    moved = out.logprobs - targets["old_logprobs"]
    log_ratio = segments.broadcast(segments.sum(moved) * targets["inverse_length"]) if ratio == "sequence" else moved
    if ratio == "sequence" and "importance" in targets:  # or a token's weight would reach all its completion's tokens
        log_ratio = with_gradient_of(xp, log_ratio, moved)
    terms = {"policy_loss": policy_loss(xp, out, targets, log_ratio)}
    if "reference_logprobs" in targets:
        gap = targets["reference_logprobs"] - out.logprobs
        # The ratio starts at 1, but its gradient turns that of KL(reference, policy) into that of KL(policy, reference)
        terms["kl_loss"] = (bounded_exp(xp, gap) - gap - 1) * bounded_exp(xp, targets["kl_correction"] * moved)
    terms = {name: weighted(targets, term) for name, term in terms.items()}
    sums = {name: xp.sum(targets["weight"] * segments.sum(term)) / targets["divisor"] for name, term in terms.items()}
    watched = {"clip_fraction": is_clipped(xp, log_ratio, *clip_ranges(targets)), "update_kl": moved**2 / 2}
    means = {name: segments.sequence_mean(segments.sum(x) * targets["inverse_length"]) for name, x in watched.items()}
    return sums["policy_loss"] + targets["beta"] * sums.get("kl_loss", 0), sums | means


@register(GrpoConfig)
class Grpo(MinibatchAlgorithm, DynamicSampling):
    settings: GrpoConfig

    def check(self, batch_size: int) -> None:
        super().check(batch_size)
        if own := self.functions.get("advantages"):
            check_advantages(own, batch_size, self.settings.group_size, uses_ties=not self.settings.skip_tied_groups)

    def learn_from(self, rollout: Rollout, clock: Clock) -> Experience:
        old, reference, metrics = self.old_logprobs(rollout)
        objectives = list(self.objectives(rollout, old, reference, clock))
        return Experience(objectives, {"tied_groups": rollout.tied_share} | metrics, rollout)

    def objectives(self, rollout: Rollout, old: Floats, reference: Floats | None, clock: Clock) -> Iterator[Objective]:
        settings, batch, kept = self.settings, rollout.kept_batch, rollout.kept
        is_used = kept & ~rollout.tied[:, None] if settings.skip_tied_groups else kept
        used, lengths = is_used[kept], batch.loss_lengths
        counted = used & rollout.stopped[kept] if settings.skip_truncated else used
        # The weight of each completion's tokens, and what it adds to the divisor of its update.
        weight, shares = {
            "sequence": (counted / lengths, used),
            "token": (counted, counted * lengths),
            "constant": (counted, used * self.worker.settings.max_new_tokens),
        }[settings.average]
        advantages = batch.broadcast(self._advantages(rollout, is_used))
        per_token = {"old_logprobs": old, "advantages": advantages, "counts": batch.broadcast(counted)}
        if reference is not None:
            per_token["reference_logprobs"] = reference
        loss = LossVariant(grpo_loss, (self.policy_loss, settings.ratio))
        objective = Objective(
            batch,
            loss if settings.needs_old_pass else OnlyUpdate(loss),
            per_token,
            per_sequence={"weight": weight, "inverse_length": 1 / lengths, "share": shares},
            scalars=settings.model_dump(include={"beta", "kl_correction"}) | settings.clip_ranges,
        )
        for part in self.minibatches(objective, rollout, clock):
            yield replace(part, scalars={**part.scalars, "divisor": max(part.per_sequence["share"].sum(), 1)})

    def _advantages(self, rollout: Rollout, is_used: Bools) -> Floats:
        """One for each completion of the rollout's `kept_batch`."""
        groups = rollout.kept.any(-1)
        if own := self.functions.get("advantages"):
            advantages = own_advantages(own, rollout.scores[groups], is_used[groups])
        else:
            advantages = group_advantages(rollout.scores[groups], self.settings.scale_advantages)
        return advantages[rollout.kept[groups]]
