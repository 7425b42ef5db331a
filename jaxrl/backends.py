"""Chooses the engine, and imports that one only."""

import os
import pkgutil
from typing import Any

from converters.errors import InputError
from jaxrl.config import Config
from jaxrl.machine import USABLE_SHARE, choose_backend, is_under_torchrun, keep_freed_memory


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
        raise InputError("backend: torchrun starts the torch engine. Start JAX without it, or set backend=torch.")
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX would leave a quarter of a GPU idle, and refuses both names
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(USABLE_SHARE))
    from jaxrl.cluster.leader import run_as_rank
    from jaxrl.core.engine import JaxEngine
    from jaxrl.core.processes import join, processes

    if join(config.cluster, config.device):
        return run_as_rank(config, task, processes(), processes(), JaxEngine)
    return pkgutil.resolve_name(task)(config, JaxEngine)
