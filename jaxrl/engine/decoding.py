"""The work of the two steps of decoding, as the scheduler describes it to an engine.

Each array's first axis is the shard, which has a KV cache and slots of its own. Zeros are padding everywhere: page 0
takes the writes of padding, and block 0 has no query.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from jaxrl.engine.arrays import Array
from jaxrl.engine.chunks import Chunks
from jaxrl.engine.rollout_sizes import RolloutSizes


class Reads(NamedTuple):
    """The pages that queries attend to. The queries of a block read the same pages, and each page is fetched once."""

    queries: Array  # [shards, blocks, block size]: indices of tokens
    places: Array  # [shards, tokens]: the way back, into blocks * block size
    # [shards, reads, 4]: a block, a page, and the start and end of that page in the sequence.
    # Once it is padded it is [shards, chunks, reads in a chunk, 4].
    table: Array

    def padded(self, tokens: int, blocks: int, sizes: RolloutSizes) -> "Reads":
        chunks, reads = sizes.table_shape(self.table.shape[1], self.queries.shape[2], tokens)
        table = _padded(self.table, chunks * reads).reshape(-1, chunks, reads, 4)
        return Reads(_padded(self.queries, blocks if sizes.is_static else 0), _padded(self.places, tokens), table)


class Tokens(NamedTuple):
    """Tokens that go through the decoder together, each with what it may see."""

    ids: Array  # [shards, tokens], negative for an image's
    positions: Array  # [shards, tokens, axes]
    indices: Array  # [shards, tokens]: where each lies in its sequence
    run_ends: Array  # [shards, tokens]: it also sees ahead up to here, the end of a run that attends in both directions
    prefixes: Array  # [shards, tokens]: a window hides nothing from this many tokens at that sequence's start
    addresses: Array  # [shards, tokens, steps]: page * page size + offset, for the keys and values of each step
    reads: tuple[Reads, ...]
    chunks: Chunks | None = None  # of a prefill through delta layers

    def padded(self, tokens: int, blocks: tuple[int, ...], sizes: RolloutSizes) -> Self:
        reads = tuple(x.padded(tokens, count, sizes) for x, count in zip(self.reads, blocks, strict=False))
        by_token = {name: _padded(x, tokens) for name, x in self._asdict().items() if name not in ("reads", "chunks")}
        return self._replace(reads=reads, **by_token)

    def padded_for_prefill(self, sizes: RolloutSizes) -> Self:
        tokens, chunks = sizes.prefill_for(self.ids.shape[1]), self.chunks
        if chunks and sizes.is_compiled:  # each sequence has a block or more, and one chunk that is part full
            steps = sizes.prefill_blocks(tokens) + math.ceil(tokens / sizes.chunking.size)
            chunks = chunks._replace(table=_padded(chunks.table, steps))
        return self.padded(tokens, (1 + sizes.prefill_blocks(tokens),), sizes)._replace(chunks=chunks)


class Burst(NamedTuple):
    """A few steps of decoding. Its tokens are the newest one of each slot."""

    tokens: Tokens  # its first reads are each slot's own, and any second are the prompts that a group shares
    roles: Array  # [shards, slots]: indices into the roles that are being decoded
    remaining: Array  # [shards, slots]: the tokens that each may still sample
    stop_ids: Array  # [shards, slots, ids], filled with -1
    uniforms: Array  # [shards, slots, steps, 2]
    state_rows: Array  # [shards, slots]: where each one's recurrent state lies, in a model with delta layers
    most_steps: Array  # [shards], all equal
    fewest_live: Array  # [shards], all equal: the burst ends once fewer slots are live, over all shards
    sequences: Array = None  # [shards, slots, length], right-padded, for a model that keeps its own cache

    def padded(self, sizes: RolloutSizes) -> "Burst":
        slots = sizes.slots_for(self.roles.shape[1])
        by_slot: Any = {
            name: _padded(getattr(self, name), slots)
            for name in ("roles", "remaining", "stop_ids", "uniforms", "state_rows")
        }
        return self._replace(
            tokens=self.tokens.padded(slots, (1 + slots, 1 + min(slots // 2, sizes.shared_blocks)), sizes), **by_slot
        )


class Decoded(NamedTuple):
    """What a burst sampled. Entries after a slot's last token mean nothing."""

    ids: Array  # [shards, slots, steps]
    logprobs: Array  # [shards, slots, steps]


class Generator(Protocol):
    """An engine's KV cache and weights for one rollout. What it is given is padded, and has its own shards."""

    def prefill(self, role: str, tokens: Tokens, features: Array) -> None:
        """`features` has the vision encoder's output for each token, or is None."""

    def decode(self, burst: Burst, features: Sequence[Array]) -> Decoded:
        """`features` has that for each role, or is empty. The result has only the steps that were taken."""

    def end_burst(self, table: Array) -> None:
        """Brings the recurrent states up to date, by a table of Chunks: the steps that count, the slot and two rows."""

    def close(self) -> None: ...


def _padded(x: Array, size: int) -> Array:
    """Pads the second axis with zeros, up to `size`."""
    return np.pad(x, [(0, 0), (0, max(size - x.shape[1], 0)), *[(0, 0)] * (x.ndim - 2)])
