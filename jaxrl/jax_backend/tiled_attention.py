"""Flash attention in plain XLA, over one device's packed tokens.

It loops over the tiles of queries and keys that hold work. So its time follows the sequences' lengths, while its
shapes follow the number of tokens alone. Only one tile's scores are alive at a time, in either direction.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxrl.engine.arrays import MASKED
from jaxrl.engine.packing import Tree
from jaxrl.jax_backend.modules.layers import FLOAT32, PROJECTED, barrier, capped, einsum


def in_tiles(block: int, cap: float | None, tree: Tree, window: Array | None, q: Array, k: Array, v: Array) -> Array:
    """Attends over [tokens, heads, head dim], in whole blocks. A block of padding gets zeros."""
    heads = k.shape[1]

    def tiled(x: Array) -> Array:
        """[blocks, key-value heads, tokens, head dim]. A group's heads act as further queries, which is faster."""
        return x.reshape(-1, block, *x.shape[1:]).swapaxes(1, 2).reshape(len(x) // block, heads, -1, x.shape[-1])

    mixed = _attend(cap, tree, window, tiled(q), tiled(k), tiled(v))
    return mixed.reshape(len(mixed), -1, block, q.shape[-1]).swapaxes(1, 2).reshape(q.shape)


def _over_keys(is_needed: Array, step: Callable[[Array, Any], Any], start: Any) -> Any:
    """Folds `step` over the blocks of keys that are marked."""
    places = jnp.arange(len(is_needed))

    def first_after(index: Array | int) -> Array:
        return jnp.min(jnp.where(is_needed & (places > index), places, len(places)))

    def advance(state: tuple[Array, Any]) -> tuple[Array, Any]:
        return first_after(state[0]), step(*state)

    return jax.lax.while_loop(lambda state: state[0] < len(places), advance, (first_after(-1), start))[1]


def _mask(tree: Tree, window: Array | None, row: Array, column: Array, shape: tuple[int, ...]) -> Array:
    """What to add to a tile's scores. On a CPU, adding is faster than selecting."""
    *_, queries, block = shape
    visible = tree.visible(row * block + jnp.arange(block), column * block + jnp.arange(block), window)
    return jnp.tile(jnp.where(visible, 0, MASKED), (queries // block, 1))


def _forward(cap: float | None, tree: Tree, window: Array | None, q: Array, k: Array, v: Array) -> tuple[Array, Any]:
    def attend(_: None, block: tuple[Array, Array, Array]) -> tuple[None, tuple[Array, Array]]:
        row, is_needed, q = block

        def step(column: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            highest, total, mixed = state
            scores = capped(einsum("hqd,hkd->hqk", q, k[column], FLOAT32), cap)
            scores += barrier(_mask(tree, window, row, column, scores.shape))
            higher = jnp.maximum(highest, scores.max(-1, keepdims=True))
            weights, kept = jnp.exp(scores - higher), jnp.exp(highest - higher)
            added = einsum("hqk,hkd->hqd", weights.astype(v.dtype), v[column], FLOAT32)
            return higher, kept * total + weights.sum(-1, keepdims=True), kept * mixed + added

        ones = jnp.ones((*q.shape[:-1], 1))  # the first key that is seen scales these down to nothing
        highest, total, mixed = _over_keys(is_needed, step, (MASKED * ones, ones, jnp.zeros(q.shape)))
        return None, ((mixed / total).astype(q.dtype), (highest + jnp.log(total))[..., 0])

    blocks = jnp.arange(len(q)), tree.tiles_with_work(jnp, k.shape[2], window), q
    mixed, log_totals = (checkpoint_name(x, PROJECTED) for x in jax.lax.scan(attend, None, blocks)[1])
    return mixed, (tree, window, q, k, v, mixed, log_totals)


def _backward(cap: float | None, saved: Any, d_mixed: Array) -> tuple[None, None, Array, Array, Array]:
    tree, window, q, k, v, mixed, log_totals = saved

    def attend(sums: tuple[Array, Array], block: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        row, is_needed, q, d_mixed, log_total, mean = block

        def step(column: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            d_q, d_k, d_v = state
            # Keys by queries, so that no matmul needs a tile transposed.
            scores = capped(einsum("hkd,hqd->hkq", k[column], q, FLOAT32), cap)
            mask = barrier(_mask(tree, window, row, column, scores.mT.shape).T)
            weights = jnp.exp(scores + mask - log_total[:, None])
            d_scores = weights * (einsum("hkd,hqd->hkq", v[column], d_mixed, FLOAT32) - mean[:, None])
            d_scores = (d_scores * (1 - (scores / cap) ** 2) if cap else d_scores).astype(q.dtype)
            return (
                d_q + einsum("hdk,hkq->hdq", k[column].mT, d_scores, FLOAT32),
                _add_at(d_k, column, einsum("hkq,hqd->hkd", d_scores, q, FLOAT32)),
                _add_at(d_v, column, einsum("hkq,hqd->hkd", weights.astype(q.dtype), d_mixed, FLOAT32)),
            )

        d_q, d_k, d_v = _over_keys(is_needed, step, (jnp.zeros(q.mT.shape), *sums))
        return (d_k, d_v), d_q.mT.astype(q.dtype)

    means = jnp.sum(mixed.astype(jnp.float32) * d_mixed, axis=-1)
    blocks = jnp.arange(len(q)), tree.tiles_with_work(jnp, k.shape[2], window), q, d_mixed, log_totals, means
    (d_k, d_v), d_q = jax.lax.scan(attend, (jnp.zeros(k.shape), jnp.zeros(v.shape)), blocks)
    return None, None, d_q, d_k.astype(k.dtype), d_v.astype(v.dtype)


def _add_at(sums: Array, index: Array, x: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(sums, sums[index] + x, index, axis=0)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(cap: float | None, tree: Tree, window: Array | None, q: Array, k: Array, v: Array) -> Array:
    return _forward(cap, tree, window, q, k, v)[0]


_attend.defvjp(_forward, _backward)
