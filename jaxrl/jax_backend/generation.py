"""Sampling: one pass over the prompts, then a compiled loop over a KV cache that ends when every row has."""

from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxrl.engine.packing import Packed
from jaxrl.engine.requests import Decoded
from jaxrl.engine.roles import Network
from jaxrl.engine.sampling import pick_tokens
from jaxrl.jax_backend.attention import KeyValues, attend_cached, attend_packed, gather
from jaxrl.jax_backend.forward import embedded, tempered_logprobs
from jaxrl.jax_backend.modules.layers import einsum
from jaxrl.jax_backend.modules.network import Role, Trained, Weights, bind, parameters
from jaxrl.jax_backend.sharding import Layout

CACHE_AXES = (None, "rows", "heads")  # with the layer axis first


@dataclass(frozen=True)
class DecodeSettings:
    layout: Layout
    temperature: float
    top_k: int
    top_p: float


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class DecodeWeights:
    network: Network = field(metadata={"static": True})
    weights: Weights
    unrolled: list[Weights]  # each layer's, unless `weights` has them stacked


class Decoding(NamedTuple):
    steps: Array
    hidden: Array  # [rows, hidden size]: it predicts the next token
    caches: Any
    decoded: Decoded


def decode_weights(role: Role, trained: Trained, layout: Layout, unroll: bool) -> DecodeWeights:
    """A role's weights in the form that decodes fastest.

    Unrolling merges LoRA in, and copies the layers out of their stack once, which a scan does for every token.
    The policy and the reference then also share one compiled loop.
    """
    weights = role.weights(trained)
    if not unroll:
        return DecodeWeights(role.network, weights, [])
    stacked = {name: weight for name, weight in weights.items() if name.startswith("model.layers.")}
    layers = [_merged_layer(stacked, index, role.network, layout) for index in range(role.network.arch.layers)]
    plain = replace(role.network, heads=("tokens",), lora=None)
    others = {
        parameter.name: weights[parameter.name] for parameter in parameters(plain) if parameter.name not in stacked
    }
    return DecodeWeights(plain, others, layers)


@partial(jax.jit, static_argnames=("network", "layout"))
def _merged_layer(stacked: Weights, index: Array, network: Network, layout: Layout) -> Weights:
    layer = {}
    for name, _, axes in parameters(replace(network, lora=None)):
        if name in stacked:
            weight = stacked[name][index]
            a, b = (stacked.get(f"{name.removesuffix('.weight')}.lora_{side}.weight") for side in "AB")
            if network.lora and a is not None and b is not None:
                weight += einsum("or,ri->oi", b[index], a[index]) * (network.lora.alpha / network.lora.rank)
            layer[name] = layout.constrain(weight.astype(network.dtype), axes[1:])
    return layer


@partial(jax.jit, static_argnames=("slots", "layout"))
def prefill(
    role: Role,
    trained: Trained,
    packed: Packed,
    paths: Array,
    features: Array | None,
    lengths: Array,
    slots: int,
    layout: Layout,
) -> tuple[Array, KeyValues]:
    """The hidden state at the end of each prompt, and the prompts' keys and values in that many `slots`."""
    decoder = role.bind(trained)

    def attend(q: Array, k: Array, v: Array, window: Array | None, _: None) -> tuple[Array, KeyValues]:
        rows = (gather(x, paths).reshape(len(lengths), -1, *x.shape[2:]).swapaxes(1, 2) for x in (k, v))
        return attend_packed(packed.tree, role.network.arch, layout, q, k, v, window, None)[0], KeyValues(*rows)

    x = embedded(decoder, role.network.dtype, packed.ids, features, layout)
    hidden, cache = decoder.model(x, packed.positions, attend, layout)
    ends = jnp.maximum(lengths - 1, 0).reshape(*paths.shape[:2], 1)
    last = gather(hidden, jnp.take_along_axis(paths, ends, axis=-1)).reshape(len(lengths), -1)
    return layout.constrain(last, ("rows",)), _with_slots(cache, slots, layout)


