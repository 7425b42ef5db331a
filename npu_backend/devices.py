"""Which kind of device a run uses, and what one of them can do."""

from typing import Any

import numpy as np
import psutil
import torch

from jaxrl.engine.machine import USABLE_SHARE, installed_accelerator
from jaxrl.errors import InputError
from npu_backend import ascend

KINDS = {"npu": "npu", "gpu": "cuda"}  # from the config's names to torch's
INSTALL = {
    "npu": 'Check `npu-smi info`, and install torch-npu with `pip install ".[npu]"` in the jaxrl checkout',
    "gpu": "Check `nvidia-smi`, and install torch's CUDA build",
    "tpu": "Set backend=jax",
}


def find_kind(device: str) -> str:
    """torch's name for the kind of device that the config's `device` means here."""
    usable = [name for name, kind in KINDS.items() if hasattr(torch, kind) and getattr(torch, kind).is_available()]
    wanted = (usable[0] if usable else installed_accelerator() or "cpu") if device == "auto" else device
    if wanted != "cpu" and wanted not in usable:
        raise InputError(f"device: torch cannot use a {wanted.upper()} here. {INSTALL[wanted]}, or set device=cpu.")
    return KINDS.get(wanted, "cpu")


def visible(kind: str) -> int:
    return int(getattr(torch, kind).device_count())


def select(kind: str, index: int) -> torch.device:
    """Makes a device this process's own. Call it before anything else touches one."""
    if kind == "cpu":
        return torch.device("cpu")
    if index >= visible(kind):
        raise InputError(f"There are more processes on this host than its {visible(kind)} devices. Start one for each.")
    getattr(torch, kind).set_device(index)
    if kind == "npu":
        ascend.prepare_device()
    else:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and ours change with every step
    return torch.device(kind, index)


def name_of(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else str(getattr(torch, device.type).get_device_name(device.index))


def memory_of(device: torch.device, processes: int) -> int:
    """The capacity and not what is free, so that a resumed run splits its batches as the first one did."""
    if device.type == "cpu":
        return psutil.virtual_memory().total // processes
    return int(USABLE_SHARE * getattr(torch, device.type).get_device_properties(device.index).total_memory)


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "npu":
        return ascend.has_bfloat16(name_of(device))
    return device.type == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)


def to_device(array: Any, device: torch.device) -> torch.Tensor:
    """Indices as int64 and numbers as float32. An NPU has no float64, and NumPy's bfloat16 is not torch's."""
    array = np.asarray(array)
    dtype = {"b": np.bool_, "i": np.int64}.get(array.dtype.kind, np.float32)
    return torch.from_numpy(np.require(array, dtype, ("C", "W"))).to(device)


def to_host(tensor: torch.Tensor) -> Any:
    """A copy, on the CPU too."""
    return tensor.detach().to("cpu", copy=True).numpy()
