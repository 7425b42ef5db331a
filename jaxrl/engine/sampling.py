"""The rule that turns log-probs and two uniforms into a token, the same in every engine."""

import math

from jaxrl.engine.arrays import Array, Namespace

BLOCK = 256
LOWEST_LOGPROB = -128.0  # exp of this is zero in float32
BISECTIONS = 32  # narrows that range to 3e-8


def pick_tokens(xp: Namespace, logprobs: Array, uniforms: Array, top_k: int = 0, top_p: float = 1.0) -> Array:
    """Inverse CDF over blocks of ids, then within the block: [rows, vocabulary], [rows, 2] -> [rows].

    Both levels are exact. Their short sums make a rounding difference between two engines change a token about ten
    times less often than one sum over the vocabulary would.
    """
    probs = xp.exp(logprobs)
    if top_k:
        probs = xp.where(_likeliest(xp, logprobs, xp.ones_like(probs), top_k), probs, 0.0)
    if top_p < 1:
        probs = xp.where(_likeliest(xp, logprobs, probs, top_p * xp.sum(probs, axis=-1, keepdims=True)), probs, 0.0)

    rows, vocabulary = probs.shape
    size = min(BLOCK, vocabulary)
    filling = math.ceil(vocabulary / size) * size - vocabulary
    blocks = xp.reshape(xp.concat([probs, xp.zeros_like(probs[:, :filling])], axis=-1), (rows, -1, size))
    block = _inverse_cdf(xp, xp.sum(blocks, axis=-1), uniforms[:, 0])
    within = xp.take_along_axis(blocks, block[:, None, None], axis=1)[:, 0, :]
    return block * size + _inverse_cdf(xp, within, uniforms[:, 1])


def _inverse_cdf(xp: Namespace, weights: Array, uniform: Array) -> Array:
    cdf = xp.cumulative_sum(weights, axis=-1)
    # A parallel sum rounds each entry its own way, so its steps alone do not rule out an entry of zero weight.
    cdf = xp.where(weights > 0, cdf, 0.0)
    passed = cdf > uniform[:, None] * xp.max(cdf, axis=-1, keepdims=True)
    return xp.argmax(xp.astype(passed, xp.int32), axis=-1)


def _likeliest(xp: Namespace, logprobs: Array, weights: Array, needed: Array) -> Array:
    """Marks the fewest likeliest tokens, and their ties, whose weights reach `needed`. Bisection spares a sort."""
    high = xp.ones_like(logprobs[:, :1])
    low = high * LOWEST_LOGPROB
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        enough = xp.sum(xp.where(logprobs >= middle, weights, 0.0), axis=-1, keepdims=True) >= needed
        low, high = xp.where(enough, middle, low), xp.where(enough, high, middle)
    return logprobs >= low
