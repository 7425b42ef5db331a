"""The Python entry points. Heavy imports wait until a run starts, so that a config error comes back at once."""

import os
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from converters.command_line import read_file
from jaxrl.config import Config
from jaxrl.engine.machine import USABLE_SHARE, choose_backend, is_under_torchrun, keep_freed_memory
from jaxrl.errors import InputError


def load_config(path: str | os.PathLike[str], overrides: Sequence[str] | Mapping[str, object] = ()) -> Config:
    """Reads a YAML file, ours or LLaMA-Factory's, or a shipped recipe.

    `overrides` is either `["train.steps=10"]` or `{"train.steps": 10}`. Bad input raises a ValueError.
    """
    config, account = read_file(os.fspath(path), overrides)
    if account:
        print(account, file=sys.stderr)
    return config


def train(config: Config) -> Path:
    """Runs the job, or what is left of it, and returns its run folder. Bad input raises a ValueError."""
    run_on_backend(config, "jaxrl.trainer.loop:run")
    return Path(config.output_dir).expanduser().absolute()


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
    from jaxrl.distributed.leader import run_as_rank
    from jaxrl.jax_backend.engine import JaxEngine
    from jaxrl.jax_backend.processes import join, processes

    if join(config.cluster, config.device):
        return run_as_rank(config, task, processes(), processes(), JaxEngine)
    return pkgutil.resolve_name(task)(config, JaxEngine)
