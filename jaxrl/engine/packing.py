"""From ragged sequences to a few fixed shapes, on the host.

Only attention needs to see sequences. All else in a layer works token by token, on one flat list per device that has
no padding between sequences, and holds a prefix that several of them share (a system turn, a prompt) only once.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.engine.arrays import Array, Floats, Ints
from jaxrl.engine.positions import DecoderInput, ImageLayout
from jaxrl.engine.sequences import Batch, common_prefix


def bucket(size: int, per_doubling: int = 1, smallest: int = 16) -> int:
    """Rounds up to one of a few sizes, so that few shapes are compiled."""
    step = max(2 ** (size - 1).bit_length() // (2 * per_doubling), smallest)
    return math.ceil(size / step) * step


class Packed(NamedTuple):
    """The first axis of each array is the device's share of the batch. Padding points at index 0."""

    ids: Array  # [shards, tokens], negative for an image's
    positions: Array  # [shards, tokens, axes]
    sequences: Array  # [shards, rows, length]: where each place of each sequence is among the tokens
    places: Array  # [shards, tokens]: the way back, into rows * length
    prefixes: Array  # [shards, rows]: how many tokens at each sequence's start all see each other


class Responses(NamedTuple):
    """The response tokens of a Packed, with the real ones first."""

    readers: Array  # [shards, slots]: the packed token that predicts each
    ids: Array  # [shards, slots]
    mask: Array  # [shards, prompts, samples, tokens]


class MicroBatch(NamedTuple):
    rows: Ints  # [shards, prompts]: indices into the batch, and -1 for padding
    packed: Packed
    responses: Responses

    def take(self, targets: Any) -> Any:
        """These rows of a loss's targets, each [shards * prompts, ...]. Padding gets zeros."""
        rows = self.rows.ravel()
        return type(targets)(*(np.concatenate([x, np.zeros_like(x[:1])])[rows] for x in targets))


class Round(NamedTuple):
    """Prompts that are answered together. An empty one is padding."""

    packed: Packed
    lengths: Array  # [shards * rows]
    next_positions: Array  # [shards * rows]: of each answer's first token
    uniforms: Array  # [shards * rows, new tokens, 2]


def pack(
    shards: Sequence[Sequence[DecoderInput]], rows: int, length: int, per_doubling: int = 1, axes: int = 1
) -> Packed:
    """Each shard has at most `rows` sequences, of at most `length` tokens. An empty sequence is padding."""
    sequences, prefixes = np.zeros((len(shards), rows, length), np.int32), np.zeros((len(shards), rows), np.int32)
    ids, places = np.zeros((2, len(shards), rows * length), np.int32)
    positions, most = np.zeros((*ids.shape, axes), np.int32), 1
    for shard, lines in enumerate(shards):
        used, previous = 0, None
        # In sorted order, no earlier sequence shares more with this one than its neighbour does.
        for row in sorted(range(len(lines)), key=lambda row: lines[row].ids.tobytes()):
            line, shared = lines[row], 0
            if previous is not None:
                shared = _shared_tokens(line, lines[previous])
                sequences[shard, row, :shared] = sequences[shard, previous, :shared]
            own = np.arange(used, used + len(line.ids) - shared)
            sequences[shard, row, shared : len(line.ids)], prefixes[shard, row] = own, line.prefix
            ids[shard, own], positions[shard, own] = line.ids[shared:], line.positions[shared:]
            places[shard, own] = row * length + np.arange(shared, len(line.ids))
            used, previous = used + len(own), row
        most = max(most, used)
    tokens = min(bucket(most, per_doubling, smallest=64), rows * length)
    return Packed(ids[:, :tokens], positions[:, :tokens], sequences, places[:, :tokens], prefixes)


def length_classes(batch: Batch, rows_at_once: Callable[[int], int], per_doubling: int) -> Iterator[tuple[Ints, int]]:
    """Rows of about one length, and their longest input. Each class has a shape of its own.

    Otherwise every micro-batch would be filled up to the longest row's size. Shorter rows top up a class's last one.
    """
    lengths = batch.input_lengths
    waiting = np.argsort(-lengths, kind="stable").astype(np.int32)
    classes = np.array([bucket(int(length), per_doubling, smallest=256) for length in lengths])
    while len(waiting):
        longest = int(lengths[waiting[0]])
        at_once = rows_at_once(longest)
        count = math.ceil(np.count_nonzero(classes[waiting] == classes[waiting[0]]) / at_once) * at_once
        yield np.sort(waiting[:count]), longest
        waiting = waiting[count:]


