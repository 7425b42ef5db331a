"""Decoding through gated delta layers, for both engines.

The states are large, so a burst only reads them: once in each step, where they lie. It notes each step's key and
update, which stand for the change to the state. Afterwards the host says how many steps of each slot count, and those
are added at once. So a group reads one copy of its prompt's state, and tokens after a completion's end leave no trace.
"""

import math
from typing import Any, NamedTuple

from jaxrl.engine.arrays import Array, Namespace
from jaxrl.engine.chunks import Chunk
from jaxrl.engine.gated_delta import Inputs, States, arange, convolved, flat, gathered, written
from jaxrl.engine.operations import Operations
from jaxrl.models.gated_delta import GatedDelta


class Recent(NamedTuple):
    """What the steps of a burst have noted, in float32."""

    projected: Array  # [layers, slots, conv width - 1 + steps, channels], which starts with the states' tails
    log_decays: Array  # [layers, slots, heads, steps, 1]
    keys: Array  # [layers, slots, heads, steps, key dim]
    updates: Array  # [layers, slots, heads, steps, value dim]


def state_shapes(delta: GatedDelta, rows: int) -> States:
    """In a sampler's table, each layer's rows follow those of the layer before."""
    return States(
        (rows, delta.value_heads, delta.key_dim, delta.value_dim), (rows, delta.conv_width - 1, delta.channels)
    )


def recent_shapes(delta: GatedDelta, steps: int, slots: int) -> Recent:
    layers = len(delta.layers)
    by_head = ((layers, slots, delta.value_heads, steps, size) for size in (1, delta.key_dim, delta.value_dim))
    return Recent((layers, slots, delta.conv_width - 1 + steps, delta.channels), *by_head)


def start_burst(ops: Operations, states: States, rows: Array, recent: Recent) -> Recent:
    """Prepares `recent`, in place, for slots whose states lie in those rows. Its other values need only be finite."""
    xp, projected = ops.xp, recent.projected
    layers = arange(xp, projected.shape[0], rows)[:, None]
    tails = gathered(ops, states.tails, _first_row(states, recent, layers) + rows)
    return recent._replace(projected=_noted(ops, projected, 0, 0, tails))


def decode_step(
    ops: Operations, inputs: Inputs, taps: Array, recent: Recent, states: States, rows: Array, step: Array, layer: Any
) -> tuple[Array, Recent]:
    """Returns each slot's output [slots, heads, value dim], and `recent` with this step noted in place."""
    xp, slots, width = ops.xp, rows.shape[0], taps.shape[0]

    def noted(held: Array, new: Array, place: Array = step) -> Array:
        return _noted(ops, held, layer, place, new[..., None, :])

    projected = noted(recent.projected, inputs.projected, step + width - 1)
    window = _lines(xp, projected, layer * slots + arange(xp, slots, rows), step, width)
    shifted = xp.unstack(gathered(ops, xp.reshape(projected, (-1, projected.shape[-1])), window.T))
    q, k, v = convolved(ops, shifted, taps, states.matrices.shape)
    log_decays, keys = noted(recent.log_decays, inputs.log_decays[..., None]), noted(recent.keys, k)

    # What the key and the query find in the state, once it has decayed and before this step updates it.
    places, probes = arange(xp, keys.shape[-2], rows), xp.stack([k, q], axis=-2)
    of_state, of_steps = _decays(xp, log_decays[layer], places <= step)
    found = of_state * ops.times_rows(probes, states.matrices, _first_row(states, recent, layer) + rows)
    found += xp.where(places < step, (of_steps * (keys[layer] @ probes.mT)).mT, 0.0) @ recent.updates[layer]

    update = inputs.betas[..., None] * (v - found[..., 0, :])
    output = found[..., 1, :] + xp.sum(q * k, axis=-1, keepdims=True) * update
    return output, Recent(projected, log_decays, keys, noted(recent.updates, update))


def end_burst(ops: Operations, states: States, recent: Recent, table: Any) -> States:
    """Adds the steps that count to the states, in place. In the Chunks of `table`, `start` is the slot."""
    xp, projected, (count, slots, _, steps, _) = ops.xp, recent.projected, recent.keys.shape
    layers, places = arange(xp, count, projected)[:, None], arange(xp, steps, projected)
    first_rows = _first_row(states, recent, layers)

    def add_steps(number: Any, states: States) -> States:
        # A lane for each layer too.
        lengths, starts, sources, targets = table[number].T
        fields = lengths + 0 * layers, starts + slots * layers, sources + first_rows, targets + first_rows
        chunk = Chunk(*(flat(xp, x) for x in fields))
        log_decays, keys, updates = (ops.take(flat(xp, x), chunk.start) for x in recent[1:])
        lengths = chunk.length[:, None, None]
        of_state, of_steps = _decays(xp, log_decays, places < lengths)
        matrices = of_state * ops.take(states.matrices, chunk.source) + (of_steps * keys).mT @ updates
        last = _lines(xp, projected, chunk.start, chunk.length[:, None], states.tails.shape[1])
        tails = gathered(ops, xp.reshape(projected, (-1, projected.shape[-1])), last)
        # Padding leaves row 0 as it is: all zeros.
        return written(ops, states, chunk.target, States(matrices, xp.where(lengths > 0, tails, 0.0)))

    return ops.over_chunks(table, add_steps, states)


def _decays(xp: Namespace, log_decays: Array, is_taken: Array) -> tuple[Array, Array]:
    """What is left after the steps that are taken: of the state [..., 1, 1], and of each update [..., steps, 1]."""
    terms, places = xp.where(is_taken, log_decays[..., 0], 0.0), arange(xp, log_decays.shape[-2], log_decays)
    of_steps = xp.where(is_taken, xp.exp(terms @ xp.astype(places < places[:, None], xp.float32)), 0.0)
    return xp.exp(xp.sum(terms, axis=-1))[..., None, None], of_steps[..., None]


def _noted(ops: Operations, held: Array, layer: Any, place: Any, new: Array) -> Array:
    """Writes `new` [..., places, size] into an array of Recent, from that layer and that place on.

    It goes line by line. For one slice, XLA would copy the whole array, and Ascend writes along the first axis only.
    """
    xp, (*leading, count, size) = ops.xp, new.shape
    matrices = layer * math.prod(held.shape[1:-2]) + arange(xp, math.prod(leading), new)
    lines = flat(xp, _lines(xp, held, matrices, place, count))
    new = xp.reshape(xp.astype(new, xp.float32, copy=False), (-1, size))
    return xp.reshape(ops.write(xp.reshape(held, (-1, size)), lines, new), held.shape)


def _lines(xp: Namespace, held: Array, matrices: Array, place: Any, count: int) -> Array:
    """[matrices, count]: their lines from `place` on, among those of an array that is flat but for its last axis."""
    return matrices[:, None] * held.shape[-2] + place + arange(xp, count, matrices)


def _first_row(states: States, recent: Recent, layer: Any) -> Any:
    return layer * (states.matrices.shape[0] // recent.keys.shape[0])
