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
from jaxrl.algorithms.rollout import Rollout
from jaxrl.config.algorithms import GrpoConfig
from jaxrl.data.examples import Example
from jaxrl.engine import POLICY, Array, Floats, Namespace, Objective, TokenOutputs
from jaxrl.schedules import Clock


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


LOSSES = {ratio: partial(grpo_loss, ratio) for ratio in ("token", "sequence")}


class Grpo(Algorithm):
    settings: GrpoConfig

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        rollout = self.sampler.sample(examples, [POLICY] * self.settings.group_size, clock)
        old, reference, metrics = self.before_updates(rollout)
        objectives = self.objectives(rollout, old.logprobs, reference, clock)
        return Experience(objectives, metrics | {"tied_groups": rollout.tied_share}, rollout)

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
        objectives = []
        for rows in self.minibatches(len(batch.prompts), clock):
            part = rows_of(targets, rows)
            part = part._replace(weight=part.weight / np.float32(max(divisor[rows].sum(), 1)))
            answers = {"answers": batch.lengths[rows].size}
            objectives.append(Objective(batch.take(rows), LOSSES[settings.ratio], part, scalars | answers))
        return objectives
