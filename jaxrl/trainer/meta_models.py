"""A model from its config files alone, for `jaxrl plan`. Its tensors have shapes, and no values."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.errors import InputError
from jaxrl.formats import peft
from jaxrl.formats.files import read_json_object
from jaxrl.formats.huggingface import read_image_settings
from jaxrl.formats.names import SCORE, for_file, is_lora, target_of
from jaxrl.formats.peft import Lora
from jaxrl.models.hub import find_folder
from jaxrl.models.model import Model, ModelFiles, find_model
from jaxrl.run.checkpoints import MANIFEST
from jaxrl.trainer.saved_models import open_model


def open_meta_model(key: str, name: str, revision: str | None = None, base: ModelFiles | None = None) -> Model:
    if Path(name, MANIFEST).is_file():
        return open_model(key, name, revision, base)
    folder, commit = find_folder(key, name, revision, with_adapter_weights=False)
    adapter = None
    if (folder / peft.CONFIG_FILE).is_file():
        settings = read_json_object(folder / peft.CONFIG_FILE)
        base = base or find_model(f"the base of {key}", settings.get("base_model_name_or_path") or "")
        adapter = _meta_adapter(folder, settings, base)
    elif base:
        raise InputError(f"{key} ({name}) is not a LoRA adapter: it has no {peft.CONFIG_FILE}.")
    base = base or find_model(key, name, commit)
    is_scorer = not key.startswith("model.") and not base.is_classifier
    head = {SCORE: np.zeros((1, base.architecture.hidden_size), np.float32)} if is_scorer else {}
    # With no processor's file, the family's defaults hold.
    images = read_image_settings(folder) or read_image_settings(base.folder) or {"do_resize": True}
    return Model(key, name, commit, base, folder, adapter, head, image_settings=images)


def _meta_adapter(folder: Path, settings: dict[str, Any], base: ModelFiles) -> peft.Adapter:
    if not isinstance(rank := settings.get("r"), int):
        raise InputError(f"{folder / peft.CONFIG_FILE} does not describe a LoRA adapter.")
    arch, named = base.architecture, settings.get("target_modules") or "all-linear"
    pattern = named if isinstance(named, str) else "|".join(rf"(.*\.)?{re.escape(name)}" for name in named)
    weights = for_file(base.config, {f"{path}.weight": path for path in arch.linears}, is_adapter=True)
    targets = {target_of(path) for name, path in weights.items() if re.fullmatch(pattern, name.removesuffix(".weight"))}
    # Patterns that were written for other releases of transformers may match nothing.
    lora = Lora(rank, settings.get("lora_alpha", rank), tuple(targets) or arch.targets())
    shapes = arch.tensor_shapes((), lora)
    zeros = {name: np.broadcast_to(np.float32(0), shape) for name, shape in shapes.items() if is_lora(name)}
    return peft.Adapter(rank, lora.alpha, zeros)
