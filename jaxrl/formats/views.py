"""Operations on stored tensors that compute nothing until a slice is read, and then only that slice."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from jaxrl.formats.tensors import Index, Shape, Stored

VALUES_AT_ONCE = 2**20


def view(shape: Shape, dtype: DTypeLike, read: Callable[[Index], NDArray[Any]]) -> Stored:
    """A tensor whose `read` is always given a start and a stop on every axis."""

    def read_bounded(index: Index) -> NDArray[Any]:
        index += (slice(None),) * (len(shape) - len(index))
        return read(tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, shape, strict=True)))

    return Stored(shape, np.dtype(dtype), read_bounded)


def computed(function: Callable[..., NDArray[Any]], *tensors: Stored) -> Stored:
    """A float32 function of each value of some tensors of one shape."""
    if len(shapes := {tensor.shape for tensor in tensors}) > 1:
        raise ValueError(f"its parts unpack to the shapes {' and '.join(map(str, sorted(shapes)))}")
    return view(tensors[0].shape, np.float32, lambda index: function(*(tensor.read(index) for tensor in tensors)))


def scaled(values: Stored, scales: Stored, zeros: Stored | None = None) -> Stored:
    """`values`, less any `zeros`, times `scales`."""
    if zeros:
        values = computed(lambda value, zero: np.subtract(value, zero, dtype=np.float32), values, zeros)
    return computed(lambda value, scale: np.multiply(value, scale, dtype=np.float32), values, scales)


def looked_up(levels: NDArray[Any], codes: Stored) -> Stored:
    """The level of each code, which is one byte of any type."""
    return computed(levels.astype(np.float32).take, as_bytes(codes))


def as_bytes(tensor: Stored) -> Stored:
    return Stored(tensor.shape, np.dtype(np.uint8), lambda index: tensor.read(index).view(np.uint8))


def transposed(tensor: Stored) -> Stored:
    """The tensor with its last two axes swapped."""
    *others, rows, columns = tensor.shape
    return view((*others, columns, rows), tensor.dtype, lambda x: tensor.read((*x[:-2], x[-1], x[-2])).mT)


def reshaped(tensor: Stored, shape: Shape, dtype: DTypeLike | None = None) -> Stored:
    """The same bytes in another shape, each of whose rows holds a whole number of the tensor's rows."""
    dtype = np.dtype(dtype or tensor.dtype)
    step, rest = divmod(tensor.shape[0], shape[0])
    if rest or tensor.size * tensor.dtype.itemsize != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"a part of shape {tensor.shape} does not fill {shape}")

    def read(index: Index) -> NDArray[Any]:
        rows = tensor.read((slice(index[0].start * step, index[0].stop * step),))
        return rows.reshape(-1).view(dtype).reshape(-1, *shape[1:])[:, *index[1:]]

    return view(shape, dtype, read)


def repeated(tensor: Stored, shape: Shape, block: Sequence[int]) -> Stored:
    """A tensor of `shape` in which each value of `tensor` fills a block. The last block on an axis may be short."""
    if tensor.shape != tuple(math.ceil(size / length) for size, length in zip(shape, block, strict=True)):
        raise ValueError(f"{tensor.shape} blocks of {tuple(block)} do not cover {shape}")

    def read(index: Index) -> NDArray[Any]:
        covering = tuple(_covering(part, length) for part, length in zip(index, block, strict=True))
        values = tensor.read(covering)
        for axis, (part, blocks, length) in reversed(list(enumerate(zip(index, covering, block, strict=True)))):
            edges = np.clip(np.arange(blocks.start, blocks.stop + 1) * length, part.start, part.stop)
            values = values.repeat(np.diff(edges), axis)
        return values

    return view(shape, tensor.dtype, read)


def unpacked(words: Stored, bits: int, order: Sequence[int] | None = None) -> Stored:
    """The codes of `bits` bits in each word, along the last axis. `order` gives their places, from the lowest bits."""
    order = order or range(8 * words.dtype.itemsize // bits)

    def read(index: Index) -> NDArray[Any]:
        covering = _covering(index[-1], len(order))
        packed, start = words.read((*index[:-1], covering)), covering.start * len(order)
        codes = np.stack([(packed >> bits * place).astype(np.uint8) for place in order], -1) & (2**bits - 1)
        return codes.reshape(*packed.shape[:-1], -1)[..., index[-1].start - start : index[-1].stop - start]

    return view((*words.shape[:-1], words.shape[-1] * len(order)), np.uint8, read)


def in_chunks(tensor: Stored, dtype: np.dtype[Any]) -> Stored:
    """The tensor in `dtype`. Threads compute it a few rows at a time, so that the intermediate arrays stay small."""

    def read(index: Index) -> NDArray[Any]:
        values, first = np.empty([part.stop - part.start for part in index], dtype), index[0].start
        rows = max(VALUES_AT_ONCE // max(math.prod(values.shape[1:]), 1), 1)

        def fill(start: int) -> None:
            chunk = values[start : start + rows]
            chunk[:] = tensor.read((slice(first + start, first + start + len(chunk)), *index[1:]))

        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
            list(pool.map(fill, range(0, len(values) if values.size else 0, rows)))
        return values

    return view(tensor.shape, dtype, read)


def _covering(part: slice, length: int) -> slice:
    """The blocks of that length which `part` touches."""
    return slice(part.start // length, math.ceil(part.stop / length))
