"""The chunks in which gated delta layers read packed tokens, and the order in which states pass between them.

A chunk is a short run of consecutive tokens with no branch in it. It starts from one row of a table of recurrent
states, and leaves its own in another. Row 0 stands for the start of a sequence, and takes the states that nobody needs.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import count, pairwise
from typing import NamedTuple

import numpy as np

from jaxrl.engine.arrays import Array, Ints
from jaxrl.engine.packing import Tree
from jaxrl.formats.training_state import TORCH

STATES_PER_CHUNK = 1.5  # the usual room for states, over the full chunks that the tokens would make. Branches add some
STEPS_PER_STATE = 4  # a chunk that ends a sequence takes a step, but no state


class Chunking(NamedTuple):
    """The sizes that suit a kind of device."""

    size: int  # the most tokens in a chunk
    lanes: int  # the most chunks in a step


def chunking(platform: str, backend: str) -> Chunking:
    """torch pays for each call, and computes only the lanes that are in use, so it takes more at once."""
    if platform == "cpu":
        return Chunking(64, 4) if backend == TORCH else Chunking(32, 1)
    return Chunking(128, 32 if backend == TORCH else 4)


class Chunk(NamedTuple):
    """Zeros are padding. On a device, each field is an array over the lanes of a step."""

    length: Array
    start: Array  # its first token
    source: Array  # the row of the state that it starts from
    target: Array  # the row that gets the state after it


class Chunks(NamedTuple):
    """The chunks of a micro-batch or a prefill. A compiled program skips steps of padding, so those cost no time."""

    table: Array  # [shards, steps, lanes, 4]: the fields of each Chunk
    offsets: Array  # [shards, chunk size]: 0, 1, 2...
    rows: Array = None  # [shards, states]: 0, 1, 2... for a pass, which makes its own table of states


def scheduled(chunks: Iterable[Chunk], lanes: int) -> Ints:
    """[steps, lanes, 4]: the chunks side by side, wherever that gives the same as taking them one by one."""
    steps, first_open = list[list[Chunk]]([[]]), 0
    written, read = dict[int, int](), dict[int, int]()  # by row: the first step that may read it, and that may write it
    for chunk in chunks:
        earliest = max(written.get(chunk.source, 0), written.get(chunk.target, 0), read.get(chunk.target, 0))
        step = next(n for n in count(max(earliest, first_open)) if n == len(steps) or len(steps[n]) < lanes)
        steps += [[]] * (step == len(steps))
        steps[step].append(chunk)
        first_open = step if earliest <= first_open else first_open
        if chunk.source:  # a step reads all its states before it writes any
            read[chunk.source] = max(step, read.get(chunk.source, 0))
        if chunk.target:
            written[chunk.target] = step + 1
    return np.array([step + [Chunk(0, 0, 0, 0)] * (lanes - len(step)) for step in steps], np.int32)


def chunks_of(trees: Tree, chunking: Chunking, agree: Callable[[int], int] = int) -> Chunks:
    """Cuts each shard's prefix tree. The shapes follow from the number of tokens, unless most sequences are short.

    For that case, `agree` gives the largest of the sizes that the processes need.
    """
    (shards, tokens), (size, lanes) = trees.depths.shape, chunking
    tables = [scheduled(_cut(trees.take(shard), size), lanes) for shard in range(shards)]
    rows = math.ceil(STATES_PER_CHUNK * tokens / size) + 16
    while any(table[..., -1].max() >= rows or len(table) > STEPS_PER_STATE * rows for table in tables):
        rows *= 2
    rows = agree(rows)
    padded = [np.pad(table, [(0, STEPS_PER_STATE * rows - len(table)), (0, 0), (0, 0)]) for table in tables]
    return Chunks(np.stack(padded), *(np.tile(np.arange(n, dtype=np.int32), (shards, 1)) for n in (size, rows)))


def _cut(tree: Tree, size: int) -> Iterator[Chunk]:
    """A chunk ends where a sequence does, or where another branches off. It keeps its state if it has children."""
    tokens = int(np.count_nonzero(tree.depths >= 0))
    parents, path = np.arange(tokens) - 1, np.full(tokens + 1, -1)  # path[d] is the latest token of depth d - 1
    branches = tree.branches() if tokens else []
    for branch in branches:
        parents[branch[0]], path[tree.depths[branch] + 1] = path[tree.depths[branch[0]]], branch
    cuts = sorted({tokens, *(cut for branch in branches for cut in (branch[0], parents[branch[0]] + 1))})
    rows = {-1: 0}  # of the state after each token
    for first, last in pairwise(cuts):
        for start in range(first, last, size):
            end = min(start + size, last)
            if tree.ends[end - 1] > end:
                rows[end - 1] = len(rows)
            yield Chunk(end - start, start, rows[parents[start]], rows.get(end - 1, 0))
