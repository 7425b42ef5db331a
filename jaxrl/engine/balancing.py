"""Which sequences go to which device in which micro-batch, and how many tokens each micro-batch has.

JAX compiles a program for each size. So its sizes are chosen first, from a few, and sequences are dealt to fill them.
torch takes any size, and gets micro-batches that are about equal. A group stays together where it can, to share its
prompt.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from jaxrl.engine.packing import bucket, packed_length
from jaxrl.engine.positions import DecoderInput
from jaxrl.engine.sequences import Batch

PROMPTS_PER_PART = 8  # a part of a group is worth this many times its prompt, so that repeating the prompt costs little
TOLERATED_PADDING = 0.25  # of a pass. Beyond it, further sizes are worth compiling
NEARLY_FULL = 7 / 8  # of a size, from which it is taken in place of several smaller ones
SIZE_STEP = 64  # every size is a multiple of it
SHORT = 256  # rows of up to this many tokens are padded together, whatever their lengths


class Limits(NamedTuple):
    """The most that one device takes in a micro-batch."""

    tokens: int  # with shared prefixes counted once
    rows: int  # sequences
    sizes: tuple[int, ...] = ()  # the token counts to compile for, which rise to `tokens`. With none, any will do
    remat: bool = False
    worth_largest: int = 0  # the tokens from which the largest size is worth its memory, if smaller ones would do

    def size_for(self, waiting: float, largest: int) -> int:
        """The size of the next micro-batch, with that many tokens `waiting` for each device."""
        if not self.sizes:
            return max(min(math.ceil(waiting), self.tokens), largest)
        holding = [size for size in self.sizes if size >= largest]
        others = holding if waiting >= self.worth_largest else holding[:-1]
        return max([holding[0], *(size for size in others if waiting > NEARLY_FULL * size)])

    def larger_rounds(self, larger: int, smaller: int, waiting: float, common: int) -> int:
        """How many micro-batches take the larger of two sizes, in the fastest mix that holds the `waiting` tokens.

        Each repeats the `common` prefix, and reading the weights takes about as long as the smallest size's tokens.
        """

        def cost(count: int) -> int:
            others = math.ceil(max(waiting - count * (larger - common), 0) / max(smaller - common, 1))
            return count * (larger + self.sizes[0]) + others * (smaller + self.sizes[0])

        most = math.ceil(waiting / max(larger - common, 1))
        return min(range(most, max(most - 3, -1), -1), key=cost)


Contexts = Sequence[DecoderInput]  # those of one sequence, which are never parted
LimitsFor = Callable[[int, int], Limits]  # from the tokens that cannot be parted, and those that would share a prompt


class Deal(NamedTuple):
    """The plan of one micro-batch."""

    devices: list[list[int]]  # each one's sequences
    size: int  # room on each device for its tokens, and for its loss tokens
    limits: Limits
    rows: int = 0  # room on each device for its sequences, once `micro_batches` has set it


class _Unit(NamedTuple):
    """What is never parted: one sequence, or a coupled group."""

    sequences: range
    group: int
    prompt: int  # the tokens that its group shares, beyond those that the whole batch does
    rest: int  # its other tokens, or its loss tokens if those are more


@dataclass(eq=False)
class _Load:
    """Sequences that go to one device together."""

    tokens: int
    sequences: list[int] = field(default_factory=list)


def balance(batch: Batch, inputs: Sequence[Contexts], shards: int, limits_for: LimitsFor) -> list[Deal]:
    """Plans a pass over packed sequences."""
    lengths = list(map(packed_length, inputs))
    # Loss tokens are counted for each sequence, so they are not common too. A lone sequence would count twice.
    unscored = min(length - n for length, n in zip(lengths, batch.loss_lengths.tolist(), strict=True))
    common, usual = max(min(_shared(inputs), unscored), 0), limits_for(1, 0)
    waiting, filled, first, smallest = _in_dealing_order(list(_units(batch, inputs, lengths, common))), [], 0, 0
    while waiting:
        limits, largest, least, counted = _next_limits(waiting, common, shards, limits_for)
        each = sum(_tokens_by_group(counted).values()) / shards
        size = limits.size_for(common + each, max(least, smallest))
        if limits.sizes and limits == usual and not smallest:
            # Only the next size down takes what is left over. A third would come up late, and seldom.
            first, smallest = size, max((x for x in limits.sizes if x < size), default=size)
        larger = usual.larger_rounds(first, smallest, each, common) if smallest and limits == usual else 0
        if larger:
            size = first
        elif limits == usual and least <= smallest:
            size = smallest
        rows = sum(len(x.sequences) for x in counted) / shards
        count = max(min(each / max(size - common, 1), larger or math.inf), rows / limits.rows, 1)
        if limits.sizes:
            loads, waiting = _deal(waiting, int(count) * shards, common, size, limits.rows)
        else:
            count = math.ceil(count)
            size = max(common + math.ceil(each / count), largest)
            loads, waiting = _deal_evenly(waiting, count * shards, common, size, limits)
        loads.sort(key=lambda load: (-load.tokens, -len(load.sequences)))
        rounds = (loads[start : start + shards] for start in range(0, len(loads), shards))
        filled += [(devices, limits) for devices in rounds if devices[0].sequences]
    return _with_sizes(filled, smallest, usual)


def _next_limits(
    waiting: list[_Unit], common: int, shards: int, limits_for: LimitsFor
) -> tuple[Limits, int, int, list[_Unit]]:
    """The limits that the waiting units need, the largest unit's tokens, the least size, and the units to size for."""
    groups, usual = _tokens_by_group(waiting), limits_for(1, 0)
    sharing = {x.group: min(common + groups[x.group], PROMPTS_PER_PART * (common + x.prompt)) for x in waiting}
    largest = common + max(x.prompt + x.rest for x in waiting)
    limits = limits_for(largest, max(sharing.values()))
    together = min(max(sharing.values()), limits.tokens) if len(groups) >= shards else 0
    if limits == usual:
        return limits, largest, max(largest, together * bool(limits.sizes)), waiting
    # Limits that were raised hold only for as many micro-batches as the units that need them fill.
    needy = [x for x in waiting if max(common + x.prompt + x.rest, sharing[x.group]) > usual.tokens]
    return limits, largest, max(largest, together), needy or waiting


