"""The test at the start of a run of whether a fused attention kernel can be trusted on this device."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxrl.engine.footprint import attention_block
from jaxrl.engine.mesh import AXES
from jaxrl.engine.packing import Tree, pack
from jaxrl.engine.positions import ImageLayout
from jaxrl.engine.sequences import PromptImages
from jaxrl.errors import log
from jaxrl.jax_backend import kernels
from jaxrl.jax_backend.attention import attend_packed
from jaxrl.jax_backend.mesh import build_mesh
from jaxrl.jax_backend.sharding import Layout
from jaxrl.models.architecture import Architecture

NOT_FUSED = "attention is not fused, which takes more time and memory"
FUSED_TOLERANCE = 0.05  # of the largest value; bfloat16 is good to about 0.01


def check_fused_attention(archs: Iterable[Architecture], dtype: np.dtype[Any], layout: Layout) -> bool:
    """Whether the fused kernels can be trusted on this device. It warns wherever an accelerator does without one."""
    fused = {arch: kernels.fused_kernel(arch, dtype, layout.platform) for arch in archs}
    for arch, kernel in fused.items():
        if kernel and (problem := self_test(arch, dtype, layout)):
            log.warning(f"{NOT_FUSED}: the fused kernel failed its test on this device ({problem}).")
            return False
    for reason in {_why_no_kernel(arch, dtype) for arch in fused if not fused[arch] and layout.platform != "cpu"}:
        log.warning(f"{NOT_FUSED}: {reason}.")
    return True


def try_kernels(arch: Architecture, dtype: np.dtype[Any], kind: str) -> dict[str, str]:
    """The attention that a run would try on such a device, with its problem, which is "" if it has none."""
    device = jax.local_devices(backend=None if kind == "auto" else kind)[0]
    if kernel := kernels.fused_kernel(arch, dtype, device.platform):
        layout = Layout(build_mesh(dict.fromkeys(AXES, 1), [device]))
        return {f"attention by {kernel.__name__}": self_test(arch, dtype, layout) or ""}
    reason = "a CPU has no fused kernel" if device.platform == "cpu" else _why_no_kernel(arch, dtype)
    return {f"attention in plain XLA, since {reason}": ""}


def _why_no_kernel(arch: Architecture, dtype: np.dtype[Any]) -> str:
    if dtype.name != "bfloat16":
        return f"the fused kernel needs bfloat16, and model.dtype is {dtype.name}"
    if arch.score_cap:
        return "cuDNN cannot cap attention's scores, as one of the models does"
    needed = f"a head size that is a multiple of 8 up to {kernels.largest_cudnn_head()}"
    return f"on this GPU cuDNN needs {needed}, and one of the models has {arch.head_dim}"


def self_test(arch: Architecture, dtype: np.dtype[Any], layout: Layout) -> str | None:
    """What went wrong when the kernel was tried against plain attention on this process's first device, if anything.

    It is called as a pass calls it: within `shard_map`, remat and a scan over layers.
    """
    mesh = build_mesh(dict.fromkeys(layout.mesh.shape, 1), layout.mesh.local_devices[:1])
    tree, draws = _example(arch, attention_block(layout.platform)), np.random.default_rng(0)
    windows = np.array([tree.depths.size, 48], np.int32) if arch.windows else None
    *qkv, weights = (draws.normal(size=(2, *tree.depths.shape, n, arch.head_dim)).astype(dtype) for n in (4, 2, 2, 4))
    is_real = (tree.depths >= 0)[..., None, None]

    def both_ways(layout: Layout, tree: Tree, qkv: list[Array], weights: Array) -> list[Array]:
        @partial(jax.checkpoint, prevent_cse=False)
        def layer(inputs: tuple[Any, ...]) -> Array:
            q, *others = inputs
            return jnp.where(is_real, attend_packed(tree, arch, layout, q * arch.head_dim**-0.5, *others)[0], 0)

        mixed, pull_back = jax.vjp(lambda *qkv: jax.lax.map(layer, (*qkv, windows, None)), *qkv)
        return [x.astype(jnp.float32) for x in (mixed, *pull_back(weights))]

    def results(is_fused: bool) -> list[Any]:
        run = partial(both_ways, replace(layout, mesh=mesh, phase="packed", fused_attention=is_fused))
        return jax.device_get(jax.jit(run)(tree, qkv, weights))

    try:
        found = results(is_fused=True)
    except Exception as error:  # a driver's or a compiler's, of any kind
        return f"{type(error).__name__}: {error}".partition("\n")[0]
    for ours, plain in zip(found, results(is_fused=False), strict=True):
        if not np.abs(ours - plain).max() <= FUSED_TOLERANCE * np.abs(plain).max():
            return "its results differ from plain attention's"
    return None


def _example(arch: Architecture, block: int) -> Tree:
    """Two sequences that share a prompt, one that does not, and padding. One is long enough for two sizes of keys."""
    images = PromptImages(prefix=37 if arch.vision and arch.vision.has_prefix else 0)
    texts = [[1] * 50 + [2] * 4 * block, [1] * 50 + [3] * 20, [4] * 40]
    inputs = [ImageLayout().decoder_input(np.array(ids, np.int32), images) for ids in texts]
    if arch.vision and arch.vision.has_two_way_images:
        inputs[0] = inputs[0]._replace(runs=(range(block - 9, block + 60),))
    return pack([inputs], 7 * block)[0].tree
