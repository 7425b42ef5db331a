"""What decoding needs beyond the array API. Each engine supplies these, and the maths is written once against them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxrl.engine.arrays import Array, Namespace


class Operations(NamedTuple):
    xp: Namespace
    take: Callable[[Array, Array], Array]  # x[indices] along the first axis, with indices of one axis that are in range
    write: Callable[[Array, Array, Array], Array]  # x[indices] = rows, in place. Returns x
    scores: Callable[[Array, Array], Array]  # queries @ keys.mT, in float32
    largest: Callable[[Array, int], Array]  # that many of each row's values, from the largest down
    # (predicate, a shortcut, the general way). The shortcut may be taken only if the predicate holds.
    either: Callable[[Array, Callable[[], Array], Callable[[], Array]], Array]
    # (a table of reads, step(chunk's number, state), state). It may leave out the chunks of padding.
    over_chunks: Callable[[Array, Callable[[Any, Any], Any], Any], Any]
    remember: Callable[[Callable[..., Any]], Callable[..., Any]]  # caches a function, where no compiler does
