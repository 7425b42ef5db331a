"""From a batch to the micro-batches of one pass over it."""

from collections.abc import Iterator
from functools import partial

from jaxrl.engine.memory import Budget
from jaxrl.engine.packing import MicroBatch, bucket, length_classes, micro_batches
from jaxrl.engine.positions import ImageLayout
from jaxrl.engine.sequences import Batch


def plan_pass(role: str, batch: Batch, image_layout: ImageLayout, budget: Budget) -> Iterator[tuple[MicroBatch, bool]]:
    """Each with whether to remat."""
    shards, fineness, fit = (
        budget.row_shards,
        budget.fineness,
        partial(budget.split, role, samples=batch.lengths.shape[1]),
    )
    for rows, longest in length_classes(batch, lambda longest: shards * fit(longest)[0], fineness.classes):
        size, remat = fit(longest)
        parts = micro_batches(
            batch, rows, image_layout, shards, size, bucket(longest, fineness.lengths), fineness.tokens
        )
        yield from ((part, remat) for part in parts)
