"""Decoding's attention in one call of SDPA, where the slots are of about one length.

Each slot gathers its own pages, padded to the longest. That reads more than `PagedAttention` does, in far fewer ops.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jaxrl.engine.arrays import Array
from jaxrl.engine.decoding import Tokens
from jaxrl.engine.packing import bucket
from jaxrl.engine.paged_attention import Pages, is_visible
from jaxrl.engine.rollout_sizes import RolloutSizes
from npu_backend.attention import Layer, mix
from npu_backend.operations import OPERATIONS

TOLERATED_READS = 1.5  # for each that is needed


class BlockTables(NamedTuple):
    """Each slot's pages, with the start and end of each in its sequence. Every array is [shards, slots, pages]."""

    pages: Array
    starts: Array
    ends: Array


def block_tables(tokens: Tokens, sizes: RolloutSizes) -> BlockTables | None:
    """The tables for one shard's burst, unless padding or a long shared prompt would make them read too much."""
    tables = [reads.table[0].reshape(-1, 4) for reads in tokens.reads]
    tables = [table[table[:, 0] > 0] for table in tables]
    blocks = [reads.places[0] // reads.queries.shape[2] for reads in tokens.reads]
    counts = sum(np.bincount(x[:, 0], minlength=own.max() + 1)[own] for x, own in zip(tables, blocks, strict=True))
    slots, longest = len(blocks[0]), max(int(np.max(counts)), 1)
    longest = bucket(longest, 2, smallest=4) if sizes.is_static else longest
    worth_the_ops = sizes.chunk // 4 if sizes.is_static else sizes.chunk  # in pages. A graph makes ops cheap
    if longest > sizes.chunk or slots * longest > TOLERATED_READS * sum(map(len, tables)) + worth_the_ops:
        return None
    padded = np.zeros((slots, longest, 3), np.int32)
    for slot in range(slots):
        own = np.concatenate([x[x[:, 0] == block[slot], 1:] for x, block in zip(tables, blocks, strict=True)])
        padded[slot, : len(own)] = own
    return BlockTables(*padded.transpose(2, 0, 1)[:, None])


def attend_by_table(tokens: Tokens, step: Tensor, sizes: RolloutSizes) -> Callable[[Layer, Tensor, Pages], Tensor]:
    """The attention of one step, in every layer. `tokens` has no shard axis, and its `reads` are BlockTables."""
    tables = BlockTables(*tokens.reads)
    device, slots_at_once = tables.pages.device, sizes.chunk // tables.pages.shape[1]

    @cache
    def rows_to_read(heads: int) -> Tensor:
        return tables.pages[:, None] * heads + torch.arange(heads, device=device)[:, None]

    @cache
    def visible_keys(window: int | None) -> Tensor:
        keys = tables.starts[..., None] + torch.arange(sizes.page_size, device=device)
        queries, run_ends, prefixes = (x[:, None, None] for x in (tokens.indices, tokens.run_ends, tokens.prefixes))
        visible = is_visible(OPERATIONS.xp, keys, tables.ends[..., None], queries + step, run_ends, prefixes, window)
        visible = visible.flatten(1)[:, None, None]
        return visible | ~visible.any(-1, keepdim=True)  # an empty slot has no key, which would give NaN

    def attend(layer: Layer, q: Tensor, pages: Pages) -> Tensor:
        """Attends for `q` [slots, heads, head dim]. A key-value head's own heads act as its queries."""
        _, heads, page_size, head_dim = pages.keys.shape
        by_slot, mixed = (q.unflatten(1, (heads, -1)), rows_to_read(heads), visible_keys(layer.window)), []
        for queries, rows, visible in zip(*(x.split(slots_at_once) for x in by_slot), strict=True):
            gathered = (x.view(-1, page_size, head_dim).index_select(0, rows.flatten()) for x in pages)
            k, v = (x.view(len(rows), heads, -1, head_dim) for x in gathered)
            mixed.append(mix(layer, queries, k, v, visible))
        return (torch.cat(mixed) if mixed[1:] else mixed[0]).flatten(1, 2)

    return attend
