"""Supervised fine-tuning: the likelihood of the answers in the data."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl.algorithms.base import Algorithm, Experience, given_answers
from jaxrl.config.schedules import Clock
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Array, Namespace
from jaxrl.engine.objective import Objective, TokenOutputs


class SftTargets(NamedTuple):
    weight: Array  # [rows, 1, tokens]: 1 / (answer tokens in the optimiser step), and 0 elsewhere


def sft_loss(
    xp: Namespace, out: TokenOutputs, targets: SftTargets, scalars: Mapping[str, Array]
) -> tuple[Array, dict[str, Array]]:
    return -xp.sum(targets.weight * out.logprobs), {"entropy": xp.sum(targets.weight * out.entropy)}


class Sft(Algorithm):
    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        batch = given_answers(examples)
        weight = (batch.mask / batch.mask.sum()).astype(np.float32)
        return Experience([Objective(batch, sft_loss, SftTargets(weight), {})])
