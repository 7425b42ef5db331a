"""Weight files. safetensors and torch's pickles are read a slice at a time, and safetensors written by shards."""

import hashlib
import math
import pickle
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxrl.errors import InputError, as_input_error
from jaxrl.formats.files import read_json_if_present

Shape = tuple[int, ...]
Index = tuple[slice, ...]  # over the first axes

MODEL_FILE = "model.safetensors"
PICKLED_MODEL_FILE = "pytorch_model.bin"
INDEX_FILE = "model.safetensors.index.json"
SHARD_BYTES = 2 * 10**9
FLOAT_TYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
CODE_TYPES = {  # what only a quantised checkpoint has use for
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{"U8": "uint8", "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64"},
}


@dataclass(frozen=True)
class Stored:
    """A tensor whose values stay on disk until they are asked for."""

    shape: Shape
    dtype: np.dtype[Any]
    read: Callable[[Index], NDArray[Any]]

    def whole(self) -> NDArray[Any]:
        return self.read(())

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def float_type(name: str) -> np.dtype[Any]:
    import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16, and takes too long to load for --help or a config error)

    return np.dtype(name)


def held(array: NDArray[Any]) -> Stored:
    """A `Stored` for an array that is in memory already."""
    return Stored(array.shape, array.dtype, array.__getitem__)


def open_tensors(*files: Path, with_codes: bool = False) -> dict[str, Stored]:
    """The tensors of safetensors files, by name. Only the headers are read.

    Integers and 8-bit floats are refused, unless `with_codes` is set.
    """
    tensors, types = {}, FLOAT_TYPES | CODE_TYPES if with_codes else FLOAT_TYPES
    for path in files:
        problem, remedy = f"{path} is missing or damaged", "Download or copy it again"
        with as_input_error(problem, OSError, SafetensorError, advice=remedy), safe_open(path, "numpy") as file:
            # The header follows its own length. safe_open has checked that the tensors follow it with no gaps.
            offset = 8 + int(np.fromfile(path, "<u8", 1)[0])
            for name in file.offset_keys():
                header = file.get_slice(name)
                if header.get_dtype() not in types:
                    advice = "Use unquantised weights, or a model whose quantization_config describes them."
                    raise InputError(f"{path}: {name} is {header.get_dtype()}. {advice}")
                shape, dtype = tuple(header.get_shape()), float_type(types[header.get_dtype()])
                tensors[name] = Stored(shape, dtype, partial(_read, path, offset, shape, dtype))
                offset += math.prod(shape) * dtype.itemsize
    return tensors


def _read(path: Path, offset: int, shape: Shape, dtype: np.dtype[Any], index: Index) -> NDArray[Any]:
    # safetensors cannot give NumPy an 8-bit float, and would parse a header of thousands of experts for each read.
    # The file is mapped anew each time, so that its pages do not stay.
    return np.array(np.memmap(path, dtype, "r", offset, shape)[index])


def open_pickles(*files: Path) -> dict[str, Stored]:
    """The tensors of pickles, by name. They are read as weights only: no code in them runs."""
    tensors = {}
    for path in files:
        content = _unpickle(path)
        for name, tensor in content.items():
            # A mapped file is opened anew for each read, so that its pages do not stay. The older kind is in memory.
            read = partial(_read_pickled, path if zipfile.is_zipfile(path) else content, name)
            tensors[name] = Stored(tuple(tensor.shape), _numpy_dtype(tensor), read)
    return tensors


def _unpickle(path: Path) -> dict[str, Any]:
    # torch-npu without CANN raises RuntimeError.
    with as_input_error(f"{path} needs torch", ImportError, RuntimeError, advice="Run `jaxrl doctor --backend torch`"):
        import torch
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise InputError(f"{path} is damaged, or holds more than weights. Loading it could run code.") from None
    except (OSError, EOFError, RuntimeError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Download or copy it again.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold tensors by name.")
    for name, tensor in content.items():
        if not (torch.is_tensor(tensor) and tensor.is_floating_point() and tensor.itemsize > 1):
            raise InputError(f"{path}: {name} is not a tensor of unquantised weights.")
    return content


def _numpy_dtype(tensor: Any) -> np.dtype[Any]:
    return float_type(str(tensor.dtype).removeprefix("torch."))


def _read_pickled(source: Path | dict[str, Any], name: str, index: Index) -> NDArray[Any]:
    return as_array((_unpickle(source) if isinstance(source, Path) else source)[name].detach()[index]).copy()


def as_array(tensor: Any) -> NDArray[Any]:
    """A torch tensor as an array. It goes over as bytes, because torch cannot hand NumPy a bfloat16."""
    import torch

    return tensor.reshape(-1).view(torch.uint8).numpy().view(_numpy_dtype(tensor)).reshape(tensor.shape)


def shapes_of(tensors: Mapping[str, Any]) -> dict[str, Shape]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def fingerprint(tensors: Mapping[str, Stored]) -> str:
    """A hash of the first rows of every tensor, which tells one model from another in seconds at any size."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.shape}".encode())
        if tensor.shape:
            digest.update(tensor.read((slice(0, min(tensor.shape[0], 8)),)).astype(np.float32).tobytes())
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


def model_file_names(folder: Path, single: str = MODEL_FILE) -> list[str]:
    """The files that hold a Hugging Face model's weights. `single` is the name of an unsharded one."""
    shards = read_json_if_present(folder / f"{single}.index.json").get("weight_map", {}).values()
    return sorted(set(shards)) or [single]


def write_tensors(path: Path, tensors: Mapping[str, NDArray[Any]]) -> None:
    # safetensors writes an array's buffer as it lies, whatever its strides.
    save_file({name: np.asarray(array, order="C") for name, array in tensors.items()}, path, {"format": "pt"})


def write_shards(folder: Path, prefix: str, tensors: Mapping[str, Stored], shard_bytes: int = SHARD_BYTES) -> Any:
    """Writes the tensors into files of about `shard_bytes`, with one file's in memory at a time."""
    from huggingface_hub import split_state_dict_into_shards_factory  # not before the user has set HF_HOME

    split = split_state_dict_into_shards_factory(
        dict(tensors),
        get_storage_size=lambda tensor: tensor.size * tensor.dtype.itemsize,
        filename_pattern=prefix + "{suffix}.safetensors",
        max_shard_size=shard_bytes,
    )
    for file, names in split.filename_to_tensors.items():
        write_tensors(folder / file, {name: tensors[name].whole() for name in names})
    return split
