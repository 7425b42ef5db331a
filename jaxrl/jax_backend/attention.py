"""Attention over packed sequences, and from one new token over a KV cache."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.engine.packing import Packed
from jaxrl.jax_backend.kernels import Pattern, attend
from jaxrl.jax_backend.modules.layers import FLOAT32, MASKED, capped, einsum
from jaxrl.jax_backend.sharding import Layout
from jaxrl.models.architecture import Architecture


class KeyValues(NamedTuple):
    """Each is [rows, key-value heads, length, head dim]."""

    keys: Array
    values: Array


def gather(x: Array, indices: Array, is_real: Array | None = None) -> Array:
    """Gathers x[shard, indices[shard]] for every shard. No shard reads another's data, so none travels.

    Padding (where `is_real` is false) reads as zero and gets no gradient. Otherwise every padding position would add
    its gradient to row 0, and a GPU does those additions one at a time.
    """
    if is_real is None:
        return jax.vmap(lambda rows, index: rows.at[index].get(mode="promise_in_bounds"))(x, indices)
    indices = jnp.where(is_real, indices, x.shape[1])
    return jax.vmap(lambda rows, index: rows.at[index].get(mode="fill", fill_value=0))(x, indices)


def attend_packed(
    packed: Packed, arch: Architecture, layout: Layout, q: Array, k: Array, v: Array, window: Array | None, _: None
) -> tuple[Array, KeyValues]:
    """Unpacks the tokens into sequences and attends. Padding is on the right, so the causal mask alone hides it."""
    shards, rows, length = packed.sequences.shape
    is_place = gather(packed.places % length, packed.sequences) == jnp.arange(length)
    is_token = gather(packed.sequences.reshape(shards, -1), packed.places) == jnp.arange(packed.places.shape[1])

    def unpack(x: Array) -> Array:
        x = gather(x, packed.sequences, is_place).reshape(shards * rows, length, *x.shape[2:])
        return layout.constrain(x.swapaxes(1, 2), ("rows", "heads"))

    q, k, v = unpack(q), unpack(k), unpack(v)
    prefixes = packed.prefixes.reshape(-1) if arch.vision and arch.vision.has_prefix else None
    mixed = attend(q, k, v, Pattern(window, prefixes, arch.score_cap), arch, layout).swapaxes(1, 2)
    return gather(mixed.reshape(shards, rows * length, *mixed.shape[2:]), packed.places, is_token), KeyValues(k, v)


def attend_cached(
    ages: Array,
    arch: Architecture,
    layout: Layout,
    q: Array,
    k: Array,
    v: Array,
    window: Array | None,
    cache: KeyValues,
) -> tuple[Array, KeyValues]:
    """Attends from each row's new token over the cache, and returns its keys and values for the caller to write.

    `ages` [rows, slots] is how far back each entry lies, and 0 where there is none.
    """
    filled = ages > 0 if window is None else (ages > 0) & (ages < window)
    q, k, v = (layout.constrain(x[:, :, None], ("rows", "heads")) for x in (q, k, v))
    grouped = q.reshape(*k.shape[:2], -1, q.shape[-1])  # by the key-value head that they read
    past = capped(einsum("bkgd,bksd->bkgs", grouped, cache.keys, FLOAT32), arch.score_cap)
    newest = capped(jnp.sum(grouped.astype(jnp.float32) * k, axis=-1, keepdims=True), arch.score_cap)
    weights = jax.nn.softmax(jnp.concatenate([jnp.where(filled[:, None, None], past, MASKED), newest], axis=-1))
    mixed = einsum("bkgs,bksd->bkgd", weights[..., :-1].astype(v.dtype), cache.values) + weights[..., -1:] * v
    return layout.constrain(mixed.astype(v.dtype).reshape(q[:, :, 0].shape), ("rows", "heads")), KeyValues(k, v)
