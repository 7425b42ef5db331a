"""Attention over packed sequences."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.engine.footprint import attention_block
from jaxrl.engine.packing import Tree
from jaxrl.jax_backend import kernels
from jaxrl.jax_backend.sequence_sharding import sequence_shards
from jaxrl.jax_backend.sharding import Layout
from jaxrl.jax_backend.tiled_attention import in_tiles
from jaxrl.models.architecture import Architecture


def attend_packed(
    tree: Tree, arch: Architecture, layout: Layout, q: Array, k: Array, v: Array, window: Array | None, _: None
) -> tuple[Array, None]:
    """Attends within each shard's tokens. The arrays are [devices, tokens, heads, head dim], and `q` is scaled."""
    kernel = kernels.fused_kernel(arch, q.dtype, layout.platform) if layout.fused_attention else None
    attend = partial(kernels.in_blocks, kernel) if kernel else in_tiles
    tokens, block = tree.depths.shape[1], attention_block(layout.platform)
    size = tokens + -tokens % block

    def over_tokens(tree: Tree, window: Array | None, *qkv: Array) -> Array:
        padded = (jnp.pad(x, ((0, size - tokens), (0, 0), (0, 0))) for x in qkv)
        return attend(block, arch.score_cap, tree.padded(jnp, size), window, *padded)[:tokens]

    def on_device(tree: Tree, window: Array | None, *qkv: Array) -> Array:
        return sequence_shards(layout).attend(partial(over_tokens, tree.take(0), window), *(x[0] for x in qkv))[None]

    if layout.mesh.size == 1 and not kernel:
        return on_device(tree, window, q, k, v), None
    if k.shape[2] % layout.shards("heads"):  # a device needs the keys of its own queries
        k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    # Each device loops over its own work, which the compiler could not partition.
    by_head, by_shard, whole = (layout.sharding(q.shape, x).spec for x in (("rows", None, "heads"), ("rows",), ()))
    specs: Any = {"in_specs": (by_shard, whole, by_head, by_head, by_head), "out_specs": by_head}
    return jax.shard_map(on_device, mesh=layout.mesh, **specs, check_vma=False)(tree, window, q, k, v), None
