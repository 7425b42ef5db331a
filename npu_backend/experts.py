"""A mixture of experts, in place of transformers' own router and routed experts."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from jaxrl.engine.roles import RoleSpecs
from jaxrl.formats.names import is_expert
from jaxrl.formats.quantised import Piece
from jaxrl.models.architecture import Architecture
from jaxrl.models.experts import Experts
from npu_backend.grouped import ALIGNMENT, Groups, has_kernel
from npu_backend.onednn import prepacked

Adapters = Mapping[str, Tensor | None]  # those that act, each with any gate [tokens or rows, 1]


class Router(nn.Module):
    weight: Tensor  # float32

    def __init__(self, sizes: Experts) -> None:
        super().__init__()
        self._sizes = sizes

    def forward(self, x: Tensor) -> tuple[None, Tensor, Tensor]:
        """Returns no logits, since there is no balancing loss, and each token's routing weights and experts."""
        weights, chosen = nn.functional.linear(x.float(), self.weight).softmax(-1).topk(self._sizes.active)
        return None, weights / weights.sum(-1, keepdim=True) if self._sizes.normalises else weights, chosen


class ExpertLinear(nn.Module):
    """One projection of all the routed experts, with its adapters. Those are laid out as PEFT's are."""

    weight: Tensor
    pieces: dict[str, Piece] | None = None  # where the weight is quantised

    def __init__(self) -> None:
        super().__init__()
        self.lora_A: Any = nn.ModuleDict()
        self.lora_B: Any = nn.ModuleDict()
        self.scaling: dict[str, float] = {}
        self._copies: list[Callable[[Tensor], Tensor]] = []
        self._merged: list[str] = []

    def add_adapter(self, name: str, scale: float) -> None:
        self.lora_A[name], self.lora_B[name], self.scaling[name] = nn.Module(), nn.Module(), scale

    def forward(self, x: Tensor, groups: Groups, adapters: Adapters) -> Tensor:
        if self._copies:
            y = groups.each(x, lambda expert, rows: self._copies[expert](rows))
        else:
            y = groups.linear(x, self.weight, self.pieces)
        for name, gate in adapters.items():
            if name in self.scaling and name not in self._merged:
                low_rank = groups.linear(x, self.lora_A[name].weight) * self.scaling[name]
                y = y + groups.linear(low_rank if gate is None else low_rank * gate, self.lora_B[name].weight)
        return y

    @contextmanager
    def copied(self, merged: list[str]) -> Iterator[None]:
        """On a CPU, decodes from a copy of each expert that has the `merged` adapters added in."""
        try:
            if self.weight.device.type == "cpu":
                self._merged = [name for name in merged if name in self.scaling]
                self._copies = [prepacked(self._with_merged(expert)) for expert in range(len(self.weight))]
            yield
        finally:
            self._copies, self._merged = [], []

    def _with_merged(self, expert: int) -> Tensor:
        weight = self.weight[expert]
        for name in self._merged:
            a, b = self.lora_A[name].weight[expert], self.lora_B[name].weight[expert]
            weight = torch.addmm(weight, b, a, alpha=self.scaling[name])
        return weight


class RoutedExperts(nn.Module):
    # Its component sets this. It tells the adapters that are active, and while decoding those that have a gate.
    usage: Callable[[], tuple[list[str], Mapping[str, Tensor] | None]]

    def __init__(self, count: int, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = ExpertLinear(), ExpertLinear()
        self._count, self._activation = count, activation

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        active, gates = self.usage()
        groups, adapters = Groups(chosen, self._count, is_decoding=gates is not None), dict[str, Tensor | None]()
        for name in active:
            adapters[name] = groups.rows(gates[name][:, None]) if gates and name in gates else None
        inner = self.glu(self.gate_up_proj(groups.rows(x[:, None]), groups, adapters))
        # Weighted before the last matmul, so that the backward pass has no need of that one's result.
        inner = (inner * groups.rows(weights[..., None])).to(x.dtype)
        return groups.summed(self.down_proj(inner, groups, adapters))

    def glu(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, dim=-1)
        return self._activation(gate) * up


def describe_slow_experts(specs: RoleSpecs, device: torch.device) -> str:
    """A line for the start of a run whose accelerator has no grouped kernel for its experts, or else nothing."""
    networks = [spec.network for spec in specs.roles.values() if spec.network.arch.experts]
    sizes = {size for x in networks for name, shape in x.shapes.items() if is_expert(name) for size in shape[1:]}
    if not sizes or device.type == "cpu" or has_kernel(device, getattr(torch, specs.dtype.name), *sizes):
        return ""
    needs = f"bfloat16, a Hopper or Blackwell GPU, and sizes and a LoRA rank that {ALIGNMENT} divides"
    return f"\nwarning: experts run one after another, which is slower. torch's grouped kernel needs {needs}."


def replace_experts(layer: Any, arch: Architecture) -> None:
    assert arch.experts
    layer.mlp.gate = Router(arch.experts)
    layer.mlp.experts = RoutedExperts(arch.experts.count, layer.mlp.experts.act_fn)
