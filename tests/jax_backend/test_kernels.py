"""Each way of computing attention against the plain formula, in both directions."""

import os
import re
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.config.roles import POLICY
from jaxrl.engine.packing import Tree, pack
from jaxrl.jax_backend import kernel_check, kernels, tiled_attention
from jaxrl.jax_backend.mesh import build_mesh
from jaxrl.jax_backend.sharding import Layout
from jaxrl.models.architecture import Architecture
from tests import tiny
from tests.engine.test_packing import batch_with, text

ON_GPU = os.environ["JAXRL_TEST_DEVICE"] == "gpu"
BLOCK, TOKENS = 128, 896
ARCH = Architecture(16, 64, 64, 2, 4, 2, 16)
KERNELS = {
    "splash": partial(kernels.splash, interpret=True),
    # Without a GPU, JAX's own stand-in gets the arguments that cuDNN would.
    "cudnn": partial(kernels.cudnn, implementation="cudnn" if ON_GPU else "xla"),
}
# A window, a prefix, the runs that attend in both directions, and a cap. The runs cross blocks and outgrow the window.
PATTERNS = {
    "causal": (None, 0, (), None),
    "window and prefix": (40, 150, (range(150),), None),
    "window and images": (40, 0, (range(70, 140), range(165, 300)), None),
    "capped": (None, 0, (), 2.0),
}
# Prefixes that are shared at two depths, a sequence within another, one apart, and more than a block of padding.
TEXTS = [[1] * 160 + [2] * 3, [1] * 160 + [3] * 9 + [2] * 20, [1] * 160 + [3] * 370, [1] * 155, [5] * 170]


def plain(paths, window, prefix, runs, cap, q, k, v):
    """Each sequence alone, by the formula."""
    mixed = jnp.zeros_like(q)
    for path in paths:
        row, column = np.indices((len(path),) * 2)
        visible = column <= row
        for run in runs:
            visible[run.start : run.stop, run.start : run.stop] |= run.stop <= len(path)
        visible &= (row - column < (window or TOKENS)) | (row < prefix)
        scores = jnp.einsum("qhd,shd->hqs", q[path], k[path].repeat(2, axis=1), precision="highest")
        weights = jax.nn.softmax(cap * jnp.tanh(scores / cap) if cap else scores, where=visible)
        mixed = mixed.at[path].set(jnp.einsum("hqs,shd->qhd", weights, v[path].repeat(2, axis=1), precision="highest"))
    return mixed


@cache
def case(pattern):
    """The tree, the inputs with the gradient for the output, and what should come of them."""
    _, prefix, runs, _ = PATTERNS[pattern]
    inputs = [text(ids, prefix)._replace(runs=tuple(x for x in runs if x.stop <= len(ids))) for ids in TEXTS]
    packed, (paths,) = pack([inputs], TOKENS)
    tree, draws = packed.tree.take(0), np.random.default_rng(0)
    *qkv, weights = (draws.normal(size=(TOKENS, heads, 16)).astype(np.float32) for heads in (4, 2, 2, 4))
    inputs = qkv[0] / 2, *qkv[1:], weights * (tree.depths >= 0)[:, None, None]
    return tree, inputs, both_ways(partial(plain, paths, *PATTERNS[pattern]), *inputs)


@partial(jax.jit, static_argnums=0)
def both_ways(attend, q, k, v, weights):
    mixed, pull_back = jax.vjp(attend, q, k, v)
    return dict(zip("oqkv", (mixed * (weights != 0), *pull_back(weights)), strict=True))


@pytest.mark.parametrize(
    ("kernel", "pattern"), [(k, p) for k in ("tiles", *KERNELS) for p in PATTERNS if (k, p) != ("cudnn", "capped")]
)
def test_values_and_gradients_are_those_of_each_sequence_alone(kernel, pattern):
    dtype, tolerance = (jnp.bfloat16, 0.03) if ON_GPU and kernel == "cudnn" else (np.float32, 1e-5)
    (window, *_, cap), (tree, inputs, expected) = PATTERNS[pattern], case(pattern)
    attend = partial(kernels.in_blocks, KERNELS[kernel]) if kernel in KERNELS else tiled_attention.in_tiles
    attend = partial(attend, BLOCK, cap, jax.device_put(tree), window)
    found = both_ways(attend, *(x.astype(dtype) for x in inputs))
    tiny.assert_same_tensors({name: np.float32(x) for name, x in found.items()}, expected, tolerance)