def micro_batches(
    batch: Batch, chosen: Ints, image_layout: ImageLayout, shards: int, size: int, length: int, per_doubling: int
) -> list[MicroBatch]:
    """Splits the `chosen` rows into parts of at most `size` prompts per shard, of one shape and about equal work."""
    count = math.ceil(len(chosen) / (shards * size))
    work = np.array([len(prompt) for prompt in batch.prompts]) + batch.lengths.sum(-1)
    rows = np.append(chosen, np.int32(-1))[_deal(work[chosen], count * shards)]
    samples = batch.responses.shape[1]
    texts = [
        [
            image_layout.line(row, np.concatenate([batch.prompts[row], response[: end - 1]], dtype=np.int32))
            for row in hand[hand >= 0]
            for response, end in zip(batch.responses[row], batch.lengths[row], strict=True)
        ]
        for hand in rows
    ]
    packed = pack(texts, rows.shape[1] * samples, length, per_doubling, image_layout.axes)

    mask = batch.mask[rows] & (rows >= 0)[..., None, None]
    # The batch's width is that of its longest response, which may be far above this class's length.
    readers, ids = np.zeros((2, len(rows), min(mask[0].size, packed.sequences[0].size)), np.int32)
    for index, hand in enumerate(rows):
        prompt, sample, token = np.nonzero(mask[index])
        starts = np.array([len(batch.prompts[row]) - 1 for row in hand])
        readers[index, : len(token)] = packed.sequences[index, prompt * samples + sample, starts[prompt] + token]
        ids[index, : len(token)] = batch.responses[hand[prompt], sample, token]

    parts = [slice(start, start + shards) for start in range(0, count * shards, shards)]
    return [
        MicroBatch(rows[part], Packed(*(x[part] for x in packed)), Responses(readers[part], ids[part], mask[part]))
        for part in parts
    ]


def in_batch_order(rows: Sequence[Ints], results: Sequence[Array]) -> Array:
    """Joins the results of micro-batches with these `rows`, and drops the padding."""
    joined = np.concatenate([each.ravel() for each in rows])
    return np.concatenate(results)[np.argsort(joined)[np.count_nonzero(joined < 0) :]]


def share_of(work: Any, shard: int, shards: int) -> Any:
    """One shard's part of a MicroBatch or a Round, for an engine with a process for each."""
    if isinstance(work, tuple):
        return type(work)(*(share_of(each, shard, shards) for each in work))
    return np.split(work, shards)[shard]


def rounds(
    prompts: Sequence[Ints],
    image_layout: ImageLayout,
    uniforms: Floats,
    shards: int,
    most_rows: int,
    length: int,
    per_doubling: int,
) -> Iterator[Round]:
    """The prompts in order, at most `most_rows` per shard at a time, with padding at the very end."""
    count = math.ceil(len(prompts) / (shards * most_rows))
    rows = math.ceil(len(prompts) / (shards * count))
    padding = count * shards * rows - len(prompts)
    lines = [image_layout.line(row, ids) for row, ids in enumerate([*prompts, *[np.zeros(0, np.int32)] * padding])]
    uniforms = np.pad(uniforms, ((0, padding), (0, 0), (0, 0)))
    lengths, nexts = np.array([(len(x.ids), x.positions.max(initial=-1) + 1) for x in lines], np.int32).T
    for start in range(0, len(lines), shards * rows):
        part = slice(start, start + shards * rows)
        by_shard = [lines[part][row : row + rows] for row in range(0, shards * rows, rows)]
        yield Round(
            pack(by_shard, rows, length, per_doubling, image_layout.axes), lengths[part], nexts[part], uniforms[part]
        )


def _shared_tokens(one: DecoderInput, other: DecoderInput) -> int:
    """A token of a prefix has seen all of it, so a prefix is shared whole or not at all."""
    shared = common_prefix(one.ids, other.ids)
    return shared if one.prefix == other.prefix <= shared else 0


def _deal(work: Ints, hands: int) -> Ints:
    """Largest first, each to the lightest hand that has room: [hands, size], filled up with -1."""
    size = math.ceil(len(work) / hands)
    rows = np.full((hands, size), -1, np.int32)
    loads, held = np.zeros(hands), np.zeros(hands, int)
    for row in np.argsort(-work, kind="stable"):
        hand = loads.argmin()
        rows[hand, held[hand]] = row
        held[hand] += 1
        loads[hand] += work[row] if held[hand] < size else np.inf
    return rows
