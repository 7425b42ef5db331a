"""Which part of a call's work each rank gets. Rank 0 holds the whole, and no other rank needs to."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jaxrl.engine.arrays import Array, Indices


class Transport(Protocol):
    """Carries objects between rank 0 and each other rank. With one rank, nothing is copied."""

    rank: int
    size: int

    def scatter(self, shares: Sequence[Any]) -> None:
        """On rank 0, sends the other ranks a share each, in their order. Each waits for it in `from_leader`."""

    def to_leader(self, value: Any) -> list[Any]:
        """Every rank calls it. Returns their values on rank 0, and nothing on the others."""


class Rows(NamedTuple):
    """Of the equal parts into which the mesh cuts an array's first axis, those that lie on one rank's devices.

    Ranks that differ only along `mesh.tensor` hold the same ones.
    """

    own: Sequence[int]
    total: int

    def indices(self, length: int) -> Indices:
        return np.arange(length).reshape(self.total, -1)[list(self.own)].ravel()

    def take(self, work: Any) -> Any:
        """This rank's part of an array, or of nested tuples of them."""
        if work is None or len(self.own) == self.total:
            return work
        if isinstance(work, tuple):
            return getattr(work, "_make", tuple)(map(self.take, work))
        return work[self.indices(work.shape[0])]


def joined(parts: Sequence[Array], rows: Sequence[Rows]) -> Array:
    """The whole array, from the part that each rank holds."""
    first, (own, total) = parts[0], rows[0]
    if len(own) == total:
        return first
    whole = np.empty((len(first) // len(own) * total, *first.shape[1:]), first.dtype)
    for part, held in zip(parts, rows, strict=True):
        whole[held.indices(len(whole))] = part
    return whole
