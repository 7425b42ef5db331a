"""Several clipped updates on one rollout, as PPO, GRPO and RLOO make them."""

from collections.abc import Iterator

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from jaxrl.config.algorithm import AlgorithmConfig
from jaxrl.engine.arrays import Indices
from jaxrl.engine.randomness import generator


class MinibatchConfig(AlgorithmConfig):
    epochs: PositiveInt = 1
    """The number of passes over each rollout."""
    minibatches: PositiveInt = 1
    """The number of updates into which each pass over a rollout is split."""
    clip_range: PositiveFloat = 0.2
    """How far the probability ratio to the policy that sampled may move from 1 before it is clipped."""

    @property
    def updates_per_epoch(self) -> int:
        return self.minibatches

    @property
    def updates_per_step(self) -> int:
        return self.epochs * self.minibatches

    def check_job(self, batch_size: int, is_streaming: bool) -> None:
        if self.minibatches > batch_size:
            raise ValueError(f"algorithm.minibatches ({self.minibatches}) is above train.batch_size ({batch_size})")


def minibatches(settings: MinibatchConfig, groups: int, seed: int, step: int) -> Iterator[Indices]:
    """Yields the groups of each update."""
    for epoch in range(settings.epochs):
        shuffle = generator(seed, "minibatches", step, epoch)
        # A whole batch keeps its order, and so is split and rounded as in the passes before.
        order = shuffle.permutation(groups) if settings.minibatches > 1 else np.arange(groups)
        yield from np.array_split(order, settings.minibatches)
