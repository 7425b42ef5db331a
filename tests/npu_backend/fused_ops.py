"""torch-npu's fused ops on the CPU: the wheel's schemas, with the maths and the limits of its documentation."""

from functools import cache

import torch
from torch.nn.functional import silu

SCHEMAS = {
    "npu_rms_norm": "(Tensor self, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    "npu_rotary_mul": "(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half', Tensor? rotate=None) -> Tensor",
    "npu_swiglu": "(Tensor self, int dim=-1) -> Tensor",
}


def npu_rms_norm(x, gamma, epsilon=1e-6):
    assert 2 <= x.dim() <= 8 and gamma.shape == x.shape[-1:] and gamma.dtype in (x.dtype, torch.float32)
    scale = torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + epsilon)
    return (x * scale * gamma).to(x.dtype), scale


def npu_rotary_mul(x, cos, sin, mode="half", rotate=None):
    """Only for the layout BSND with tables of 1S1D, which both modes take."""
    rows, tokens, heads, size = x.shape
    assert cos.shape == sin.shape == (1, tokens, 1, size) and x.dtype == cos.dtype == sin.dtype and rotate is None
    assert rows * heads < 1000 and size < 896 and size % 2 == 0 and max(cos.abs().max(), sin.abs().max()) <= 1
    if mode == "half":
        turned = torch.cat([-x[..., size // 2 :], x[..., : size // 2]], dim=-1)
    else:
        assert mode == "interleave"
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], dim=-1).flatten(-2)
    return (x.float() * cos + turned.float() * sin).to(x.dtype).contiguous()


def npu_swiglu(x, dim=-1):
    assert x.is_contiguous() and x.numel()
    gate, up = x.float().chunk(2, dim)
    return (silu(gate) * up).to(x.dtype)


@cache
def register():
    for maths in (npu_rms_norm, npu_rotary_mul, npu_swiglu):
        name = f"npu::{maths.__name__}"
        torch.library.define(name, SCHEMAS[maths.__name__])
        torch.library.impl(name, "cpu", maths)
        torch.library.register_autograd(name, _backward_of(maths), setup_context=_keep_inputs)


def _keep_inputs(ctx, inputs, output):
    ctx.save_for_backward(*filter(torch.is_tensor, inputs))
    ctx.others = [x for x in inputs if not torch.is_tensor(x)]


def _backward_of(maths):
    @torch.enable_grad()
    def backward(ctx, gradient, *_):
        leaves = [x.detach().requires_grad_() for x in ctx.saved_tensors]
        result = maths(*leaves, *ctx.others)
        found = torch.autograd.grad(result[0] if isinstance(result, tuple) else result, leaves, gradient)
        return *found, *[None] * len(ctx.others)

    return backward
