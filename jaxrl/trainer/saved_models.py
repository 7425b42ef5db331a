"""Opens a model in any form that one is saved in: whole, as an adapter, as a checkpoint, or with a value head."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxrl.errors import InputError
from jaxrl.formats import peft
from jaxrl.formats.files import read_json_if_present, read_json_object
from jaxrl.formats.huggingface import STAMP_FILE, read_image_settings
from jaxrl.formats.names import SCORE, is_score
from jaxrl.formats.tensors import Stored, held
from jaxrl.formats.tiktoken import tokenizer_file
from jaxrl.formats.value_head import open_value_head
from jaxrl.models.hub import find_folder
from jaxrl.models.model import Model, ModelFiles, find_model
from jaxrl.run.checkpoints import Checkpoint
from jaxrl.run.export import Policy
from jaxrl.run.folder import IDENTITY_FILE


def open_model(key: str, name: str, revision: str | None = None, base: ModelFiles | None = None) -> Model:
    """Opens the model that the config key `key` names. With a `base` it must be an adapter, and goes onto that."""
    folder, commit = find_folder(key, name, revision)
    if (folder / IDENTITY_FILE).is_file():
        raise InputError(f"{key} ({name}) is a run folder. Give its final folder, or one of its checkpoints.")
    checkpoint = Checkpoint.whole_at(folder)
    adapter, head, named_base = None, open_value_head(folder), None
    has_value_head = bool(head)
    if checkpoint and (policy := checkpoint.policy()).lora:
        matrices = {name: tensor.whole() for name, tensor in policy.tensors.items() if not is_score(name)}
        adapter, head = peft.Adapter(policy.lora.rank, policy.lora.alpha, matrices), _head_among(policy.tensors)
        named_base = checkpoint.job.config.model.path, checkpoint.job.config.model.revision
    elif (folder / peft.CONFIG_FILE).is_file():
        adapter, head = peft.read_adapter(folder), head or _head_among(peft.open_adapter_tensors(folder))
        settings = read_json_object(folder / peft.CONFIG_FILE)
        named_base = settings.get("base_model_name_or_path") or "", settings.get("revision")

    if base and not adapter:
        raise InputError(f"{key} ({name}) is not a LoRA adapter: it has no {peft.CONFIG_FILE}.")
    if not base and named_base:
        base = _base_of(key, name, *named_base)
    base = base or (checkpoint.as_model(key) if checkpoint else find_model(key, name, commit))

    description = checkpoint.description if checkpoint else folder
    template = read_json_if_present(description / STAMP_FILE).get("chat_template")
    tokenizer_folder = description if tokenizer_file(description, base.config) else base.folder
    arrays = {name: tensor.whole().astype(np.float32) for name, tensor in head.items()}
    adapter = adapter and adapter.named_for(f"{key} ({name})", base.config)
    images = read_image_settings(description) or read_image_settings(base.folder)
    return Model(key, name, commit, base, tokenizer_folder, adapter, arrays, has_value_head, template, images)


def merged(model: Model) -> Model:
    """The same model with its adapter added into its base, as each tensor is read."""
    if not model.adapter:
        return model
    policy = Policy({name: held(matrix) for name, matrix in model.adapter.tensors.items()}, model.adapter.lora)
    policy.require_adapts(model, model.base)
    return replace(model, base=replace(model.base, own_weights=policy.merged(model.base).tensors), adapter=None)


def _head_among(tensors: Mapping[str, Stored]) -> dict[str, Stored]:
    return {name: tensor for name, tensor in tensors.items() if is_score(name)} if SCORE in tensors else {}


def _base_of(key: str, adapter: str, name: str, revision: str | None) -> ModelFiles:
    advice = "Give it as model.adapter, and its base as model.path."
    if key.startswith("rewards"):
        advice = "Name its base in `base`. To put it on the policy's, give it as `adapter` in place of `model`."
    if not name:
        raise InputError(f"{key} ({adapter}) is an adapter that does not name its base. {advice}")
    try:
        return open_whole(f"the base of {key}", name, revision)
    except InputError as error:
        raise InputError(f"{error} {adapter} is an adapter for it. {advice}") from None


def open_whole(key: str, name: str, revision: str | None) -> ModelFiles:
    """Opens a model that needs no base: a Hugging Face model, or a checkpoint of every weight."""
    checkpoint = Checkpoint.whole_at(Path(name))
    return checkpoint.as_model(key) if checkpoint else find_model(key, name, revision)
