"""What the maths that is written once for both engines needs beyond the array API. Each engine supplies these."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxrl.engine.arrays import Array, Namespace


class Operations(NamedTuple):
    xp: Namespace
    take: Callable[[Array, Array], Array]  # x[indices] along the first axis, with indices of one axis that are in range
    write: Callable[[Array, Array, Array], Array]  # x[indices] = rows, in place. Returns x
    add: Callable[[Array, Array, Array], Array]  # x[indices] += rows, in place. An index may repeat. Returns x
    scores: Callable[[Array, Array], Array]  # queries @ keys.mT, in float32
    # (vectors, matrices, rows) -> vectors @ matrices[rows], with no copy of all those rows. Each array has four axes.
    times_rows: Callable[[Array, Array, Array], Array]
    solve: Callable[[Array, Array], Array]  # (lower, x) -> inverse(1 + lower) @ x. `lower` is strictly lower triangular
    silu: Callable[[Array], Array]
    largest: Callable[[Array, int], Array]  # that many of each row's values, from the largest down
    # (predicate, a shortcut, the general way). The shortcut may be taken only if the predicate holds.
    either: Callable[[Array, Callable[[], Array], Callable[[], Array]], Array]
    # (a table of reads or of Chunks, step(chunk's number, state), state). It may leave out the chunks of padding.
    over_chunks: Callable[[Array, Callable[[Any, Any], Any], Any], Any]
    back_over_chunks: Callable[[Array, Callable[[Any, Any], Any], Any], Any]  # the same, from the last chunk
    # (function, its arguments, the gradients of its results) -> the gradients of its arguments
    pull_back: Callable[[Callable[..., Any], Any, Any], Any]
    remember: Callable[[Callable[..., Any]], Callable[..., Any]]  # caches a function, where no compiler does
