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
    """Each is [rows, key-value heads, length, head width]."""

    keys: Array
    values: Array


def take_each(x: Array, indices: Array, is_real: Array | None = None) -> Array:
    """x[shard, indices[shard]] for every shard. No shard reads another's data, so none travels.

    What `is_real` rules out is zero and sends no gradient. On a GPU, all that padding would queue to add to one row.
    """
    if is_real is None:
        return jax.vmap(lambda own, index: own.at[index].get(mode="promise_in_bounds"))(x, indices)
    indices = jnp.where(is_real, indices, x.shape[1])
    return jax.vmap(lambda own, index: own.at[index].get(mode="fill", fill_value=0))(x, indices)


def attend_packed(
    packed: Packed, arch: Architecture, layout: Layout, q: Array, k: Array, v: Array, window: Array | None, _: None
) -> tuple[Array, KeyValues]:
    """Sequences are filled up on the right, so the causal mask alone keeps real tokens from seeing padding."""
    shards, rows, length = packed.sequences.shape
    is_place = take_each(packed.places % length, packed.sequences) == jnp.arange(length)
    is_token = take_each(packed.sequences.reshape(shards, -1), packed.places) == jnp.arange(packed.places.shape[1])

    def unpack(x: Array) -> Array:
        x = take_each(x, packed.sequences, is_place).reshape(shards * rows, length, *x.shape[2:])
        return layout.constrain(x.swapaxes(1, 2), ("rows", "heads"))

    q, k, v = unpack(q), unpack(k), unpack(v)
    prefixes = packed.prefixes.reshape(-1) if arch.vision and arch.vision.has_prefix else None
    mixed = attend(q, k, v, Pattern(window, prefixes, arch.score_cap), arch, layout).swapaxes(1, 2)
    return take_each(mixed.reshape(shards, rows * length, *mixed.shape[2:]), packed.places, is_token), KeyValues(k, v)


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
    """`ages` [rows, slots] is how far back each entry lies, and 0 where there is none.

    The new entry is returned, so the cache is only read.
    """
    filled = ages > 0 if window is None else (ages > 0) & (ages < window)
    q, k, v = (layout.constrain(x[:, :, None], ("rows", "heads")) for x in (q, k, v))
    grouped = q.reshape(*k.shape[:2], -1, q.shape[-1])  # by the key-value head that they read
    past = capped(einsum("bkgd,bksd->bkgs", grouped, cache.keys, FLOAT32), arch.score_cap)
    own = capped(jnp.sum(grouped.astype(jnp.float32) * k, axis=-1, keepdims=True), arch.score_cap)
    weights = jax.nn.softmax(jnp.concatenate([jnp.where(filled[:, None, None], past, MASKED), own], axis=-1))
    mixed = einsum("bkgs,bksd->bkgd", weights[..., :-1].astype(v.dtype), cache.values) + weights[..., -1:] * v
    return layout.constrain(mixed.astype(v.dtype).reshape(q[:, :, 0].shape), ("rows", "heads")), KeyValues(k, v)
