"""A policy as files that transformers or PEFT loads. `final/` and the converter both write them here."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from converters.architecture import HEAD, SCORE, Lora, is_lora, is_score
from converters.errors import InputError
from converters.huggingface import copy_tokenizer, write_model
from converters.peft import Adapter, write_adapter
from converters.tensors import SHARD_BYTES, Index, Stored, require_shapes, shapes_of
from jaxrl.hub import ModelFiles


@dataclass(frozen=True)
class Policy:
    tensors: Mapping[str, Stored]  # a whole model's, or with `lora` an adapter's
    lora: Lora | None = None

    def require_adapts(self, owner: object, base: ModelFiles) -> None:
        shapes = base.architecture.tensor_shapes(("score",), self.lora)
        kept = (is_lora, is_score) if SCORE in self.tensors else (is_lora,)
        expected = {name: shape for name, shape in shapes.items() if any(keeps(name) for keeps in kept)}
        require_shapes(owner, shapes_of(self.tensors), expected)

    def merged(self, base: ModelFiles) -> "Policy":
        """In float32, since a narrower type would round much of the adapter away."""
        assert self.lora
        base.require_fit()
        tensors = dict(Policy(base.weights).as_type(np.dtype("float32")).tensors)
        for name, a in self.tensors.items():
            if name.endswith(".lora_A.weight"):
                target, b = name.replace(".lora_A", ""), self.tensors[name.replace(".lora_A", ".lora_B")]
                read = partial(_read_merged, tensors[target], a, b, self.lora.alpha / self.lora.rank)
                tensors[target] = replace(tensors[target], read=read)
        return Policy(tensors).with_score(self.tensors[SCORE]) if SCORE in self.tensors else Policy(tensors)

    def with_score(self, head: Stored) -> "Policy":
        """As a sequence classifier."""
        return Policy({name: x for name, x in self.tensors.items() if name != HEAD} | {SCORE: head}, self.lora)

    def as_type(self, dtype: np.dtype[Any]) -> "Policy":
        cast = {name: Stored(x.shape, dtype, partial(_read_as, dtype, name, x)) for name, x in self.tensors.items()}
        return Policy(cast, self.lora)

    def write(self, folder: Path, base: ModelFiles, shard_bytes: int = SHARD_BYTES) -> None:
        """The configs and the tokenizer are those of `base`."""
        if self.lora and base.own_weights:
            self.merged(base).write(folder, base, shard_bytes)  # PEFT could not load a checkpoint as its base
            return
        if not self.lora:
            write_model(folder, self.tensors, base.folder, shard_bytes)
            return
        tensors = {name: tensor.whole() for name, tensor in self.tensors.items()}
        write_adapter(folder, Adapter(self.lora.rank, self.lora.alpha, tensors), base.name, base.revision)
        copy_tokenizer(base.folder, folder)


def _read_as(dtype: np.dtype[Any], name: str, tensor: Stored, index: Index) -> NDArray[Any]:
    try:
        with np.errstate(over="raise"):
            return tensor.read(index).astype(dtype, copy=False)
    except FloatingPointError:
        raise InputError(f"{name} holds values too large for {dtype}. Choose bfloat16 or float32.") from None


def _read_merged(weight: Stored, a: Stored, b: Stored, scale: float, index: Index) -> NDArray[Any]:
    return weight.read(index) + (scale * b.whole().astype(np.float32) @ a.whole().astype(np.float32))[index]
