"""Large frozen matmuls on a CPU, through oneDNN. torch's default is MKL, which leaves AMD's AVX-512 unused."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

SMALLEST = 2**16  # values in a weight. Below that, the call costs more than it saves
TYPICAL_ROWS = 16  # in decoding. oneDNN picks a layout by it, and then takes any number
IS_USABLE = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")
SUITS_MANY_ROWS = torch.backends.cpu.get_cpu_capability() == "AVX512"  # with AVX2 alone, MKL is the faster for those


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear` on any device, through oneDNN where that is faster."""
    is_trained = torch.is_grad_enabled() and (weight.requires_grad or (bias is not None and bias.requires_grad))
    if is_trained or not (SUITS_MANY_ROWS and _is_suited(weight)):
        return torch.nn.functional.linear(x, weight, bias)
    return _Frozen.apply(x, weight, bias)


def prepacked(weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """`linear` for decoding. oneDNN gets a copy in its own layout, which for a few rows halves the time."""
    if not _is_suited(weight):
        return partial(torch.nn.functional.linear, weight=weight, bias=bias)
    return partial(_multiply, weight=torch.ops.mkldnn._reorder_linear_weight(weight.detach(), TYPICAL_ROWS), bias=bias)


def _is_suited(weight: Tensor) -> bool:
    return IS_USABLE and weight.device.type == "cpu" and weight.dtype == torch.float32 and weight.numel() >= SMALLEST


class _Frozen(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight)
        return _multiply(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _multiply(gradient, context.saved_tensors[0].T, None), None, None


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The op that torch.compile emits. The public way, `to_mkldnn`, would copy the weight."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
