"""A grouped matmul: each row is multiplied by the matrix of its own expert."""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from jaxrl.formats.quantised import Piece
from npu_backend.devices import to_host
from npu_backend.onednn import linear
from npu_backend.quantised import expert_reader

Read = Callable[[Any], Tensor]  # from an index of experts to their matrices, [..., outputs, inputs]
KERNEL_GENERATIONS = (9, 10)  # of NVIDIA's GPUs. On others, torch's grouped matmul is a loop that waits for the host
ALIGNMENT = 8  # values, for that kernel


class Groups:
    """The tokens' choices as rows that are sorted by expert."""

    def __init__(self, chosen: Tensor, experts: int, is_decoding: bool) -> None:
        """`chosen` is [tokens, active]. While decoding, an accelerator never waits for its host."""
        self._tokens, self._active = chosen.shape
        self._may_wait = chosen.device.type == "cpu" or not is_decoding
        ids, self._order = chosen.flatten().float().sort(stable=True)  # an NPU is slow to sort integers
        self._ids = ids.long()
        self._ends = (self._ids <= torch.arange(experts, device=ids.device)[:, None]).sum(1, dtype=torch.int32)

    def rows(self, by_choice: Tensor) -> Tensor:
        """The rows of an array [tokens, active or 1, features]."""
        return by_choice.expand(-1, self._active, -1).flatten(0, 1).index_select(0, self._order)

    def summed(self, rows: Tensor) -> Tensor:
        """The sum of each token's rows. It uses no atomic additions, whose order would vary on a GPU."""
        return torch.empty_like(rows).index_copy_(0, self._order, rows).unflatten(0, (-1, self._active)).sum(1)

    @cached_property
    def spans(self) -> list[tuple[int, slice]]:
        """Each expert that has any rows, and those."""
        bounds = enumerate(pairwise([0, *to_host(self._ends).tolist()]))
        return [(expert, slice(start, stop)) for expert, (start, stop) in bounds if start < stop]

    def linear(self, x: Tensor, weight: Tensor, pieces: dict[str, Piece] | None = None) -> Tensor:
        """Multiplies by `weight` [experts, outputs, inputs], which with `pieces` is quantised and packed."""
        return _Linear.apply(x, weight, pieces, self)

    def each(self, x: Tensor, apply: Callable[[int, Tensor], Tensor]) -> Tensor:
        """`apply(expert, its rows)` for one expert after another."""
        return torch.cat([apply(expert, x[rows]) for expert, rows in self.spans])

    def multiply(self, x: Tensor, read: Read, outputs: int, is_quantised: bool) -> Tensor:
        is_few = len(x) < len(self._ends)
        if has_kernel(x.device, x.dtype, x.shape[1], outputs) and not (is_few and is_quantised):
            return torch.nn.functional.grouped_mm(x, read(slice(None)).mT, offs=self._ends)
        if self._may_wait:
            return self.each(x, lambda expert, rows: linear(rows, read(expert)))
        if is_few:
            return (x[:, None] @ read(self._ids).mT)[:, 0]
        return self._multiply_padded(x, read)

    def weight_gradient(self, x: Tensor, dy: Tensor) -> Tensor:
        """The gradient of every expert's matrix, with zeros for those that got no token."""
        if has_kernel(x.device, x.dtype, x.shape[1], dy.shape[1]):
            return torch.nn.functional.grouped_mm(dy.T, x, offs=self._ends)
        gradient = x.new_zeros(len(self._ends), dy.shape[1], x.shape[1])
        for expert, rows in self.spans:
            gradient[expert] = dy[rows].T @ x[rows]
        return gradient

    def _multiply_padded(self, x: Tensor, read: Read) -> Tensor:
        """Gives every expert a row for each token. With more rows than experts, most weights are read in any case."""
        tokens = self.rows(torch.arange(self._tokens, device=x.device)[:, None, None])[:, 0]
        experts, places = len(self._ends), self._ids * self._tokens + tokens
        padded = x.new_zeros(experts * self._tokens, x.shape[1]).index_copy_(0, places, x).unflatten(0, (experts, -1))
        return (padded @ read(slice(None)).mT).flatten(0, 1).index_select(0, places)


def has_kernel(device: torch.device, dtype: torch.dtype, *sizes: int) -> bool:
    """Whether torch has a grouped kernel for matrices of those sizes."""
    if device.type != "cuda" or torch.version.hip or dtype != torch.bfloat16 or any(n % ALIGNMENT for n in sizes):
        return False
    return torch.cuda.get_device_capability(device)[0] in KERNEL_GENERATIONS


class _Linear(torch.autograd.Function):
    """Autograd would keep dequantised weights, and make a gradient of all the experts for each one."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, pieces: dict[str, Piece] | None, groups: Groups) -> Tensor:
        context.pieces, context.groups, context.inputs = pieces, groups, x.shape[1]
        context.save_for_backward(x if weight.requires_grad else None, weight)
        outputs = pieces["scales"].shape[-1] if pieces else weight.shape[1]
        return groups.multiply(x, _reader(weight, pieces), outputs, bool(pieces))

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        (x, weight), groups, dy = context.saved_tensors, context.groups, dy.contiguous()
        read, dx = _reader(weight, context.pieces), None
        if context.needs_input_grad[0]:
            dx = groups.multiply(dy, lambda index: read(index).mT, context.inputs, bool(context.pieces))
        return dx, groups.weight_gradient(x, dy) if context.needs_input_grad[1] else None, None, None


def _reader(weight: Tensor, pieces: dict[str, Piece] | None) -> Read:
    return expert_reader(weight, pieces) if pieces else weight.detach().__getitem__
