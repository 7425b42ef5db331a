"""The Python entry points. An engine is imported only when a run starts, so a config error comes back at once."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxrl.config import Config
from jaxrl.distributed.leader import BuildEngine, Program, run_as_rank
from jaxrl.engine.machine import USABLE_SHARE, choose_backend, is_under_torchrun, keep_freed_memory
from jaxrl.engine.setup import Setup, Task
from jaxrl.errors import InputError, log
from jaxrl.models.torch_import import import_torch
from jaxrl.trainer import loop
from jaxrl.trainer.models import check_weights, find_models


def load_config(path: str | os.PathLike[str], overrides: Sequence[str] | Mapping[str, object] = ()) -> Config:
    """Reads a YAML file, ours or LLaMA-Factory's, or a shipped recipe. Bad input raises a ValueError.

    `load_config("demo", ["train.steps=10"])` and `load_config("demo", {"train.steps": 10})` are the same.
    """
    from converters.command_line import read_file  # not at the top: it imports jaxrl, and may be imported first

    config, explanation = read_file(os.fspath(path), overrides)
    if explanation:
        log.info(explanation)
    return config


def train(config: Config) -> Path:
    """Runs the job, or what is left of it, and returns its run folder. Bad input raises a ValueError.

    For example: `jaxrl.train(jaxrl.load_config("demo"))`.
    """
    run_on_backend(config, loop.run)
    return Path(config.output_dir).expanduser().absolute()


def run_on_backend(config: Config, task: Callable[[Config, BuildEngine], Any]) -> Any:
    """Starts the config's engine, and returns `task(config, build_engine)`, or None on a rank other than the first.

    The task may run in another process, so it must be picklable.
    """
    keep_freed_memory(config.device)
    program = Program(config, task, _fetch_models)
    if choose_backend(config.backend, config.device) == "torch":
        import_torch("backend: this job uses the torch engine.", ("torch", "peft", "array_api_compat"))
        from npu_backend.launch import launch

        return launch(program)

    if is_under_torchrun():
        raise InputError("backend: torchrun starts the torch engine. Start JAX without it, or set backend=torch.")
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX would leave a quarter of a GPU idle, and refuses both names
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(USABLE_SHARE))
    from jaxrl.jax_backend.engine import JaxEngine
    from jaxrl.jax_backend.processes import join, processes

    if join(config.cluster, config.device):
        return run_as_rank(program, processes(), JaxEngine)
    return task(config, JaxEngine)


def _fetch_models(config: Config, task: Task) -> Setup:
    setup = find_models(config, task)
    check_weights(setup)
    return setup
