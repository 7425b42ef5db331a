"""An RLHF trainer. `load_config` and `train` are the public interface; every submodule is internal."""

from jaxrl import algorithms  # noqa: F401  (a config can name only those that are registered)
from jaxrl.api import load_config, train

__all__ = ["load_config", "train"]
