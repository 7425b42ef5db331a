"""From ragged sequences to one flat list of tokens for each device, and which of those tokens attend to which.

The list has no padding between sequences, and holds a prefix that several of them share (a system turn, a prompt) only
once. It is their prefix tree in depth-first order, so the tokens that see a token come right after it, in one run.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxrl.engine.arrays import Array, Indices, Namespace
from jaxrl.engine.positions import DecoderInput


class Tree(NamedTuple):
    """Each token's place in the prefix tree. Every array is [..., tokens], and padding sees only itself."""

    depths: Array  # its index in its sequence, and -1 for padding
    starts: Array  # the first token that sees it: itself, or the start of a run that attends in both directions
    ends: Array  # one past the last token that sees it
    reaches: Array  # the depth from which its window looks back. Within a two-way prefix it is 0, which hides nothing

    @classmethod
    def of_padding(cls, xp: Namespace, shape: tuple[int, ...]) -> "Tree":
        zeros, places = xp.zeros(shape, dtype=xp.int32), xp.arange(shape[-1], dtype=xp.int32)
        return cls(zeros - 1, zeros + places, zeros + places + 1, zeros)

    def take(self, tokens: Any) -> "Tree":
        return Tree(*(array[tokens] for array in self))

    def padded(self, xp: Namespace, size: int) -> "Tree":
        padding = Tree.of_padding(xp, (size,)).take(slice(len(self.depths), None))
        return Tree(*(xp.concat(pair) for pair in zip(self, padding, strict=True)))

    def visible(self, queries: Array, keys: Array, window: Any) -> Array:
        """Whether each of these queries sees each of these keys, as [queries, keys]."""
        seen = (self.starts[keys] <= queries[:, None]) & (queries[:, None] < self.ends[keys])
        return seen if window is None else seen & (self.reaches[queries][:, None] - self.depths[keys] < window)

    def keys_of(self, xp: Namespace, queries: Array, window: Any) -> Array:
        """Marks the keys that a run of queries needs: its own tokens, and those before it in its first sequence."""
        needed = (self.starts <= queries[-1]) & (queries[0] < self.ends)
        return needed if window is None else needed & (xp.min(self.reaches[queries]) - self.depths < window)

    def tiles_with_work(self, xp: Namespace, block: int, window: Any) -> Array:
        """Marks [blocks of queries, blocks of keys] where a real token may see another. The blocks must be whole."""
        depths, starts, ends, reaches = (array.reshape(-1, block) for array in self)
        first = block * xp.arange(len(depths))[:, None]
        needed = (starts.min(1) < first + block) & (first < ends.max(1)) & (depths[:, :1] >= 0)
        return needed if window is None else needed & (reaches.min(1)[:, None] - depths.max(1) < window)

    def branches(self) -> list[Indices]:
        """The runs of real tokens in which each follows the one before it in a sequence.

        A device with no sequence gets one token of padding, since under FSDP2 every rank needs every gradient.
        """
        depths = self.depths[: max(np.count_nonzero(self.depths >= 0), 1)]
        return np.split(np.arange(len(depths)), np.flatnonzero(np.diff(depths) != 1) + 1)

    def unpacked(self) -> tuple[Indices, Indices]:
        """The tokens of each sequence as right-padded rows, and each token's place in those rows once flattened."""
        branches, length = self.branches(), max(self.depths.max() + 1, 1)
        rows, places = np.zeros((len(branches), length), int), np.zeros(len(self.depths), int)
        for row, branch in enumerate(branches):
            path = np.flatnonzero(self.keys_of(np, branch, None))
            rows[row, : len(path)], places[path] = path, row * length + np.arange(len(path))
        return rows, places


class Packed(NamedTuple):
    """Sequences packed for the devices. Each array's first axis is the device, and padding comes last."""

    ids: Array  # [shards, tokens], negative for an image's
    positions: Array  # [shards, tokens, axes]
    tree: Tree
    chunks: Any = None  # the tree as Chunks, for a model with delta layers


def bucket(size: int, per_doubling: int = 1, smallest: int = 16) -> int:
    """Rounds up to one of a few sizes, so that few shapes are compiled."""
    step = max(2 ** (size - 1).bit_length() // (2 * per_doubling), smallest)
    return math.ceil(size / step) * step


def pack(shards: Sequence[Sequence[DecoderInput]], size: int, axes: int = 1) -> tuple[Packed, list[list[Indices]]]:
    """Packs each shard's sequences into `size` tokens. It also returns where each sequence's tokens went."""
    ids, positions = np.zeros((len(shards), size), np.int32), np.zeros((len(shards), size, axes), np.int32)
    tree, paths = Tree.of_padding(np, ids.shape), list[list[Indices]]()
    for shard, inputs in enumerate(shards):
        used, path, by_row = 0, np.arange(0), {}
        for row, sequence, shared in _depth_first(inputs):
            depths = np.arange(shared, len(sequence.ids))
            new = depths - shared + used
            ids[shard, new], positions[shard, new] = sequence.ids[shared:], sequence.positions[shared:]
            tree.depths[shard, new], tree.reaches[shard, new] = depths, depths * (depths >= sequence.prefix)
            tree.starts[shard, new] = sequence.run_bounds()[0][shared:] - shared + used
            used, path = used + len(new), np.concatenate([path[:shared], new])
            tree.ends[shard, path], by_row[row] = used, path
        paths.append([by_row[row] for row in range(len(inputs))])
    return Packed(ids, positions, tree), paths


def packed_length(inputs: Sequence[DecoderInput]) -> int:
    """The tokens that `pack` needs for these sequences on one shard."""
    return sum(len(sequence.ids) - shared for _, sequence, shared in _depth_first(inputs))


def _depth_first(inputs: Sequence[DecoderInput]) -> Iterator[tuple[int, DecoderInput, int]]:
    """Yields each sequence in the tree's order, with its index and the tokens that it shares with earlier ones."""
    previous = None
    # In sorted order, no earlier sequence shares more with this one than its neighbour does.
    for row, sequence in sorted(enumerate(inputs), key=lambda item: (item[1].prefix, item[1].ids.tobytes())):
        yield row, sequence, 0 if previous is None else sequence.shared_with(previous)
        previous = sequence
