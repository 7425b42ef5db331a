"""Attention over a paged KV cache, for prefill and decoding in both engines.

It walks the listed pages a chunk at a time with a running softmax, so its work follows the live tokens alone. Results
are summed by a matmul with a one-hot matrix, which unlike a scatter gives the same bits every time.
"""

from typing import Any, NamedTuple

from jaxrl.engine.arrays import MASKED, Array, Namespace
from jaxrl.engine.decoding import Reads, Tokens
from jaxrl.engine.operations import Operations


class Pages(NamedTuple):
    """One shard's cache. Each is [pages, key-value heads, page size, head dim]."""

    keys: Array
    values: Array


class Softmax(NamedTuple):
    """Attention over some of the keys, before it is normalised."""

    highest: Array  # the largest score
    total: Array  # the sum of exp(score - highest)
    mixed: Array  # the sum of the values with those weights


def is_visible(
    xp: Namespace, keys: Array, ends: Array, queries: Array, run_ends: Array, prefixes: Array, window: Array | None
) -> Array:
    """Whether the queries at these indices of a sequence see the keys at those, in pages that stop at `ends`."""
    visible = (keys < xp.maximum(queries + 1, run_ends)) & (keys < ends)
    return visible if window is None else visible & ((queries - keys < window) | (queries < prefixes))


class PagedAttention:
    """The attention of one shard's tokens at one step, in every layer. `tokens` has no shard axis."""

    def __init__(self, ops: Operations, tokens: Tokens, step: Array, page_size: int, cap: float | None) -> None:
        self._ops, self._tokens, self._cap, self._page_size = ops, tokens, cap, page_size
        places = _Places(ops, tokens, step, page_size)
        self._rows, self._chunk = ops.remember(places.rows), ops.remember(places.chunk)

    def __call__(
        self, q: Array, k: Array, v: Array, window: Array | None, pages: Pages, first_page: Array = None
    ) -> tuple[Array, Pages]:
        """Writes the keys and values, and attends. Each is [tokens, heads, head dim], and the queries are scaled.

        Where `pages` holds every layer's, `first_page` is this layer's.
        """
        xp, (tokens, heads, head_dim), pages = self._ops.xp, k.shape, self.write(k, v, pages, first_page)
        grouped = xp.reshape(q, (tokens, heads, -1, head_dim))  # by the key-value head that they read
        whole, *others = (self._attend(n, grouped, window, pages, first_page) for n in range(len(self._tokens.reads)))
        for other in others:
            highest = xp.maximum(whole.highest, other.highest)
            ours, theirs = xp.exp(whole.highest - highest), xp.exp(other.highest - highest)
            whole = Softmax(highest, *(a * ours + b * theirs for a, b in zip(whole[1:], other[1:], strict=True)))
        # A real token's total is at least 1, and padding's may be 0.
        return xp.reshape(xp.astype(whole.mixed / xp.clip(whole.total, min=1.0), q.dtype), q.shape), pages

    def write(self, k: Array, v: Array, pages: Pages, first_page: Array = None) -> Pages:
        ops, xp, (_, heads, head_dim) = self._ops, self._ops.xp, k.shape
        rows = self._rows(heads) if first_page is None else self._rows(heads) + first_page * heads * self._page_size

        def write(held: Array, new: Array) -> Array:
            # Along the first axis only: on any other, Ascend rewrites the whole cache.
            flat = ops.write(xp.reshape(held, (-1, head_dim)), rows, xp.reshape(new, (-1, head_dim)))
            return xp.reshape(flat, held.shape)

        return Pages(write(pages.keys, k), write(pages.values, v))

    def _attend(self, which: int, q: Array, window: Array | None, pages: Pages, first_page: Array) -> Softmax:
        ops, xp, reads = self._ops, self._ops.xp, self._tokens.reads[which]
        (blocks, size), (_, heads, group, head_dim) = reads.queries.shape, q.shape
        q = xp.reshape(ops.take(q, xp.reshape(reads.queries, (-1,))), (blocks, size, heads, group, head_dim))
        q = xp.reshape(xp.permute_dims(q, (0, 2, 1, 3, 4)), (blocks, heads, size * group, head_dim))

        def add_chunk(number: Any, state: Softmax) -> Softmax:
            block, page, one_hot, elsewhere, visible = self._chunk(which, number, window, group)
            page = page if first_page is None else page + first_page
            scores = ops.scores(ops.take(q, block), ops.take(pages.keys, page))
            scores = xp.where(visible, self._cap * xp.tanh(scores / self._cap) if self._cap else scores, MASKED)
            by_read = xp.reshape(xp.max(scores, axis=-1), (scores.shape[0], -1)).T  # a CPU is slow along other axes
            highest = xp.maximum(state.highest, xp.reshape(xp.max(by_read + elsewhere, axis=-1), state.highest.shape))
            weights, kept = xp.exp(scores - ops.take(highest, block)), xp.exp(state.highest - highest)
            mixed = xp.astype(weights, q.dtype, copy=False) @ ops.take(pages.values, page)

            def by_block(x: Array) -> Array:
                flat = xp.reshape(xp.astype(x, xp.float32, copy=False), (x.shape[0], -1))
                return xp.reshape(one_hot @ flat, (blocks, *x.shape[1:]))

            total = by_block(xp.sum(weights, axis=-1, keepdims=True))
            return Softmax(highest, state.total * kept + total, state.mixed * kept + by_block(mixed))

        zeros = xp.zeros_like(q[..., :1], dtype=xp.float32)
        state = ops.over_chunks(
            reads.table, add_chunk, Softmax(zeros + MASKED, zeros, xp.zeros_like(q, dtype=xp.float32))
        )

        def by_token(x: Array) -> Array:
            x = xp.permute_dims(xp.reshape(x, (blocks, heads, size, group, -1)), (0, 2, 1, 3, 4))
            return ops.take(xp.reshape(x, (blocks * size, heads, group, -1)), reads.places)

        return Softmax(*map(by_token, state))