@pytest.mark.torch
@pytest.mark.parametrize("kept_keys", [0, TOKENS], ids=["recomputed", "kept"])
@pytest.mark.parametrize("pattern", PATTERNS)
def test_torchs_values_and_gradients_are_those_of_each_sequence_alone(monkeypatch, pattern, kept_keys):
    import torch

    from npu_backend.attention import Layer, attend_packed

    monkeypatch.setattr("npu_backend.attention.KEPT_KEYS", kept_keys)
    (window, *_, cap), (tree, (*qkv, weights), expected) = PATTERNS[pattern], case(pattern)
    qkv = [torch.tensor(x, requires_grad=True) for x in qkv]
    mixed = attend_packed(tree, torch.device("cpu"))(
        Layer(0, 1.0, window, cap), *(x.transpose(0, 1)[None] for x in qkv)
    )
    found = mixed[0].detach(), *torch.autograd.grad(mixed[0], qkv, torch.tensor(weights))
    tiny.assert_same_tensors({name: x.numpy() for name, x in zip("oqkv", found, strict=True)}, expected, 1e-5)


@pytest.mark.parametrize("way", ["tiles", "kernel", pytest.param("torch", marks=pytest.mark.torch)])
@pytest.mark.parametrize("window", [None, 256])
def test_the_scores_that_are_computed_follow_the_lengths(monkeypatch, way, window):
    """All the tokens against all would be 12 times the scores that are needed, and 32 times with the window."""
    batch, block, counts = batch_with([[1500, 130, 700, 300], [150, 900, 110, 400]], prompt=100), 32, []
    tree = pack([[text(sequence.ids) for sequence in batch]], 5120)[0].tree.take(0)
    needed, x = np.minimum(tree.depths + 1, window or 5120).sum(), np.ones((5120, 1, 1), np.float32)

    def counting(mask, *inputs):
        jax.debug.callback(lambda: counts.append(block**2))
        return mask(*inputs)

    def kernel(q, k, v, visible, length, cap):
        jax.debug.callback(lambda length: counts.append(block * int(length)), length)
        return q

    if way == "torch":
        from npu_backend.attention import pieces

        found = pieces(tree, window, block, may_be_causal=True)
        counts = [len(x.keys) * (len(x.keys) / 2 if x.is_causal else len(x.queries)) for x in found]
    else:
        monkeypatch.setattr(tiled_attention, "_mask", partial(counting, tiled_attention._mask))
        attend = tiled_attention.in_tiles if way == "tiles" else partial(kernels.in_blocks, kernel)
        jax.jit(partial(attend, block, None))(tree, window, x, x, x).block_until_ready()
        jax.effects_barrier()
    assert needed <= sum(counts) < 1.4 * needed


def test_memory_grows_linearly_with_the_length():
    def needed(length):
        x, attend = jax.ShapeDtypeStruct((length, 2, 16), np.float32), partial(tiled_attention.in_tiles, 64, None)
        gradient = jax.jit(jax.grad(lambda tree, *qkv: attend(tree, None, *qkv).sum(), (1, 2, 3)))
        lowered = gradient.lower(Tree.of_padding(np, (length,)), x, x, x)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert needed(8192) < 4.4 * needed(2048)


def layout_on(platform, monkeypatch):
    monkeypatch.setattr(Layout, "platform", platform)
    return Layout(build_mesh({"data": 1, "fsdp": 1, "sequence": 1, "tensor": 1}, jax.devices()[:1]))


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize("name", ["Mistral", "PaliGemma 2"])
def test_an_engine_gets_the_same_from_a_fused_kernel_on_a_mesh(configure, on, use_devices, monkeypatch, name):
    settings = [*configure.using("sft"), *on(name)]
    job = configure.job(*settings, "backend=torch")
    batch = job.algorithm.collect(job.examples(1), job.clock(1)).objectives[0].batch
    use_devices(4)
    monkeypatch.setattr(kernels, "fused_kernel", lambda arch, *_: KERNELS["splash" if arch.score_cap else "cudnn"])
    monkeypatch.setattr(kernel_check, "self_test", lambda *_: None)
    monkeypatch.setattr("jaxrl.jax_backend.attention.attention_block", lambda _: BLOCK)
    fused = configure.job(*settings, "mesh={data: 2, tensor: 2}").engine
    assert fused.layout.fused_attention
    np.testing.assert_allclose(
        fused.forward(POLICY, batch).logprobs, job.engine.forward(POLICY, batch).logprobs, atol=1e-4
    )


