"""On-policy distillation (Agarwal et al. 2024): a teacher grades each token that the policy samples.

A token's advantage is log teacher - log policy. At each position, the expected gradient is that of KL(policy, teacher).
"""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from jaxrl.algorithms.advantages import leave_one_out
from jaxrl.algorithms.base import Experience, OnlineAlgorithm, OnlyUpdate, register
from jaxrl.algorithms.importance import AUTO_IMPORTANCE_CAP, with_importance_weights
from jaxrl.algorithms.losses import weighted
from jaxrl.config.algorithm import AlgorithmConfig
from jaxrl.config.fields import Quantization, Text
from jaxrl.config.roles import POLICY, TEACHER, RoleConfig
from jaxrl.config.schedules import Clock
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Floats, Namespace
from jaxrl.engine.objective import LossAndMetrics, Objective, Segments, Targets, TokenOutputs
from jaxrl.engine.sequences import Batch


class DistillConfig(AlgorithmConfig):
    name: Literal["distill"] = "distill"
    teacher: Text
    """The model to learn from, in any form that `model.path` takes and with the policy's tokenizer. A hub id may end in
    `@revision`. The run records the commit."""
    teacher_quantization: Quantization | None = None
    """The format in which the teacher's layers are stored: `nf4` or `int8`. `null` keeps them in `model.dtype`."""
    teacher_weight: PositiveFloat = 1.0
    """The weight of the KL to the teacher beside [any rewards](distill.md#with-rewards), in reward per nat."""
    group_size: PositiveInt = 1
    """The number of completions that are sampled for each prompt."""

    headline = "teacher_kl"
    eval_metrics = ("teacher_kl",)
    model_settings = ("teacher",)
    cheaper_settings = MappingProxyType({"teacher_quantization": "nf4"})

    @property
    def roles(self) -> dict[str, RoleConfig]:
        teacher = RoleConfig(source="teacher", quantization=self.teacher_quantization)
        return {POLICY: RoleConfig(is_trained=True), TEACHER: teacher}

    @property
    def sampled_roles(self) -> tuple[str, ...]:
        return (POLICY,) * self.group_size

    @property
    def needs_rewards(self) -> bool:
        return False


def distill_loss(xp: Namespace, out: TokenOutputs, targets: Targets, segments: Segments) -> LossAndMetrics:
    kl = targets["old_logprobs"] - targets["teacher_logprobs"]
    advantages = segments.broadcast(targets["advantages"]) - targets["teacher_weight"] * kl
    ratio = xp.exp(out.logprobs - targets["old_logprobs"])  # it is 1, and has the log-prob's gradient
    loss = segments.token_mean(weighted(targets, -advantages * ratio))
    return loss, {"teacher_kl": segments.token_mean(weighted(targets, kl))}


@register(DistillConfig)
class Distill(OnlineAlgorithm):
    settings: DistillConfig

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        """Trains on every completion. One that no reward scored learns from the teacher alone."""
        settings, rollout = self.settings, self.roll_out(examples, clock)
        batch, sampled = rollout.batch, rollout.sampler_logprobs
        # Without groups, a completion's baseline is the rest of the step.
        scores = rollout.scores if settings.group_size > 1 else rollout.scores.T
        objective = Objective(
            batch,
            OnlyUpdate(distill_loss),
            per_token={"old_logprobs": sampled, "teacher_logprobs": self.engine.forward(TEACHER, batch).logprobs},
            per_sequence={"advantages": np.nan_to_num(leave_one_out(scores)).ravel()},
            scalars={"teacher_weight": settings.teacher_weight},
        )
        if self.worker.settings.server:
            objective = with_importance_weights(objective, sampled, AUTO_IMPORTANCE_CAP)
        return Experience([objective], rollout=rollout)

    def eval_figures(self, batch: Batch, logprobs: Floats) -> dict[str, Floats]:
        return {"teacher_kl": batch.sum(logprobs - self.engine.forward(TEACHER, batch).logprobs) / batch.loss_lengths}
