"""The Python entry points. Heavy imports wait until a run starts, so that a config error comes back at once."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxrl.backends import run_on_backend
from jaxrl.config import Config
from jaxrl.config_file import read_config


def load_config(path: str | os.PathLike[str], overrides: Sequence[str] | Mapping[str, object] = ()) -> Config:
    """Reads a YAML file or a shipped recipe.

    `overrides` is either `["train.steps=10"]` or `{"train.steps": 10}`. Bad input raises a ValueError.
    """
    return read_config(os.fspath(path), overrides)


def train(config: Config) -> Path:
    """Runs the job, or what is left of it, and returns its run folder. Bad input raises a ValueError."""
    run_on_backend(config, "jaxrl.loop:run")
    return Path(config.output_dir).expanduser().absolute()
