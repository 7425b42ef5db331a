"""safetensors files, read a slice at a time and written a shard at a time."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from converters.errors import InputError
from converters.files import read_json_object, write_json

Shape = tuple[int, ...]

MODEL_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SHARD_BYTES = 5 * 10**9
FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class TensorReader:
    """The tensors of a set of files. Only their headers are read until a tensor is asked for."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.shapes: dict[str, Shape] = {}
        self._files: dict[str, Path] = {}
        for path in files:
            try:
                with safe_open(path, "numpy") as file:
                    for name in file.offset_keys():
                        tensor = file.get_slice(name)
                        if tensor.get_dtype() not in FLOAT_TYPES:
                            raise InputError(f"{path}: {name} is {tensor.get_dtype()}. Use unquantised weights.")
                        self.shapes[name], self._files[name] = tuple(tensor.get_shape()), path
            except (OSError, SafetensorError) as error:
                raise InputError(f"{path} is missing or damaged ({error}). Download or copy it again.") from error

    def read(self, name: str, index: tuple[slice, ...] = (slice(None),)) -> NDArray[Any]:
        # Opened for each read, so that the pages of a large file do not stay mapped.
        with safe_open(self._files[name], "numpy") as file:
            return file.get_slice(name)[index]

    def fingerprint(self) -> str:
        """Tells one model from another in seconds at any size, by the first rows of every tensor."""
        digest = hashlib.sha256()
        for name, shape in sorted(self.shapes.items()):
            digest.update(f"{name}{shape}".encode())
            if shape:
                digest.update(self.read(name, (slice(0, min(shape[0], 8)),)).astype(np.float32).tobytes())
        return digest.hexdigest()


def require_shapes(owner: object, found: Mapping[str, Shape], expected: Mapping[str, Shape]) -> None:
    """Refuses a missing, misshapen or extra tensor."""
    for name, shape in expected.items():
        if name not in found:
            raise InputError(f"{owner} lacks the tensor {name}, which the model calls for.")
        if found[name] != shape:
            raise InputError(f"{owner}: {name} has shape {found[name]}, where the model calls for {shape}.")
    if extra := found.keys() - expected.keys():
        raise InputError(f"{owner} holds the tensor {min(extra)}, which has no place in the model.")


def model_file_names(folder: Path) -> list[str]:
    """The files that hold a Hugging Face model's weights."""
    if not (folder / INDEX_FILE).exists():
        return [MODEL_FILE]
    return sorted(set(read_json_object(folder / INDEX_FILE).get("weight_map", {}).values())) or [MODEL_FILE]


def write_tensors(path: Path, tensors: Mapping[str, NDArray[Any]]) -> None:
    # safetensors writes an array's buffer as it lies, whatever its strides.
    save_file({name: np.asarray(array, order="C") for name, array in tensors.items()}, path, {"format": "pt"})


def write_model_tensors(
    folder: Path, tensors: Iterable[tuple[str, NDArray[Any]]], shard_bytes: int = SHARD_BYTES
) -> None:
    """Writes weights in transformers' layout, holding one shard in memory."""
    shard_names: list[list[str]] = []
    shard: dict[str, NDArray[Any]] = {}
    total_bytes = 0

    def close_shard() -> None:
        write_tensors(folder / f"shard-{len(shard_names)}", shard)
        shard_names.append(list(shard))
        shard.clear()

    for name, array in tensors:
        if shard and sum(held.nbytes for held in shard.values()) + array.nbytes > shard_bytes:
            close_shard()
        shard[name] = array
        total_bytes += array.nbytes
    close_shard()

    count = len(shard_names)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shard_names):
        file_name = MODEL_FILE if count == 1 else f"model-{number + 1:05}-of-{count:05}.safetensors"
        (folder / f"shard-{number}").rename(folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    if count > 1:
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": total_bytes}, "weight_map": weight_map})
