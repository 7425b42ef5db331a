"""A mixture of experts, in place of transformers' own."""

from typing import Any

import torch
from torch import Tensor, nn

from jaxrl.models.architecture import Architecture


class RoutedExperts(nn.Module):
    def __init__(self, theirs: Any) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj, self.activation = nn.Module(), nn.Module(), theirs.act_fn

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        gate_up: Any = self.gate_up_proj.weight
        shares = x.new_zeros(len(x), len(gate_up)).scatter(1, chosen, weights)
        gate, up = torch.einsum("td,efd->tef", x, gate_up).chunk(2, -1)
        return torch.einsum("tef,edf->td", self.activation(gate) * up * shares[..., None], self.down_proj.weight)


def replace_experts(layer: Any, arch: Architecture) -> None:
    layer.mlp.experts = RoutedExperts(layer.mlp.experts)
