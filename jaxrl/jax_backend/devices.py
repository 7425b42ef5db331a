"""Which devices a run uses, and how much memory each has."""

import os
from functools import cache
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl.engine.machine import installed_accelerator, nvidia_driver, release_freed_memory
from jaxrl.engine.offloading import host_memory
from jaxrl.errors import InputError, as_input_error

INSTALL = {
    "gpu": 'Install JAX\'s CUDA build with `pip install ".[cuda]"` in the jaxrl checkout',
    "tpu": 'Install JAX\'s TPU build with `pip install ".[tpu]"` in the jaxrl checkout',
    "npu": "JAX does not run on Ascend. Set backend=torch",
}
OLDEST_DRIVERS = {"cuda": 580, "cuda12": 525}  # for each extra


def find_devices(device: str) -> list[Any]:
    advice = _remedy(installed_accelerator() if device == "auto" else device) + ", or set device=cpu"
    with as_input_error(f"device: JAX cannot use {device}", RuntimeError, advice=advice):
        devices = jax.devices(None if device == "auto" else device)
    is_cpu_asked_for = device == "cpu" or os.environ.get("JAX_PLATFORMS") == "cpu"
    if devices[0].platform == "cpu" and not is_cpu_asked_for and (idle := installed_accelerator()):
        raise InputError(f"device: this machine's {idle.upper()} cannot be used. {_remedy(idle)}, or set device=cpu.")
    return devices


def _remedy(kind: str | None) -> str:
    if kind != "gpu" or not (driver := nvidia_driver()) or driver >= OLDEST_DRIVERS["cuda"]:
        return INSTALL.get(kind or "", "Check the accelerator's driver")
    if driver < OLDEST_DRIVERS["cuda12"]:
        return f"The NVIDIA driver is {driver}. Update it to {OLDEST_DRIVERS['cuda12']} or later"
    return (
        f"The NVIDIA driver is {driver}, and CUDA 13 needs {OLDEST_DRIVERS['cuda']}. Run `pip uninstall "
        'jax-cuda13-plugin jax-cuda13-pjrt` and then `pip install ".[cuda12]"` in the jaxrl checkout'
    )


def compute_dtype(dtype: str, device: Any) -> jnp.dtype:
    if dtype != "auto":
        return jnp.dtype(dtype)
    is_before_ampere = str(getattr(device, "compute_capability", "")).startswith(("5.", "6.", "7."))
    return jnp.dtype("float32" if device.platform == "cpu" or is_before_ampere else "bfloat16")


def memory_per_device(devices: list[Any]) -> int:
    """Returns a device's capacity. What is free would vary, and a resume would split its batches anew."""
    local = [device for device in devices if device.process_index == jax.process_index()]
    limit = (local[0].memory_stats() or {}).get("bytes_limit")
    return limit or host_memory() // len(local)


def use_compile_cache() -> None:
    """Keeps compiled programs in the user's cache folder, unless JAX_COMPILATION_CACHE_DIR names another.

    Several processes get no cache: only the first writes to a cache, and one that compiles alone may wait for the rest.
    """
    if not jax.config.values["jax_compilation_cache_dir"] and jax.process_count() == 1:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jaxrl" / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@cache
def release_memory_after_compiling() -> None:
    """Trims the heap after each long compile, which leaves small holes that no scratch space can use."""

    def listen(event: str, duration_secs: float, **_: str | int) -> None:
        if event.endswith("/backend_compile_duration") and duration_secs > 1:
            release_freed_memory()

    jax.monitoring.register_event_duration_secs_listener(listen)
