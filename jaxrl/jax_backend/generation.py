"""The two compiled programs of sampling: a prefill, and a burst of decoding steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jaxrl.engine.decoding import Burst, Decoded, Tokens
from jaxrl.engine.delta_decoding import Recent
from jaxrl.engine.gated_delta import States
from jaxrl.engine.paged_attention import Pages
from jaxrl.engine.rollout_sizes import RolloutSizes
from jaxrl.engine.sampling import BurstState, Sampling
from jaxrl.jax_backend.decode_weights import DecodeWeights, decode_weights
from jaxrl.jax_backend.forward import embedded, tempered_logprobs, with_images
from jaxrl.jax_backend.modules.network import Role, Trained
from jaxrl.jax_backend.operations import OPERATIONS
from jaxrl.jax_backend.paged_cache import ROWS, Cache, attend_paged, empty_pages
from jaxrl.jax_backend.sharding import Layout, to_host
from jaxrl.jax_backend.state_cache import empty_states, end_burst, recur_in_burst, recur_in_prefill, start_burst

Carried = tuple[Pages, Recent | None, BurstState]  # from one step of a burst to the next


@dataclass(frozen=True)
class DecodeSettings:
    layout: Layout
    sampling: Sampling


class JaxGenerator:
    def __init__(self, roles: Mapping[str, Role], trained: Trained, sizes: RolloutSizes, settings: DecodeSettings):
        self._roles, self._trained, self._settings = roles, trained, settings
        self._packed = settings.layout.during("packed")
        self._model = decode_weights(list(roles.values()), trained, settings.layout)
        self._pages = empty_pages(self._model.network, sizes, settings.layout)
        self._delta = self._model.network.arch.delta
        self._states = empty_states(self._delta, sizes.states, settings.layout) if self._delta else None

    def prefill(self, role: str, tokens: Tokens, features: Any) -> None:
        inputs = self._packed.put_rows((tokens, features))
        held = self._pages, self._states
        self._pages, self._states = prefill(self._roles[role], self._trained, *held, *inputs, self._packed)

    def decode(self, burst: Burst, features: Sequence[Any]) -> Decoded:
        inputs, features = self._packed.put_rows((burst, features))
        images = [
            _embed(*x, self._trained, inputs.tokens.ids, self._packed)
            for x in zip(self._roles.values(), features, strict=False)
        ]
        held = self._pages, self._states
        self._pages, self._recent, state = decode(self._model, *held, inputs, images, self._settings)
        steps, *by_step = to_host((state.steps, *self._packed.own_rows((state.ids, state.logprobs), axis=1)))
        return Decoded(*(x[:steps].T.reshape(*burst.roles.shape, steps) for x in by_step))

    def end_burst(self, table: Any) -> None:
        recent, self._recent = self._recent, None
        self._states = end_burst(self._delta, self._packed, self._states, recent, self._packed.put_rows(table))

    def close(self) -> None:
        del self._model, self._pages, self._states


@partial(jax.jit, static_argnames="layout", donate_argnames=("pages", "states"))
def prefill(
    role: Role,
    trained: Trained,
    pages: Pages,
    states: States | None,
    tokens: Tokens,
    features: Array | None,
    layout: Layout,
) -> tuple[Pages, States | None]:
    decoder, delta, zero = role.bind(trained), role.network.arch.delta, jnp.int32(0)
    x = embedded(decoder, role.network.dtype, tokens.ids, features, layout)
    attend = partial(attend_paged, role.network.arch, layout, tokens, zero)
    recur = partial(recur_in_prefill, delta, layout, tokens.chunks) if delta and tokens.chunks else None
    cache = Cache(pages, zero, states, zero)
    _, cache = decoder.model(_by_slot(x), _by_slot(tokens.positions), attend, layout, recur=recur, cache=cache)
    return cache.pages, cache.recurrent


@partial(jax.jit, static_argnames="layout")
def _embed(role: Role, features: Array, trained: Trained, ids: Array, layout: Layout) -> Array:
    return _by_slot(embedded(role.bind(trained), role.network.dtype, ids, features, layout))


@partial(jax.jit, static_argnames="settings", donate_argnames="pages")
def decode(
    model: DecodeWeights,
    pages: Pages,
    states: States | None,
    burst: Burst,
    images: Sequence[Array],
    settings: DecodeSettings,
) -> Carried:
    """Runs a burst. If it starts from an image's token, `images` has each role's embeddings of its tokens."""
    layout, dtype, arch = settings.layout, model.network.dtype, model.network.arch

    # All that does not depend on the token happens once, before the loop.
    decoder, unrolled = model.bind()
    trunk, head = decoder.model, decoder.token_head.placed(layout, dtype)
    slots, delta = jax.tree.map(_by_slot, burst), arch.delta
    gates = (slots.roles[:, None] == np.array(model.owners)).astype(dtype) if model.owners else None

    def advance(state: BurstState, slots: Burst, logprobs: Array) -> BurstState:
        return state.after(OPERATIONS, slots, logprobs, settings.sampling)

    specs = BurstState(PartitionSpec(), ROWS, ROWS, *[PartitionSpec(None, *ROWS)] * 2)

    def step(carried: Carried) -> Carried:
        pages, recent, state = carried
        x = trunk.embed(layout.constrain(jnp.maximum(state.newest, 0), ("tokens",)), dtype, layout)
        for role, embeddings in enumerate(images):
            x = with_images(x, (state.newest < 0) & (slots.roles == role), embeddings)
        attend = partial(attend_paged, arch, layout, burst.tokens, state.steps)
        recur = partial(recur_in_burst, delta, layout, states, slots.state_rows, state.steps) if delta else None
        positions, cache = slots.tokens.positions + state.steps, Cache(pages, jnp.int32(0), recent, jnp.int32(0))
        hidden, cache = trunk(x, positions, attend, layout, recur=recur, cache=cache, gates=gates, unrolled=unrolled)
        logprobs = tempered_logprobs(hidden, head, arch, settings.sampling.temperature, layout)
        logprobs = layout.by_rows(logprobs, "vocab")
        state = layout.on_each_shard(advance, (specs, ROWS, ROWS), specs)(state, slots, logprobs)
        return cache.pages, cache.recurrent, state

    def goes_on(carried: Carried) -> Array:
        return (carried[-1].steps < burst.most_steps[0]) & (carried[-1].is_live.sum() >= burst.fewest_live[0])

    recent = start_burst(delta, layout, states, slots.state_rows, slots.uniforms.shape[1]) if delta and states else None
    return jax.lax.while_loop(goes_on, step, (pages, recent, BurstState.start(jnp, slots)))


def _by_slot(x: Array) -> Array:
    """Joins the axes of the shards and their tokens."""
    return x.reshape(-1, *x.shape[2:])
