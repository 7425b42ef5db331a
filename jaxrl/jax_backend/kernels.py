"""Attention over one device's packed tokens with cuDNN's or the TPU's fused kernel.

Neither kernel knows a shared prefix. So each block of queries gathers the keys that it sees, and the kernel is told how
many there are. Queries are scaled already, and are [queries, heads, head dim]. Keys and values have fewer heads.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jaxrl.engine.footprint import has_fused_kernel
from jaxrl.engine.packing import Tree
from jaxrl.jax_backend.modules.layers import PROJECTED
from jaxrl.models.architecture import Architecture

# (q, k, v, which keys each query sees, how many keys are real, the cap on scores) -> mixed values
Kernel = Callable[[Array, Array, Array, Array, Array, float | None], Array]


def fused_kernel(arch: Architecture, dtype: np.dtype[Any], platform: str) -> Kernel | None:
    has_kernel = has_fused_kernel(arch, dtype, platform, largest_cudnn_head())
    return {"gpu": cudnn, "tpu": splash}[platform] if has_kernel else None


def largest_cudnn_head() -> int:
    """The largest head size that JAX gives to cuDNN on this process's GPU. It doubles with Hopper."""
    generation = str(getattr(jax.local_devices()[0], "compute_capability", "")).partition(".")[0]
    return 256 if generation.isdigit() and int(generation) >= 9 else 128


def cudnn(q: Array, k: Array, v: Array, visible: Array, length: Array, _: Any, implementation: Any = "cudnn") -> Array:
    """cuDNN stops at the last real key."""
    run = partial(jax.nn.dot_product_attention, scale=1.0, implementation=implementation)
    return run(q, k, v, mask=visible, key_value_seq_lengths=length[None])


def splash(q: Array, k: Array, v: Array, visible: Array, _: Array, cap: float | None, interpret: bool = False) -> Array:
    """Splash attention skips each tile of the mask in which nothing is visible."""
    from jax.experimental.pallas.ops.tpu import splash_attention as pallas  # here, since it takes a while

    every: Any = [len(q)] * 8  # the queries' and the keys', in the three kernels
    settings = {"block_sizes": pallas.BlockSizes(*every), "attn_logits_soft_cap": cap, "interpret": interpret}
    with jax.ensure_compile_time_eval():  # or splash traces a flag of its own, and then branches on it
        run = pallas.make_splash_mha_single_device(visible[None], **settings)  # one mask serves every head
    return run(*(x.swapaxes(0, 1) for x in (q, k, v))).swapaxes(0, 1)


def in_blocks(
    kernel: Kernel, block: int, cap: float | None, tree: Tree, window: Array | None, q: Array, k: Array, v: Array
) -> Array:
    """Attends in whole blocks. A block of padding gets zeros."""
    blocks = q.reshape(-1, block, *q.shape[1:])
    return checkpoint_name(_attend(kernel, cap, tree, window, blocks, k, v).reshape(q.shape), PROJECTED)


def _with_keys(
    kernel: Kernel, cap: float | None, saved: Any, row: Array, use: Callable[..., Any], otherwise: Any
) -> Any:
    """Returns `use(attend, keys, q, k, v)` for one block of queries, or `otherwise` for a block of padding."""
    tree, window, q, k, v = saved
    tokens, block = len(k), q.shape[1]
    queries = row * block + jnp.arange(block)
    is_needed = tree.keys_of(jnp, queries, window)
    length = is_needed.sum(dtype=jnp.int32)

    def gathering(count: int) -> Any:
        (keys,) = jnp.nonzero(is_needed, size=count, fill_value=tokens)
        visible = tree.visible(queries, keys, window) & (keys < tokens)
        gathered = (x.at[keys].get(mode="fill", fill_value=0) for x in (k, v))
        return use(lambda q, k, v: kernel(q, k, v, visible, length, cap), keys, q[row], *gathered)

    # The kernels skip what is not real, so a few sizes are enough to keep the copies and the mask small.
    counts = sorted({min(block * 4**power, tokens) for power in range(1, tokens.bit_length())})
    fitting = (tree.depths[queries[0]] >= 0) * (1 + jnp.sum(jnp.array(counts) < length))
    return jax.lax.switch(fitting, [lambda: otherwise, *(partial(gathering, count) for count in counts)])


def _forward(kernel: Kernel, cap: float | None, *saved: Any) -> tuple[Array, Any]:
    def attend(row: Array) -> Array:
        return _with_keys(kernel, cap, saved, row, lambda run, _, *qkv: run(*qkv), jnp.zeros_like(q[0]))

    q = saved[2]
    return jax.lax.map(attend, jnp.arange(len(q))), saved


def _backward(kernel: Kernel, cap: float | None, saved: Any, d_mixed: Array) -> tuple[None, None, Array, Array, Array]:
    """Adds each block's gradients to those of its own keys. Autodiff would make and add whole arrays for each."""

    def attend(sums: list[Array], row: Array) -> tuple[list[Array], Array]:
        def pull_back(run: Callable[..., Array], keys: Array, *qkv: Array) -> tuple[list[Array], Array]:
            d_q, *parts = jax.vjp(run, *qkv)[1](d_mixed[row])
            return [x.at[keys].add(part, mode="drop") for x, part in zip(sums, parts, strict=True)], d_q

        return _with_keys(kernel, cap, saved, row, pull_back, (sums, jnp.zeros_like(d_mixed[0])))

    *_, k, v = saved
    (d_k, d_v), d_q = jax.lax.scan(attend, [jnp.zeros(k.shape), jnp.zeros(v.shape)], jnp.arange(len(d_mixed)))
    return None, None, d_q, d_k.astype(k.dtype), d_v.astype(v.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(kernel: Kernel, cap: float | None, tree: Tree, window: Array | None, q: Array, k: Array, v: Array) -> Array:
    return _forward(kernel, cap, tree, window, q, k, v)[0]


_attend.defvjp(_forward, _backward)
