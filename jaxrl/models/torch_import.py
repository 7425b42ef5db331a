"""Imports torch for the parts that need it, and gives the fix in one line when that fails."""

import os
from collections.abc import Sequence
from importlib import import_module, metadata
from importlib.util import find_spec

from packaging.requirements import Requirement

from jaxrl.errors import InputError

TORCH_FIX = "Run `pip install --force-reinstall '{}' --index-url` with PyTorch's CPU index"
CANN_FIX = "Run `source /usr/local/Ascend/cann/set_env.sh`, or without an NPU `pip uninstall torch-npu`"


def import_torch(reason: str, packages: Sequence[str] = ("torch",)) -> None:
    """Checks that torch is installed and can load. `reason` is a sentence on why it is needed.

    Call it before any import of torch, which loads torch-npu by itself and fails with a long traceback.
    """
    if missing := [name for name in packages if not find_spec(name)]:
        raise InputError(
            f'{reason} The package {missing[0]} is missing. Run `pip install ".[torch]"` in the jaxrl checkout, '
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
