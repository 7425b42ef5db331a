"""Supervised fine-tuning: the likelihood of the completions in the data."""

from collections.abc import Sequence
from typing import Literal

from jaxrl.algorithms.base import Algorithm, Experience, register
from jaxrl.config.algorithm import AlgorithmConfig
from jaxrl.config.roles import POLICY, RoleConfig
from jaxrl.config.schedules import Clock
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Namespace
from jaxrl.engine.objective import LossAndMetrics, Objective, Segments, Targets, TokenOutputs
from jaxrl.engine.sequences import Batch


class SftConfig(AlgorithmConfig):
    name: Literal["sft"] = "sft"

    rows = "demonstrations"
    eval_metrics = ("entropy",)

    @property
    def roles(self) -> dict[str, RoleConfig]:
        return {POLICY: RoleConfig(is_trained=True)}


def sft_loss(xp: Namespace, out: TokenOutputs, targets: Targets, segments: Segments) -> LossAndMetrics:
    return -segments.token_mean(out.logprobs), {"entropy": segments.token_mean(out.entropy)}


@register(SftConfig)
class Sft(Algorithm):
    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        return Experience([Objective(self.batch_of(examples), sft_loss)])

    def eval_weight(self, batch: Batch) -> int:
        return int(batch.loss_lengths.sum())
