"""Large frozen matmuls on a CPU, through oneDNN. torch's default is MKL, which on AMD's CPUs can take twice as long."""

from typing import Any

import torch
from torch import Tensor

SMALLEST = 2**18  # values in a weight. Below that, the call costs more than it saves
FEW_ROWS = 64  # as in decoding. Then the fastest is MKL with the weight on the left, where it is not repacked
IS_USABLE = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear` on any device, through oneDNN where that is faster."""
    is_trained = torch.is_grad_enabled() and (weight.requires_grad or (bias is not None and bias.requires_grad))
    is_suited = x.device.type == "cpu" and x.dtype == torch.float32 and weight.numel() >= SMALLEST
    if is_trained or not (is_suited and IS_USABLE):
        return torch.nn.functional.linear(x, weight, bias)
    if not torch.is_grad_enabled() and 1 < x.numel() // x.shape[-1] <= FEW_ROWS:
        y = (weight @ x.reshape(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], -1)
        return y if bias is None else y.add_(bias)
    return _Frozen.apply(x, weight, bias)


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
