"""The convolution and the gated delta rule of a delta layer, in chunks and in float32, for both engines.

Each head keeps a matrix S of [key dim, value dim]. A token decays it, moves what it holds for the token's key towards
the token's value, and reads it with the query:

    S = decay * S;    update = beta * (v - k @ S);    S = S + outer(k, update);    output = q @ S

Within a chunk, each update is linear in the earlier ones, so one triangular solve gives them all.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from jaxrl.engine.arrays import Array, Namespace
from jaxrl.engine.chunks import Chunk
from jaxrl.engine.operations import Operations

NORM_EPS = 1e-6  # under the root of a query's or a key's length


class Inputs(NamedTuple):
    """What a delta layer makes of each token by itself."""

    projected: Array  # [tokens, channels]: the queries, keys and values before the convolution
    log_decays: Array  # [tokens, heads]
    betas: Array  # [tokens, heads]


class States(NamedTuple):
    """A table of recurrent states. Each row is all that a layer keeps of a sequence."""

    matrices: Array  # [rows, heads, key dim, value dim]
    tails: Array  # [rows, conv width - 1, channels]: the convolution's last inputs


class ChunkedDelta:
    """Runs a layer over one shard's chunks. `table` and `offsets` are those of Chunks, with no shard axis.

    The convolution's weights, `taps`, are float32 [conv width, channels].
    """

    def __init__(self, ops: Operations, table: Any, offsets: Array) -> None:
        self._ops, self._table, self._offsets = ops, table, offsets

    def forward(self, inputs: Inputs, taps: Array, states: States, first_row: Array = 0) -> tuple[Array, States]:
        """Returns the outputs [tokens, heads, value dim], with zeros for padding, and the states, written in place.

        Where `states` holds every layer's, `first_row` is this layer's.
        """
        ops, xp = self._ops, self._ops.xp

        def step(number: Any, carried: tuple[Array, States]) -> tuple[Array, States]:
            (outputs, states), (chunk, tokens) = carried, self._step(number)
            before = taken(ops, states, chunk.source + first_row)
            new, after = self._advance(chunk, taken(ops, inputs, tokens), taps, before)
            return ops.add(outputs, tokens, new), written(ops, states, chunk.target + first_row, after)

        shape = *inputs.betas.shape, states.matrices.shape[-1]
        return ops.over_chunks(self._table, step, (xp.zeros(shape, dtype=xp.float32, device=device_of(taps)), states))

    def backward(self, inputs: Inputs, taps: Array, states: States, d_outputs: Array) -> tuple[Inputs, Array]:
        """The float32 gradients of the inputs and the taps. It computes each step again, from `forward`'s states."""
        ops, xp = self._ops, self._ops.xp

        def step(number: Any, carried: tuple[Inputs, Array, States]) -> tuple[Inputs, Array, States]:
            (d_inputs, d_taps, d_states), (chunk, tokens) = carried, self._step(number)
            arguments = taken(ops, inputs, tokens), taps, taken(ops, states, chunk.source)
            d_results = ops.take(d_outputs, tokens), taken(ops, d_states, chunk.target)
            d_own, d_new, d_before = ops.pull_back(partial(self._advance, chunk), arguments, d_results)
            return (
                Inputs(*(ops.add(x, tokens, new) for x, new in zip(d_inputs, d_own, strict=True))),
                d_taps + d_new,
                States(*(ops.add(x, chunk.source, new) for x, new in zip(d_states, d_before, strict=True))),
            )

        zeros = partial(xp.zeros_like, dtype=xp.float32)
        start = Inputs(*map(zeros, inputs)), zeros(taps), States(*map(zeros, states))
        return ops.back_over_chunks(self._table, step, start)[:2]

    def _step(self, number: Any) -> tuple[Chunk, Array]:
        """A step's chunks, and their tokens [lanes * chunk size]. Padding repeats its chunk's first token."""
        chunk, xp = Chunk(*self._table[number].T), self._ops.xp
        tokens = chunk.start[:, None] + xp.where(self._offsets < chunk.length[:, None], self._offsets, 0)
        return chunk, xp.reshape(tokens, (-1,))

    def _advance(self, chunk: Chunk, inputs: Inputs, taps: Array, before: States) -> tuple[Array, States]:
        """The outputs of a step's tokens, and the state after each of its chunks."""
        ops, xp, lanes, size = self._ops, self._ops.xp, chunk.length.shape[0], self._offsets.shape[0]
        projected, log_decays, betas = (xp.reshape(x, (lanes, size, -1)) for x in inputs)
        is_real, goes_on = (self._offsets < chunk.length[:, None])[..., None], chunk.source[:, None, None] > 0
        matrices, tails = xp.where(goes_on[..., None], before.matrices, 0.0), xp.where(goes_on, before.tails, 0.0)

        window = xp.concat([tails, projected], axis=1)
        shifted = [window[:, n : n + size] for n in range(taps.shape[0])]
        q, k, v = (xp.permute_dims(x, (0, 2, 1, 3)) for x in convolved(ops, shifted, taps, matrices.shape))
        # Padding neither decays nor updates, so the state after it is that after the last real token.
        log_decays, betas = (xp.where(is_real, x, 0.0).mT for x in (log_decays, betas))
        outputs, matrices = _delta_rule(ops, q, k, v, log_decays, betas[..., None], matrices)

        outputs = xp.where(is_real[..., None], xp.permute_dims(outputs, (0, 2, 1, 3)), 0.0)
        last = (arange(xp, lanes, taps) * window.shape[1] + chunk.length)[:, None] + arange(xp, tails.shape[1], taps)
        return flat(xp, outputs), States(matrices, gathered(ops, flat(xp, window), last))