def test_a_kernel_that_is_wrong_or_fails_on_the_device_is_found_out(monkeypatch, capsys):
    layout = layout_on("cpu", monkeypatch)

    def verdict(kernel):
        monkeypatch.setattr(kernels, "fused_kernel", lambda *_: kernel)
        is_trusted = kernel_check.check_fused_attention([replace(ARCH, windows=(8, 8))], np.dtype(jnp.bfloat16), layout)
        printed = capsys.readouterr().err
        assert printed.count("warning: attention is not fused") == (not is_trusted)
        return printed

    def fails_without_a_message(*_):
        raise NotImplementedError

    assert verdict(KERNELS["cudnn"]) == ""
    assert "differ" in verdict(lambda q, k, v, visible, *rest: KERNELS["cudnn"](q, k, v, visible | True, *rest))
    assert "ZeroDivisionError: division by zero" in verdict(lambda *_: 1 / 0)
    assert "NotImplementedError" in verdict(fails_without_a_message)


def test_the_kernel_is_tried_within_a_scan_remat_and_shard_map_as_a_pass_calls_it(monkeypatch):
    def nestings(jaxpr, around=()):
        for equation in jaxpr.eqns:
            yield (names := (*around, equation.primitive.name))
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from nestings(inner, names)

    def jit(function):
        return lambda *inputs: found.extend(nestings(jax.make_jaxpr(function)(*inputs).jaxpr)) or 1 / 0

    layout, found = layout_on("cpu", monkeypatch), []
    monkeypatch.setattr(kernels, "fused_kernel", lambda *_: lambda q, *_: jnp.arctan(q))
    monkeypatch.setattr(jax, "jit", jit)
    kernel_check.self_test(ARCH, np.dtype(jnp.bfloat16), layout)
    assert any(re.fullmatch(r"scan.* (checkpoint|remat2?).* shard_map.* atan", " ".join(names)) for names in found)


@pytest.mark.parametrize(
    ("changes", "dtype", "platform", "reason"),
    [
        ({}, "float32", "gpu", "model.dtype is float32"),
        ({}, "float32", "tpu", "model.dtype is float32"),
        ({"head_dim": 256}, "bfloat16", "gpu", "one of the models has 256"),
        ({"score_cap": 50.0}, "bfloat16", "gpu", "cannot cap"),
        ({}, "float32", "cpu", None),
    ],
)
def test_an_accelerator_that_gets_plain_attention_says_why_once(capsys, monkeypatch, changes, dtype, platform, reason):
    archs = [replace(ARCH, layers=layers, **changes) for layers in (1, 2)]
    assert kernel_check.check_fused_attention(archs, np.dtype(dtype), layout_on(platform, monkeypatch))
    assert [reason in line for line in capsys.readouterr().err.splitlines()] == [True] * bool(reason)


@pytest.mark.parametrize(("capability", "is_fused"), [("8.9", False), ("9.0", True), ("10.0", True), ("gfx942", False)])
def test_heads_of_256_go_to_cudnn_from_hopper_on(monkeypatch, capability, is_fused):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(compute_capability=capability)])
    assert bool(kernels.fused_kernel(replace(ARCH, head_dim=256), np.dtype(jnp.bfloat16), "gpu")) == is_fused


@pytest.mark.torch
def test_torch_gives_the_same_in_blocks_of_queries(configure, on, monkeypatch):
    job = configure.job(*configure.using("sft"), *on("PaliGemma 2"), "backend=torch")
    objective = job.algorithm.collect(job.examples(1), job.clock(1)).objectives[0]
    expected = job.engine.gradients(objective)
    monkeypatch.setattr("npu_backend.attention.attention_block", lambda _: 5)
    tiny.assert_same_tensors(job.engine.gradients(objective), expected, 1e-5)


@pytest.mark.torch
@pytest.mark.parametrize("lora", ["{rank: 4}", "null"])
def test_torch_gives_the_same_with_the_matmuls_of_a_large_model(configure, on, monkeypatch, lora):
    job = configure.job(*on("Qwen2"), f"model.lora={lora}", "backend=torch")

    def gradients():
        return job.engine.gradients(job.algorithm.collect(job.examples(1), job.clock(1)).objectives[0])

    expected = gradients()
    monkeypatch.setattr("npu_backend.onednn.SMALLEST", 0)
    monkeypatch.setattr("npu_backend.onednn.SUITS_MANY_ROWS", True)
    tiny.assert_same_tensors(gradients(), expected, 2e-5)
