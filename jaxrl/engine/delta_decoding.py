"""Decoding through gated delta layers, for both engines.

The states are large, so a burst only reads them: once in each step, where they lie. It notes each step's key and
update, which stand for the change to the state. Afterwards the host says how many steps of each slot count, and those
are added at once. So a group reads one copy of its prompt's state, and tokens after a completion's end leave no trace.
"""

from typing import Any, NamedTuple

from jaxrl.engine.arrays import Array, Namespace
from jaxrl.engine.chunks import Chunk
from jaxrl.engine.gated_delta import Inputs, States, arange, convolved, flat, gathered, written
from jaxrl.engine.operations import Operations
from jaxrl.models.gated_delta import GatedDelta


class Recent(NamedTuple):
    """What the steps of a burst have noted. Each array is float32 [layers, steps, slots, ...]."""

    projected: Array  # [..., channels]. Before its steps come the states' tails
    log_decays: Array  # [..., heads]
    keys: Array  # [..., heads, key dim]
    updates: Array  # [..., heads, value dim]


def state_shapes(delta: GatedDelta, rows: int) -> States:
    """In a sampler's table, each layer's rows follow those of the layer before."""
    return States(
        (rows, delta.value_heads, delta.key_dim, delta.value_dim), (rows, delta.conv_width - 1, delta.channels)
    )


def recent_shapes(delta: GatedDelta, steps: int, slots: int) -> Recent:
    layers = len(delta.layers)
    heads = layers, steps, slots, delta.value_heads
    projected = layers, delta.conv_width - 1 + steps, slots, delta.channels
    return Recent(projected, heads, (*heads, delta.key_dim), (*heads, delta.value_dim))


def start_burst(ops: Operations, states: States, rows: Array, recent: Recent) -> Recent:
    """Prepares `recent`, in place, for slots whose states lie in those rows. Its other values need only be finite."""
    xp, (layers, length, *_) = ops.xp, recent.projected.shape
    layer = arange(xp, layers, rows)[:, None]
    tails = xp.permute_dims(gathered(ops, states.tails, _first_row(states, recent, layer) + rows), (0, 2, 1, 3))
    places = xp.reshape(layer * length + arange(xp, tails.shape[1], rows), (-1,))
    projected = ops.write(flat(xp, recent.projected), places, flat(xp, tails))
    return recent._replace(projected=xp.reshape(projected, recent.projected.shape))


def decode_step(
    ops: Operations, inputs: Inputs, taps: Array, recent: Recent, states: States, rows: Array, step: Array, layer: Any
) -> tuple[Array, Recent]:
    """Returns each slot's output [slots, heads, value dim], and `recent` with this step noted in place."""
    xp, width = ops.xp, taps.shape[0]

    def noted(held: Array, new: Array, place: Array = step) -> Array:
        row = xp.reshape(layer * held.shape[1] + place, (1,))
        return xp.reshape(ops.write(flat(xp, held), row, xp.astype(new, xp.float32, copy=False)[None]), held.shape)

    projected = noted(recent.projected, inputs.projected, step + width - 1)
    window = ops.take(flat(xp, projected), layer * projected.shape[1] + step + arange(xp, width, rows))
    q, k, v = convolved(ops, xp.unstack(window), taps, states.matrices.shape)
    log_decays, keys = noted(recent.log_decays, inputs.log_decays), noted(recent.keys, k)

    # What the key and the query find in the state, once it has decayed and before this step updates it.
    places, probes = arange(xp, keys.shape[1], rows), xp.stack([k, q], axis=-2)
    of_state, of_steps = _decays(xp, xp.permute_dims(log_decays[layer], (1, 2, 0)), places <= step)
    earlier_keys, earlier_updates = (xp.permute_dims(x[layer], (1, 2, 0, 3)) for x in (keys, recent.updates))
    found = of_state * ops.times_rows(probes, states.matrices, _first_row(states, recent, layer) + rows)
    found += xp.where(places < step, of_steps * (probes @ earlier_keys.mT), 0.0) @ earlier_updates

    update = inputs.betas[..., None] * (v - found[..., 0, :])
    output = found[..., 1, :] + xp.sum(q * k, axis=-1, keepdims=True) * update
    return output, Recent(projected, log_decays, keys, noted(recent.updates, update))


def end_burst(ops: Operations, states: States, recent: Recent, table: Any) -> States:
    """Adds the steps that count to the states, in place. In the Chunks of `table`, `start` is the slot."""
    xp, (layers, steps, slots, _) = ops.xp, recent.log_decays.shape
    layer, places = arange(xp, layers, recent.keys)[:, None], arange(xp, steps, recent.keys)

    def add_steps(number: Any, states: States) -> States:
        chunk = Chunk(*table[number].T)

        def noted(held: Array, places: Array) -> Array:
            """[layers * lanes, places, ...]"""
            indices = (layer[..., None] * held.shape[1] + places) * slots + chunk.start[:, None]
            return gathered(ops, flat(xp, flat(xp, held)), flat(xp, indices))

        source, target = (flat(xp, _first_row(states, recent, layer) + rows) for rows in chunk[2:])
        counts = flat(xp, xp.broadcast_to(chunk.length, (layers, chunk.length.shape[0])))[:, None, None]
        of_state, of_steps = _decays(xp, noted(recent.log_decays, places).mT, places < counts)
        keys, updates = (xp.permute_dims(noted(x, places), (0, 2, 1, 3)) for x in (recent.keys, recent.updates))
        matrices = of_state * ops.take(states.matrices, source) + (of_steps * keys.mT) @ updates
        tails = noted(recent.projected, chunk.length[:, None] + arange(xp, states.tails.shape[1], places))
        # Padding leaves row 0 as it is: all zeros.
        return written(ops, states, target, States(matrices, xp.where(counts > 0, tails, 0.0)))

    return ops.over_chunks(table, add_steps, states)


def _decays(xp: Namespace, log_decays: Array, is_taken: Array) -> tuple[Array, Array]:
    """What is left after the steps that are taken: of the state [..., 1, 1], and of each update [..., 1, steps]."""
    terms, places = xp.where(is_taken, log_decays, 0.0), arange(xp, log_decays.shape[-1], log_decays)
    of_steps = xp.where(is_taken, xp.exp(terms @ xp.astype(places < places[:, None], xp.float32)), 0.0)
    return xp.exp(xp.sum(terms, axis=-1))[..., None, None], of_steps[..., None, :]


def _first_row(states: States, recent: Recent, layer: Any) -> Any:
    return layer * (states.matrices.shape[0] // recent.keys.shape[0])
