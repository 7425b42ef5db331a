"""JAX's version of what the shared maths needs beyond the array API."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.engine.operations import Operations

IN_RANGE: Any = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def _over_chunks(table: Array, step: Callable[[Any, Any], Any], state: Any) -> Any:
    return jax.lax.fori_loop(0, jnp.sum(table[:, 0, 0] > 0), step, state)


def _back_over_chunks(table: Array, step: Callable[[Any, Any], Any], state: Any) -> Any:
    last = jnp.sum(table[:, 0, 0] > 0) - 1
    return _over_chunks(table, lambda number, state: step(last - number, state), state)


@jax.custom_jvp
def _inverse(lower: Array) -> Array:
    """The inverse of 1 + lower, from those of ever larger blocks on its diagonal.

    It takes only matmuls. XLA's own solve is a long loop on a TPU, and on a CPU it starts LAPACK's threads.
    """
    places = np.arange(lower.shape[-1])
    # The smallest block that holds both a row and a column has 2 ** level of them.
    levels = np.frexp(places ^ places[:, None])[1]
    inverse = (levels == 0) - lower * (levels == 1)
    for level in range(2, levels.max() + 1):
        inverse -= inverse @ (lower * (levels == level)) @ inverse
    return inverse


_inverse.defjvps(lambda d_lower, inverse, _: -inverse @ d_lower @ inverse)


def _times_rows(vectors: Array, matrices: Array, rows: Array) -> Array:
    def one_by_one() -> Array:  # so that each copy stays in the processor's cache
        return jax.lax.map(lambda x: x[0] @ matrices[x[1]], (vectors, rows))

    def fused() -> Array:  # a matmul would need a copy of the rows
        return jnp.sum(vectors[..., None] * matrices.at[rows].get(**IN_RANGE)[..., None, :, :], axis=-2)

    return jax.lax.platform_dependent(cpu=one_by_one, default=fused)


OPERATIONS = Operations(
    xp=jnp,
    take=lambda x, indices: x.at[indices].get(**IN_RANGE),
    write=lambda x, indices, rows: x.at[indices].set(rows, **IN_RANGE),
    add=lambda x, indices, rows: x.at[indices].add(rows, **IN_RANGE),
    scores=lambda queries, keys: jnp.matmul(queries, keys.mT, preferred_element_type=jnp.float32),
    times_rows=_times_rows,
    solve=lambda lower, x: _inverse(lower) @ x,
    silu=jax.nn.silu,
    largest=lambda x, count: jax.lax.top_k(x, count)[0],
    either=jax.lax.cond,
    over_chunks=_over_chunks,
    back_over_chunks=_back_over_chunks,
    pull_back=lambda function, arguments, gradients: jax.vjp(function, *arguments)[1](gradients),
    remember=lambda function: function,
)
