"""torch's pickled weight files. They are read as weights only: no code in them runs."""

import pickle
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl.errors import InputError, as_input_error
from jaxrl.formats.tensors import Index, Stored

MODEL_FILE = "pytorch_model.bin"


def open_pickles(*files: Path) -> dict[str, Stored]:
    tensors = {}
    for path in files:
        content = _load(path)
        for name, tensor in content.items():
            # A mapped file is opened anew for each read, so that its pages do not stay. The older kind is in memory.
            read = partial(_read, path if zipfile.is_zipfile(path) else content, name)
            tensors[name] = Stored(tuple(tensor.shape), _numpy_dtype(tensor), read)
    return tensors


def _load(path: Path) -> dict[str, Any]:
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
    return np.dtype(str(tensor.dtype).removeprefix("torch."))  # ml_dtypes has taught NumPy the name bfloat16


def _read(source: Path | dict[str, Any], name: str, index: Index) -> NDArray[Any]:
    return as_array((_load(source) if isinstance(source, Path) else source)[name].detach()[index]).copy()


def as_array(tensor: Any) -> NDArray[Any]:
    """A torch tensor as an array. It goes over as bytes, because torch cannot hand NumPy a bfloat16."""
    import torch

    return tensor.reshape(-1).view(torch.uint8).numpy().view(_numpy_dtype(tensor)).reshape(tensor.shape)
