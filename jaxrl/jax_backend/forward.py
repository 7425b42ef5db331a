"""The pass over whole sequences: log-probs, entropy and values for the loss tokens."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.engine.arrays import MASKED
from jaxrl.engine.micro_batches import LossTokens
from jaxrl.engine.objective import TokenOutputs
from jaxrl.engine.packing import Packed
from jaxrl.engine.sequence_sharding import SequenceShards
from jaxrl.formats.names import EMBEDDING
from jaxrl.jax_backend.attention import attend_packed
from jaxrl.jax_backend.gated_delta import recur_packed
from jaxrl.jax_backend.modules.decoder import Decoder
from jaxrl.jax_backend.modules.layers import FLOAT32, capped, project
from jaxrl.jax_backend.modules.network import Role, Trained, made_whole
from jaxrl.jax_backend.sequence_sharding import on_each_row
from jaxrl.jax_backend.sharding import Layout
from jaxrl.models.architecture import Architecture


@dataclass(frozen=True)
class PassSettings:
    layout: Layout
    temperature: float
    head_chunk: int
    remat: bool = False
    trains_entropy: bool = False


def embedded(decoder: Decoder, dtype: jnp.dtype, ids: Array, features: Array | None, layout: Layout) -> Array:
    """The tokens' embeddings. An image's token, whose id is negative, gets its projected feature."""
    x = decoder.model.embed(jnp.maximum(ids, 0), dtype, layout)
    if features is None:
        return x
    assert decoder.projector
    return with_images(x, ids < 0, decoder.projector(features.astype(dtype), layout))


def with_images(x: Array, is_image: Array, images: Array) -> Array:
    """The embeddings with those of the images. DeepStack makes those wider, and text adds zeros there."""
    padding = [(0, 0)] * (x.ndim - 1) + [(0, images.shape[-1] - x.shape[-1])]
    return jnp.where(is_image[..., None], images, jnp.pad(x, padding))


def hidden_states(
    decoder: Decoder, dtype: jnp.dtype, packed: Packed, features: Array | None, layout: Layout, remat: bool = False
) -> Array:
    """The last hidden state of every packed token."""
    arch = decoder.model.arch
    attend = partial(attend_packed, packed.tree, arch, layout)
    recur = partial(recur_packed, packed.chunks, arch.delta, layout) if arch.delta else None
    x = embedded(decoder, dtype, packed.ids, features, layout)
    return decoder.model(x, packed.positions, attend, layout, recur=recur, remat=remat)[0]


def tempered_logprobs(hidden: Array, head: Array, arch: Architecture, temperature: float, layout: Layout) -> Array:
    """The one distribution that is both sampled from and trained: float32 [..., vocabulary]."""
    logits = capped(layout.constrain_tokens(project(hidden, head, layout, FLOAT32), "vocab"), arch.logit_cap)
    if arch.banned_ids:
        logits = jnp.where(np.isin(np.arange(arch.vocabulary), np.concatenate(arch.banned_ids)), MASKED, logits)
    return jax.nn.log_softmax(logits / temperature)


def token_outputs(
    roles: Sequence[Role],
    trained: Trained,
    packed: Packed,
    loss_tokens: LossTokens,
    features: Sequence[Array | None],
    settings: PassSettings,
) -> TokenOutputs:
    """What the heads of `roles` give, each [shards, slots] and zero for padding. Each role has its `features`."""
    layout, (ids, readers, segment_ids), outputs = settings.layout, loss_tokens, {}
    for role, vision in zip(roles, features, strict=True):
        decoder = made_whole(role, roles[0]).bind(trained)
        hidden = hidden_states(decoder, role.network.dtype, packed, vision, layout, settings.remat)
        read = on_each_row(_read, layout, hidden, readers)
        if "tokens" in role.network.heads:
            head = decoder.token_head.placed(layout, hidden.dtype)
            is_trained = any(EMBEDDING in trained[owner] for owner in role.trains)
            outputs["logprobs"], outputs["entropy"] = _chunked_head(
                read, head, is_trained, role.network.arch, ids, settings
            )
        if decoder.score is not None:
            outputs["values"] = decoder.score(read, layout)

    whole = {name: on_each_row(SequenceShards.all_slots, layout, output) for name, output in outputs.items()}
    return TokenOutputs(**{name: jnp.where(segment_ids >= 0, output, 0) for name, output in whole.items()})


forward = jax.jit(token_outputs, static_argnames="settings")


def _read(shards: SequenceShards, hidden: Array, readers: Array) -> Array:
    """The hidden state that predicts each of a device's slots.

    Padding reads as zero and gets no gradient. Otherwise every slot of padding would add its gradient to one row, and
    a GPU does those additions one at a time.
    """
    return shards.read(lambda x: x.at[readers].get(mode="fill", fill_value=0, wrap_negative_indices=False), hidden)


def _chunked_head(
    hidden: Array, head: Array, is_trained: bool, arch: Architecture, ids: Array, settings: PassSettings
) -> tuple[Array, Array]:
    """Log-probs and entropy [shards, slots], with the logits of one chunk alive at a time in either direction."""
    shards, slots = ids.shape
    size = min(settings.head_chunk, slots)
    count = math.ceil(slots / size)
    is_needed = jnp.arange(count) * size < (ids >= 0).sum(axis=1).max()

    def chunks(x: Array) -> Array:
        padded = jnp.pad(x, [(0, 0), (0, count * size - slots), *[(0, 0)] * (x.ndim - 2)])
        return padded.reshape(shards, count, size, *x.shape[2:]).swapaxes(0, 1)

    def read(head: Array, hidden: Array, ids: Array) -> Array:
        logprobs = tempered_logprobs(hidden, head, arch, settings.temperature, settings.layout)
        # A masked sum, not a gather: it needs no exchange where the vocabulary is sharded.
        chosen = jnp.sum(jnp.where(jnp.arange(head.shape[0]) == ids[..., None], logprobs, 0), axis=-1)
        logprobs = logprobs if settings.trains_entropy else jax.lax.stop_gradient(logprobs)
        return jnp.stack([chosen, -jnp.sum(jnp.exp(logprobs) * logprobs, axis=-1)])

    inputs = head, is_needed, chunks(hidden), chunks(ids)
    results = (_map_needed if is_trained or settings.trains_entropy else _through_frozen_head)(read, *inputs)
    logprobs, entropy = results.transpose(1, 2, 0, 3).reshape(2, shards, -1)
    return logprobs[:, :slots], entropy[:, :slots]


def _map_needed(read: Callable[..., Any], head: Array, is_needed: Array, *chunks: Array) -> Any:
    """Reads the chunks that are needed, and gives zeros for the others. The backward pass computes each again."""

    @jax.checkpoint
    def step(chunk: tuple[Array, ...]) -> Any:
        shapes = jax.eval_shape(read, head, *chunk[1:])
        return jax.lax.cond(chunk[0], read, lambda *_: jax.tree.map(jnp.zeros_like, shapes), head, *chunk[1:])

    return jax.lax.map(step, (is_needed, *chunks))


def _frozen_head_forward(read: Callable[..., Array], head: Array, *chunks: Array) -> tuple[Array, Array]:
    """Keeps each log-prob's gradient for its one hidden state, which spares computing the logits again."""

    def with_jacobian(head: Array, hidden: Array, ids: Array) -> tuple[Array, Array]:
        results, pull_back = jax.vjp(lambda hidden: read(head, hidden, ids), hidden)
        return results, pull_back(jnp.ones_like(results))[0]

    return _map_needed(with_jacobian, head, *chunks)


def _frozen_head_backward(_: object, jacobian: Array, gradients: Array) -> tuple[None, None, Array, None]:
    return None, None, (gradients[:, 0, ..., None] * jacobian).astype(jacobian.dtype), None


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _through_frozen_head(read: Callable[..., Array], head: Array, is_needed: Array, hidden: Array, ids: Array) -> Array:
    return _map_needed(read, head, is_needed, hidden, ids)


_through_frozen_head.defvjp(_frozen_head_forward, _frozen_head_backward)
