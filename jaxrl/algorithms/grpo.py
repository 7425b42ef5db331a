"""GRPO (Shao et al. 2024): each answer is judged against the others to its prompt, and the KL is a term of the loss.

Dr. GRPO, DAPO and GSPO are settings of it.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxrl.algorithms.advantages import group_advantages
from jaxrl.algorithms.base import Algorithm, Experience, rows_of
from jaxrl.algorithms.losses import bounded_exp, clipped_policy_loss, is_clipped
from jaxrl.config.algorithms import GrpoConfig
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.config.schedules import Clock
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Array, Floats, Namespace
from jaxrl.engine.objective import Objective, TokenOutputs
from jaxrl.rollout.rollout import Rollout


class GrpoTargets(NamedTuple):
    """Each is [prompts, group, tokens], or has 1 for its last axis."""

    weight: Array
    in_answer: Array  # 1 / (tokens in the answer), and 0 on padding
    old_logprobs: Array
    reference_logprobs: Array
    advantages: Array


def grpo_loss(
    ratio: str, xp: Namespace, out: TokenOutputs, targets: GrpoTargets, scalars: Mapping[str, Array]
) -> tuple[Array, dict[str, Array]]:
    moved = out.logprobs - targets.old_logprobs
    log_ratio = xp.sum(targets.in_answer * moved, axis=-1, keepdims=True) if ratio == "sequence" else moved
    clip = scalars["clip_range"], scalars["clip_range_high"]
    gap = targets.reference_logprobs - out.logprobs
    # The ratio is 1 at first, but its gradient turns that of KL(reference, policy) into that of KL(policy, reference).
    kl = (bounded_exp(xp, gap) - gap - 1) * bounded_exp(xp, scalars["kl_correction"] * moved)
    terms = {"policy_loss": clipped_policy_loss(xp, log_ratio, targets.advantages, *clip), "kl_loss": kl}
    sums = {name: xp.sum(targets.weight * term) for name, term in terms.items()}
    watched = {"clip_fraction": is_clipped(xp, log_ratio, *clip), "update_kl": moved**2 / 2}
    means = {name: xp.sum(targets.in_answer * term) / scalars["answers"] for name, term in watched.items()}
    return sums["policy_loss"] + scalars["beta"] * sums["kl_loss"], sums | means


def only_update_loss(
    ratio: str, xp: Namespace, out: TokenOutputs, targets: GrpoTargets, scalars: Mapping[str, Array]
) -> tuple[Array, dict[str, Array]]:
    """The weights are still those that sampled, so this pass gives the old log-probs. `targets` has the sampler's."""
    loss, metrics = grpo_loss(ratio, xp, out, targets._replace(old_logprobs=out.constant_logprobs), scalars)
    return loss, metrics | {
        "kl": xp.sum(out.logprobs - targets.reference_logprobs) / scalars["answers"],
        "entropy": xp.sum(out.entropy) / scalars["tokens"],
        "sampler_gap": xp.sum(xp.abs(out.logprobs - targets.old_logprobs)) / scalars["tokens"],
    }


LOSSES = {
    (ratio, is_only): partial(only_update_loss if is_only else grpo_loss, ratio)
    for ratio in ("token", "sequence")
    for is_only in (False, True)
}


class Grpo(Algorithm):
    settings: GrpoConfig

    @property
    def has_one_update(self) -> bool:
        return self.settings.epochs == self.settings.minibatches == 1

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        rollout = self.sampler.sample(examples, [POLICY] * self.settings.group_size, clock)
        metrics = {"tied_groups": rollout.tied_share}
        if self.has_one_update:
            old, reference = rollout.sampler_logprobs, self.engine.forward(REFERENCE, rollout.batch).logprobs
        else:
            outputs, reference, measured = self.before_updates(rollout)
            old, metrics = outputs.logprobs, metrics | measured
        return Experience(self.objectives(rollout, old, reference, clock), metrics, rollout)

    def objectives(self, rollout: Rollout, old: Floats, reference: Floats, clock: Clock) -> list[Objective]:
        settings, batch = self.settings, rollout.batch
        groups = ~(rollout.tied & settings.skip_tied_groups)
        counted = batch.mask & groups[:, None, None] & (rollout.stopped | (not settings.skip_truncated))[..., None]
        in_answer = batch.mask / batch.lengths[..., None]
        # Each token's weight, and what each prompt adds to the number that an update's weights are divided by.
        weight, divisor = {
            "sequence": (counted * in_answer, groups * settings.group_size),
            "token": (counted, counted.sum((1, 2))),
            "constant": (counted, groups * counted[0].size),
        }[settings.average]
        advantages = group_advantages(rollout.scores, settings.scale_advantages)[..., None]
        targets = GrpoTargets(weight, in_answer, old, reference, advantages)

        scalars = settings.model_dump(include={"beta", "kl_correction", "clip_range"})
        scalars["clip_range_high"] = settings.clip_range_high or settings.clip_range
        objectives, loss = [], LOSSES[settings.ratio, self.has_one_update]
        for rows in self.minibatches(len(batch.prompts), clock):
            part = rows_of(targets, rows)
            part = part._replace(weight=part.weight / np.float32(max(divisor[rows].sum(), 1)))
            counts = {"answers": batch.lengths[rows].size, "tokens": int(batch.lengths[rows].sum())}
            objectives.append(Objective(batch.take(rows), loss, part, scalars | counts))
        return objectives
