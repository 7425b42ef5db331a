"""The decoder. Attributes are named as in Hugging Face checkpoints, so a weight's path is its name.

It takes embeddings and positions of any leading shape. Which tokens see which is up to the `attend` that it is given,
and in delta layers to its `recur`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxrl.engine.gated_delta import Inputs
from jaxrl.formats.names import target_of
from jaxrl.formats.peft import Lora
from jaxrl.jax_backend.modules.experts import MixtureOfExperts
from jaxrl.jax_backend.modules.layers import (
    ACTIVATIONS,
    PROJECTED,
    Group,
    Linear,
    Matrix,
    RmsNorm,
    ScoreHead,
    declare,
    rope_table,
    rotate,
)
from jaxrl.jax_backend.modules.vision import Projector, VisionEncoder
from jaxrl.jax_backend.sharding import Layout
from jaxrl.models.architecture import Architecture, LayerKind
from jaxrl.models.rope import Rope

# (scaled queries, keys, values, the layer's window, the cache) -> (mixed values, the cache for the next layer).
# Each array is [..., heads, head_dim].
Attend = Callable[[Array, Array, Array, Array | None, Any], tuple[Array, Any]]
# (the tokens' inputs, the convolution's taps, the cache) -> ([tokens, heads, value dim], the cache for the next layer)
Recur = Callable[[Inputs, Array, Any], tuple[Array, Any]]
Projection = Callable[[str, Array], Array]  # applies the linear layer at a path
Rotation = Callable[[Array], Array]  # RoPE, on [..., heads, head_dim]
UNLIMITED = 2**30  # the window of a layer that sees all


class Layer(Group):
    def __init__(self, arch: Architecture, kind: LayerKind, lora: Lora | None, quantization: str | None) -> None:
        members: dict[str, object] = {}
        for path, shape in arch.layer_projections(kind).items():
            if not (kind.has_experts and path.startswith("mlp.")):
                members[path] = Linear(path, shape, target_of(path) in arch.biased, lora, quantization)
        if kind.has_experts:
            members["mlp"] = MixtureOfExperts(arch, lora, quantization)
        if kind.has_delta and arch.delta:
            members |= {name: declare(*((None, n) for n in x)) for name, x in arch.delta.other_tensors().items()}
            del members["linear_attn.norm.weight"]
            members["linear_attn.norm"] = RmsNorm(arch.delta.value_dim, arch.norm_eps, axis=None)
        elif arch.head_norms:
            for name in "qk":
                members[f"self_attn.{name}_norm"] = RmsNorm(arch.head_dim, arch.norm_eps, arch.norm_offset, axis=None)
        members |= {name: RmsNorm(arch.hidden_size, arch.norm_eps, arch.norm_offset) for name in arch.norms if name}
        super().__init__(members)
        self.arch, self.kind = arch, kind

    def __call__(
        self, x: Array, rope: Rotation, mix: Callable[..., Any], layout: Layout, gates: Array | None
    ) -> tuple[Array, Any]:
        """`mix` is the `attend` or the `recur` of this layer, with its window and the cache bound."""

        def normed(name: str | None, x: Array) -> Array:
            return self[name](x, layout) if name else x

        def linear(path: str, x: Array) -> Array:
            return self[path](x, layout, gates)

        norms = self.arch.norms
        y = normed(norms.before_attention, x)
        mixer = self._gated_delta if self.kind.has_delta else partial(self._attention, rope)
        mixed, cache = mixer(y, mix, linear, layout)
        x += normed(norms.after_attention, mixed)
        y = normed(norms.before_mlp, x)
        y = self["mlp"](y, layout, gates) if self.kind.has_experts else self._mlp(y, linear)
        return x + normed(norms.after_mlp, y), cache

    def _attention(
        self, rope: Rotation, x: Array, attend: Callable[..., Any], linear: Projection, layout: Layout
    ) -> tuple[Array, Any]:
        arch, block = self.arch, self["self_attn"]

        def heads(name: str) -> Array:
            projected = layout.by_rows(linear(f"self_attn.{name}_proj", x), "heads")
            return projected.reshape(*x.shape[:-1], -1, arch.head_dim)

        ends = [arch.heads, arch.heads + arch.kv_heads]
        q, k, v = jnp.split(heads("qkv"), ends, axis=-2) if arch.fused_qkv else map(heads, "qkv")
        q, gate = (q[..., ::2, :], q[..., 1::2, :]) if arch.attention_gate else (q, None)
        if arch.head_norms:
            q, k = block.q_norm(q, layout), block.k_norm(k, layout)
        mixed, cache = attend(rope(q) * (arch.query_scale or arch.head_dim**-0.5), rope(k), v)
        mixed = mixed if gate is None else mixed * jax.nn.sigmoid(gate)
        mixed = layout.by_rows(mixed.reshape(*x.shape[:-1], -1), "heads")
        return linear("self_attn.o_proj", layout.constrain_tokens(mixed, "heads")), cache

    def _gated_delta(
        self, x: Array, recur: Callable[..., Any], linear: Projection, layout: Layout
    ) -> tuple[Array, Any]:
        block = self["linear_attn"]
        taps, log_rate, bias = (
            weight[...].astype(x.dtype).astype(jnp.float32)  # rounded as in decoding
            for weight in (block.conv1d.weight, block.A_log, block.dt_bias)
        )
        projected, gate, a, b = (linear(f"linear_attn.in_proj_{name}", x) for name in ("qkv", "z", "a", "b"))
        inputs = projected, -jnp.exp(log_rate) * jax.nn.softplus(a + bias), jax.nn.sigmoid(b.astype(jnp.float32))
        by_token = (layout.by_rows(y, "heads").reshape(-1, y.shape[-1]) for y in inputs)
        mixed, cache = recur(Inputs(*by_token), taps[:, 0].T)
        mixed = layout.by_rows(block.norm(mixed.astype(x.dtype), layout).reshape(gate.shape), "heads")
        mixed = layout.constrain_tokens(mixed, "heads") * jax.nn.silu(gate.astype(jnp.float32))
        return linear("linear_attn.out_proj", mixed.astype(x.dtype)), cache

    def _mlp(self, x: Array, linear: Projection) -> Array:
        if self.arch.fused_gate:
            gate, up = jnp.split(linear("mlp.gate_up_proj", x), 2, axis=-1)
        else:
            gate, up = linear("mlp.gate_proj", x), linear("mlp.up_proj", x)
        return linear("mlp.down_proj", ACTIVATIONS[self.arch.activation](gate) * up)


class LayerSettings(NamedTuple):
    """What sets layers of one kind apart, beside their weights. It has a row for each layer."""

    number: Any
    window: Any  # None if no layer slides
    rope: Any  # its index in `_ropes`

    def of(self, layers: Any) -> "LayerSettings":
        return jax.tree.map(lambda column: column[layers], self)


def _ropes(arch: Architecture) -> list[Rope]:
    return [arch.rope, arch.sliding_rope] if arch.sliding_rope else [arch.rope]


def _settings(arch: Architecture) -> LayerSettings:
    return LayerSettings(
        np.arange(arch.layers, dtype=np.int32),
        np.array([window or UNLIMITED for window in arch.windows], np.int32) if arch.windows else None,
        np.array([bool(window and arch.sliding_rope) for window in arch.windows or [0] * arch.layers], np.int32),
    )


class Trunk(nnx.Module):
    def __init__(self, arch: Architecture, lora: Lora | None, quantization: str | None) -> None:
        self.embed_tokens = Matrix(("vocab", arch.vocabulary), ("embed", arch.hidden_size))
        # The layers of a stack are one module, whose weights have a leading axis. So it compiles once, at any depth.
        self.layers = Group(
            {name: Layer(arch, arch.kinds[x.start], lora, quantization) for name, x in arch.stacks.items()}
        )
        self.norm = RmsNorm(arch.hidden_size, arch.norm_eps, arch.norm_offset)
        self.arch = arch

    def layer(self, number: int) -> Layer:
        """The module of the stack in which that layer lies."""
        return next(self.layers[name] for name, stack in self.arch.stacks.items() if number in stack)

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
        recur: Recur | None = None,
        cache: Any = None,
        gates: Array | None = None,
        unrolled: Sequence[Layer] = (),
        remat: bool = False,
    ) -> tuple[Array, Any]:
        """Returns the final hidden states, and the cache as the last layer left it.

        `x` has the embeddings, and beside them any of DeepStack's, which are added after the first layers.
        `positions` are [..., axes]. `unrolled` has the layers one by one, to use in place of the stacked ones.
        The backward pass recomputes attention's weights either way, and with `remat` all of the layer.
        """
        arch = self.arch
        x, *deepstack = jnp.split(x, x.shape[-1] // arch.hidden_size, axis=-1)
        positions = positions[..., arch.rope.axes] if arch.rope.axes else positions
        settings = _settings(arch)
        tables = jnp.stack([rope_table(positions * np.array(x.frequencies, np.float32), x.scale) for x in _ropes(arch)])

        def step(x: Array, cache: Any, layer: Layer, own: LayerSettings) -> tuple[Array, Any]:
            rope = partial(rotate, table=tables[own.rope], interleaved=arch.rope.interleaved)
            mixer: Any = recur if layer.kind.has_delta else attend
            others = (cache,) if layer.kind.has_delta else (own.window, cache)
            x, cache = layer(x, rope, lambda *inputs: mixer(*inputs, *others), layout, gates)
            return sum((jnp.where(own.number == n, added, 0) for n, added in enumerate(deepstack)), x), cache

        policy = None if remat else jax.checkpoint_policies.save_only_these_names(PROJECTED)

        def repeat(carried: tuple[Array, Any], layers: Any) -> tuple[tuple[Array, Any], None]:
            for layer, own in layers:
                carried = jax.checkpoint(step, prevent_cse=False, policy=policy)(*carried, layer, own)
            return carried, None

        for number, layer in enumerate(unrolled):
            x, cache = step(x, cache, layer, settings.of(number))
        for stage in () if unrolled else arch.stages:
            stacks = [(self.layer(stack.start), settings.of(np.array(stack))) for stack in stage]
            (x, cache), _ = jax.lax.scan(repeat, (x, cache), stacks)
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
