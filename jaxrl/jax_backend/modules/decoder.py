"""The decoder. Attributes are named as in Hugging Face checkpoints, so a weight's path is its name.

It takes embeddings and positions of any leading shape. Which tokens see which is up to the `attend` that it is given.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxrl.formats.names import target_of
from jaxrl.formats.peft import Lora
from jaxrl.jax_backend.modules.layers import ACTIVATIONS, PROJECTED, Group, Linear, Matrix, RmsNorm, ScoreHead, rotate
from jaxrl.jax_backend.modules.vision import Projector, VisionEncoder
from jaxrl.jax_backend.sharding import Layout
from jaxrl.models.architecture import Architecture

# (scaled queries, keys, values, the layer's window, the cache) -> (mixed values, the cache for the next layer).
# Each array is [..., heads, head_dim].
Attend = Callable[[Array, Array, Array, Array | None, Any], tuple[Array, Any]]
Projection = Callable[[str, Array], Array]  # applies the linear layer at a path
UNLIMITED = 2**30  # the window of a layer that sees all


class Layer(Group):
    def __init__(self, arch: Architecture, lora: Lora | None, quantization: str | None) -> None:
        members: dict[str, object] = {}
        for path, shape in arch.projections.items():
            members[path] = Linear(path, shape, target_of(path) in arch.biased, lora, quantization)
        if arch.head_norms:
            members |= {f"self_attn.{name}_norm": RmsNorm(arch.head_dim, arch.norm_eps, axis=None) for name in "qk"}
        members |= {name: RmsNorm(arch.hidden_size, arch.norm_eps, arch.norm_offset) for name in arch.norms if name}
        super().__init__(members)
        self.arch = arch

    def __call__(
        self, x: Array, angles: Array, attend: Callable[..., Any], layout: Layout, gates: Array | None
    ) -> tuple[Array, Any]:
        def normed(name: str | None, x: Array) -> Array:
            return self[name](x, layout) if name else x

        def linear(path: str, x: Array) -> Array:
            return self[path](x, layout, gates)

        norms = self.arch.norms
        mixed, cache = attend(*self._queries_keys_values(normed(norms.before_attention, x), angles, linear, layout))
        mixed = layout.constrain_tokens(mixed.reshape(*x.shape[:-1], -1), "heads")
        x += normed(norms.after_attention, linear("self_attn.o_proj", mixed))
        return x + normed(norms.after_mlp, self._mlp(normed(norms.before_mlp, x), linear)), cache

    def _queries_keys_values(self, x: Array, angles: Array, linear: Projection, layout: Layout) -> tuple[Array, ...]:
        arch, block = self.arch, self["self_attn"]

        def heads(name: str) -> Array:
            projected = linear(f"self_attn.{name}_proj", x)
            # Each shard attends for its own rows, so a head that is split over `fsdp` has to come together.
            projected = layout.during("packed").constrain_tokens(projected, "heads") if layout.decoding else projected
            return projected.reshape(*x.shape[:-1], -1, arch.head_dim)

        ends = [arch.heads, arch.heads + arch.kv_heads]
        q, k, v = jnp.split(heads("qkv"), ends, axis=-2) if arch.fused_qkv else map(heads, "qkv")
        if arch.head_norms:
            q, k = block.q_norm(q, layout), block.k_norm(k, layout)
        q, k = (rotate(x, angles, arch.rope.scale, arch.rope.interleaved) for x in (q, k))
        return q * (arch.query_scale or arch.head_dim**-0.5), k, v

    def _mlp(self, x: Array, linear: Projection) -> Array:
        if self.arch.fused_gate:
            gate, up = jnp.split(linear("mlp.gate_up_proj", x), 2, axis=-1)
        else:
            gate, up = linear("mlp.gate_proj", x), linear("mlp.up_proj", x)
        return linear("mlp.down_proj", ACTIVATIONS[self.arch.activation](gate) * up)


class Trunk(nnx.Module):
    def __init__(self, arch: Architecture, lora: Lora | None, quantization: str | None) -> None:
        self.embed_tokens = Matrix(("vocab", arch.vocabulary), ("embed", arch.hidden_size))
        # All layers as one, whose weights have a leading layer axis: it compiles once, at any depth.
        self.layers = Layer(arch, lora, quantization)
        self.norm = RmsNorm(arch.hidden_size, arch.norm_eps, arch.norm_offset)
        self.arch = arch

    def embed(self, ids: Array, dtype: jnp.dtype, layout: Layout) -> Array:
        table = self.embed_tokens.placed(layout, self.embed_tokens.weight.dtype)
        return layout.constrain_tokens(table[ids].astype(dtype) * self.arch.embedding_scale, "embed")

    def __call__(
        self,
        x: Array,
        positions: Array,
        attend: Attend,
        layout: Layout,
        *,
        cache: Any = None,
        gates: Array | None = None,
        unrolled: list[Layer] | None = None,
        remat: bool = False,
    ) -> tuple[Array, Any]:
        """Returns the final hidden states, and the cache as the last layer left it.

        `positions` are [..., axes]. `unrolled` has the layers one by one, to use in place of the stacked ones.
        The backward pass recomputes attention's weights either way, and with `remat` all of the layer.
        """
        rope = self.arch.rope
        angles = (positions[..., rope.axes] if rope.axes else positions) * jnp.array(rope.frequencies, jnp.float32)
        windows = jnp.array([window or UNLIMITED for window in self.arch.windows]) if self.arch.windows else None

        def step(carried: tuple[Array, Any], scanned: tuple[Layer, Array | None]) -> tuple[tuple[Array, Any], None]:
            (x, cache), (layer, window) = carried, scanned
            return layer(x, angles, lambda q, k, v: attend(q, k, v, window, cache), layout, gates), None

        if unrolled:
            for index, layer in enumerate(unrolled):
                (x, cache), _ = step((x, cache), (layer, None if windows is None else windows[index]))
        else:
            policy = None if remat else jax.checkpoint_policies.save_only_these_names(PROJECTED)
            body = jax.checkpoint(step, prevent_cse=False, policy=policy)
            (x, cache), _ = jax.lax.scan(body, (x, cache), (self.layers, windows))
        return self.norm(x, layout), cache


class Decoder(nnx.Module):
    def __init__(self, arch: Architecture, lora: Lora | None, heads: tuple[str, ...], quantization: str | None) -> None:
        self.model = Trunk(arch, lora, quantization)
        has_lm_head = "tokens" in heads and not arch.tied_head
        self.lm_head = Matrix(("vocab", arch.vocabulary), ("embed", arch.hidden_size)) if has_lm_head else None
        self.score = ScoreHead(arch.hidden_size, bias="value" in heads) if {"value", "score"} & set(heads) else None
        self.tower = VisionEncoder(arch.vision, lora) if arch.vision else None  # its tensors are `tower.*`
        self.projector = Projector(arch.vision, lora) if arch.vision else None

    @property
    def token_head(self) -> Matrix:
        return self.lm_head or self.model.embed_tokens
