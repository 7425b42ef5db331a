"""Between the ways in which files store experts, and one tensor of [experts, outputs, inputs] for each projection."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl.formats.tensors import Index, Shape, Stored

PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
FUSED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)\.weight")


def fused_experts(tensors: Mapping[str, Stored], expected: Mapping[str, Shape]) -> dict[str, Stored]:
    """The tensors, with the experts of each layer under the name and in the shape that is `expected`."""
    fused = dict(tensors)
    for found in filter(None, map(FUSED.fullmatch, expected)):
        name, shape = found[0], expected[found[0]]
        names = [[f"{found[1]}.{n}.{part}.weight" for part in PARTS[found[2]]] for n in range(shape[0])]
        if whole := fused.pop(name.removesuffix(".weight"), None):
            fused[name] = whole if whole.shape == shape else _transposed(whole)
        elif all(part in fused for parts in names for part in parts):
            fused[name] = _joined([[fused.pop(part) for part in parts] for parts in names])
    return fused


def _transposed(tensor: Stored) -> Stored:
    def read(index: Index) -> NDArray[Any]:
        return tensor.read(index[:1]).mT[:, *index[1:]]

    return Stored((tensor.shape[0], *tensor.shape[:0:-1]), tensor.dtype, read)


def _joined(experts: Sequence[Sequence[Stored]]) -> Stored:
    def read(index: Index) -> NDArray[Any]:
        chosen = experts[index[0]] if index else experts
        return np.stack([np.concatenate([part.whole() for part in parts])[index[1:]] for parts in chosen])

    first = experts[0][0]
    return Stored((len(experts), len(experts[0]) * first.shape[0], first.shape[1]), first.dtype, read)
