"""Which sequences go to which device in which micro-batch.

Every device computes as many tokens as the fullest one, so they get equal loads. Attention pads the sequences of a
micro-batch to its longest, so long and short ones go apart. A group stays together where it can, to share its prompt.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from jaxrl.engine.packing import bucket
from jaxrl.engine.positions import DecoderInput
from jaxrl.engine.sequences import Batch

ATTENTION_PARITY = 16_384  # about the length at which a sequence's attention costs as much as its matmuls
TOLERATED_PADDING = 0.03
PROMPTS_PER_PART = 8  # a part of a group is worth this many times its prompt, so that repeating the prompt costs little


class Limits(NamedTuple):
    """The most that one device takes in a micro-batch."""

    tokens: int  # with shared prefixes counted once
    rows: int  # sequences
    length: int  # to which attention pads them
    remat: bool = False


class _Unit(NamedTuple):
    """What is never parted: one sequence, or a coupled group."""

    sequences: range
    group: int
    length: int  # of its longest sequence
    prompt: int  # the tokens that its group shares, beyond those that the whole batch does
    rest: int  # its other tokens

    @property
    def tokens(self) -> int:
        return self.prompt + self.rest


@dataclass
class _Load:
    """Sequences that go to one device together."""

    sequences: list[int] = field(default_factory=list)
    tokens: int = 0

    def add(self, sequences: Sequence[int], tokens: int) -> None:
        self.sequences += sequences
        self.tokens += tokens


def balance(
    batch: Batch, inputs: Sequence[DecoderInput], shards: int, limits_for: Callable[[int, int], Limits], short: int
) -> Iterator[tuple[list[list[int]], Limits]]:
    """Yields each micro-batch's sequences by device, and its limits.

    `limits_for` takes its longest length, and the tokens that its groups need in order to share their prompts.
    Sequences of up to `short` tokens go together, whatever their lengths.
    """
    common = _shared(inputs)
    waiting = sorted(_units(batch, inputs, common), key=attrgetter("tokens"))
    while waiting:
        longest = max(unit.length for unit in waiting)
        chosen, waiting = _longest_class(waiting, longest, short)
        by_group = attrgetter("group")
        groups = [list(members) for _, members in groupby(sorted(chosen, key=by_group), by_group)]
        sharing = (min(common + _joined(x).tokens, PROMPTS_PER_PART * (common + x[0].prompt)) for x in groups if x[1:])
        limits = limits_for(longest, max(sharing, default=0))
        loads = _deal_groups(groups, shards, limits._replace(tokens=limits.tokens - common))
        for start in range(0, sum(bool(load.sequences) for load in loads), shards):
            _top_up(devices := loads[start : start + shards], waiting, limits)
            yield [sorted(load.sequences) for load in devices], limits


def _shared(inputs: Sequence[DecoderInput]) -> int:
    return min(map(inputs[0].shared_with, inputs))


def _units(batch: Batch, inputs: Sequence[DecoderInput], common: int) -> Iterator[_Unit]:
    for group, members in enumerate(batch.members):
        shared = _shared([inputs[n] for n in members])
        for sequences in [members] if batch.coupled else (range(n, n + 1) for n in members):
            lengths = [len(inputs[n].ids) for n in sequences]
            yield _Unit(sequences, group, max(lengths), shared - common, sum(lengths) - shared * len(lengths))


def _longest_class(units: list[_Unit], longest: int, short: int) -> tuple[list[_Unit], list[_Unit]]:
    """Parts the units that are about as long as the longest from the others.

    A shorter one stays with its group if attention's padding costs less than computing its prompt again.
    """
    shortest = longest // 2 if longest > short else 0
    groups = {x.group for x in units if x.length > shortest and x.prompt * ATTENTION_PARITY >= longest**2}
    chosen, others = list[_Unit](), list[_Unit]()
    for unit in units:
        (chosen if unit.length > shortest or unit.group in groups else others).append(unit)
    return chosen, others


def _deal_groups(groups: list[list[_Unit]], shards: int, limits: Limits) -> list[_Load]:
    """Deals whole groups, then halves of groups and so on, and keeps the deal that computes the fewest tokens."""
    size, deals = max(map(len, groups)), []
    while True:
        parts = [_joined(part) for group in groups for part in _split(group, size)]
        if size == 1 or all(x.tokens <= limits.tokens and len(x.sequences) <= limits.rows for x in parts):
            loads = _deal(parts, shards, limits)
            deals.append((computed := shards * sum(load.tokens for load in loads[::shards]), loads))
            if size == 1 or computed * (1 - TOLERATED_PADDING) <= sum(part.tokens for part in parts):
                return min(deals, key=lambda deal: deal[0])[1]
        size = math.ceil(size / 2)


def _split(group: list[_Unit], size: int) -> list[list[_Unit]]:
    count = math.ceil(len(group) / size)
    return [group[start::count] for start in range(count)]


def _joined(units: list[_Unit]) -> _Load:
    return _Load([n for unit in units for n in unit.sequences], units[0].prompt + sum(unit.rest for unit in units))


def _deal(parts: list[_Load], shards: int, limits: Limits) -> list[_Load]:
    """Deals into as few micro-batches as will hold the parts. The fullest load comes first."""
    parts = sorted(parts, key=lambda part: -part.tokens)
    rows = sum(len(part.sequences) for part in parts)
    fewest = max(sum(part.tokens for part in parts) / max(limits.tokens, parts[0].tokens, 1), rows / limits.rows)
    count = math.ceil(min(fewest, len(parts)) / shards)
    while not (loads := _try_deal(parts, count * shards, limits, even_rows=math.ceil(rows / (count * shards)))):
        count += math.ceil(count / 16)
    return sorted(loads, key=lambda load: (-load.tokens, -len(load.sequences)))


def _try_deal(parts: list[_Load], count: int, limits: Limits, even_rows: int) -> list[_Load] | None:
    """Gives each part to the lightest load that has room. Loads that are short of their even share of rows go first."""
    loads, (tokens, rows) = [_Load() for _ in range(count)], np.zeros((2, count), int)
    for part in parts:
        new_rows = rows + len(part.sequences)
        fits = (rows == 0) | ((new_rows <= limits.rows) & (tokens + part.tokens <= limits.tokens))
        if not fits.any():
            return None
        even = fits & ((rows == 0) | (new_rows <= bucket(even_rows, 2, smallest=1)))
        lightest = np.where(even if even.any() else fits, tokens, np.inf).argmin()
        loads[lightest].add(part.sequences, part.tokens)
        tokens[lightest], rows[lightest] = loads[lightest].tokens, new_rows[lightest]
    return loads


def _top_up(devices: list[_Load], shorter: list[_Unit], limits: Limits) -> None:
    """Moves shorter units, which are sorted by their tokens, into what would be padding."""
    target = devices[0].tokens
    for load in reversed(devices):
        while index := bisect_right(shorter, target - load.tokens, key=attrgetter("tokens")):
            unit = shorter[index - 1]
            # A further row costs every device its attention, which a few tokens do not repay.
            is_worth_a_row = unit.tokens > max(2 * TOLERATED_PADDING * target, limits.length**2 / ATTENTION_PARITY / 4)
            rows = limits.rows if is_worth_a_row else max(len(device.sequences) for device in devices)
            if len(load.sequences) + len(unit.sequences) > rows:
                break
            load.add(shorter.pop(index - 1).sequences, unit.tokens)
