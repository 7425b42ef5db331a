"""The sampler's recurrent states in JAX: one table for all delta layers, of which each device has its own part."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxrl.engine import delta_decoding
from jaxrl.engine.chunks import Chunks
from jaxrl.engine.delta_decoding import Recent, decode_step, recent_shapes, state_shapes
from jaxrl.engine.gated_delta import ChunkedDelta, Inputs, States
from jaxrl.jax_backend.gated_delta import in_float32, on_each_device, spec_of
from jaxrl.jax_backend.operations import OPERATIONS
from jaxrl.jax_backend.paged_cache import ROWS, Cache
from jaxrl.jax_backend.sharding import Layout
from jaxrl.models.gated_delta import GatedDelta


def empty_states(delta: GatedDelta, rows: int, layout: Layout) -> States:
    shapes = state_shapes(delta, layout.shards("rows") * len(delta.layers) * rows)
    shardings = (NamedSharding(layout.mesh, spec) for spec in _state_specs(delta, layout))
    return States(*(jnp.zeros(x, jnp.float32, device=sharding) for x, sharding in zip(shapes, shardings, strict=True)))


def recur_in_prefill(
    delta: GatedDelta, layout: Layout, chunks: Chunks, inputs: Inputs, taps: Array, cache: Cache
) -> tuple[Array, Cache]:
    """Runs a layer over a prefill's chunks. The cache's `recurrent` is the table of states."""

    def on_device(inputs: Inputs, taps: Array, chunks: Chunks, layer: Array, states: States) -> tuple[Array, States]:
        first_row = layer * (len(states.matrices) // len(delta.layers))
        return ChunkedDelta(OPERATIONS, chunks.table[0], chunks.offsets[0]).forward(inputs, taps, states, first_row)

    specs = _state_specs(delta, layout)
    run = on_each_device(on_device, delta, layout, (ROWS, PartitionSpec(), specs), specs)
    outputs, states = run(inputs, taps, chunks, cache.delta_layer, cache.recurrent)
    return outputs, cache._replace(recurrent=states, delta_layer=cache.delta_layer + 1)


def start_burst(delta: GatedDelta, layout: Layout, states: States, rows: Array, steps: int) -> Recent:
    recent, specs = Recent(*map(jnp.zeros, recent_shapes(delta, steps, len(rows)))), _recent_specs(delta, layout)
    start = partial(delta_decoding.start_burst, OPERATIONS)
    return layout.on_each_shard(start, (_state_specs(delta, layout), ROWS, specs), specs)(states, rows, recent)


# Under jit, so that the layers of an unrolled decoder are traced once.
@partial(jax.jit, static_argnums=(0, 1))
def recur_in_burst(
    delta: GatedDelta,
    layout: Layout,
    states: States,
    rows: Array,
    step: Array,
    inputs: Inputs,
    taps: Array,
    cache: Cache,
) -> tuple[Array, Cache]:
    """Runs a layer for one step. The cache's `recurrent` is what the burst has noted."""
    specs, whole = _recent_specs(delta, layout), PartitionSpec()
    others = specs, _state_specs(delta, layout), ROWS, whole, whole
    run = on_each_device(partial(decode_step, OPERATIONS), delta, layout, others, specs)
    outputs, recent = run(inputs, taps, cache.recurrent, states, rows, step, cache.delta_layer)
    return outputs, cache._replace(recurrent=recent, delta_layer=cache.delta_layer + 1)


@partial(jax.jit, static_argnames=("delta", "layout"), donate_argnames="states")
def end_burst(delta: GatedDelta, layout: Layout, states: States, recent: Recent, table: Array) -> States:
    def on_device(states: States, recent: Recent, table: Array) -> States:
        with in_float32():
            return delta_decoding.end_burst(OPERATIONS, states, recent, table[0])

    specs = _state_specs(delta, layout)
    return layout.on_each_shard(on_device, (specs, _recent_specs(delta, layout), ROWS), specs)(states, recent, table)


def _state_specs(delta: GatedDelta, layout: Layout) -> States:
    return States(spec_of(delta, layout, "rows", "heads"), spec_of(delta, layout, "rows", None, "heads"))


def _recent_specs(delta: GatedDelta, layout: Layout) -> Recent:
    by_head = spec_of(delta, layout, None, "rows", "heads")
    return Recent(spec_of(delta, layout, None, "rows", None, "heads"), by_head, by_head, by_head)
