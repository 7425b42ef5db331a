"""The rule that turns log-probs and two uniforms into a token, the same in every engine."""

import math
from typing import NamedTuple

from jaxrl.config import RolloutConfig
from jaxrl.engine.arrays import Array, Namespace
from jaxrl.engine.decoding import Burst
from jaxrl.engine.operations import Operations

BLOCK = 256
CANDIDATES = (256, 4096)  # the likeliest tokens among which top-p looks, before it sorts the vocabulary


class Sampling(NamedTuple):
    temperature: float = 1.0  # of the log-probs
    top_k: int = 0
    top_p: float = 1.0
    is_greedy: bool = False
    relative_temperature: float = 1.0  # at which tokens are picked, over that of the log-probs
    may_branch: bool = True  # whether top-p tries the CANDIDATES first, for which torch has to wait for its device

    @classmethod
    def of(cls, rollout: RolloutConfig, temperature: float | None = None) -> "Sampling":
        """Picks tokens at `temperature`, or else the rollout's. Log-probs are always at the rollout's."""
        of_logprobs, of_picks = rollout.temperature or 1.0, rollout.temperature if temperature is None else temperature
        return cls(of_logprobs, rollout.top_k, rollout.top_p, not of_picks, of_picks / of_logprobs)


class BurstState(NamedTuple):
    """How far a burst has come."""

    steps: Array
    newest: Array  # [slots]: the ids that the next step reads
    is_live: Array  # [slots]
    ids: Array  # [steps, slots]
    logprobs: Array  # [steps, slots]

    @classmethod
    def start(cls, xp: Namespace, burst: Burst) -> "BurstState":
        """Here and in `after`, the burst has one axis for its shards and slots."""
        ids, logprobs = burst.tokens.ids, xp.zeros_like(burst.uniforms[..., 0].T)
        steps, sampled = xp.zeros_like(burst.most_steps[0]), xp.astype(logprobs, ids.dtype)
        return cls(steps, ids + 0, burst.remaining > 0, sampled, logprobs)

    def after(self, ops: Operations, burst: Burst, logprobs: Array, sampling: Sampling) -> "BurstState":
        """Samples each slot's next token from its log-probs. A slot that has ended goes on, and nobody reads it."""
        xp, step = ops.xp, ops.xp.reshape(self.steps, (1,))
        uniforms = ops.take(xp.permute_dims(burst.uniforms, (1, 0, 2)), step)[0]
        tokens = pick_tokens(ops, logprobs, uniforms, sampling)
        chosen = xp.take_along_axis(logprobs, tokens[:, None], axis=-1)
        has_ended = xp.any(tokens[:, None] == burst.stop_ids, axis=-1) | (burst.remaining <= self.steps + 1)
        written = ops.write(self.ids, step, tokens[None]), ops.write(self.logprobs, step, chosen.T)
        return BurstState(self.steps + 1, tokens, self.is_live & ~has_ended, *written)


def pick_tokens(ops: Operations, logprobs: Array, uniforms: Array, sampling: Sampling) -> Array:
    """Inverse CDF over blocks of ids, then within the block: [rows, vocabulary], [rows, 2] -> [rows].

    Both levels are exact. Their short sums make a rounding difference between two engines change a token about ten
    times less often than one sum over the vocabulary would.
    """
    xp = ops.xp
    if sampling.is_greedy:
        return xp.argmax(logprobs, axis=-1)
    if sampling.relative_temperature != 1:  # nothing below needs the probabilities to sum to 1
        logprobs = (logprobs - xp.max(logprobs, axis=-1, keepdims=True)) / sampling.relative_temperature
    probs = xp.exp(logprobs)
    if sampling.top_k or sampling.top_p < 1:
        probs = xp.where(logprobs >= _cut_off(ops, logprobs, probs, sampling), probs, 0.0)

    rows, vocabulary = probs.shape
    size = min(BLOCK, vocabulary)
    filling = math.ceil(vocabulary / size) * size - vocabulary
    probs = xp.concat([probs, xp.zeros_like(probs[:, :filling])], axis=-1) if filling else probs
    blocks = xp.reshape(probs, (rows, -1, size))
    block = _inverse_cdf(xp, xp.sum(blocks, axis=-1), uniforms[:, 0])
    # As whole rows: Ascend gathers along a middle axis on its few Arm cores.
    firsts = xp.arange(rows, device=getattr(block, "device", None)) * blocks.shape[1]
    within = ops.take(xp.reshape(blocks, (-1, size)), firsts + block)
    return block * size + _inverse_cdf(xp, within, uniforms[:, 1])


def _inverse_cdf(xp: Namespace, weights: Array, uniform: Array) -> Array:
    cdf = xp.cumulative_sum(weights, axis=-1)
    # A parallel sum rounds each entry its own way, so its steps alone do not rule out an entry of zero weight.
    cdf = xp.where(weights > 0, cdf, 0.0)
    passed = cdf > uniform[:, None] * xp.max(cdf, axis=-1, keepdims=True)
    return xp.argmax(xp.astype(passed, xp.int32), axis=-1)


def _cut_off(ops: Operations, logprobs: Array, probs: Array, sampling: Sampling) -> Array:
    """[rows, 1]: the lowest log-prob that top-k and then top-p keep. Its ties are kept too."""
    xp, vocabulary = ops.xp, logprobs.shape[-1]

    def nucleus(likeliest: Array, needed: Array, *larger_counts: int) -> Array:
        is_short = xp.cumulative_sum(xp.exp(likeliest), axis=-1) < needed
        last = xp.clip(xp.sum(xp.astype(is_short, xp.int32), axis=-1, keepdims=True), max=likeliest.shape[-1] - 1)
        found = xp.take_along_axis(likeliest, last, axis=-1)
        if not larger_counts:
            return found
        count, *rest = larger_counts
        is_enough = ~xp.any(is_short[:, -1])
        return ops.either(is_enough, lambda: found, lambda: nucleus(ops.largest(logprobs, count), needed, *rest))

    if not sampling.top_k:
        first, *others = *(count for count in CANDIDATES if count < vocabulary and sampling.may_branch), vocabulary
        return nucleus(ops.largest(logprobs, first), sampling.top_p * xp.sum(probs, axis=-1, keepdims=True), *others)
    likeliest = ops.largest(logprobs, min(sampling.top_k, vocabulary))
    if sampling.top_p == 1:
        return likeliest[:, -1:]
    kept = xp.sum(xp.where(logprobs >= likeliest[:, -1:], probs, 0.0), axis=-1, keepdims=True)
    return nucleus(likeliest, sampling.top_p * kept)
