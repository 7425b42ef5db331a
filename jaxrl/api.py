"""The Python entry points. An engine is imported only when a run starts, so a config error comes back at once."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from jaxrl.config import Config
from jaxrl.config.arguments import as_settings, config_of, with_arguments, with_episodes, with_evaluated_data
from jaxrl.config.loading import Overrides
from jaxrl.distributed.cluster import job_digest
from jaxrl.distributed.leader import BuildEngine, Program, run_as_rank
from jaxrl.engine.machine import (
    USABLE_SHARE,
    choose_backend,
    is_under_torchrun,
    keep_freed_memory,
    release_freed_memory,
)
from jaxrl.engine.offloading import host_memory
from jaxrl.engine.protocol import Engine
from jaxrl.engine.setup import Setup, Task
from jaxrl.errors import InputError, log, warn_once
from jaxrl.formats.stores import is_url
from jaxrl.models.torch_import import import_torch
from jaxrl.run.folder import CONFIG_FILE, IDENTITY_FILE, RunFolder
from jaxrl.run.reading import run_around
from jaxrl.run.stored_folder import working_folder
from jaxrl.trainer import loop, standalone_evaluation
from jaxrl.trainer.callbacks import checked_callbacks
from jaxrl.trainer.early_stopping import Callback
from jaxrl.trainer.engine_choice import TORCH_PACKAGES, with_backend
from jaxrl.trainer.models import check_weights, find_models

AnyConfig = Config | Mapping[str, Any] | str | os.PathLike[str]


def load_config(path: AnyConfig, overrides: Overrides = ()) -> Config:
    """Reads a YAML file, ours or LLaMA-Factory's, a recipe, a mapping or a loaded config. Bad input is a ValueError.

    `load_config("demo", ["train.steps=10"])` and `load_config("demo", {"train.steps": 10})` are the same. The config
    may leave the data, rewards, tools and environment to the arguments of `train` or `evaluate`.
    """
    from converters.command_line import read_file  # not at the top: it imports jaxrl, and may be imported first

    overrides = [overrides] if isinstance(overrides, str) else overrides
    if isinstance(path, Config) and not overrides:
        return path
    if isinstance(path, Config | Mapping):
        return config_of(path, overrides)
    if not isinstance(path, str | os.PathLike):
        raise InputError(
            f"config is a {type(path).__name__}. Give a mapping, a path, a recipe's name or a loaded config."
        )
    overrides = as_settings(overrides) if isinstance(overrides, Mapping) else overrides
    config, explanation = read_file(os.fspath(path), overrides, may_be_partial=True)
    if explanation:
        log.info(explanation)
    return config


def train(
    config: AnyConfig,
    *,
    data: Any = None,
    eval_data: Any = None,
    rewards: Any = None,
    tools: Any = None,
    environment: Any = None,
    callbacks: Sequence[Callback] = (),
) -> Path:
    """Runs the job, or what is left of it, and returns its run folder. Bad input raises a ValueError.

    `config` is a loaded config, a mapping, a path or a recipe's name. `data` and `eval_data` are each a list of dicts,
    a `datasets` set or a data frame, and `rewards` lists callables or entries like the config's. `tools` lists the
    functions that the model may call, and `environment` is a class, a factory, or a dict of them. Each replaces its
    setting. Each of the `callbacks` gets every row of metrics.jsonl as a dict, and ends the run by returning true.
    Where `output_dir` is a URL, the result is this host's copy of the run, which has all but the checkpoints.

        jaxrl.train("demo", rewards=[lambda completions: [-len(text) for text in completions]], callbacks=[print])
    """
    config = with_arguments(with_episodes(load_config(config), tools, environment), data, eval_data, rewards)
    run_on_backend(config, partial(_run_and_free_memory, partial(loop.run, callbacks=checked_callbacks(callbacks))))
    return working_folder(config.output_dir)


def evaluate(
    config: AnyConfig, *, data: Any = None, rewards: Any = None, tools: Any = None, environment: Any = None
) -> dict[str, float]:
    """Returns the `eval/` metrics of the config's model. It trains nothing, and writes no run folder.

    The arguments are those of `train`, but `config` may also be a run folder, for its final model, or a model in one.
    It evaluates all of `data`, or else the config's held-out rows, or else data.train. Where the same script runs in
    several processes, all but the first get an empty dict.

        jaxrl.evaluate(jaxrl.train("demo"))["eval/reward"]
    """
    if isinstance(config, str | os.PathLike):
        path, *overrides = evaluated_job([os.fspath(config)])
        config = load_config(path, overrides)
    config = with_evaluated_data(with_episodes(load_config(config), tools, environment), data, rewards)
    return run_on_backend(config, partial(_run_and_free_memory, standalone_evaluation.run), "evaluate") or {}


def evaluated_job(words: Sequence[str]) -> list[str]:
    """The words of a job to evaluate. A run folder at their start, or one of its models, brings the run's config."""
    if words and is_url(words[0]) and (stored := run_around("the run", words[0])):
        is_run = words[0].rstrip("/") == stored.location
        return _job_of(stored, f"{stored.location}/final" if is_run else words[0], is_run, words)
    if not words or not os.path.isdir(given := Path(os.path.expanduser(words[0])).absolute()):  # noqa: PTH111, PTH112
        return list(words)
    places = [given, *given.parents[:2]] if standalone_evaluation.stamp_of(given) else [given]
    if not (run := next((RunFolder(str(x)) for x in places if (x / IDENTITY_FILE).is_file()), None)):
        return list(words)
    return _job_of(run, str(run.final if run.path == given else given), run.path == given, words)


