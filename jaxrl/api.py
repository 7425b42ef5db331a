"""The Python entry points. Heavy imports wait until a run starts, so that a config error comes back at once."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxrl.backends import run_on_backend
from jaxrl.command_line import read_file
from jaxrl.config import Config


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
    run_on_backend(config, "jaxrl.loop:run")
    return Path(config.output_dir).expanduser().absolute()
