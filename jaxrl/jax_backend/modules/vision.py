"""The vision encoders, SigLIP's and Qwen's, and the projectors from their features to a decoder's embeddings."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from jaxrl.engine.arrays import MASKED
from jaxrl.engine.tiles import Tiles
from jaxrl.formats.peft import Lora
from jaxrl.jax_backend.modules.layers import ACTIVATIONS, Group, Linear, RmsNorm, declare, einsum, rotate
from jaxrl.jax_backend.sharding import Layout
from jaxrl.models.vision import Vision

ROPE_THETA = 10_000
QUERIES_AT_ONCE = 1024


class LayerNorm(nnx.Module):
    def __init__(self, size: int, eps: float) -> None:
        self.weight, self.bias = declare((None, size)), declare((None, size))
        self.eps = eps

    def __call__(self, x: Array, layout: Layout) -> Array:
        centred = x - jnp.mean(x, axis=-1, keepdims=True, dtype=jnp.float32)
        normed = centred * jax.lax.rsqrt(jnp.mean(centred**2, axis=-1, keepdims=True) + self.eps)
        return (normed * self.weight[...] + self.bias[...]).astype(x.dtype)


def _norm(vision: Vision) -> RmsNorm | LayerNorm:
    return (RmsNorm if vision.gated else LayerNorm)(vision.hidden_size, vision.norm_eps)


class VisionLayer(Group):
    def __init__(self, vision: Vision, lora: Lora | None) -> None:
        linears = {
            path: Linear(f"tower.layers.*.{path}", shape, True, lora) for path, shape in vision.projections.items()
        }
        self.norms = ("norm1", "norm2") if vision.family == "qwen" else ("layer_norm1", "layer_norm2")
        super().__init__(linears | {name: _norm(vision) for name in self.norms})
        self.vision = vision

    def __call__(self, x: Array, angles: Array | None, attend: Callable[..., Array], layout: Layout) -> Array:
        vision, mlp, normed = self.vision, self["mlp"], self[self.norms[0]](x, layout)
        by_head, activation = (*x.shape[:2], -1, vision.hidden_size // vision.heads), ACTIVATIONS[vision.activation]
        if angles is None:
            q, k, v = (self["self_attn"][f"{name}_proj"](normed, layout).reshape(by_head) for name in "qkv")
            x += self["self_attn"].out_proj(attend(q, k, v).reshape(x.shape), layout)
        else:
            q, k, v = jnp.split(self["attn"].qkv(normed, layout).reshape(by_head), 3, axis=-2)
            x += self["attn"].proj(attend(rotate(q, angles), rotate(k, angles), v).reshape(x.shape), layout)
        normed = self[self.norms[1]](x, layout)
        if vision.gated:
            return x + mlp.down_proj(activation(mlp.gate_proj(normed, layout)) * mlp.up_proj(normed, layout), layout)
        return x + mlp.fc2(activation(mlp.fc1(normed, layout)), layout)


class VisionEncoder(Group):
    def __init__(self, vision: Vision, lora: Lora | None) -> None:
        embed, patch = ("embed", vision.hidden_size), [(None, vision.patch)] * 2
        if vision.family == "qwen":
            super().__init__({"patch_embed.proj.weight": declare(embed, (None, 3), (None, vision.frames), *patch)})
        else:
            embeddings = {
                "patch_embedding.weight": declare(embed, (None, 3), *patch),
                "patch_embedding.bias": declare(embed),
                "position_embedding.weight": declare((None, (vision.tile // vision.patch) ** 2), embed),
            }
            super().__init__({"embeddings": Group(embeddings), "post_layernorm": _norm(vision)})
        self.layers = VisionLayer(vision, lora)
        self.vision = vision

    def __call__(self, tiles: Tiles, dtype: jnp.dtype, layout: Layout) -> Array:
        """Returns the features, [tiles, tokens, feature_size]. The backward pass recomputes each layer."""
        vision, (x, angles) = self.vision, self._embed(tiles, dtype)
        whole = partial(_attend, tiles.is_real, tiles.is_real.shape[1])
        within_windows = partial(_attend, tiles.is_real, (vision.window * vision.merge) ** 2)

        @partial(jax.checkpoint, prevent_cse=False)
        def step(x: Array, scanned: tuple[VisionLayer, Array | None]) -> tuple[Array, None]:
            layer, is_windowed = scanned
            attend = whole if is_windowed is None else partial(jax.lax.cond, is_windowed, within_windows, whole)
            return layer(x, angles, attend, layout), None

        windowed = jnp.array(vision.windowed) if vision.windowed else None
        x, _ = jax.lax.scan(step, layout.constrain_tokens(x, "embed"), (self.layers, windowed))
        x = x if vision.family == "qwen" else self["post_layernorm"](x, layout)
        return x.reshape(len(x), -1, vision.feature_size)

    def _embed(self, tiles: Tiles, dtype: jnp.dtype) -> tuple[Array, Array | None]:
        """The embeddings, and Qwen's RoPE angles. A convolution whose stride is its size is a matmul."""
        vision, patches = self.vision, tiles.patches.astype(dtype)
        if vision.family == "qwen":
            weight = self["patch_embed"].proj.weight[...].astype(jnp.float32).sum(axis=2)  # over the equal frames
            channels = vision.hidden_size // vision.heads // 2  # that a patch's row turns, and as many its column
            angles = tiles.positions[..., None] * np.float32(ROPE_THETA ** (-np.arange(0, channels, 2) / channels))
            x = einsum("tpi,oi->tpo", patches, weight.reshape(vision.hidden_size, -1).astype(dtype))
            return x, angles.reshape(*x.shape[:2], -1)
        patch, table = self["embeddings"].patch_embedding, self["embeddings"].position_embedding.weight[...]
        x = einsum("tpi,oi->tpo", patches, patch.weight[...].reshape(vision.hidden_size, -1).astype(dtype))
        places = tiles.positions[..., 0] * (vision.tile // vision.patch) + tiles.positions[..., 1]
        return x + patch.bias[...].astype(dtype) + table[places].astype(dtype), None


class Projector(Group):
    def __init__(self, vision: Vision, lora: Lora | None) -> None:
        members: dict[str, object] = {"ln_q": _norm(vision)} if vision.family == "qwen" else {}
        for path, shape in vision.linears.items():
            if path.startswith("projector."):
                members[path.removeprefix("projector.")] = Linear(path, shape, vision.family != "idefics3", lora)
        super().__init__(members)
        self.vision = vision

    def __call__(self, features: Array, layout: Layout) -> Array:
        if path := {"paligemma": "linear", "idefics3": "modality_projection.proj"}.get(self.vision.family):
            return self[path](features, layout)
        by_patch = features.reshape(*features.shape[:-1], -1, self.vision.hidden_size)
        hidden = self["mlp.0"](self["ln_q"](by_patch, layout).reshape(features.shape), layout)
        return self["mlp.2"](ACTIVATIONS["gelu"](hidden), layout)


def _attend(is_real: Array, span: int, q: Array, k: Array, v: Array) -> Array:
    """Attention within each run of `span` patches. Queries go in chunks, so memory is linear in an image's area."""
    shape, is_real = q.shape, is_real.reshape(-1, 1, 1, span)
    q, k, v = (x.reshape(-1, span, *shape[2:]).swapaxes(1, 2) for x in (q * shape[-1] ** -0.5, k, v))

    def read(q: Array) -> Array:
        scores = einsum("bhqd,bhsd->bhqs", q, k, jnp.dtype("float32"))
        return einsum("bhqs,bhsd->bhqd", jax.nn.softmax(jnp.where(is_real, scores, MASKED)).astype(v.dtype), v)

    chunks = next(count for count in range(1, span + 1) if span % count == 0 and span // count <= QUERIES_AT_ONCE)
    if chunks == 1:
        return read(q).swapaxes(1, 2).reshape(shape)
    mixed = jax.lax.map(jax.checkpoint(read), jnp.stack(jnp.split(q, chunks, axis=2)))
    return mixed.transpose(1, 0, 3, 2, 4).reshape(shape)
