"""Runs each token through its own experts, with work that follows the choices and not the number of experts.

The choices are sorted by expert and cut into blocks. A loop takes the blocks that hold any, and reads the weights of
their experts and no others. XLA's own grouped matmul, `ragged_dot`, serves only on a TPU: for a CPU or a GPU it is
compiled into a dense one.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.jax_backend.modules.layers import barrier, einsum, precision_of
from jaxrl.jax_backend.sharding import Layout


class Tuning(NamedTuple):
    """The blocks that suit a kind of device."""

    smallest: int  # rows. Fewer would take as long, since reading the weights is then most of the work
    largest: int
    lanes: int  # the blocks in one step of the loop. A GPU waits for its host after each step
    is_ragged: bool = False  # whether a block spans experts, for `ragged_dot`


# By the platform, and whether it is decoding.
TUNINGS = {
    ("cpu", False): Tuning(16, 128, lanes=1),
    ("cpu", True): Tuning(8, 128, lanes=1),
    ("gpu", False): Tuning(64, 1024, lanes=16),
    ("gpu", True): Tuning(32, 1024, lanes=16),
    ("tpu", False): Tuning(0, 0, lanes=1, is_ragged=True),
    ("tpu", True): Tuning(64, 1024, lanes=1),
}


class Blocks(NamedTuple):
    """What each step of the loop takes. There is room for any choices, and only the first `steps` hold some."""

    steps: Array
    tokens: Array  # [steps, lanes, rows]. Padding is out of range, so it reads as zero and writes nothing
    experts: Array  # [steps, lanes], or where blocks are ragged [steps, 1, experts]
    sizes: Array | None  # where blocks are ragged, the rows of each expert


def in_blocks(chosen: Array, weights: Array, held: int, total: int, layout: Layout) -> tuple[Blocks, Array]:
    """Sorts the choices [tokens, active] into blocks, and returns those with the routing weight of each row.

    This device holds the experts from 0 to `held`, of `total`. It leaves the choices of any other to its peers.
    """
    tuning, (tokens, active) = TUNINGS[layout.platform, layout.decoding], chosen.shape
    ids = jnp.where((chosen >= 0) & (chosen < held), chosen, held).ravel()
    counts = (ids == jnp.arange(held)[:, None]).sum(axis=1)
    if tuning.is_ragged:
        steps, places, experts, sizes = _ragged(counts, ids.size, min(2 * ids.size * held // total + 1, ids.size))
    else:
        # With blocks of half an expert's mean load, padding adds at most half to the work.
        rows = 2 ** int(math.log2(min(max(ids.size / total / 2, tuning.smallest), tuning.largest)))
        (steps, places, experts), sizes = _by_expert(counts, ids.size, min(rows, tokens), tuning.lanes), None
    padding = ids.size + active * jnp.arange(places.shape[-1])  # as tokens, no two are the same
    choices = jnp.where(places < ids.size, _take(jnp.argsort(ids), places), padding)
    return Blocks(steps, choices // active, experts, sizes), _take(weights.ravel(), choices)


def _by_expert(counts: Array, choices: int, rows: int, lanes: int) -> tuple[Array, Array, Array]:
    """Blocks of one expert each: the steps, each row's place among the sorted choices, and each block's expert."""
    most = min(choices, choices // rows + len(counts))
    lanes, blocks = min(lanes, most), -(-counts // rows)
    ends, block_ends = jnp.cumsum(counts), jnp.cumsum(blocks)
    block = jnp.arange(most + -most % lanes).reshape(-1, lanes)
    experts = (block[..., None] >= block_ends[:-1]).sum(axis=-1)
    first = (ends - counts)[experts] + (block - (block_ends - blocks)[experts]) * rows
    places = first[..., None] + jnp.arange(rows)
    return -(-block_ends[-1] // lanes), jnp.where(places < ends[experts, None], places, choices), experts


def _ragged(counts: Array, choices: int, rows: int) -> tuple[Array, Array, Array, Array]:
    """The same for blocks that span all experts, and the rows that each expert has in each."""
    ends, places = jnp.cumsum(counts), jnp.arange(choices + -choices % rows).reshape(-1, 1, rows)
    sizes = jnp.diff(jnp.clip(ends - places[..., 0], 0, rows), prepend=0)
    experts = jnp.broadcast_to(jnp.arange(len(counts)), (len(places), 1, len(counts)))
    return -(-ends[-1] // rows), jnp.where(places < ends[-1], places, choices), experts, sizes


class Step(NamedTuple):
    """One step's part of the `Blocks`."""

    tokens: Array
    experts: Array
    sizes: Array | None

    def rows(self, by_token: Array) -> Array:
        return _take(by_token, self.tokens)

    def add(self, total: Array, indices: Array, values: Array) -> Array:
        """Adds one lane after another. Two may share an index, and a GPU would add those in any order."""
        for index, value in zip(indices, values, strict=True):
            total = total.at[index].add(value.astype(total.dtype), mode="drop", unique_indices=self.sizes is None)
        return total

    def project(self, x: Array, weights: Array, layout: Layout) -> Array:
        """Each row of `x` [lanes, rows, inputs] times the transposed matrix of its expert."""
        if self.sizes is not None:
            return jax.lax.ragged_dot(x[0], weights[0].mT, self.sizes, precision=precision_of(x))[None]
        if layout.platform == "cpu" and len(x) == 1:
            return _project_on_cpu(x[0], weights[0])[None]
        return einsum("lri,loi->lro", x, weights)


