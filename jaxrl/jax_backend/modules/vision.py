"""The vision encoder of every family, and the projector from its features to a decoder's embeddings."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxrl.engine.arrays import MASKED
from jaxrl.engine.tiles import Tiles
from jaxrl.formats.peft import Lora
from jaxrl.jax_backend.modules.layers import ACTIVATIONS, Group, Linear, RmsNorm, declare, einsum, rope_table, rotate
from jaxrl.jax_backend.sharding import Layout
from jaxrl.models.vision import Merger, Norm, Vision

QUERIES_AT_ONCE = 1024


class LayerNorm(nnx.Module):
    def __init__(self, size: int, eps: float) -> None:
        self.weight, self.bias = declare((None, size)), declare((None, size))
        self.eps = eps

    def __call__(self, x: Array, layout: Layout) -> Array:
        centred = x - jnp.mean(x, axis=-1, keepdims=True, dtype=jnp.float32)
        normed = centred * jax.lax.rsqrt(jnp.mean(centred**2, axis=-1, keepdims=True) + self.eps)
        return (normed * self.weight[...] + self.bias[...]).astype(x.dtype)


def _norm(norm: Norm, eps: float) -> RmsNorm | LayerNorm:
    return RmsNorm(norm.size, eps, norm.offset) if norm.is_rms else LayerNorm(norm.size, eps)


class VisionLayer(Group):
    def __init__(self, vision: Vision, lora: Lora | None) -> None:
        linears = {
            path: Linear(f"tower.layers.*.{path}", shape, True, lora) for path, shape in vision.projections.items()
        }
        norms = {path: _norm(vision.encoder_norm(path), vision.norm_eps) for path in vision.paths.norms}
        super().__init__(linears | norms)
        self.vision = vision

    def __call__(self, x: Array, rope: Array | None, attend: Callable[..., Array], layout: Layout) -> Array:
        vision, paths = self.vision, self.vision.paths
        normed, by_head = self[paths.norms[0]](x, layout), (*x.shape[:2], -1, vision.hidden_size // vision.heads)
        qkv = [self[path](normed, layout).reshape(by_head) for path in paths.qkv]
        q, k, v = qkv if len(qkv) == 3 else jnp.split(qkv[0], 3, axis=-2)
        if rope is not None:
            q, k = rotate(q, rope), rotate(k, rope)
        x += self[paths.out](attend(q, k, v).reshape(x.shape), layout)

        normed = self[paths.norms[1]](x, layout)
        first, *ungated = (self[path](normed, layout) for path in paths.mlp[:-1])
        hidden = ACTIVATIONS[vision.activation](first)
        return x + self[paths.mlp[-1]](hidden * ungated[0] if ungated else hidden, layout)


class VisionEncoder(Group):
    def __init__(self, vision: Vision, lora: Lora | None) -> None:
        paths, embed = vision.paths, ("embed", vision.hidden_size)
        members: dict[str, object] = {
            f"{paths.patches}.weight": declare(embed, *((None, size) for size in vision.patch_shape[1:]))
        }
        if vision.has_patch_bias:
            members[f"{paths.patches}.bias"] = declare(embed)
        if vision.table_side:
            members[f"{paths.position_table}.weight"] = declare((None, vision.table_side**2), embed)
        if paths.last_norm:
            members[paths.last_norm] = _norm(vision.encoder_norm(paths.last_norm), vision.norm_eps)
        super().__init__(members)
        self.layers = VisionLayer(vision, lora)
        self.vision = vision

    def __call__(self, tiles: Tiles, dtype: jnp.dtype, layout: Layout) -> Array:
        """Returns the features, [tiles, tokens, feature_size]. The backward pass recomputes each layer."""
        vision, rope = self.vision, rope_table(self._angles(tiles)) if self.vision.has_rope else None
        whole = partial(_attend, tiles.is_real, tiles.is_real.shape[1])
        within_windows = partial(_attend, tiles.is_real, (vision.window * vision.merge) ** 2)

        @partial(jax.checkpoint, prevent_cse=False)
        def run(layer: VisionLayer, x: Array, index: Array) -> Array:
            if not vision.windowed:
                return layer(x, rope, whole, layout)
            attend = partial(jax.lax.cond, jnp.array(vision.windowed)[index], within_windows, whole)
            return layer(x, rope, attend, layout)

        def step(outputs: list[Array], scanned: tuple[VisionLayer, Array]) -> tuple[list[Array], None]:
            """Carries the latest output and DeepStack's, so that a frozen encoder keeps no other layer's."""
            (x, *kept), (layer, index) = outputs, scanned
            x = run(layer, x, index)
            return [x, *(jnp.where(index == n, x, old) for n, old in zip(vision.deepstack, kept, strict=True))], None

        x = layout.constrain_tokens(self._embed(tiles, dtype), "embed")
        (x, *kept), _ = jax.lax.scan(step, [x] * len(vision.mergers), (self.layers, jnp.arange(vision.layers)))
        if vision.paths.last_norm:
            x = self[vision.paths.last_norm](x, layout)
        if vision.pools:
            x = x.reshape(len(x), -1, vision.merge**2, vision.hidden_size).mean(axis=2)
        return jnp.concatenate([output.reshape(len(x), -1, vision.token_size) for output in (x, *kept)], axis=-1)

    def _embed(self, tiles: Tiles, dtype: jnp.dtype) -> Array:
        """A convolution whose stride is its size is a matmul, and over equal frames one with their weights' sum."""
        vision, convolution = self.vision, self[self.vision.paths.patches]
        weight = convolution.weight[...].astype(jnp.float32).reshape(vision.hidden_size, 3, -1, vision.patch**2)
        weight = weight.sum(axis=2).reshape(vision.hidden_size, -1)
        x = einsum("tpi,oi->tpo", tiles.patches.astype(dtype), weight.astype(dtype))
        if vision.has_patch_bias:
            x += convolution.bias[...].astype(dtype)
        if vision.table_side:
            table = self[vision.paths.position_table].weight[...]
            x += jnp.sum(table[tiles.corners] * tiles.shares[..., None], axis=-2).astype(dtype)
        return x

    def _angles(self, tiles: Tiles) -> Array:
        return (tiles.positions[..., None] * self.vision.rope_frequencies).reshape(*tiles.is_real.shape, -1)


