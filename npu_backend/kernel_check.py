"""Which fused kernels a device runs, for `jaxrl doctor`."""

import re
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

from jaxrl.engine.footprint import attention_block
from jaxrl.engine.torch_devices import find_kind, select
from jaxrl.models.architecture import Architecture
from npu_backend import fused

FUSED_ATTENTION = re.compile(r"(flash|efficient|cudnn|fusion|fused)\w*attention")


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})


def try_kernels(arch: Architecture, dtype: np.dtype[Any], kind: str) -> dict[str, str]:
    """The kernels that a run would try on such a device, each with its problem, which is "" if it has none."""
    device, number_type = select(find_kind(kind), 0), getattr(torch, dtype.name)
    block = attention_block(device.type)
    q, grouped = (
        torch.ones(1, heads, block, arch.head_dim, dtype=number_type, device=device, requires_grad=True)
        for heads in (arch.heads, arch.kv_heads)
    )
    # As attention.py calls it.
    k = q if q.is_cuda and number_type == torch.float32 else grouped
    forms: dict[str, Any] = {
        "causal": {"key": k, "value": k, "is_causal": True, "enable_gqa": k is not q},
        "masked": {"key": q, "value": q, "attn_mask": torch.ones(1, 1, block, block, dtype=torch.bool, device=device)},
    }
    found = {}
    for form, arguments in forms.items():
        with _Recorder() as recorder:
            scaled_dot_product_attention(q, **arguments)
        names = " and ".join(sorted(filter(FUSED_ATTENTION.search, recorder.names)))
        found[f"{form} attention by {names or 'plain ops, since SDPA chose no fused kernel'}"] = ""
    return found | (fused.self_test(device, number_type) if device.type == "npu" else {})