@jax.custom_gradient  # type: ignore[untyped-decorator]
def _project_on_cpu(x: Array, weight: Array) -> tuple[Array, Callable[[Array], tuple[Array, Array]]]:
    """x @ weight.T for a few rows. In neither direction does the weight have to be transposed."""

    def backward(dy: Array) -> tuple[Array, Array]:
        return einsum("ro,oi->ri", dy, weight), einsum("or,ri->oi", barrier(dy.T), x)

    return barrier(einsum("oi,ir->or", weight, barrier(x.T))).T, backward


# (a step, what gets no gradient, its rows of x, their routing weights, its experts' trained weights) -> their outputs
Compute = Callable[[Step, Any, Array, Array, Any], Array]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def sum_over_blocks(compute: Compute, blocks: Blocks, fixed: Any, x: Array, weights: Array, trained: Any) -> Array:
    """For each token of `x`, the sum of what its experts compute. It is added up in float32, in the experts' order."""

    def add(index: Array, total: Array) -> Array:
        step, inputs = _step(blocks, index, x, weights, trained)
        return step.add(total, step.tokens, compute(step, fixed, *inputs))

    return jax.lax.fori_loop(0, blocks.steps, add, jnp.zeros(x.shape, jnp.float32)).astype(x.dtype)


def _forward(compute: Compute, *arguments: Any) -> tuple[Array, tuple[Any, ...]]:
    return sum_over_blocks(compute, *arguments), arguments


def _backward(compute: Compute, arguments: tuple[Any, ...], dy: Array) -> tuple[Any, ...]:
    """Computes each block's activations again. Kept, they would need room for every choice on every device."""
    blocks, fixed, x, weights, trained = arguments

    def add(index: Array, totals: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        step, inputs = _step(blocks, index, x, weights, trained)
        dx, d_weights, d_trained = jax.vjp(partial(compute, step, fixed), *inputs)[1](step.rows(dy))
        d_trained = jax.tree.map(lambda total, part: step.add(total, step.experts, part), totals[2], d_trained)
        return step.add(totals[0], step.tokens, dx), totals[1].at[index].set(d_weights), d_trained

    zeros = jax.tree.map(jnp.zeros_like, (x.astype(jnp.float32), weights, trained))
    dx, d_weights, d_trained = jax.lax.fori_loop(0, blocks.steps, add, zeros)
    return None, None, dx.astype(x.dtype), d_weights, d_trained


sum_over_blocks.defvjp(_forward, _backward)


def _step(blocks: Blocks, index: Array, x: Array, weights: Array, trained: Any) -> tuple[Step, tuple[Any, ...]]:
    step = Step(*jax.tree.map(lambda table: table[index], blocks[1:]))
    return step, (step.rows(x), weights[index], jax.tree.map(lambda weight: weight[step.experts], trained))


def _take(x: Array, indices: Array) -> Array:
    return jnp.take(x, indices, axis=0, mode="fill", fill_value=0)
