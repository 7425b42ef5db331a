"""Chooses the engine, and imports that one only."""

import pkgutil
from typing import Any

from converters.errors import InputError
from jaxrl.config import Config
from jaxrl.machine import choose_backend, is_under_torchrun, keep_freed_memory


def run_on_backend(config: Config, task: str) -> Any:
    """Returns `task(config, build_engine)`.

    The task is named as `module:function`: it may run in another process, and is imported after the framework's checks.
    """
    keep_freed_memory(config.device)
    if choose_backend(config.backend, config.device) == "torch":
        from npu_backend.ascend import import_torch

        import_torch()
        from npu_backend.launch import run_task

        return run_task(config, task)
    if is_under_torchrun():
        raise InputError("backend: one JAX process uses every device. Start it without torchrun, or set backend=torch.")
    from jaxrl.core.engine import JaxEngine

    return pkgutil.resolve_name(task)(config, JaxEngine)
