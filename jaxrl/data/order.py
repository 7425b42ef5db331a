"""Which rows each step takes. The step number is the whole position, so a resume has nothing to restore."""

from functools import lru_cache
from typing import Any

from numpy.typing import NDArray

from jaxrl.engine.randomness import generator

STREAM_BLOCK = 1024  # rows


def rows_of_step(seed: int, step: int, batch_size: int, rows: int) -> list[int]:
    """The indices of a step's rows. Epochs follow each other, each in its own order, so no batch is short."""
    positions = range((step - 1) * batch_size, step * batch_size)
    return [int(_order(seed, position // rows, rows)[position % rows]) for position in positions]


def stream_rows_of_step(seed: int, step: int, batch_size: int) -> list[int]:
    """The indices of a step's rows in a stream, which is shuffled a block at a time."""
    first, within = (step - 1) * batch_size, rows_of_step(seed, step, batch_size, STREAM_BLOCK)
    return [(first + n) // STREAM_BLOCK * STREAM_BLOCK + place for n, place in enumerate(within)]


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, rows: int) -> NDArray[Any]:
    return generator(seed, "data order", epoch).permutation(rows)
