"""Ascend's fused RMSNorm, RoPE and SwiGLU in transformers' decoders, once each has passed a self-test."""

import inspect
from collections.abc import Callable, Collection
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from jaxrl.errors import warn_once
from jaxrl.models.architecture import Architecture
from npu_backend.experts import RoutedExperts
from npu_backend.ranks import Ranks

RMS_NORM, ROTARY_MUL, SWIGLU = "npu_rms_norm", "npu_rotary_mul", "npu_swiglu"
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}  # of the largest value in a result or a gradient


def usable_ops(ranks: Ranks, dtype: torch.dtype) -> set[str]:
    """The fused ops that pass on every rank's device. All ranks call it together, and the first warns of the others."""
    if ranks.device.type != "npu":
        return set()
    found = ranks.gather(self_test(ranks.device, dtype))
    failed = {name: problem for problems in reversed(found) for name, problem in problems.items() if problem}
    for name, problem in failed.items() if ranks.rank == 0 else ():
        warn_once(f"{name} failed its self-test, so slower plain ops take its place: {problem}")
    return found[0].keys() - failed.keys()


@cache
def self_test(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    """Compares each fused op and its gradients with plain ones. Returns each op's problem, which is "" if it passed."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype).to(device)

    def rotation(mode: str) -> tuple[Any, ...]:
        angles = _twice(random(1, 37, 1, 32, dtype=torch.float32), mode)
        tables: Any = {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype), "mode": mode}
        return partial(_rotary_mul, **tables), partial(_plain_rotary_mul, **tables), random(1, 37, 4, 64)

    norms = partial(_rms_norm, epsilon=0.1), partial(_plain_rms_norm, epsilon=0.1)
    cases = {
        RMS_NORM: [(*norms, random(1, 37, 256), random(256, dtype=kind)) for kind in (dtype, torch.float32)],
        ROTARY_MUL: [rotation("half"), rotation("interleave")],
        SWIGLU: [(_swiglu, _plain_swiglu, random(1, 37, 512))],
    }
    return {name: next(filter(None, (_problem(*case) for case in its)), "") for name, its in cases.items()}


def fuse(model: Any, arch: Architecture, ops: Collection[str]) -> None:
    """Makes this decoder, and no other of its class, use those ops wherever they compute what its own code does."""
    gates_with_silu = SWIGLU in ops and arch.activation == "silu"
    for module in model.modules():
        kind = type(module).__name__
        if RMS_NORM in ops and kind.endswith("RMSNorm"):
            module.forward = partial(_run_norm, module, arch)
        elif gates_with_silu and kind.endswith("MLP"):
            module.forward = partial(_run_mlp, module)
        elif gates_with_silu and isinstance(module, RoutedExperts):
            module.glu = _swiglu  # type: ignore[method-assign]
    if ROTARY_MUL in ops and arch.rope.scale <= 1:  # the kernel takes cosines up to 1, and YaRN's are larger
        _fuse_rope(model, "interleave" if arch.rope.interleaved else "half")


def _run_norm(module: Any, arch: Architecture, x: Tensor) -> Tensor:
    weight = module.weight.float() + arch.norm_offset if arch.norm_offset else module.weight
    return _rms_norm(x, weight, arch.norm_eps)


def _run_mlp(module: Any, x: Tensor) -> Tensor:
    if hasattr(module, "gate_up_proj"):
        return module.down_proj(_swiglu(module.gate_up_proj(x)))
    return module.down_proj(_swiglu(torch.cat([module.gate_proj(x), module.up_proj(x)], dim=-1)))


def _fuse_rope(model: Any, mode: str) -> None:
    """transformers' attention calls a global function, so each layer gets a copy of its method that sees ours."""
    layers = [layer.self_attn for layer in model.layers if hasattr(layer, "self_attn")]
    forward = inspect.unwrap(type(layers[0]).forward) if layers else None
    if not forward or "apply_rotary_pos_emb" not in forward.__code__.co_names:  # Qwen2-VL, in older releases
        return

    def lay_out(_: nn.Module, __: Any, tables: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        """Once for all layers: [1, tokens, 1, channels], with each angle at the two channels that it turns."""
        return tuple(_twice(x.chunk(2, dim=-1)[0], mode)[:, :, None] for x in tables)

    def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x, turned = x.transpose(1, 2), cos.shape[-1]
        if turned == x.shape[-1]:
            return _rotary_mul(x, cos, sin, mode).transpose(1, 2)
        x, rest = x.split([turned, x.shape[-1] - turned], dim=-1)
        return torch.cat([_rotary_mul(x, cos, sin, mode), rest], dim=-1).transpose(1, 2)

    names = forward.__globals__ | {"apply_rotary_pos_emb": lambda q, k, *x: (rotate(q, *x), rotate(k, *x))}
    ours = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    model.rotary_emb.register_forward_hook(lay_out)
    for attention in layers:
        attention.forward = MethodType(ours, attention)


def _twice(x: Tensor, mode: str) -> Tensor:
    return torch.stack([x, x], dim=-1 if mode == "interleave" else -2).flatten(-2)


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return torch.ops.npu.npu_rms_norm(x, weight, epsilon)[0]


def _swiglu(x: Tensor) -> Tensor:
    return torch.ops.npu.npu_swiglu(x.contiguous(), -1)


def _rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    return _Rotation.apply(x, cos, sin, mode)


class _Rotation(torch.autograd.Function):
    """A rotation's gradient is the opposite rotation. torch-npu's own would keep the queries and keys for it."""

    @staticmethod
    def forward(context: Any, x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
        context.mode = mode
        context.save_for_backward(cos, sin)
        return torch.ops.npu.npu_rotary_mul(x, cos, sin, mode)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = context.saved_tensors
        return torch.ops.npu.npu_rotary_mul(gradient, cos, -sin, context.mode), None, None, None


def _plain_rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon) * weight


def _plain_swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return silu(gate) * up


def _plain_rotary_mul(x: Tensor, cos: Tensor, sin: Tensor, mode: str) -> Tensor:
    shape, axis = ((-1, 2), -1) if mode == "interleave" else ((2, -1), -2)
    first, second = x.unflatten(-1, shape).unbind(axis)
    return x * cos + torch.stack([-second, first], axis).flatten(-2) * sin


@torch.enable_grad()
def _problem(fused: Callable[..., Tensor], plain: Callable[..., Tensor], *inputs: Tensor) -> str:
    def with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
        leaves = [x.detach().requires_grad_() for x in inputs]
        result = function(*leaves)
        slopes = torch.arange(result.numel(), dtype=torch.float32).sin().view(result.shape).to(result)
        return [x.detach().float().cpu() for x in (result, *torch.autograd.grad(result, leaves, slopes))]

    expected = with_gradients(plain, *(x.float() for x in inputs))
    try:
        pairs = zip(with_gradients(fused, *inputs), expected, strict=True)
        error = torch.stack([(ours - theirs).abs().max() / theirs.abs().max() for ours, theirs in pairs]).max()
    except (AttributeError, RuntimeError) as failure:  # this release lacks the op, or this chip its kernel
        return str(failure).strip().partition("\n")[0] or type(failure).__name__
    return "" if error <= TOLERANCES[inputs[0].dtype] else f"it differs from them by {error:.1e} of the largest value"
