"""What the shared code borrows from torch. Importing this file does not import torch."""

from importlib.util import find_spec
from typing import Any

from jaxrl.config import Config
from jaxrl.config.rewards import LearnedReward
from jaxrl.engine.machine import choose_backend
from jaxrl.errors import InputError
from jaxrl.models.model import Model, ModelFiles
from npu_backend.ascend import import_torch


def list_architecture(base: ModelFiles, unsupported: InputError) -> Any:
    _require_torch(f"{unsupported} Any other causal LM runs through torch.")
    from npu_backend import any_family

    return any_family.list_architecture(base)


def open_classifier(model: Model, settings: LearnedReward, config: Config) -> Any:
    _require_torch(f"{model} is a {model.base.config.get('model_type')} classifier that runs through torch.")
    from npu_backend.classifier import Classifier

    return Classifier(model, settings, config, choose_backend(config.backend, config.device) == "torch")


def _require_torch(reason: str) -> None:
    if not find_spec("torch"):
        raise InputError(f'{reason} Run `pip install ".[torch]"` in the jaxrl checkout.')
    if find_spec("torch_npu"):
        import_torch()
