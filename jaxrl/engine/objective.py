"""Objectives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxrl.engine.arrays import Array, Namespace
from jaxrl.engine.sequences import Batch


class TokenOutputs(NamedTuple):
    """float32 [prompts, samples, tokens], zero outside the mask, and None where the role has no such head.

    Each is read at the position before its token. Log-probs are those of the tempered, untruncated distribution.
    """

    logprobs: Array = None
    entropy: Array = None
    values: Array = None
    constant_logprobs: Array = None  # for a loss: the log-probs again, with no gradient


# (namespace, outputs, targets, scalars) -> (loss, metrics). The loss and each metric is a weighted sum over prompts, so
# an engine may split the batch as it likes, and fill it up with prompts whose outputs and targets are all zero.
Loss = Callable[[Namespace, TokenOutputs, Any, Mapping[str, Array]], tuple[Array, dict[str, Array]]]


@dataclass(frozen=True)
class Objective:
    """What one optimiser step minimises."""

    batch: Batch
    loss: Loss  # compiled once, so pass the same object every time
    targets: Any  # a NamedTuple of float32 arrays, each with prompts as its first axis
    scalars: Mapping[str, float]
