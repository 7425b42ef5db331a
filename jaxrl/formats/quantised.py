"""NF4 and int8 weights. They are quantised here on the host, so every engine and mesh holds the same values.

NF4 with double quantisation is that of QLoRA (Dettmers et al. 2023) and bitsandbytes: 64 neighbouring inputs share a
scale, and 256 scales share a float. int8 has one scale for each output.
"""

import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxrl.formats.tensors import Shape

Arrays = dict[str, NDArray[Any]]

BLOCK, SCALES_PER_GROUP = 64, 256
VALUES_AT_ONCE = 2**17  # they stay in a core's cache

# Quantiles of the normal distribution, from appendix E of the paper.
NF4_LEVELS = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    np.float32,
)
# A scale's 256 levels are 0, 1, and in each sign seven decades, each cut into twice as many parts as the one below.
# So the mth from zero is slope * m + intercept, both by the number of bits in m. A TPU is slow to read a long table.
_DECADES = 10.0 ** np.arange(-6, 1)
SLOPES = np.array([0, *(0.9 * _DECADES / 2 ** np.arange(7)), *[0] * 8], np.float32)
INTERCEPTS = np.array([0, *(SLOPES[1:8] / 2 - 0.8 * _DECADES), *[1] * 8], np.float32)
ZERO = 127

LookUp = Callable[[NDArray[Any], Any], Any]  # (16 levels, codes) -> levels[codes], on an engine's device


class Piece(NamedTuple):
    """One of the arrays that stand for a weight."""

    shape: Shape
    dtype: np.dtype[Any]
    follows: tuple[int | None, ...]  # for each axis, the weight's axis that it runs along

    @property
    def size(self) -> int:
        """Its size in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    def stacked(self, count: int) -> "Piece":
        return Piece((count, *self.shape), self.dtype, (0, *(None if n is None else n + 1 for n in self.follows)))


def pieces_of(kind: str, shape: Shape) -> dict[str, Piece]:
    """The arrays that stand for a weight of that shape.

    NF4 lies with its outputs last, so that unpacking moves nothing along the axis that a device keeps together.
    Experts are quantised one by one, and their pieces stacked.
    """
    if len(shape) == 3:
        return {name: piece.stacked(shape[0]) for name, piece in pieces_of(kind, shape[1:]).items()}
    (outputs, inputs), byte, number = shape, np.dtype("uint8"), np.dtype("float32")
    if kind == "int8":
        return {"scales": Piece((outputs,), number, (0,)), "codes": Piece(shape, np.dtype("int8"), (0, 1))}
    blocks = inputs // BLOCK
    return {
        "groups": Piece((math.ceil(blocks * outputs / SCALES_PER_GROUP) + 1,), number, (None,)),  # and their mean
        "scales": Piece((blocks, outputs), byte, (1, 0)),
        "codes": Piece((blocks, BLOCK // 2, outputs), byte, (1, None, 0)),
    }


def quantise(kind: str, weight: NDArray[Any]) -> Arrays:
    if weight.ndim == 3:
        experts = [quantise(kind, matrix) for matrix in weight]
        return {name: np.stack([pieces[name] for pieces in experts]) for name in experts[0]}
    rows = max(VALUES_AT_ONCE // weight.shape[1], 1)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        parts = pool.map(_int8_rows if kind == "int8" else _nf4_rows, np.split(weight, range(rows, len(weight), rows)))
        codes, scales = map(np.concatenate, zip(*parts, strict=True))
    if kind == "int8":
        return {"scales": scales, "codes": codes}
    mean = np.float32(scales.mean(dtype=np.float64))
    grouped = np.pad(scales.ravel() - mean, (0, -scales.size % SCALES_PER_GROUP)).reshape(-1, SCALES_PER_GROUP)
    within, largest = _within_one(grouped)
    edges = _midpoints(_scale_levels(np, np.arange(256), np.take))
    levels = np.searchsorted(edges, within.ravel()[: scales.size]).astype(np.uint8).reshape(scales.shape)
    return {"groups": np.append(largest, mean), "scales": levels.T, "codes": codes.transpose(1, 2, 0)}


def expand(xp: ModuleType, pieces: Mapping[str, Any], look_up: LookUp, dtype: Any) -> Any:
    """Dequantises the pieces into the weight, [..., outputs, inputs]."""
    codes, scales = pieces["codes"], pieces["scales"]
    if "groups" not in pieces:
        return xp.astype(xp.astype(codes, xp.float32) * scales[..., None], dtype)
    scales = block_scales(xp, _scale_levels(xp, scales, look_up), pieces["groups"])
    values = look_up(NF4_LEVELS, xp.concat([codes >> 4, codes & 15], axis=-2)) * scales[..., None, :]
    return xp.reshape(xp.astype(values, dtype), (*scales.shape[:-2], -1, scales.shape[-1])).mT


def block_scales(xp: ModuleType, levels: Any, groups: Any) -> Any:
    """NF4's scales [..., blocks, outputs], from the levels that their bytes stand for."""
    (*experts, blocks, outputs), largest, mean = levels.shape, groups[..., :-1], groups[..., -1:]
    by_scale = xp.reshape(xp.broadcast_to(largest[..., None], (*largest.shape, SCALES_PER_GROUP)), (*experts, -1))
    return levels * xp.reshape(by_scale[..., : blocks * outputs], (*experts, outputs, blocks)).mT + mean[..., None]


def byte_tables() -> tuple[NDArray[Any], NDArray[Any]]:
    """What each byte of NF4 stands for: as a scale its level [256], and as two codes theirs [2, 256]."""
    byte = np.arange(256)
    return _scale_levels(np, byte, np.take), NF4_LEVELS[np.stack([byte >> 4, byte & 15])]


def some_outputs(pieces: Mapping[str, Any], start: int, stop: int) -> dict[str, Any]:
    """The pieces of those rows of the weight. `start` is a multiple of SCALES_PER_GROUP."""
    if "groups" not in pieces:
        return {name: piece[start:stop] for name, piece in pieces.items()}
    groups = pieces["groups"][start * len(pieces["scales"]) // SCALES_PER_GROUP :]  # any beyond `stop` go unread
    return {"groups": groups} | {name: pieces[name][..., start:stop] for name in ("scales", "codes")}


def _scale_levels(xp: ModuleType, codes: Any, look_up: LookUp) -> Any:
    signed = xp.astype(codes, xp.float32) - ZERO
    bits = xp.astype(xp.log2(2 * xp.abs(signed) + 1.5), xp.int32)
    return look_up(SLOPES, bits) * signed + look_up(INTERCEPTS, bits) * xp.sign(signed)


def _nf4_rows(rows: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    within, scales = _within_one(rows.astype(np.float32).reshape(len(rows), -1, BLOCK))
    codes = np.zeros(within.shape, np.uint8)
    for edge in _midpoints(NF4_LEVELS):  # several times as fast as a binary search
        codes += (within > edge).view(np.uint8)
    return codes[..., : BLOCK // 2] << 4 | codes[..., BLOCK // 2 :], scales


def _int8_rows(rows: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    within, largest = _within_one(rows.astype(np.float32))
    return np.rint(within * 127).astype(np.int8), largest / 127


def _within_one(values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """`values` divided by their largest magnitude along the last axis, and that magnitude."""
    largest = np.abs(values).max(-1)
    return values * (1 / np.maximum(largest, np.finfo(np.float32).tiny))[..., None], largest


def _midpoints(levels: NDArray[Any]) -> NDArray[Any]:
    return (levels[1:] + levels[:-1]) / 2
