"""From ragged sequences to a few fixed shapes, on the host.

Only attention needs to see sequences. All else in a layer works token by token, on one flat list per device that has
no padding between sequences, and holds a prefix that several of them share (a system turn, a prompt) only once.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.engine.arrays import Array
from jaxrl.engine.positions import DecoderInput


class Packed(NamedTuple):
    """Sequences packed for the devices. Each array's first axis is the device, and padding points at index 0."""

    ids: Array  # [shards, tokens], negative for an image's
    positions: Array  # [shards, tokens, axes]
    sequences: Array  # [shards, rows, length]: attention's view, as indices into the tokens
    places: Array  # [shards, tokens]: the way back, into rows * length
    prefixes: Array  # [shards, rows]: how many tokens at each sequence's start attend in both directions


def bucket(size: int, per_doubling: int = 1, smallest: int = 16) -> int:
    """Rounds up to one of a few sizes, so that few shapes are compiled."""
    step = max(2 ** (size - 1).bit_length() // (2 * per_doubling), smallest)
    return math.ceil(size / step) * step


def pack(shards: Sequence[Sequence[DecoderInput]], rows: int, length: int, per_doubling: int = 1) -> Packed:
    """Packs each shard's sequences: at most `rows` of them, of at most `length` tokens."""
    sequences, prefixes = np.zeros((len(shards), rows, length), np.int32), np.zeros((len(shards), rows), np.int32)
    ids, places = np.zeros((2, len(shards), rows * length), np.int32)
    positions, most = np.zeros((*ids.shape, shards[0][0].positions.shape[-1]), np.int32), 1
    for shard, inputs in enumerate(shards):
        used, previous = 0, None
        # In sorted order, no earlier sequence shares more with this one than its neighbour does.
        for row in sorted(range(len(inputs)), key=lambda row: inputs[row].ids.tobytes()):
            sequence, shared = inputs[row], 0
            if previous is not None:
                shared = sequence.shared_with(inputs[previous])
                sequences[shard, row, :shared] = sequences[shard, previous, :shared]
            new = np.arange(used, used + len(sequence.ids) - shared)
            sequences[shard, row, shared : len(sequence.ids)], prefixes[shard, row] = new, sequence.prefix
            ids[shard, new], positions[shard, new] = sequence.ids[shared:], sequence.positions[shared:]
            places[shard, new] = row * length + np.arange(shared, len(sequence.ids))
            used, previous = used + len(new), row
        most = max(most, used)
    tokens = min(bucket(most, per_doubling, smallest=64), rows * length)
    return Packed(ids[:, :tokens], positions[:, :tokens], sequences, places[:, :tokens], prefixes)


def share_of(work: Any, shard: int, shards: int) -> Any:
    """One shard's part of an array, or of a NamedTuple of them, for an engine with a process for each shard."""
    if isinstance(work, tuple):
        return type(work)(*(share_of(part, shard, shards) for part in work))
    return np.split(work, shards)[shard]
