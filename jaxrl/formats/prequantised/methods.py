"""How each method's files stand for a weight.

The makers' libraries all need torch, which a JAX run does without, and dequantise only whole tensors. So
ml_dtypes decodes the small floats, and the rest is written out here and tested against those libraries.
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl.formats.tensors import Shape, Stored, float_type
from jaxrl.formats.views import computed, looked_up, repeated, reshaped, scaled, transposed, unpacked, view

Settings = Mapping[str, Any]  # a config's quantization_config

BITS = (2, 4, 8)  # the widths that fill a word
AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of eight neighbouring outputs lies


@dataclass(frozen=True)
class Parts:
    """The tensors whose names start with `stem`. Each is removed from `tensors` as it is taken."""

    tensors: dict[str, Stored]
    stem: str

    def take(self, suffix: str, *dtypes: str) -> Stored:
        if not (part := self.optional(suffix)):
            raise ValueError(f"{self.stem}{suffix} is missing")
        if dtypes and part.dtype.name not in dtypes:
            raise ValueError(f"{self.stem}{suffix} is {part.dtype}, not {' or '.join(dtypes)}")
        return part

    def optional(self, suffix: str) -> Stored | None:
        return self.tensors.pop(self.stem + suffix, None)


def fp8(parts: Parts, settings: Settings) -> Stored:
    """8-bit floats with a scale for each block, each output or the tensor. `scale_inv` multiplies too."""
    codes = parts.take("", "float8_e4m3fn", "float8_e5m2")
    scales = _decoded(parts.optional("_scale_inv") or parts.take("_scale"))
    return scaled(_decoded(codes), _spread(scales, codes.shape, settings.get("weight_block_size")))


def mxfp4(parts: Parts, settings: Settings) -> Stored:
    """gpt-oss's experts: 32 4-bit floats share a power of two. transformers holds them with their outputs last."""
    blocks, scales = parts.take("_blocks", "uint8"), parts.take("_scales", "uint8", "float8_e8m0fnu")
    codes = unpacked(reshaped(blocks, (*blocks.shape[:-2], math.prod(blocks.shape[-2:]))), 4)
    values = looked_up(_levels("float4_e2m1fn", 16), codes)
    return transposed(scaled(values, repeated(_decoded(scales), codes.shape, (1, 1, 32))))


def gptq(parts: Parts, settings: Settings) -> Stored:
    """Integers packed along the inputs. Groups of inputs, which `desc_act` scatters, share a scale and a zero point."""
    words, zero_words = parts.take(".qweight", "int32"), parts.take(".qzeros", "int32")
    scales, groups = parts.take(".scales"), (parts.take if settings.get("desc_act") else parts.optional)(".g_idx")
    bits = 32 * zero_words.shape[1] // scales.shape[1]  # GPTQModel's `dynamic` gives a module a width of its own
    if bits not in BITS:
        raise ValueError(f"it has {bits} bits a value")
    codes, zeros = unpacked(transposed(words), bits), transposed(unpacked(zero_words, bits))
    if settings.get("checkpoint_format", settings.get("format")) != "gptq_v2":  # the first format stores one less
        zeros = computed(lambda stored: (stored + 1) & (2**bits - 1), zeros)
    block = (1, settings.get("group_size", -1))
    return scaled(codes, *(_by_group(x, codes.shape, block, groups) for x in (transposed(scales), zeros)))


