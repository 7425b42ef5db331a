"""A linear layer with a quantised weight, in plain ops that an NPU has. Autograd keeps the weight packed."""

from collections.abc import Callable, Iterator
from functools import cache, partial, reduce
from typing import Any

import array_api_compat.torch as xp
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from jaxrl.formats.quantised import SCALES_PER_GROUP, Arrays, Piece, expand, some_outputs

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
    arrays, look_up = _unpacked(packed, pieces), partial(_look_up, packed.device)

    def read(index: Any) -> Tensor:
        if isinstance(index, int):
            return expand(xp, {name: x[index] for name, x in arrays.items()}, look_up, packed.dtype)
        parts = zip(*(x[index].split(EXPERTS_AT_ONCE) for x in arrays.values()), strict=True)
        return torch.cat([expand(xp, dict(zip(arrays, part, strict=True)), look_up, packed.dtype) for part in parts])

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
        some = some_outputs(arrays, start, start + at_once)
        yield slice(start, start + at_once), expand(xp, some, partial(_look_up, packed.device), packed.dtype)


def _look_up(device: torch.device, levels: NDArray[Any], codes: Tensor) -> Tensor:
    return _on_device(levels.tobytes(), device).index_select(0, codes.flatten().int()).view(codes.shape)


@cache
def _on_device(levels: bytes, device: torch.device) -> Tensor:
    return torch.frombuffer(bytearray(levels), dtype=torch.float32).to(device)
