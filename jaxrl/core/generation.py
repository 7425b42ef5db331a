"""Sampling: one pass over the prompts, then a compiled loop over a KV cache that ends when every row has."""

from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.algorithms.sampling import pick_tokens
from jaxrl.core.attention import KeyValues, attend_cached, take_each
from jaxrl.core.forward import hidden_states, tempered_logprobs
from jaxrl.core.models.network import Role, Trained
from jaxrl.core.sharding import Layout
from jaxrl.planning.packing import Packed

CACHE_AXES = (None, "rows", "heads")  # with the layer axis first


@dataclass(frozen=True)
class DecodeSettings:
    layout: Layout
    temperature: float
    top_k: int
    top_p: float
    stop_ids: tuple[int, ...]
    unroll: bool


class Decoding(NamedTuple):
    steps: Array
    hidden: Array  # [rows, width]: it predicts the next token
    caches: Any
    tokens: Array  # [rows, new tokens]
    logprobs: Array  # [rows, new tokens]
    lengths: Array  # [rows]
    stopped: Array  # [rows]


@partial(jax.jit, static_argnames="layout")
def prefill(role: Role, trained: Trained, packed: Packed, lengths: Array, layout: Layout) -> tuple[Array, KeyValues]:
    """The hidden state at the end of each prompt, and the prompts' keys and values."""
    hidden, cache = hidden_states(role.bind(trained), role.network.dtype, packed, layout)
    ends = jnp.maximum(lengths - 1, 0).reshape(*packed.sequences.shape[:2], 1)
    last = take_each(hidden, jnp.take_along_axis(packed.sequences, ends, axis=-1)).reshape(len(lengths), -1)
    return layout.constrain(last, ("rows",)), jax.tree.map(lambda x: layout.constrain(x, CACHE_AXES), cache)


@partial(jax.jit, static_argnames="settings")
def decode(
    role: Role,
    trained: Trained,
    hidden: Array,
    prompt_cache: KeyValues,
    prompt_lengths: Array,
    uniforms: Array,
    settings: DecodeSettings,
) -> Decoding:
    """A row whose prompt is empty is filler. Prompts fill the cache from its start, and answers from a common slot."""
    layout, dtype = settings.layout, role.network.dtype
    rows, limit, _ = uniforms.shape
    first_slot = prompt_cache.keys.shape[-2]
    slots = jnp.arange(first_slot + limit)

    # All that does not depend on the token happens once, before the loop.
    decoder = jax.tree.map(lambda weight: weight.astype(dtype), role.bind(trained))
    head = decoder.token_head.placed(layout, dtype)
    room = [(0, 0)] * 3 + [(0, limit), (0, 0)]
    caches = jax.tree.map(lambda x: layout.constrain(jnp.pad(x, room), CACHE_AXES), prompt_cache)
    unrolled = None
    if settings.unroll:
        # A scan would copy each layer out of the stack again for every token.
        layers = range(role.network.arch.layers)
        unrolled, caches = jax.lax.optimization_barrier(
            [[jax.tree.map(itemgetter(layer), stack) for layer in layers] for stack in (decoder.model.layers, caches)]
        )

    def step(state: Decoding) -> Decoding:
        t, running = state.steps, ~state.stopped
        logprobs = layout.constrain(tempered_logprobs(state.hidden, head, settings.temperature, layout), ("rows",))
        tokens = pick_tokens(jnp, logprobs, uniforms[:, t], settings.top_k, settings.top_p)
        chosen = jnp.take_along_axis(logprobs, tokens[:, None], axis=-1)[:, 0]

        filled = (slots < prompt_lengths[:, None]) | ((first_slot <= slots) & (slots < first_slot + t))
        x = decoder.model.embed(layout.constrain(tokens, ("tokens",)), dtype, layout)
        attend = partial(attend_cached, filled, layout)
        hidden, new = decoder.model(x, prompt_lengths + t, attend, layout, caches=state.caches, unrolled=unrolled)
        write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=first_slot + t, axis=-2)
        return Decoding(
            steps=t + 1,
            hidden=hidden,
            caches=jax.tree.map(write, state.caches, new),
            tokens=state.tokens.at[:, t].set(jnp.where(running, tokens, 0)),
            logprobs=state.logprobs.at[:, t].set(jnp.where(running, chosen, 0)),
            lengths=state.lengths + running,
            stopped=state.stopped | jnp.isin(tokens, jnp.array(settings.stop_ids, jnp.int32)),
        )

    start = Decoding(
        steps=jnp.int32(0),
        hidden=layout.constrain_tokens(hidden, "embed"),
        caches=caches,
        tokens=jnp.zeros((rows, limit), jnp.int32),
        logprobs=jnp.zeros((rows, limit), jnp.float32),
        lengths=jnp.zeros(rows, jnp.int32),
        stopped=prompt_lengths == 0,
    )
    end = jax.lax.while_loop(lambda state: (state.steps < limit) & ~state.stopped.all(), step, start)
    return end._replace(caches=None)
