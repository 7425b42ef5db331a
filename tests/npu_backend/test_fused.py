"""Ascend's fused ops in each family's decoder, with stand-ins on the CPU, and the self-test that admits them."""

from types import SimpleNamespace

import pytest

from jaxrl.config.roles import POLICY
from jaxrl.errors import warn_once
from tests import tiny
from tests.models import small

pytestmark = pytest.mark.torch

ALL = {"npu_rms_norm", "npu_rotary_mul", "npu_swiglu"}
QUICK = ("chatglm", "Gemma 3 text", "Qwen3.5-MoE text")
OTHERS = [name for name in small.TEXT_FAMILIES | small.VISION_FAMILIES if name not in QUICK]


@pytest.fixture
def fused():
    from npu_backend import fused
    from tests.npu_backend.fused_ops import register

    register()
    yield fused
    fused.self_test.cache_clear()
    warn_once.cache_clear()


@pytest.mark.parametrize("name", [*QUICK, *map(tiny.long, OTHERS)])
def test_a_fused_decoder_has_the_gradients_of_transformers_own(configure, on, fused, name):
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, _, args=(), kwargs=None):
            used.add(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    used = set()
    engine = configure.job("backend=torch", *on(name), *configure.using("sft"), "model.lora=null").engine
    decoder, objective = engine.roles[POLICY].decoder, tiny.likelihood(tiny.random_batch(2, 2, vocabulary=4))
    expected = engine.gradients(objective)
    faint = torch.full((1, decoder.arch.hidden_size), 1e-4)  # only here does a norm's epsilon show
    normed = decoder.model.norm(faint)
    fused.fuse(decoder.model, decoder.arch, ALL)
    torch.testing.assert_close(decoder.model.norm(faint), normed)
    with Noting():
        tiny.assert_same_tensors(engine.gradients(objective), expected, 1e-4)
    unmatched = {"npu_swiglu"} if "Gemma" in name else {"npu_rotary_mul"} if name == "Qwen3" else set()  # GELU, YaRN
    assert used & ALL == ALL - unmatched


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_self_test_finds_an_op_that_fails_or_differs_or_whose_gradient_does(fused, monkeypatch, dtype):
    import torch

    def no_kernel(*_):
        raise RuntimeError("aclnnSwiGlu is not in libopapi.so\n[ERROR] ERR01004")

    test, ops = lambda: fused.self_test.__wrapped__(torch.device("cpu"), getattr(torch, dtype)), torch.ops.npu
    assert test() == dict.fromkeys(ALL, "")
    norm, rotate = ops.npu_rms_norm, ops.npu_rotary_mul
    monkeypatch.setattr(ops, "npu_rms_norm", lambda x, gamma, eps: norm(x, gamma.detach() + 0 * gamma, eps))
    monkeypatch.setattr(ops, "npu_rotary_mul", lambda x, cos, sin, _: rotate(x, cos, sin, "half"))
    monkeypatch.setattr(ops, "npu_swiglu", no_kernel)
    problems = test()
    assert problems.pop("npu_swiglu") == "aclnnSwiGlu is not in libopapi.so"
    assert all("differs" in problem for problem in problems.values())
    monkeypatch.setattr(ops, "npu_swiglu", lambda x, _: x[..., :256] * torch.nan)
    assert "nan" in test()["npu_swiglu"]


def test_an_op_that_fails_on_one_rank_is_left_out_on_all_with_one_warning(fused, monkeypatch, capsys):
    passed = dict.fromkeys(ALL, "")
    by_rank = [passed, passed | {"npu_swiglu": "no kernel"}]
    with monkeypatch.context() as patch:
        patch.setattr(fused, "self_test", lambda *_: None)
        for rank in (0, 1, 0, 1):  # as for a job with two decoders
            ranks = SimpleNamespace(device=SimpleNamespace(type="npu"), rank=rank, gather=lambda _: by_rank)
            assert fused.usable_ops(ranks, None) == ALL - {"npu_swiglu"}
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("warning: npu_swiglu failed its self-test") and line.endswith("no kernel")