def balance_padded(batch: Batch, inputs: Sequence[Contexts], shards: int, limits_for: LimitsFor) -> Iterator[Deal]:
    """Plans a pass of a model that cannot read packed tokens. It pads its rows, so long and short ones go apart."""
    units = batch.members if batch.coupled else [range(n, n + 1) for n in range(len(batch))]
    lengths = {unit: [len(context.ids) for n in unit for context in inputs[n]] for unit in units}  # a row for each
    waiting = sorted(units, key=lambda unit: -max(lengths[unit]))
    while waiting:
        longest, rows = max(lengths[waiting[0]]), max(len(lengths[unit]) for unit in waiting)
        limits = limits_for(rows * longest, 0)
        count = shards * max(min(limits.tokens // (rows * longest), limits.rows // len(waiting[0])), 1)
        alike = sum(max(lengths[unit]) > longest // 2 or longest <= SHORT for unit in waiting[:count])
        chosen = waiting[: shards * math.ceil(alike / shards)]
        devices = [[n for unit in chosen[shard::shards] for n in unit] for shard in range(shards)]
        yield Deal(devices, longest * rows * len(chosen[::shards]), limits)
        del waiting[: len(chosen)]


def _shared(inputs: Sequence[Contexts]) -> int:
    """The tokens that all of these sequences begin with."""
    return min(inputs[0][0].shared_with(contexts[0]) for contexts in inputs)


def _units(batch: Batch, inputs: Sequence[Contexts], lengths: Sequence[int], common: int) -> Iterator[_Unit]:
    in_loss = batch.loss_lengths.tolist()
    for group, members in enumerate(batch.members):
        parts = [members] if batch.coupled else [range(n, n + 1) for n in members]
        shared = _shared([inputs[n] for n in members])
        prompt = max(min(shared, *(lengths[n] - in_loss[n] for n in members)) - common, 0) if parts[1:] else 0
        for sequences in parts:
            tokens = shared + sum(lengths[n] - shared for n in sequences)
            # Equal tokens are computed once, but each sequence needs its own slots for them in the loss.
            yield _Unit(sequences, group, prompt, max(tokens - common - prompt, sum(in_loss[n] for n in sequences), 1))


def _tokens_by_group(units: list[_Unit]) -> Counter[int]:
    tokens = Counter({unit.group: unit.prompt for unit in units})
    for unit in units:
        tokens[unit.group] += unit.rest
    return tokens


def _in_dealing_order(units: list[_Unit]) -> list[_Unit]:
    """The largest come first, so that small ones fill the gaps. A group with a costly prompt counts as one."""
    groups = _tokens_by_group(units)

    def rank(unit: _Unit) -> tuple[int, ...]:
        is_costly = PROMPTS_PER_PART * unit.prompt > groups[unit.group]
        return -(groups[unit.group] if is_costly else unit.prompt + unit.rest), unit.group, -unit.rest

    return sorted(units, key=rank)


def _deal(units: list[_Unit], count: int, common: int, size: int, rows: int) -> tuple[list[_Load], list[_Unit]]:
    """Gives each unit to a load that has its prompt, or else to the lightest. It also returns those that fit none."""
    loads, left, undealt = [_Load(common) for _ in range(count)], [], _tokens_by_group(units)
    with_rows, with_prompt = list(loads), defaultdict[int, list[_Load]](list)
    for unit in units:
        fitting = (x for x in with_prompt[unit.group] if x.tokens + unit.rest <= size and len(x.sequences) < rows)
        if not (load := next(fitting, None)):
            load = min(with_rows, key=attrgetter("tokens"), default=None)
            # A gap that would hold little but the prompt is not worth computing it again.
            needed = max(unit.prompt + unit.rest, min(2 * unit.prompt, undealt[unit.group]))
            if not load or (load.sequences and load.tokens + needed > size):
                left.append(unit)
                continue
            load.tokens += unit.prompt
            with_prompt[unit.group] += [load] * bool(unit.prompt)
        load.tokens += unit.rest
        load.sequences += unit.sequences
        undealt[unit.group] -= unit.rest
        if len(load.sequences) >= rows:
            with_rows.remove(load)
    return loads, left


def _deal_evenly(
    units: list[_Unit], count: int, common: int, size: int, limits: Limits
) -> tuple[list[_Load], list[_Unit]]:
    """Raises `size` until the loads hold every unit, as far as the limit."""
    while True:
        loads, left = _deal(units, count, common, size, limits.rows)
        if not left or size >= limits.tokens or all(len(load.sequences) >= limits.rows for load in loads):
            return loads, left
        size = min(math.ceil(1.03 * size), limits.tokens)


def _with_sizes(filled: list[tuple[list[_Load], Limits]], smallest: int, usual: Limits) -> list[Deal]:
    """Rounds each micro-batch up to one of its sizes. A few long sequences cannot fill those, and get closer ones."""
    needed = [devices[0].tokens for devices, _ in filled]
    if usual.sizes:
        sizes = [x.size_for(0, max(tokens, smallest)) for tokens, (_, x) in zip(needed, filled, strict=True)]
        if sum(sizes) - sum(needed) > max(TOLERATED_PADDING * sum(sizes), usual.tokens / 4):
            sizes = [min(bucket(tokens, per_doubling=4), size) for tokens, size in zip(needed, sizes, strict=True)]
    else:  # sizes that repeat let the allocator use its blocks again
        sizes = [bucket(tokens, per_doubling=32) for tokens in needed]
    return [
        Deal([sorted(load.sequences) for load in devices], SIZE_STEP * math.ceil(size / SIZE_STEP), limits)
        for size, (devices, limits) in zip(sizes, filled, strict=True)
    ]
