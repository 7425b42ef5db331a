"""The decoder. Attributes are named as in Hugging Face checkpoints, so a weight's path is its name.

It takes embeddings and positions of any leading shape. Which tokens see which is up to the `attend` that it is given.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from converters.architecture import MLP, Architecture, Lora
from jaxrl.core.models.layers import PROJECTED, Linear, Matrix, RmsNorm, ScoreHead
from jaxrl.core.sharding import Layout

# (queries, keys, values, the layer's cache) -> (mixed values, what to keep from this layer).
# Each array is [..., heads, head width].
Attend = Callable[[Array, Array, Array, Any], tuple[Array, Any]]


def _linear(name: str, arch: Architecture, lora: Lora | None) -> Linear:
    inner = "mlp" if name in MLP else "heads"
    axes = ("embed", inner) if name in ("o_proj", "down_proj") else (inner, "embed")
    outputs, inputs = zip(axes, arch.projection_shape(name), strict=True)
    return Linear(outputs, inputs, name in arch.biased, lora if lora and name in lora.targets else None)


def _rotate(x: Array, angles: Array) -> Array:
    cos, sin = jnp.cos(angles)[..., None, :], jnp.sin(angles)[..., None, :]
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(x.dtype)


class SelfAttention(nnx.Module):
    def __init__(self, arch: Architecture, lora: Lora | None) -> None:
        self.q_proj = _linear("q_proj", arch, lora)
        self.k_proj = _linear("k_proj", arch, lora)
        self.v_proj = _linear("v_proj", arch, lora)
        self.o_proj = _linear("o_proj", arch, lora)
        self.head_width = arch.head_width

    def __call__(self, x: Array, angles: Array, attend: Attend, cache: Any, layout: Layout) -> tuple[Array, Any]:
        tokens = x.shape[:-1]
        q, k, v = (
            projection(x, layout).reshape(*tokens, -1, self.head_width)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed, kept = attend(_rotate(q, angles), _rotate(k, angles), v, cache)
        mixed = checkpoint_name(layout.constrain_tokens(mixed.reshape(*tokens, -1), "heads"), PROJECTED)
        return self.o_proj(mixed, layout), kept


class Mlp(nnx.Module):
    def __init__(self, arch: Architecture, lora: Lora | None) -> None:
        self.gate_proj = _linear("gate_proj", arch, lora)
        self.up_proj = _linear("up_proj", arch, lora)
        self.down_proj = _linear("down_proj", arch, lora)

    def __call__(self, x: Array, layout: Layout) -> Array:
        return self.down_proj(jax.nn.silu(self.gate_proj(x, layout)) * self.up_proj(x, layout), layout)


class Layer(nnx.Module):
    def __init__(self, arch: Architecture, lora: Lora | None) -> None:
        self.input_layernorm = RmsNorm(arch.width, arch.norm_eps)
        self.self_attn = SelfAttention(arch, lora)
        self.post_attention_layernorm = RmsNorm(arch.width, arch.norm_eps)
        self.mlp = Mlp(arch, lora)

    def __call__(self, x: Array, angles: Array, attend: Attend, cache: Any, layout: Layout) -> tuple[Array, Any]:
        attended, kept = self.self_attn(self.input_layernorm(x, layout), angles, attend, cache, layout)
        x += attended
        return x + self.mlp(self.post_attention_layernorm(x, layout), layout), kept


class Trunk(nnx.Module):
    def __init__(self, arch: Architecture, lora: Lora | None) -> None:
        self.embed_tokens = Matrix(("vocab", arch.vocabulary), ("embed", arch.width))
        # All layers as one, whose weights have a leading layer axis: it compiles once, at any depth.
        self.layers = Layer(arch, lora)
        self.norm = RmsNorm(arch.width, arch.norm_eps)
        self.rope_frequencies = arch.rope_frequencies

    def embed(self, ids: Array, dtype: jnp.dtype, layout: Layout) -> Array:
        table = self.embed_tokens.placed(layout, self.embed_tokens.weight.dtype)
        return layout.constrain_tokens(table[ids].astype(dtype), "embed")

    def __call__(
        self,
        x: Array,
        positions: Array,
        attend: Attend,
        layout: Layout,
        *,
        caches: Any = None,
        unrolled: list[Layer] | None = None,
        remat: bool = False,
    ) -> tuple[Array, Any]:
        """Returns the final hidden states, and what `attend` kept from each layer.

        With `unrolled`, the layers one by one, `caches` and the result are lists. Otherwise both have a layer axis.
        The backward pass recomputes attention's weights either way, and with `remat` all of the layer.
        """
        angles = positions[..., None] * jnp.array(self.rope_frequencies, jnp.float32)

        def step(x: Array, layer_and_cache: tuple[Layer, Any]) -> tuple[Array, Any]:
            layer, cache = layer_and_cache
            return layer(x, angles, attend, cache, layout)

        if unrolled:
            kept = []
            for layer_and_cache in zip(unrolled, caches, strict=True):
                x, layer_kept = step(x, layer_and_cache)
                kept.append(layer_kept)
        else:
            policy = None if remat else jax.checkpoint_policies.save_only_these_names(PROJECTED)
            x, kept = jax.lax.scan(jax.checkpoint(step, prevent_cse=False, policy=policy), x, (self.layers, caches))
        return self.norm(x, layout), kept


class Decoder(nnx.Module):
    def __init__(self, arch: Architecture, lora: Lora | None, heads: tuple[str, ...]) -> None:
        self.model = Trunk(arch, lora)
        has_own_head = "tokens" in heads and not arch.tied_head
        self.lm_head = Matrix(("vocab", arch.vocabulary), ("embed", arch.width)) if has_own_head else None
        self.score = ScoreHead(arch.width, bias="value" in heads) if {"value", "score"} & set(heads) else None

    @property
    def token_head(self) -> Matrix:
        return self.lm_head or self.model.embed_tokens
