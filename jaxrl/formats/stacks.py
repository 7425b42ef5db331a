"""Stacks: arrays with one weight of several layers along their first axis, which JAX scans and Orbax stores.

`model.layers.*.x` holds every `model.layers.N.x`. Where layers differ, `model.layers.*4+3.x` holds layers 3, 7, 11...
"""

import re
from collections.abc import Hashable, Sequence

STACK = re.compile(r"(?<=\.layers\.)\*(?:(\d+)\+(\d+))?(?=\.)")

Stage = tuple[range, ...]  # stacks of equal length, whose layers take turns


def stages_of(kinds: Sequence[Hashable]) -> list[Stage]:
    """Cuts the layers into runs that each repeat one pattern of kinds, so that each pattern is compiled once."""

    def repeated(start: int, period: int) -> int:
        """The layers from `start` that whole repeats of the pattern cover. A pattern of several layers must recur."""
        ends = (n for n in range(start + period, len(kinds)) if kinds[n] != kinds[n - period])
        repeats = (next(ends, len(kinds)) - start) // period
        return repeats * period if repeats > 1 or period == 1 else 0

    stages, start = [], 0
    while start < len(kinds):
        period = max(range(1, len(kinds) - start + 1), key=lambda period: repeated(start, period))
        stop = start + repeated(start, period)
        stages.append(tuple(range(first, stop, period) for first in range(start, start + period)))
        start = stop
    return stages


def stack_name(layers: range) -> str:
    """What stands for these layers in a tensor's name."""
    return "*" if (layers.start, layers.step) == (0, 1) else f"*{layers.step}+{layers.start}"


def is_stacked(name: str) -> bool:
    return bool(STACK.search(name))


def unstacked(name: str, count: int) -> list[str]:
    """The names of the `count` tensors in a stack."""
    found = STACK.search(name)
    assert found
    step, start = int(found[1] or 1), int(found[2] or 0)
    return [STACK.sub(str(start + step * index), name) for index in range(count)]
