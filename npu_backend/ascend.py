"""Settings that are particular to Ascend. This file imports torch only when asked."""

import os

from jaxrl.models.torch_import import import_torch


def import_torch_engine() -> None:
    """Checks that all that the engine needs is installed and can load. Call it before any import of torch."""
    import_torch("backend: this job uses the torch engine.", ("torch", "peft", "array_api_compat"))


def prepare_device() -> None:
    """Chooses prebuilt kernels and plain layouts, since compiling an op for each new shape takes minutes."""
    import torch

    torch.npu.set_compile_mode(jit_compile=False)  # type: ignore[attr-defined]
    torch.npu.config.allow_internal_format = False  # type: ignore[attr-defined]


def cann_version() -> str | None:
    import torch

    return str(torch.npu.utils.get_cann_version()) if hasattr(torch, "npu") else None


def forbid_cpu_fallback() -> None:
    """Makes an op without an NPU kernel an error, for this process and its children. Call it before torch loads."""
    os.environ.setdefault("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")