def _delta_rule(
    ops: Operations, q: Array, k: Array, v: Array, log_decays: Array, betas: Array, matrices: Array
) -> tuple[Array, Array]:
    """The outputs of a chunk, and the matrices after it. `q`, `k` and `v` are [..., tokens, dim]."""
    xp = ops.xp
    places = arange(xp, q.shape[-2], q)
    up_to, before = (xp.astype(x, xp.float32) for x in (places <= places[:, None], places < places[:, None]))
    # Each decay sums its own terms. A difference of two cumulative sums would lose a small one beside a large one.
    terms = up_to * log_decays[..., None, :]
    from_start, between = xp.exp(xp.sum(terms, axis=-1, keepdims=True)), xp.exp(terms @ before) * up_to

    updates = ops.solve(betas * between * before * (k @ k.mT), betas * (v - from_start * (k @ matrices)))
    outputs = from_start * (q @ matrices) + (between * (q @ k.mT)) @ updates
    return outputs, from_start[..., -1:, :] * matrices + (k * between[..., -1, :, None]).mT @ updates


def convolved(ops: Operations, shifted: Sequence[Array], taps: Array, state_shape: Any) -> tuple[Array, Array, Array]:
    """The queries, keys and values [..., heads, dim], from the input [..., channels] that each tap reads."""
    xp, (heads, key_dim, value_dim) = ops.xp, state_shape[-3:]
    first, *others = (x * taps[n] for n, x in enumerate(shifted))
    mixed = ops.silu(sum(others, first))
    leading, values = mixed.shape[:-1], heads * value_dim

    pair = xp.reshape(mixed[..., :-values], (*leading, 2, -1, 1, key_dim))
    pair = pair * (xp.sum(pair * pair, axis=-1, keepdims=True) + NORM_EPS) ** -0.5
    # Several heads may share a query and a key.
    pair = xp.broadcast_to(pair, (*pair.shape[:-2], heads // pair.shape[-3], key_dim))
    q, k = xp.unstack(xp.reshape(pair, (*leading, 2, heads, key_dim)), axis=-3)
    return q * key_dim**-0.5, k, xp.reshape(mixed[..., -values:], (*leading, heads, value_dim))


def taken(ops: Operations, arrays: Any, rows: Array) -> Any:
    """Those rows of each array in a NamedTuple, in float32."""
    return type(arrays)(*(ops.xp.astype(ops.take(x, rows), ops.xp.float32, copy=False) for x in arrays))


def written(ops: Operations, states: States, rows: Array, new: States) -> States:
    return States(*(ops.write(held, rows, x) for held, x in zip(states, new, strict=True)))


def gathered(ops: Operations, x: Array, indices: Array) -> Array:
    """x[indices], for indices of any shape."""
    return ops.xp.reshape(ops.take(x, ops.xp.reshape(indices, (-1,))), (*indices.shape, *x.shape[1:]))


def flat(xp: Namespace, x: Array) -> Array:
    """Joins the first two axes."""
    return xp.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))


def arange(xp: Namespace, size: int, beside: Array) -> Array:
    return xp.arange(size, device=device_of(beside))


def device_of(x: Array) -> Any:
    return getattr(x, "device", None)  # an array that JAX is tracing has none
