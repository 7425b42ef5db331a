"""All that is particular to Ascend. No other file names torch_npu, and this one imports torch only when asked."""

import os
from importlib import import_module, metadata
from importlib.util import find_spec

from packaging.requirements import Requirement

from jaxrl.errors import InputError

TORCH_FIX = "Run `pip install --force-reinstall '{}' --index-url` with PyTorch's CPU index"
CANN_FIX = "Run `source /usr/local/Ascend/cann/set_env.sh`, or without an NPU `pip uninstall torch-npu`"


def import_torch() -> None:
    """Call it before all else that needs torch: torch loads torch-npu by itself, and fails with a long traceback."""
    if missing := [name for name in ("torch", "peft", "array_api_compat") if not find_spec(name)]:
        raise InputError(
            f'backend: the torch engine needs {missing[0]}. Run `pip install ".[torch]"` in the jaxrl checkout, '
            'or on Ascend `pip install ".[npu]"`.'
        )
    if not find_spec("torch_npu"):
        return
    _require_matching_torch()
    # Sequence lengths change from step to step, which would fragment fixed segments.
    os.environ.setdefault("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")
    try:
        import_module("torch")
        import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        cause = " ".join(str(error.__cause__ or error).split())
        if "Two accelerators" in cause:
            fix = TORCH_FIX.format(f"torch=={metadata.version('torch').partition('+')[0]}")
            raise InputError(f"torch-npu needs torch's CPU build, and this is another. {fix}.") from None
        raise InputError(f"torch-npu cannot load CANN ({cause.partition('. ')[0]}). {CANN_FIX}.") from None


def _require_matching_torch() -> None:
    try:
        plugin, found = metadata.distribution("torch-npu"), metadata.version("torch")
    except metadata.PackageNotFoundError:
        return  # built from source, with no record of what it needs
    for needed in map(Requirement, plugin.requires or ()):
        if needed.name == "torch" and not needed.specifier.contains(found, prereleases=True):
            raise InputError(
                f"torch-npu {plugin.version} needs {needed}, and torch {found} is installed. "
                f"{TORCH_FIX.format(needed)}, or install the torch-npu of your torch's version."
            )


def prepare_device() -> None:
    import torch

    # Prebuilt kernels and plain layouts: compiling an op for each new shape takes minutes.
    torch.npu.set_compile_mode(jit_compile=False)  # type: ignore[attr-defined]
    torch.npu.config.allow_internal_format = False  # type: ignore[attr-defined]


def has_bfloat16(chip: str) -> bool:
    """For the current device. The 310B answers yes only because of its place in an enum."""
    import torch

    return bool(torch.npu.is_bf16_supported()) and "310B" not in chip  # type: ignore[attr-defined]


def cann_version() -> str | None:
    import torch

    return str(torch.npu.utils.get_cann_version()) if hasattr(torch, "npu") else None


def forbid_cpu_fallback() -> None:
    """Makes an op without an NPU kernel an error, for this process and its children. Call it before `import_torch`."""
    os.environ.setdefault("TORCH_NPU_FALLBACK_CPU_DISABLE", "1")
