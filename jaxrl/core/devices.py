"""Which devices a run uses, and how much memory each has."""

import ctypes
import os
import platform
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from converters.errors import InputError

INSTALL = {
    "gpu": 'Install JAX\'s CUDA build with `pip install ".[cuda]"` in the jaxrl checkout',
    "tpu": 'Install JAX\'s TPU build with `pip install ".[tpu]"` in the jaxrl checkout',
    "npu": "JAX does not run on Ascend",
}
GOOGLE_PCI_VENDOR = "0x1ae0"
TPU_PCI_DEVICES = ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")  # v2 and v3, v4, v5p, v5e, v6e, 7x
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # from malloc.h


def find_devices(device: str) -> list[Any]:
    try:
        devices = jax.devices(None if device == "auto" else device)
    except RuntimeError as error:
        advice = INSTALL.get(device, "Check the accelerator's driver")
        raise InputError(f"device: JAX cannot use {device} ({error}). {advice}, or set device=cpu.") from None
    if device == "auto" and devices[0].platform == "cpu" and (idle := installed_accelerator()):
        raise InputError(f"device: this machine's {idle.upper()} cannot be used. {INSTALL[idle]}, or set device=cpu.")
    return devices


def installed_accelerator(root: Path = Path("/")) -> str | None:
    """By the machine's device files, unless the environment hides it on purpose."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return None
    if any(root.glob("dev/nvidia[0-9]*")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        return "gpu"
    for pci in root.glob("sys/bus/pci/devices/*"):
        vendor, product = ((pci / name).read_text().strip() for name in ("vendor", "device"))
        if vendor == GOOGLE_PCI_VENDOR and product in TPU_PCI_DEVICES:
            return "tpu"
    return "npu" if any(root.glob("dev/davinci[0-9]*")) else None


def compute_dtype(dtype: str, device: Any) -> jnp.dtype:
    if dtype != "auto":
        return jnp.dtype(dtype)
    is_before_ampere = str(getattr(device, "compute_capability", "")).startswith(("5.", "6.", "7."))
    return jnp.dtype("float32" if device.platform == "cpu" or is_before_ampere else "bfloat16")


def memory_per_device(devices: list[Any]) -> int:
    """The capacity and not what is free, so that a resumed run splits its batches as the first one did."""
    limit = (devices[0].memory_stats() or {}).get("bytes_limit")
    return limit or psutil.virtual_memory().total // len(devices)


def use_compile_cache() -> None:
    """In the user's cache folder, unless JAX_COMPILATION_CACHE_DIR names another."""
    if not jax.config.values["jax_compilation_cache_dir"]:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jaxrl" / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def keep_freed_memory(device: str) -> None:
    """On a CPU, has glibc reuse large blocks. Call it before any thread starts, since each takes its heap at birth.

    XLA allocates its scratch space anew for every call. By default that memory goes back to the kernel each time, and
    the page faults take as long as the arithmetic.
    """
    if platform.libc_ver()[0] == "glibc" and (device == "cpu" or (device == "auto" and not installed_accelerator())):
        for option, value in ((M_TRIM_THRESHOLD, -1), (M_MMAP_MAX, 0), (M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)
