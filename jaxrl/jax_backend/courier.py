"""Carries bytes between the first process and each other one, through XLA's collectives.

XLA has no scatter or gather, and an all-to-all would deliver as much as a broadcast. So a program is one
`collective-permute` for each other process, in which only that process and the first take part. A message of any length
goes in blocks of a few fixed sizes, which are all compiled at the start.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from itertools import groupby
from operator import attrgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

PROCESS, LOCAL = "process", "local"  # a block is split over a process's devices, since each may have a link of its own
BLOCKS = PartitionSpec(PROCESS, None, LOCAL)  # of [processes, a process's blocks, words]
WORD = np.dtype(np.uint32)
WORDS = tuple(128 * 4**power for power in range(6))  # of a block, on each device
MOST_BYTES = 2**24  # on one device, for the blocks of all processes
MOST_PADDING = 1 / 3  # of the longest message, unless the smallest block is larger


class Courier:
    """Every process calls each method at the same time. A message arrives with zeros after its end."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self._mesh, self._is_first = mesh_of(devices), jax.process_index() == 0
        self._others, local = self._mesh.shape[PROCESS] - 1, self._mesh.shape[LOCAL]
        self._sizes = block_sizes(self._others, local)
        for size in self._sizes:
            self._send(deal, [], self._others, size)
            self._send(collect, [], 1, size)
        self.largest(0)

    def largest(self, number: int) -> int:
        """The largest of the processes' numbers, which are below 2**32."""
        words = np.full((1, self._mesh.shape[LOCAL]), number, WORD)
        return int(self._to_host(largest(self._put(words), self._mesh))[0, 0])

    def scatter(self, messages: Sequence[bytes], longest: int) -> bytes:
        """The first process gives a message for each of the others, and each of those gets its own."""
        received = self._in_blocks(deal, messages, self._others, longest, receives=not self._is_first)
        return b"".join(blocks.tobytes() for blocks in received)

    def gather(self, message: bytes) -> list[bytes]:
        """The first process gets the message of each of the others."""
        longest = WORD.itemsize * self.largest(math.ceil(len(message) / WORD.itemsize))
        received = self._in_blocks(collect, [message], 1, longest, receives=self._is_first)
        return [b"".join(blocks) for blocks in zip(*received, strict=True)]

    def _in_blocks(
        self, program: Any, messages: Sequence[bytes], count: int, longest: int, receives: bool
    ) -> list[NDArray[Any]]:
        size, received = block_size(self._sizes, longest), []
        for start in range(0, longest, size):
            result = self._send(program, [message[start : start + size] for message in messages], count, size)
            if receives:
                received.append(self._to_host(result))
        return received

    def _send(self, program: Any, pieces: Sequence[bytes], count: int, size: int) -> Array:
        blocks = np.zeros((count, size), np.uint8)
        for block, piece in zip(blocks, pieces, strict=False):
            block[: len(piece)] = np.frombuffer(piece, np.uint8)
        # It waits, or the blocks of a long message would pile up on the devices.
        return jax.block_until_ready(program(self._put(blocks.view(WORD)), self._mesh))

    def _put(self, blocks: NDArray[Any]) -> Array:
        shape, sharding = (1 + self._others, *blocks.shape), NamedSharding(self._mesh, BLOCKS)
        return jax.make_array_from_process_local_data(sharding, blocks[None], shape)

    def _to_host(self, x: Array) -> NDArray[Any]:
        shards = sorted(x.addressable_shards, key=lambda shard: shard.index[-1].start or 0)
        return np.concatenate(jax.device_get([shard.data for shard in shards]), axis=-1)[0]


def mesh_of(devices: Sequence[Any]) -> Mesh:
    process = attrgetter("process_index")
    by_process = [list(own) for _, own in groupby(sorted(devices, key=process), process)]
    return Mesh(np.array([own[: min(map(len, by_process))] for own in by_process]), (PROCESS, LOCAL))


def block_sizes(others: int, local: int) -> list[int]:
    """The bytes that a process may get in one run of a program."""
    fitting = [words for words in WORDS if others * words * WORD.itemsize <= MOST_BYTES]
    return [local * words * WORD.itemsize for words in fitting]


def block_size(sizes: Sequence[int], longest: int) -> int:
    return max((size for size in sizes if -longest % size <= MOST_PADDING * longest), default=sizes[0])


@partial(jax.jit, static_argnames="mesh")
def deal(blocks: Array, mesh: Mesh) -> Array:
    """Gives each other process its own one of the first's blocks."""

    def on_device(x: Array) -> Array:  # a process that is no permute's target gets zeros from it, with no traffic
        sent = (jax.lax.ppermute(x[:, n : n + 1], PROCESS, [(0, n + 1)]) for n in range(x.shape[1]))
        return reduce(jnp.bitwise_or, sent)

    return jax.shard_map(on_device, mesh=mesh, in_specs=BLOCKS, out_specs=BLOCKS)(blocks)


@partial(jax.jit, static_argnames="mesh")
def collect(blocks: Array, mesh: Mesh) -> Array:
    """Gives the first process the block of each other one."""

    def on_device(x: Array) -> Array:
        return jnp.concatenate([jax.lax.ppermute(x, PROCESS, [(n, 0)]) for n in range(1, mesh.shape[PROCESS])], axis=1)

    return jax.shard_map(on_device, mesh=mesh, in_specs=BLOCKS, out_specs=BLOCKS)(blocks)


@partial(jax.jit, static_argnames="mesh")
def largest(numbers: Array, mesh: Mesh) -> Array:
    on_device = partial(jax.lax.pmax, axis_name=PROCESS)
    return jax.shard_map(on_device, mesh=mesh, in_specs=BLOCKS, out_specs=BLOCKS)(numbers)
