"""The recurrence of gated delta layers on a mesh. Each device works on its own tokens and heads."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from jaxrl.engine.chunks import Chunks
from jaxrl.engine.delta_decoding import state_shapes
from jaxrl.engine.gated_delta import ChunkedDelta, Inputs, States
from jaxrl.jax_backend.operations import OPERATIONS
from jaxrl.jax_backend.sequence_sharding import sequence_shards
from jaxrl.jax_backend.sharding import DATA, FSDP, TENSOR, Layout
from jaxrl.models.gated_delta import GatedDelta

in_float32 = partial(jax.default_matmul_precision, "highest")  # or GPUs and TPUs would round a matmul's operands


def head_shards(delta: GatedDelta, layout: Layout) -> int:
    return delta.head_shards(layout.mesh.shape["tensor"])


def spec_of(delta: GatedDelta, layout: Layout, *axes: str | None) -> PartitionSpec:
    """How an array is split, where each of its axes is `rows`, `heads` or neither. Channels count as heads."""
    mesh_axes = {"rows": DATA + FSDP, "heads": TENSOR if head_shards(delta, layout) > 1 else None, None: None}
    return PartitionSpec(*(mesh_axes[axis] for axis in axes))


def on_each_device(
    function: Callable[..., Any], delta: GatedDelta, layout: Layout, specs: tuple[Any, ...], kept: Any
) -> Callable[..., Any]:
    """`function(inputs, taps, *others)` of each device's own part. It returns outputs, and what `kept` is the spec of.

    `specs` are those of the others. The inputs have one axis for their shards and tokens.
    """
    shards, keys = head_shards(delta, layout), delta.key_heads * delta.key_dim

    def by_shard(channels: Array) -> Array:
        """Puts each shard's queries, keys and values side by side."""
        parts = (x.reshape(len(x), shards, -1) for x in jnp.split(channels, [keys, 2 * keys], axis=1))
        return jnp.concatenate(list(parts), axis=2).reshape(channels.shape) if shards > 1 else channels

    def run(inputs: Inputs, taps: Array, *others: Any) -> Any:
        tokens, weights = spec_of(delta, layout, "rows", "heads"), spec_of(delta, layout, None, "heads")
        sharded = layout.on_each_shard(function, (tokens, weights, *specs), (tokens, kept))
        with in_float32():
            return sharded(inputs._replace(projected=by_shard(inputs.projected)), by_shard(taps), *others)

    return run


def recur_packed(
    chunks: Chunks, delta: GatedDelta, layout: Layout, inputs: Inputs, taps: Array, _: None
) -> tuple[Array, None]:
    """Runs a layer over the chunks of packed sequences."""

    def over_tokens(chunks: Chunks, inputs: Inputs, taps: Array) -> Array:
        (rows, _, *matrix), (_, tail, _) = state_shapes(delta, chunks.rows.shape[1])
        shapes = States((rows, inputs.betas.shape[1], *matrix), (rows, tail, taps.shape[1]))
        return _over_chunks(shapes, chunks.table[0], chunks.offsets[0], inputs, taps)

    def on_device(inputs: Inputs, taps: Array, chunks: Chunks) -> tuple[Array, None]:
        return sequence_shards(layout).recur(partial(over_tokens, chunks), delta, inputs, taps), None

    return on_each_device(on_device, delta, layout, (spec_of(delta, layout, "rows"),), None)(inputs, taps, chunks)


def _forward(shapes: States, table: Array, offsets: Array, inputs: Inputs, taps: Array) -> tuple[Array, Any]:
    with in_float32():
        outputs, states = ChunkedDelta(OPERATIONS, table, offsets).forward(
            inputs, taps, States(*map(jnp.zeros, shapes))
        )
    return outputs, (table, offsets, inputs, taps, states)


def _backward(_: States, kept: Any, d_outputs: Array) -> tuple[None, None, Inputs, Array]:
    table, offsets, inputs, taps, states = kept
    with in_float32():
        d_inputs, d_taps = ChunkedDelta(OPERATIONS, table, offsets).backward(inputs, taps, states, d_outputs)
    return None, None, d_inputs._replace(projected=d_inputs.projected.astype(inputs.projected.dtype)), d_taps


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _over_chunks(shapes: States, table: Array, offsets: Array, inputs: Inputs, taps: Array) -> Array:
    return _forward(shapes, table, offsets, inputs, taps)[0]


_over_chunks.defvjp(_forward, _backward)