class _Places:
    """Where a step writes and what it reads, which is the same in many layers."""

    def __init__(self, ops: Operations, tokens: Tokens, step: Array, page_size: int) -> None:
        self._ops, self._tokens, self._page_size = ops, tokens, page_size
        self._indices = tokens.indices + step
        self._addresses = ops.take(tokens.addresses.T, ops.xp.reshape(step, (1,)))[0]

    def rows(self, heads: int) -> Array:
        """Where each token's heads go, among the rows of a cache that is flat but for its last axis."""
        offset = self._addresses[:, None] % self._page_size
        page_start = self._addresses[:, None] - offset  # Ascend divides int64 on its few Arm cores
        return self._ops.xp.reshape(page_start * heads + self._range(heads) * self._page_size + offset, (-1,))

    def chunk(self, which: int, number: Any, window: Array | None, group: int) -> tuple[Array, ...]:
        """What a chunk's reads have in common in all layers that have this window."""
        xp, reads = self._ops.xp, self._tokens.reads[which]
        block, page, start, end = (reads.table[number][:, column] for column in range(4))
        per_token = self._indices, self._tokens.run_ends, self._tokens.prefixes
        queries, run_ends, prefixes = (self._of_queries(x, reads, block, group) for x in per_token)
        keys = (start[:, None] + self._range(self._page_size))[:, None, None, :]
        visible = is_visible(xp, keys, end[:, None, None, None], queries, run_ends, prefixes, window)
        one_hot = xp.astype(self._range(reads.queries.shape[0])[:, None] == block, xp.float32)
        return block, page, one_hot, ((1 - one_hot) * (2 * MASKED))[:, None], visible

    def _of_queries(self, per_token: Array, reads: Reads, block: Array, group: int) -> Array:
        """[reads, 1, block size * group, 1]: the value for each row of the scores."""
        xp, tokens = self._ops.xp, self._ops.take(reads.queries, block)
        tokens = xp.broadcast_to(tokens[..., None], (*tokens.shape, group))
        return xp.reshape(self._ops.take(per_token, xp.reshape(tokens, (-1,))), (block.shape[0], 1, -1, 1))

    def _range(self, size: int) -> Array:
        return self._ops.xp.arange(size, device=getattr(self._indices, "device", None))