class Projector(Group):
    def __init__(self, vision: Vision, lora: Lora | None) -> None:
        members: dict[str, object] = {}
        for merger in vision.mergers:
            if merger.norm:
                members[merger.norm.path] = _norm(merger.norm, vision.norm_eps)
            for path in merger.linears:
                members[path] = Linear(f"projector.{path}", vision.linears[f"projector.{path}"], merger.has_bias, lora)
            if merger.matrix:
                members[merger.matrix] = declare((None, vision.token_size), ("embed", vision.text_hidden_size))
        super().__init__(members)
        self.vision = vision

    def __call__(self, features: Array, layout: Layout) -> Array:
        """Returns each merger's embeddings, side by side."""
        parts = zip(self.vision.mergers, jnp.split(features, len(self.vision.mergers), axis=-1), strict=True)
        return jnp.concatenate([self._merge(merger, x, layout) for merger, x in parts], axis=-1)

    def _merge(self, merger: Merger, x: Array, layout: Layout) -> Array:
        if norm := merger.norm:
            x = self[norm.path](x.reshape(*x.shape[:-1], -1, norm.size), layout).reshape(x.shape)
        if merger.matrix:
            matrix = layout.constrain(self[merger.matrix][...].astype(x.dtype), (None, "embed"))
            return layout.constrain_tokens(einsum("...i,io->...o", x, matrix), "embed")
        for path in merger.linears[:-1]:
            x = ACTIVATIONS["gelu"](self[path](x, layout))
        return self[merger.linears[-1]](x, layout)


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