def _job_of(run: RunFolder, model: str, is_final: bool, words: Sequence[str]) -> list[str]:
    if is_final and not run.final.is_dir() and not any(word.startswith("model.path=") for word in words[1:]):
        place = run.shown(run.checkpoints)
        raise InputError(f"{words[0]} has not finished, so it has no final model. Name one of {place}.")
    return [str(run.path / CONFIG_FILE), f"model.path={model}", "model.revision=null", *words[1:]]


def _run_and_free_memory(task: Callable[[Config, BuildEngine], Any], config: Config, build_engine: BuildEngine) -> Any:
    """Runs a task in a process that lives on, and may run another."""

    def build(setup: Setup) -> Engine:
        afterwards.callback((engine := build_engine(setup)).close)
        return engine

    warn_once.cache_clear()
    with ExitStack() as afterwards:
        afterwards.callback(release_freed_memory)
        return task(config, build)


def run_on_backend(config: Config, task: Callable[[Config, BuildEngine], Any], purpose: Task = "train") -> Any:
    """Starts the config's engine, and returns `task(config, build_engine)`, or None on a rank other than the first."""
    keep_freed_memory(config.device)
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # without torch, it says that it can load no model
    config = with_backend(config, purpose)
    program, job = Program(config, task, _fetch_models), job_digest(config, purpose)
    if choose_backend(config.backend, config.device) == "torch":
        import_torch("backend: this job uses the torch engine.", TORCH_PACKAGES)
        from npu_backend.launch import launch

        return launch(program, job)

    if is_under_torchrun():
        raise InputError("backend: torchrun starts the torch engine. Start JAX without it, or set backend=torch.")
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:  # JAX would leave a quarter of a GPU idle, and refuses both names
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(USABLE_SHARE))
    # What a GPU offloads would be refused past 64 GiB. This is only a cap, and the engine checks the real need.
    os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(host_memory() // 2**30 + 1))
    from jaxrl.jax_backend.cluster import join
    from jaxrl.jax_backend.engine import JaxEngine
    from jaxrl.jax_backend.processes import processes

    if join(config.cluster, config.device, job):
        return run_as_rank(program, processes(), JaxEngine)
    return task(config, JaxEngine)


def _fetch_models(config: Config, task: Task, keeps_tied: bool, as_first_release: bool) -> Setup:
    setup = find_models(config, task, keeps_tied=keeps_tied, as_first_release=as_first_release)
    check_weights(setup)
    return setup
