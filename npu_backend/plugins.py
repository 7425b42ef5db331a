"""What the shared code borrows from torch. Importing this file does not import torch."""

from importlib.util import find_spec
from typing import Any

from converters.errors import InputError
from jaxrl.config import Config
from jaxrl.config.rewards import LearnedReward
from jaxrl.hub import Model
from jaxrl.machine import choose_backend
from npu_backend.ascend import import_torch


def open_classifier(model: Model, settings: LearnedReward, config: Config) -> Any:
    if not find_spec("torch"):
        raise InputError(
            f"{model} is a {model.base.config.get('model_type')} classifier that runs through torch. "
            'Run `pip install ".[torch]"` in the jaxrl checkout.'
        )
    if find_spec("torch_npu"):
        import_torch()
    from npu_backend.classifier import Classifier

    return Classifier(model, settings, config, choose_backend(config.backend, config.device) == "torch")
