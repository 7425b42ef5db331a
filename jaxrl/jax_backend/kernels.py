"""Attention over whole sequences, in memory that grows linearly with their length.

Queries are scaled already. They are [rows, heads, length, head_dim], and keys and values have fewer heads.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.engine.footprint import QUERIES_AT_ONCE, has_fused_kernel
from jaxrl.errors import log
from jaxrl.jax_backend.modules.layers import FLOAT32, MASKED, capped, einsum
from jaxrl.jax_backend.sharding import Layout
from jaxrl.models.architecture import Architecture

NOT_FUSED = "attention is not fused, which takes more time and memory"
TPU_TILE = 128
FUSED_TOLERANCE = 0.05  # of the largest value; bfloat16 is good to about 0.01


class Pattern(NamedTuple):
    """Which tokens a token sees: those before it, and with `prefixes` all of a prefix that it is in."""

    window: Any = None  # how many it sees, itself included. A kernel needs a plain number
    prefixes: Array | None = None  # [rows]
    cap: float | None = None


Kernel = Callable[[Array, Array, Array, Pattern], Array]


def attend(q: Array, k: Array, v: Array, pattern: Pattern, arch: Architecture, layout: Layout) -> Array:
    kernel = fused_kernel(arch, q.dtype, layout.platform) if layout.fused_attention else None
    if not kernel:
        return in_blocks(q, k, v, pattern)
    if arch.kv_heads % layout.mesh.shape["tensor"]:  # a device needs the keys of its own queries
        k, v = (jnp.repeat(x, arch.heads // arch.kv_heads, axis=1) for x in (k, v))
    by_head, by_row = (layout.sharding(q.shape, axes).spec for axes in (("rows", "heads"), ("rows",)))

    def within(window: int) -> Array:
        def on_shard(q: Array, k: Array, v: Array, prefixes: Array | None) -> Array:
            return kernel(q, k, v, Pattern(window if 0 < window < q.shape[2] else None, prefixes, pattern.cap))

        specs: Any = {"in_specs": (by_head, by_head, by_head, by_row), "out_specs": by_head}
        return jax.shard_map(on_shard, mesh=layout.mesh, **specs, check_vma=False)(q, k, v, pattern.prefixes)

    windows = sorted(set(arch.windows or (0,)))
    if len(windows) == 1:
        return within(windows[0])
    return jax.lax.switch(jnp.argmax(np.array(windows) == pattern.window), [partial(within, size) for size in windows])


def fused_kernel(arch: Architecture, dtype: np.dtype[Any], platform: str) -> Kernel | None:
    return {"gpu": cudnn, "tpu": splash}[platform] if has_fused_kernel(arch, dtype, platform) else None


def check_fused_attention(archs: Iterable[Architecture], dtype: np.dtype[Any], platform: str) -> bool:
    """Whether the fused kernels can be trusted on this device. It warns wherever an accelerator does without one."""
    kernels = {arch: fused_kernel(arch, dtype, platform) for arch in archs}
    for arch, kernel in kernels.items():
        if kernel and (problem := self_test(kernel, arch, dtype)):
            log.warning(f"{NOT_FUSED}: the fused kernel failed its test on this device ({problem}).")
            return False
    for reason in {_why_no_kernel(arch, dtype) for arch in kernels if not kernels[arch] and platform != "cpu"}:
        log.warning(f"{NOT_FUSED}: {reason}.")
    return True


def _why_no_kernel(arch: Architecture, dtype: np.dtype[Any]) -> str:
    if dtype.name != "bfloat16":
        return f"the fused kernel needs bfloat16, and model.dtype is {dtype.name}"
    if arch.score_cap:
        return "cuDNN cannot cap attention's scores, as one of the models does"
    return f"cuDNN needs a head size that is a multiple of 8 up to 128, and one of the models has {arch.head_dim}"


def self_test(kernel: Kernel, arch: Architecture, dtype: np.dtype[Any]) -> str | None:
    """What went wrong when `kernel` was tried against `in_blocks` on this process's first device, if anything."""
    draws, prefixes = np.random.default_rng(0), jnp.array([0, 37]) if arch.vision and arch.vision.has_prefix else None
    q, k, v, weights = (draws.normal(size=(2, n, 160, arch.head_dim)).astype(dtype) for n in (4, 2, 2, 4))

    def both_ways(kernel: Kernel, pattern: Pattern) -> list[Array]:
        mixed, pull_back = jax.vjp(lambda q, k, v: kernel(q * arch.head_dim**-0.5, k, v, pattern), q, k, v)
        return [x.astype(jnp.float32) for x in (mixed, *pull_back(weights))]

    for window in {48 if window else None for window in arch.windows or (0,)}:
        pattern = Pattern(window, prefixes, arch.score_cap)
        try:
            found = jax.device_get(jax.jit(partial(both_ways, kernel, pattern))())
        except Exception as error:  # a driver's or a compiler's, of any kind
            return f"{type(error).__name__}: {error}".partition("\n")[0]
        for ours, plain in zip(found, jax.jit(partial(both_ways, in_blocks, pattern))(), strict=True):
            if not np.abs(ours - plain).max() <= FUSED_TOLERANCE * np.abs(plain).max():
                return "its results differ from plain attention's"
    return None


