"""Each way of computing attention against the plain formula, in both directions."""

import os
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl.config.roles import POLICY
from jaxrl.jax_backend import kernels
from jaxrl.jax_backend.kernels import Pattern
from jaxrl.models.architecture import Architecture
from tests import tiny

ON_GPU = os.environ["JAXRL_TEST_DEVICE"] == "gpu"
LENGTH = 300  # two blocks, and no whole number of a TPU's tiles
ARCH = Architecture(16, 64, 64, 2, 4, 2, 16)
KERNELS = {
    "blocks": kernels.in_blocks,
    "splash": partial(kernels.splash, interpret=True),
    # Without a GPU, JAX's own stand-in gets the arguments that cuDNN would.
    "cudnn": partial(kernels.cudnn, implementation="cudnn" if ON_GPU else "xla"),
}
PATTERNS = {
    "causal": Pattern(),
    "window and prefix": Pattern(40, np.int32([0, 170])),
    "capped": Pattern(cap=2.0),
}


def plain(q, k, v, pattern):
    k, v, (row, column) = k.repeat(2, axis=1), v.repeat(2, axis=1), np.indices((LENGTH, LENGTH))
    visible = (column <= row) & (row - column < (pattern.window or LENGTH))
    if pattern.prefixes is not None:
        visible = visible | (np.maximum(row, column) < pattern.prefixes[:, None, None, None])
    scores = jnp.einsum("bhqd,bhsd->bhqs", q, k, precision="highest")
    scores = pattern.cap * jnp.tanh(scores / pattern.cap) if pattern.cap else scores
    return jnp.einsum("bhqs,bhsd->bhqd", jax.nn.softmax(scores, where=visible), v, precision="highest")


@pytest.mark.parametrize(
    ("kernel", "pattern"), [(k, p) for k in KERNELS for p in PATTERNS if (k, p) != ("cudnn", "capped")]
)
def test_values_and_gradients_are_plain_attentions_whatever_fills_the_rows(kernel, pattern):
    dtype, tolerance = (jnp.bfloat16, 0.03) if ON_GPU and kernel == "cudnn" else (np.float32, 1e-5)
    q, k, v, weights = (
        np.random.default_rng(n).normal(size=(2, heads, LENGTH, 16)) for n, heads in enumerate((2, 1, 1, 2))
    )
    is_real = (np.arange(LENGTH) < np.array([[LENGTH], [200]]))[:, None, :, None]

    def both_ways(attend, padding, dtype):
        inputs = (np.where(is_real, x, padding).astype(dtype) for x in (q / 2, k, v))
        mixed, pull_back = jax.vjp(partial(attend, pattern=PATTERNS[pattern]), *inputs)
        return dict(zip("oqkv", (mixed * is_real, *pull_back((weights * is_real).astype(dtype))), strict=True))

    found = jax.jit(partial(both_ways, KERNELS[kernel], 3.0, dtype))()
    expected = jax.jit(partial(both_ways, plain, 0.0, np.float32))()
    tiny.assert_same_tensors({name: np.float32(x) for name, x in found.items()}, expected, tolerance)


def test_memory_grows_linearly_with_the_length():
    def needed(length):
        x = jax.ShapeDtypeStruct((1, 2, length, 16), np.float32)
        gradient = jax.jit(jax.grad(lambda *qkv: kernels.in_blocks(*qkv, Pattern()).sum(), (0, 1, 2)))
        return gradient.lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert needed(8192) < 4.4 * needed(2048)


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize("name", ["Mistral", "PaliGemma 2"])
def test_an_engine_gets_the_same_from_a_fused_kernel_on_a_mesh(configure, on, use_devices, monkeypatch, name):
    settings = [*configure.using("sft"), *on(name)]
    job = configure.job(*settings, "backend=torch")
    batch = job.algorithm.collect(job.examples(1), job.clock(1)).objectives[0].batch
    use_devices(4)
    monkeypatch.setattr(kernels, "fused_kernel", lambda arch, *_: KERNELS["splash" if arch.score_cap else "cudnn"])
    monkeypatch.setattr(kernels, "self_test", lambda *_: None)
    fused = configure.job(*settings, "mesh={data: 2, tensor: 2}").engine
    assert fused.layout.fused_attention
    np.testing.assert_allclose(
        fused.forward(POLICY, batch).logprobs, job.engine.forward(POLICY, batch).logprobs, atol=1e-4
    )


def test_a_kernel_that_is_wrong_or_fails_on_the_device_is_found_out(monkeypatch, capsys):
    def verdict(kernel):
        monkeypatch.setattr(kernels, "fused_kernel", lambda *_: kernel)
        is_trusted = kernels.check_fused_attention([replace(ARCH, windows=(8, 8))], np.dtype(jnp.bfloat16), "gpu")
        printed = capsys.readouterr().err
        assert printed.count("warning: attention is not fused") == (not is_trusted)
        return printed

    def fails_without_a_message(*_):
        raise NotImplementedError

    assert verdict(KERNELS["cudnn"]) == ""
    assert "differ" in verdict(lambda q, k, v, _: kernels.in_blocks(q, k, v, Pattern()))
    assert "ZeroDivisionError: division by zero" in verdict(lambda *_: 1 / 0)
    assert "NotImplementedError" in verdict(fails_without_a_message)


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
def test_an_accelerator_that_gets_plain_attention_says_why_once(capsys, changes, dtype, platform, reason):
    archs = [replace(ARCH, layers=layers, **changes) for layers in (1, 2)]
    assert kernels.check_fused_attention(archs, np.dtype(dtype), platform)
    assert [reason in line for line in capsys.readouterr().err.splitlines()] == [True] * bool(reason)


@pytest.mark.torch
def test_torch_gives_the_same_in_blocks_of_queries(configure, on, monkeypatch):
    job = configure.job(*configure.using("sft"), *on("PaliGemma 2"), "backend=torch")
    objective = job.algorithm.collect(job.examples(1), job.clock(1)).objectives[0]
    expected = job.engine.gradients(objective)
    monkeypatch.setattr("npu_backend.attention.QUERIES_AT_ONCE", 5)
    tiny.assert_same_tensors(job.engine.gradients(objective), expected, 1e-5)


@pytest.mark.torch
@pytest.mark.parametrize("lora", ["{rank: 4}", "null"])
def test_torch_gives_the_same_with_the_matmuls_of_a_large_model(configure, on, monkeypatch, lora):
    job = configure.job(*on("Qwen2"), f"model.lora={lora}", "backend=torch")

    def gradients():
        return job.engine.gradients(job.algorithm.collect(job.examples(1), job.clock(1)).objectives[0])

    expected = gradients()
    monkeypatch.setattr("npu_backend.onednn.SMALLEST", 0)
    tiny.assert_same_tensors(gradients(), expected, 2e-5)
