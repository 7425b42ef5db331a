"""A linear layer with a quantised weight, in plain ops that an NPU has. Autograd keeps the weight packed."""

from collections.abc import Callable, Iterator
from functools import cache, reduce
from typing import Any

import array_api_compat.torch as xp
import numpy as np
import torch
from torch import Tensor, nn

from jaxrl.formats.quantised import SCALES_PER_GROUP, Arrays, Piece, block_scales, byte_tables, some_outputs
from npu_backend.devices import to_device

EXPERTS_AT_ONCE = 16  # dequantising takes several times the memory of its result


def packed_weight(layer: Any, pieces: dict[str, Piece], dtype: torch.dtype) -> Tensor:
    """Makes a linear layer or experts read their weight as the pieces' bytes end to end, and returns an empty one.

    It has the type of its neighbours, so FSDP2 shards and gathers it like any of them.
    """
    layer.pieces = pieces
    if isinstance(layer, nn.Linear):
        layer.forward = lambda x: _Linear.apply(x, layer.weight, layer.bias, pieces)  # type: ignore
    return torch.empty(sum(piece.size for piece in pieces.values()) // dtype.itemsize, dtype=dtype, device="meta")


def pack(arrays: Arrays, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(np.concatenate([array.ravel().view(np.uint8) for array in arrays.values()])).view(dtype)


def expert_reader(packed: Tensor, pieces: dict[str, Piece]) -> Callable[[Any], Tensor]:
    """The function from an index of experts to their dequantised matrices."""
    arrays = _unpacked(packed, pieces)

    def read(index: Any) -> Tensor:
        if isinstance(index, int):
            return _expand({name: x[index] for name, x in arrays.items()}, packed.dtype)
        parts = zip(*(x[index].split(EXPERTS_AT_ONCE) for x in arrays.values()), strict=True)
        return torch.cat([_expand(dict(zip(arrays, part, strict=True)), packed.dtype) for part in parts])

    return read


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, packed: Tensor, bias: Tensor | None, pieces: dict[str, Piece]) -> Tensor:
        context.pieces = pieces
        context.save_for_backward(packed)
        linear, parts = nn.functional.linear, _expanded(packed, pieces)
        ys = [linear(x, weight, None if bias is None else bias[rows]) for rows, weight in parts]
        return torch.cat(ys, dim=-1) if len(ys) > 1 else ys[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        parts = _expanded(context.saved_tensors[0], context.pieces)
        return reduce(Tensor.add_, (gradient[..., rows] @ weight for rows, weight in parts)), None, None, None


def _unpacked(packed: Tensor, pieces: dict[str, Piece]) -> dict[str, Tensor]:
    parts = packed.detach().view(torch.uint8).split([piece.size for piece in pieces.values()])
    arrays = {}
    for (name, piece), part in zip(pieces.items(), parts, strict=True):
        aligned = part.clone() if piece.dtype.itemsize > 1 else part
        arrays[name] = aligned.view(getattr(torch, piece.dtype.name)).view(piece.shape)
    return arrays


def _expanded(packed: Tensor, pieces: dict[str, Piece]) -> Iterator[tuple[slice, Tensor]]:
    """Yields the dequantised weight, on a CPU a few rows at a time: whole ones leave holes that grow the heap."""
    arrays, outputs = _unpacked(packed, pieces), pieces["scales"].shape[-1]
    at_once = SCALES_PER_GROUP if packed.device.type == "cpu" else outputs
    for start in range(0, outputs, at_once):
        yield slice(start, start + at_once), _expand(some_outputs(arrays, start, start + at_once), packed.dtype)


def _expand(arrays: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
    """The weight, [..., outputs, inputs]. It looks NF4's bytes up: Ascend shifts and masks them on a few Arm cores."""
    codes, scales = arrays["codes"], arrays["scales"]
    if "groups" not in arrays:
        return (codes.float() * scales[..., None]).to(dtype)
    of_scales, of_codes = _tables(codes.device)
    scales = block_scales(xp, _look_up(of_scales, scales), arrays["groups"])
    levels = _look_up(of_codes, codes).movedim(0, -3)  # [..., blocks, 2, half a block, outputs]
    weight = torch.mul(levels, scales[..., None, None, :], out=levels.new_empty(levels.shape, dtype=dtype))
    return weight.flatten(-4, -2).mT


def _look_up(table: Tensor, codes: Tensor) -> Tensor:
    return table.index_select(-1, codes.flatten().int()).unflatten(-1, codes.shape)


@cache
def _tables(device: torch.device) -> list[Tensor]:
    return [to_device(table, device) for table in byte_tables()]
