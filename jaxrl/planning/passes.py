"""From a batch to the micro-batches of one pass over it."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxrl.config import TrainConfig
from jaxrl.engine import Batch
from jaxrl.planning.memory import Budget
from jaxrl.planning.packing import MicroBatch, bucket, length_classes, micro_batches
from jaxrl.planning.roles import Network
from jaxrl.planning.scenery import Scenery


class Fineness(NamedTuple):
    """How many sizes there are for each doubling. More of them waste less, and cost more compiling."""

    classes: int
    lengths: int
    tokens: int


def plan_pass(
    batch: Batch,
    scenery: Scenery,
    networks: list[Network],
    train: TrainConfig,
    budget: Budget,
    shards: int,
    fineness: Fineness,
) -> Iterator[tuple[MicroBatch, bool]]:
    """Each with whether to remat."""

    def fit(longest: int) -> tuple[int, bool]:
        return budget.split(train, networks, bucket(longest, fineness.lengths), batch.lengths.shape[1])

    for rows, longest in length_classes(batch, lambda longest: shards * fit(longest)[0], fineness.classes):
        size, remat = fit(longest)
        parts = micro_batches(batch, rows, scenery, shards, size, bucket(longest, fineness.lengths), fineness.tokens)
        yield from ((part, remat) for part in parts)