def in_blocks(q: Array, k: Array, v: Array, pattern: Pattern) -> Array:
    """Plain attention. Only the scores of one block of queries are alive at a time, in either direction."""
    length, head_dim = q.shape[2:]
    grouped, places = q.reshape(*k.shape[:2], -1, *q.shape[2:]), jnp.arange(length)

    def read(q: Array, queries: Array) -> Array:
        queries = jnp.tile(queries, q.shape[2])
        ages = queries[:, None] - places
        visible = ages >= 0 if pattern.window is None else (ages >= 0) & (ages < pattern.window)
        if pattern.prefixes is not None:
            visible |= jnp.maximum(queries[:, None], places) < pattern.prefixes.reshape(-1, 1, 1, 1)
        # A group's heads act as further queries, and the mask is added: on a CPU both are faster.
        scores = capped(einsum("bkqd,bksd->bkqs", q.reshape(*k.shape[:2], -1, head_dim), k, FLOAT32), pattern.cap)
        weights = jax.nn.softmax(scores + jnp.where(visible, 0, MASKED))
        return einsum("bkqs,bksd->bkqd", weights.astype(v.dtype), v).reshape(q.shape)

    count = -(-length // QUERIES_AT_ONCE)
    if count == 1:
        return read(grouped, places).reshape(q.shape)
    padded = jnp.pad(grouped, [(0, 0)] * 3 + [(0, -length % count), (0, 0)])
    blocks = jnp.stack(jnp.split(padded, count, axis=3)), jnp.arange(padded.shape[3]).reshape(count, -1)
    mixed = jax.lax.map(lambda block: jax.checkpoint(read)(*block), blocks)
    return jnp.moveaxis(mixed, 0, 3).reshape(padded.shape)[:, :, :, :length].reshape(q.shape)


def cudnn(q: Array, k: Array, v: Array, pattern: Pattern, implementation: Any = "cudnn") -> Array:
    inputs = [x.swapaxes(1, 2) for x in (q, k, v)]
    run = partial(jax.nn.dot_product_attention, *inputs, scale=1.0, implementation=implementation)
    causal = run(is_causal=True, local_window_size=pattern.window and (pattern.window - 1, 0)).swapaxes(1, 2)
    if pattern.prefixes is None:
        return causal
    within = run(key_value_seq_lengths=jnp.maximum(pattern.prefixes, 1)).swapaxes(1, 2)
    return _prefix_or(within, causal, pattern.prefixes)


def splash(q: Array, k: Array, v: Array, pattern: Pattern, interpret: bool = False) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as pallas  # here, since it takes a while

    _, heads, length, _ = q.shape
    q, k, v = (jnp.pad(x, ((0, 0), (0, 0), (0, -length % TPU_TILE), (0, 0))) for x in (q, k, v))
    square, block = (q.shape[2],) * 2, next(size for size in (512, 256, TPU_TILE) if q.shape[2] % size == 0)
    every: Any = [block] * 8  # the queries' and the keys', in the three kernels
    sizes = pallas.BlockSizes(*every)

    def run(mask: Any, segments: Any = None) -> Array:
        masks = pallas.MultiHeadMask([mask] * heads)
        settings = {"block_sizes": sizes, "attn_logits_soft_cap": pattern.cap, "interpret": interpret}
        return jax.vmap(pallas.make_splash_mha_single_device(masks, **settings))(q, k, v, segments)[:, :, :length]

    causal = run(pallas.LocalMask(square, (pattern.window - 1, 0), 0) if pattern.window else pallas.CausalMask(square))
    if pattern.prefixes is None:
        return causal
    segments = (jnp.arange(square[0]) < pattern.prefixes[:, None]).astype(jnp.int32)
    return _prefix_or(run(pallas.FullMask(square), pallas.SegmentIds(segments, segments)), causal, pattern.prefixes)


def _prefix_or(within: Array, causal: Array, prefixes: Array) -> Array:
    """`within` for a prefix's tokens and `causal` for the rest. Neither kernel takes a prefix, hence two passes."""
    return jnp.where(jnp.arange(causal.shape[2])[:, None] < prefixes.reshape(-1, 1, 1, 1), within, causal)
