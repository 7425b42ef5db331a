"""What the loop asks of an algorithm, and the ways of forming batches that several of them share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl.config.algorithms import Clipped
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.config.schedules import Clock
from jaxrl.data.datasets import NO_DATA, Dataset
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import AlgorithmState, Floats, Metrics
from jaxrl.engine.objective import Objective, TokenOutputs
from jaxrl.engine.packing import bucket
from jaxrl.engine.randomness import generator
from jaxrl.engine.sequences import Batch
from jaxrl.rollout.rollout import Rollout, Sampler


@dataclass(frozen=True)
class Experience:
    """What `collect` hands the loop."""

    objectives: Sequence[Objective]  # an optimiser step each; the step's metrics are their mean
    metrics: Metrics = field(default_factory=dict)
    rollout: Rollout | None = None
    replays: Sequence[Objective] = ()  # further optimiser steps on old data, which the metrics leave out


class Algorithm:
    def __init__(self, settings: Any, sampler: Sampler, data: Dataset = NO_DATA) -> None:
        self.settings, self.sampler, self.engine, self.data = settings, sampler, sampler.engine, data
        self.state: AlgorithmState = {}

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        raise NotImplementedError

    def before_updates(self, rollout: Rollout) -> tuple[TokenOutputs, Floats, Metrics]:
        """The policy's outputs on its own answers, the reference's log-probs, and what they say about the policy."""
        batch, mask = rollout.batch, rollout.batch.mask
        # Not the sampler's log-probs: in bfloat16 they differ enough to start the ratio away from 1.
        old, reference = self.engine.forward(POLICY, batch), self.engine.forward(REFERENCE, batch).logprobs
        metrics = {
            "kl": float((old.logprobs.astype(np.float64) - reference).sum(-1).mean()),
            "entropy": float(old.entropy[mask].mean()),
            "sampler_gap": float(np.abs(old.logprobs - rollout.sampler_logprobs)[mask].mean()),
        }
        return old, reference, metrics

    def minibatches(self, prompts: int, clock: Clock) -> Iterator[NDArray[Any]]:
        """The rows of each update. The answers to one prompt stay together."""
        settings: Clipped = self.settings
        for epoch in range(settings.epochs):
            shuffle = generator(self.sampler.config.train.seed, "minibatches", clock.step, epoch)
            # A whole batch keeps its order, and so is split and rounded as in the passes before.
            order = shuffle.permutation(prompts) if settings.minibatches > 1 else np.arange(prompts)
            yield from np.array_split(order, settings.minibatches)


def rows_of(targets: Any, rows: NDArray[Any]) -> Any:
    return type(targets)(*(array[rows].astype(np.float32) for array in targets))


def given_answers(examples: Sequence[Example]) -> Batch:
    """The answers in the data. The width follows the longest text, so that it adds no shapes to compile."""
    lengths = np.array([[len(answer.ids) for answer in example.completions] for example in examples], np.int32)
    shape = (
        *lengths.shape,
        bucket(max(len(each.ids) + int(own.max()) for each, own in zip(examples, lengths, strict=True))),
    )
    responses, wanted = np.zeros(shape, np.int32), np.zeros(shape, bool)
    for (row, sample), length in np.ndenumerate(lengths):
        responses[row, sample, :length], wanted[row, sample, :length] = examples[row].completions[sample]
    return Batch(
        [example.ids for example in examples], responses, lengths, wanted, [each.prompt_images for each in examples]
    )
