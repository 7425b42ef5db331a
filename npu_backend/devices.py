"""A process's device: its name and memory, and copies to and from it."""

from typing import Any

import numpy as np
import torch

from jaxrl.engine.machine import USABLE_SHARE
from jaxrl.engine.offloading import host_memory


def name_of(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else str(getattr(torch, device.type).get_device_name(device.index))


def memory_of(device: torch.device, processes: int) -> int:
    """Returns the capacity for one process. What is free would vary, and a resume would split its batches anew."""
    if device.type == "cpu":
        return host_memory() // processes
    return int(USABLE_SHARE * getattr(torch, device.type).get_device_properties(device.index).total_memory)


def to_device(array: Any, device: torch.device) -> torch.Tensor:
    """Moves an array to `device`, as bool, int64 or float32. An NPU has no float64, nor torch NumPy's bfloat16."""
    array = np.asarray(array)
    dtype = {"b": np.bool_, "i": np.int64}.get(array.dtype.kind, np.float32)
    return torch.from_numpy(np.require(array, dtype, ("C", "W"))).to(device)


def to_host(tensor: torch.Tensor) -> Any:
    """Copies a tensor into a NumPy array. The two never share memory, even on a CPU."""
    return tensor.detach().to("cpu", copy=True).numpy()
