"""The devices that share a sequence, as JAX code on each of them sees them."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jaxrl.engine.sequence_sharding import SequenceShards
from jaxrl.jax_backend.sharding import Layout


def sequence_shards(layout: Layout) -> SequenceShards:
    """Call it within `shard_map`."""
    if (count := layout.mesh.shape["sequence"]) == 1:
        return SequenceShards(jnp)
    all_to_all = partial(jax.lax.all_to_all, axis_name="sequence", split_axis=0, concat_axis=0)
    return SequenceShards(jnp, count, jax.lax.axis_index("sequence"), all_to_all)


def on_each_row(function: Callable[..., Array], layout: Layout, *arrays: Array) -> Array:
    """`function(its SequenceShards, its row of each array)` on each device."""
    if layout.mesh.shape["sequence"] == 1:
        return jax.vmap(partial(function, SequenceShards(jnp)))(*arrays)

    def on_device(*rows: Array) -> Array:
        return function(sequence_shards(layout), *(x[0] for x in rows))[None]

    by_row = PartitionSpec(layout.mesh_axes("rows"))
    return layout.on_each_shard(on_device, by_row, by_row)(*arrays)
