"""Adds an adapter into its base as PEFT computes it. Nothing is read until a merged tensor is."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl.errors import InputError
from jaxrl.formats.experts import EXPERT, FUSED, fused_experts, lies_transposed, separate_experts
from jaxrl.formats.names import EMBEDDING, HEAD, is_lora, is_score, module_of
from jaxrl.formats.peft import EMBEDDING_LORA, MAGNITUDE, MATRIX_LORA, Lora
from jaxrl.formats.tensors import Index, Stored, require_shapes, shapes_of
from jaxrl.formats.views import transposed

FLOAT32 = np.dtype("float32")


def merge(
    owner: object, weights: Mapping[str, Stored], adapter: Mapping[str, Stored], lora: Lora, flipped: Collection[str]
) -> dict[str, Stored]:
    """`weights` with the adapter's whole tensors in place of theirs, and then its LoRA or DoRA added in float32.

    The modules in `flipped` are stored [inputs, outputs].
    """
    # In transformers' own models, the experts' tensors have no `.weight`.
    bare = {f"{name}.weight": name for name in (*weights, *adapter) if FUSED.fullmatch(f"{name}.weight")}
    merged, adapter = (_renamed(tensors, {y: x for x, y in bare.items()}) for tensors in (weights, adapter))
    shapes, is_separate = shapes_of(merged), any(map(EXPERT.match, adapter))
    if is_separate:
        merged = separate_experts(merged)

    whole = {name: tensor for name, tensor in adapter.items() if not is_lora(name)}
    # The vocabulary may have been resized, and a classifier's head is new.
    expected = {name: merged[name].shape for name in whole if name in merged}
    expected |= {name: whole[name].shape[:1] + expected[name][1:] for name in expected.keys() & {EMBEDDING, HEAD}}
    require_shapes(owner, shapes_of(whole), expected | {name: x.shape for name, x in whole.items() if is_score(name)})
    merged |= whole

    modules: dict[str, dict[str, Stored]] = {}
    for name in filter(is_lora, adapter):
        modules.setdefault(module_of(name), {})[name] = adapter[name]
    for path, tensors in modules.items():
        if (name := f"{path}.weight") not in merged or len(merged[name].shape) not in (2, 3):
            raise InputError(f"{owner} holds the tensor {min(tensors)}, which has no place in the model.")
        is_flipped = path in flipped or f"{path}.{EMBEDDING_LORA[0]}" in tensors or lies_transposed(name, shapes)
        turned = transposed if is_flipped else lambda tensor: tensor
        merged[name] = turned(_adapted(owner, path, turned(merged[name]), tensors, lora))
    merged = fused_experts(merged, shapes) if is_separate else merged
    return _renamed(merged, {name: bare[name] for name in bare if name not in weights})


def _adapted(owner: object, path: str, weight: Stored, tensors: Mapping[str, Stored], lora: Lora) -> Stored:
    """One module's weight of [outputs, inputs], after any axis of experts, with its part of the adapter."""
    endings = EMBEDDING_LORA if f"{path}.{EMBEDDING_LORA[0]}" in tensors else MATRIX_LORA
    a, b, magnitude = (f"{path}.{ending}" for ending in (*endings, MAGNITUDE))
    *experts, outputs, inputs = weight.shape
    rank = tensors[b].shape[-1] if b in tensors else lora.rank
    expected = {a: (*experts, rank, inputs), b: (*experts, outputs, rank)}
    is_dora = lora.config and lora.config.use_dora
    require_shapes(owner, shapes_of(tensors), expected | ({magnitude: (outputs,)} if is_dora else {}))
    read = partial(_read_adapted, weight, tensors[a], tensors[b], lora.scale(path), tensors.get(magnitude))
    return replace(weight, dtype=FLOAT32, read=read)


def _read_adapted(
    weight: Stored, a: Stored, b: Stored, scale: float, magnitude: Stored | None, index: Index
) -> NDArray[Any]:
    # Matrices are multiplied whole, so that no way of slicing a weight changes how it is rounded.
    experts, within = (index[:1], (slice(None), *index[1:])) if len(weight.shape) == 3 else ((), index)
    change = scale * b.read(experts).astype(FLOAT32) @ a.read(experts).astype(FLOAT32)
    if magnitude is None:
        return weight.read(index).astype(FLOAT32) + change[within]
    direction = weight.whole().astype(FLOAT32) + change
    return (direction * (magnitude.whole().astype(FLOAT32) / np.linalg.norm(direction, axis=1))[:, None])[index]


def _renamed(tensors: Mapping[str, Stored], names: Mapping[str, str]) -> dict[str, Stored]:
    return {names.get(name, name): tensor for name, tensor in tensors.items()}
