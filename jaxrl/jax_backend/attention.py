"""Attention over packed sequences."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.engine.footprint import attention_block
from jaxrl.engine.packing import Tree
from jaxrl.jax_backend import kernels
from jaxrl.jax_backend.sharding import Layout
from jaxrl.jax_backend.tiled_attention import in_tiles
from jaxrl.models.architecture import Architecture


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
    tree: Tree, arch: Architecture, layout: Layout, q: Array, k: Array, v: Array, window: Array | None, _: None
) -> tuple[Array, None]:
    """Attends within each device's tokens. The arrays are [shards, tokens, heads, head dim], and `q` is scaled."""
    kernel = kernels.fused_kernel(arch, q.dtype, layout.platform) if layout.fused_attention else None
    attend = partial(kernels.in_blocks, kernel) if kernel else in_tiles
    tokens, block = q.shape[1], attention_block(layout.platform)
    size = tokens + -tokens % block

    def on_device(tree: Tree, window: Array | None, *qkv: Array) -> Array:
        padded = (jnp.pad(x[0], ((0, size - tokens), (0, 0), (0, 0))) for x in qkv)
        return attend(block, arch.score_cap, tree.take(0).padded(jnp, size), window, *padded)[None, :tokens]

    if layout.mesh.size == 1 and not kernel:
        return on_device(tree, window, q, k, v), None
    if k.shape[2] % layout.shards("heads"):  # a device needs the keys of its own queries
        k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    # Each device loops over its own work, which the compiler could not partition.
    by_head, by_shard, whole = (layout.sharding(q.shape, x).spec for x in (("rows", None, "heads"), ("rows",), ()))
    specs: Any = {"in_specs": (by_shard, whole, by_head, by_head, by_head), "out_specs": by_head}
    return jax.shard_map(on_device, mesh=layout.mesh, **specs, check_vma=False)(tree, window, q, k, v), None