def _with_slots(cache: KeyValues, slots: int, layout: Layout) -> KeyValues:
    room = [(0, 0)] * 3 + [(0, slots - cache.keys.shape[-2]), (0, 0)]
    return jax.tree.map(lambda x: layout.constrain(jnp.pad(x, room), CACHE_AXES), cache)


@partial(jax.jit, static_argnames="settings")
def decode(
    model: DecodeWeights,
    hidden: Array,
    prompt_cache: KeyValues,
    prompt_lengths: Array,
    next_positions: Array,
    uniforms: Array,
    stop_ids: Array,
    settings: DecodeSettings,
) -> Decoding:
    """Decodes until all rows stop. Prompts fill the cache from its start, and completions from a common slot."""
    layout, dtype, arch = settings.layout, model.network.dtype, model.network.arch
    rows, limit, _ = uniforms.shape
    first_slot = prompt_cache.keys.shape[-2]
    slots = jnp.arange(first_slot + limit)

    # All that does not depend on the token happens once, before the loop.
    weights = {name: x if ".weight." in name else x.astype(dtype) for name, x in model.weights.items()}
    decoders = [bind(model.network, weights | layer) for layer in model.unrolled or [{}]]
    decoder, head = decoders[0], decoders[0].token_head.placed(layout, dtype)
    caches: Any = _with_slots(prompt_cache, len(slots), layout)
    unrolled = None
    if model.unrolled:
        unrolled = [layer.model.layers for layer in decoders]
        caches = jax.lax.optimization_barrier([jax.tree.map(itemgetter(n), caches) for n in range(len(decoders))])

    def step(state: Decoding) -> Decoding:
        t, decoded, running = state.steps, state.decoded, ~state.decoded.stopped
        logprobs = layout.constrain(
            tempered_logprobs(state.hidden, head, arch, settings.temperature, layout), ("rows",)
        )
        tokens = pick_tokens(jnp, logprobs, uniforms[:, t], settings.top_k, settings.top_p)
        chosen = jnp.take_along_axis(logprobs, tokens[:, None], axis=-1)[:, 0]

        in_prompt = jnp.where(slots < prompt_lengths[:, None], prompt_lengths[:, None] + t - slots, 0)
        ages = jnp.where(slots < first_slot, in_prompt, first_slot + t - slots)
        positions = (next_positions + t)[:, None].repeat(3 if arch.rope.axes else 1, axis=1)
        x = decoder.model.embed(layout.constrain(tokens, ("tokens",)), dtype, layout)
        attend = partial(attend_cached, ages, arch, layout)
        hidden, new = decoder.model(x, positions, attend, layout, caches=state.caches, unrolled=unrolled)
        # Unless every read is known to come first, the compiler writes into a copy of the whole cache.
        caches, new, hidden = jax.lax.optimization_barrier((state.caches, new, hidden))
        write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=first_slot + t, axis=-2)
        return Decoding(
            steps=t + 1,
            hidden=hidden,
            caches=jax.tree.map(write, caches, new),
            decoded=Decoded(
                decoded.tokens.at[:, t].set(tokens),
                decoded.logprobs.at[:, t].set(chosen),
                decoded.lengths + running,
                decoded.stopped | jnp.isin(tokens, stop_ids),
            ),
        )

    start = Decoding(
        steps=jnp.int32(0),
        hidden=layout.constrain_tokens(hidden, "embed"),
        caches=caches,
        decoded=Decoded(
            jnp.zeros((rows, limit), jnp.int32),
            jnp.zeros((rows, limit)),
            jnp.zeros(rows, jnp.int32),
            prompt_lengths == 0,
        ),
    )
    end = jax.lax.while_loop(lambda state: (state.steps < limit) & ~state.decoded.stopped.all(), step, start)
    return end._replace(caches=None)