def awq(parts: Parts, settings: Settings) -> Stored:
    """4-bit integers packed along the outputs, in the order that AWQ's gemm kernel reads them."""
    codes, zeros = (unpacked(parts.take(suffix, "int32"), 4, AWQ_ORDER) for suffix in (".qweight", ".qzeros"))
    block = (codes.shape[0] // zeros.shape[0], 1)
    return transposed(scaled(codes, *(repeated(x, codes.shape, block) for x in (parts.take(".scales"), zeros))))


def compressed_tensors(parts: Parts, settings: Settings) -> Stored:
    """llm-compressor's 8-bit floats or integers, or its integers packed along the inputs."""
    scales, zeros, groups = parts.take("_scale"), parts.optional("_zero_point"), parts.optional("_g_idx")
    if parts.stem + "_packed" in parts.tensors:
        words, (outputs, inputs) = parts.take("_packed", "int32"), map(int, parts.take("_shape").whole())
        bits = {math.ceil(inputs * bits / 32): bits for bits in BITS}[words.shape[1]]
        values = _signed(words, bits, inputs)
        if zeros and zeros.dtype == np.int32:
            zeros = transposed(_signed(transposed(zeros), bits, outputs))
    else:
        values = _decoded(parts.take("", "float8_e4m3fn", "float8_e5m2", "int8"))
    blocks = [(group.get("weights") or {}).get("block_structure") for group in config_groups(settings)]
    block = next(filter(None, blocks), None)
    scales = _by_group(_decoded(scales), values.shape, block, groups)
    return scaled(values, scales, zeros and _by_group(_decoded(zeros), values.shape, block, groups))


def bitsandbytes_4bit(parts: Parts, settings: Settings) -> Stored:
    """NF4 or FP4. Blocks of the flattened weight share a scale, and the scales may be quantised in the same way."""
    state = parts.optional(".quant_state.bitsandbytes__nf4") or parts.take(".quant_state.bitsandbytes__fp4")
    fields, scales = json.loads(state.whole().tobytes()), parts.take(".absmax")
    (outputs, inputs), block = fields["shape"], fields["blocksize"]
    if "nested_offset" in fields:
        within = looked_up(parts.take(".nested_quant_map").whole().reshape(256), scales)
        largest = repeated(parts.take(".nested_absmax"), scales.shape, (fields["nested_blocksize"],))
        scales = computed(lambda scale: scale + np.float32(fields["nested_offset"]), scaled(within, largest))
    run = math.gcd(inputs, block)  # a block may go on in the next row, but a run of this length never does
    scales = reshaped(repeated(scales, (outputs * inputs // run,), (block // run,)), (outputs, inputs // run))
    codes = unpacked(reshaped(parts.take(""), (outputs, inputs // 2), np.uint8), 4, order=(1, 0))
    values = looked_up(parts.take(".quant_map").whole().reshape(16), codes)
    return scaled(values, repeated(scales, (outputs, inputs), (1, run)))


def bitsandbytes_8bit(parts: Parts, settings: Settings) -> Stored:
    """LLM.int8: each output's largest magnitude is 127."""
    codes, layout = parts.take(".weight", "int8"), parts.optional(".weight_format")
    if layout and layout.whole().any():
        raise ValueError("it is in the tiled layout of an early release of bitsandbytes")
    return scaled(codes, _spread(computed(lambda largest: largest / 127, parts.take(".SCB")), codes.shape))


def config_groups(settings: Settings) -> list[Settings]:
    """The schemes of compressed-tensors, each of which is for some of the modules."""
    return list((settings.get("config_groups") or {}).values())


def _levels(dtype: str, count: int) -> NDArray[Any]:
    return np.arange(count, dtype=np.uint8).view(float_type(dtype))


def _decoded(tensor: Stored) -> Stored:
    """Turns 8-bit floats into float32. Unsigned bytes are the exponents of powers of two."""
    name = "float8_e8m0fnu" if tensor.dtype == np.uint8 else tensor.dtype.name
    return looked_up(_levels(name, 256), tensor) if name.startswith("float8") else tensor


def _signed(words: Stored, bits: int, count: int) -> Stored:
    """The first `count` codes of each row of words, which are stored with half their range added."""
    codes = unpacked(words, bits)
    return view((*codes.shape[:-1], count), np.int16, lambda x: codes.read(x).astype(np.int16) - 2 ** (bits - 1))


def _spread(scales: Stored, shape: Shape, block: Sequence[int] | None = None) -> Stored:
    """A scale for each value of a weight. Blocks are of equal size, unless the config's `block` fits the last axes."""
    counts = scales.shape + (1,) * (len(shape) - len(scales.shape))
    stated = (1,) * (len(shape) - len(block or ())) + tuple(block or ())
    lengths = [
        length if math.ceil(size / length) == count else max(size // count, 1)
        for size, count, length in zip(shape, counts, stated, strict=True)
    ]
    padded = view(counts, scales.dtype, lambda index: scales.whole().reshape(counts)[index])
    return repeated(scales if counts == scales.shape else padded, shape, lengths)


def _by_group(scales: Stored, shape: Shape, block: Sequence[int] | None, groups: Stored | None) -> Stored:
    """Like `_spread`, but `groups` may give the group of each input."""
    if not groups:
        return _spread(scales, shape, block)
    numbers = groups.whole()
    if (scales.shape[0], *numbers.shape) != shape or not 0 <= numbers.min() <= numbers.max() < scales.shape[1]:
        raise ValueError(f"its g_idx does not fit scales of shape {scales.shape} and a weight of shape {shape}")
    return view(shape, scales.dtype, lambda index: scales.read(index[:1]).take(groups.read(index[1:]), 1))
