"""The pass over whole sequences: log-probs, entropy and values for the response tokens."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.engine.objective import TokenOutputs
from jaxrl.engine.packing import Packed, Responses
from jaxrl.formats.names import EMBEDDING
from jaxrl.jax_backend.attention import KeyValues, attend_packed, take_each
from jaxrl.jax_backend.modules.decoder import Decoder
from jaxrl.jax_backend.modules.layers import FLOAT32, MASKED, capped, project
from jaxrl.jax_backend.modules.network import Role, Trained, made_whole
from jaxrl.jax_backend.sharding import Layout
from jaxrl.models.architecture import Architecture


@dataclass(frozen=True)
class PassSettings:
    layout: Layout
    temperature: float
    head_chunk: int
    remat: bool = False


def hidden_states(
    decoder: Decoder, dtype: jnp.dtype, packed: Packed, features: Array | None, layout: Layout, remat: bool = False
) -> tuple[Array, KeyValues]:
    """[shards, tokens, width], and every layer's keys and values. The compiler drops those where nothing reads them."""
    x = decoder.model.embed(jnp.maximum(packed.ids, 0), dtype, layout)
    if features is not None:
        assert decoder.projector
        x = jnp.where(packed.ids[..., None] < 0, decoder.projector(features.astype(dtype), layout), x)
    attend = partial(attend_packed, packed, decoder.model.arch, layout)
    return decoder.model(x, packed.positions, attend, layout, remat=remat)


def tempered_logprobs(hidden: Array, head: Array, arch: Architecture, temperature: float, layout: Layout) -> Array:
    """The one distribution that is both sampled from and trained: float32 [..., vocabulary]."""
    logits = capped(layout.constrain_tokens(project(hidden, head, layout, FLOAT32), "vocab"), arch.logit_cap)
    if arch.vision:
        logits = jnp.where(np.isin(np.arange(arch.vocabulary), arch.vision.token_ids), MASKED, logits)
    return jax.nn.log_softmax(logits / temperature)


def token_outputs(
    roles: Sequence[Role],
    trained: Trained,
    packed: Packed,
    responses: Responses,
    features: Sequence[Array | None],
    settings: PassSettings,
) -> TokenOutputs:
    """What the heads of `roles` give, each [shards * prompts, samples, tokens]. Each role has its `features`."""
    layout, outputs = settings.layout, {}
    for role, own in zip(roles, features, strict=True):
        decoder = made_whole(role, roles[0]).bind(trained)
        hidden, _ = hidden_states(decoder, role.network.dtype, packed, own, layout, settings.remat)
        if "tokens" in role.network.heads:
            head = decoder.token_head.placed(layout, hidden.dtype)
            is_trained = any(EMBEDDING in trained[owner] for owner in role.trains)
            outputs["logprobs"], outputs["entropy"] = _chunked_head(
                hidden, head, is_trained, role.network.arch, responses, settings
            )
        if decoder.score is not None:
            outputs["values"] = take_each(decoder.score(hidden, layout), responses.readers)

    mask = responses.mask.reshape(len(responses.ids), -1)
    slots = jnp.maximum(jnp.cumsum(mask, axis=1) - 1, 0)
    shape = (-1, *responses.mask.shape[2:])
    return TokenOutputs(**{name: jnp.where(mask, take_each(x, slots), 0).reshape(shape) for name, x in outputs.items()})


forward = jax.jit(token_outputs, static_argnames="settings")


def _chunked_head(
    hidden: Array, head: Array, is_trained: bool, arch: Architecture, responses: Responses, settings: PassSettings
) -> tuple[Array, Array]:
    """Log-probs and entropy [shards, slots], with the logits of one chunk alive at a time in either direction."""
    shards, slots = responses.ids.shape
    size = min(settings.head_chunk, slots)
    count = math.ceil(slots / size)
    is_needed = jnp.arange(count) * size < responses.mask.reshape(shards, -1).sum(axis=1).max()

    def chunks(x: Array) -> Array:
        filled = jnp.pad(x, [(0, 0), (0, count * size - slots), *[(0, 0)] * (x.ndim - 2)])
        return filled.reshape(shards, count, size, *x.shape[2:]).swapaxes(0, 1)

    def read(head: Array, hidden: Array, ids: Array) -> Array:
        logprobs = tempered_logprobs(hidden, head, arch, settings.temperature, settings.layout)
        # A masked sum, not a gather: it needs no exchange where the vocabulary is sharded.
        chosen = jnp.sum(jnp.where(jnp.arange(head.shape[0]) == ids[..., None], logprobs, 0), axis=-1)
        logprobs = jax.lax.stop_gradient(logprobs)
        return jnp.stack([chosen, -jnp.sum(jnp.exp(logprobs) * logprobs, axis=-1)])

    inputs = head, is_needed, chunks(take_each(hidden, responses.readers)), chunks(responses.ids)
    results = (_each_needed if is_trained else _through_frozen_head)(read, *inputs)
    logprobs, entropy = results.transpose(1, 2, 0, 3).reshape(2, shards, -1)
    return logprobs, entropy


def _each_needed(read: Callable[..., Any], head: Array, is_needed: Array, *chunks: Array) -> Any:
    """Zeros for the others. The way back computes each chunk again."""

    @jax.checkpoint
    def step(chunk: tuple[Array, ...]) -> Any:
        shapes = jax.eval_shape(read, head, *chunk[1:])
        return jax.lax.cond(chunk[0], read, lambda *_: jax.tree.map(jnp.zeros_like, shapes), head, *chunk[1:])

    return jax.lax.map(step, (is_needed, *chunks))


def _keeping_slopes(read: Callable[..., Array], head: Array, *chunks: Array) -> tuple[Array, Array]:
    """A log-prob depends on its own hidden state alone. Keeping that slope spares computing the logits again."""

    def with_slopes(head: Array, hidden: Array, ids: Array) -> tuple[Array, Array]:
        results, pull_back = jax.vjp(lambda hidden: read(head, hidden, ids), hidden)
        return results, pull_back(jnp.ones_like(results))[0]

    return _each_needed(with_slopes, head, *chunks)


def _along_slopes(_: object, slopes: Array, gradients: Array) -> tuple[None, None, Array, None]:
    return None, None, (gradients[:, 0, ..., None] * slopes).astype(slopes.dtype), None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _through_frozen_head(read: Callable[..., Array], head: Array, is_needed: Array, hidden: Array, ids: Array) -> Array:
    return _each_needed(read, head, is_needed, hidden, ids)


_through_frozen_head.defvjp(_keeping_slopes, _along_slopes)
