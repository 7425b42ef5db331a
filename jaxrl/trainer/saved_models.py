"""Opens a model in any form that one is saved in: whole, as an adapter, as a checkpoint, or with a value head."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxrl.config.roles import POLICY
from jaxrl.errors import InputError, log
from jaxrl.formats import peft
from jaxrl.formats.files import read_json_if_present, read_json_object
from jaxrl.formats.huggingface import (
    CONFIG_FILE,
    MTP,
    STAMP_FILE,
    as_classifier,
    missing_classifier,
    open_value_head,
    read_image_settings,
    was_trained_tied,
    with_vocabulary_of,
)
from jaxrl.formats.names import HEAD, LANGUAGE, SCORE, component_of, for_file, is_lora, is_score, module_of, target_of
from jaxrl.formats.peft_config import PeftConfig
from jaxrl.formats.stores import is_url
from jaxrl.formats.tensors import held
from jaxrl.formats.tiktoken import tokenizer_file
from jaxrl.models.first_release import goes_on_as_first_release
from jaxrl.models.hub import download, find_folder, folder_of, split_revision
from jaxrl.models.model import Deferred, Model, ModelFiles, find_model
from jaxrl.run.checkpoints import DESCRIPTION, MANIFEST, Checkpoint
from jaxrl.run.export import Policy
from jaxrl.run.folder import IDENTITY_FILE


def open_model(
    key: str,
    name: str,
    revision: str | None = None,
    base: ModelFiles | None = None,
    meta: bool = False,
    as_first_release: bool = False,
    writes_text: bool = False,
) -> Model:
    """Opens the model that the config key `key` names. With a `base` it must be an adapter, and goes onto that.

    A `meta` model, for `jaxrl plan`, is read from its config files alone. Its tensors have shapes, and no values.
    Outside the `model` section it is taken to have a score head, unless it `writes_text`.
    """
    if base and not revision:
        name, revision = split_revision(name)
    folder, commit = find_folder(key, name, revision, with_adapter_weights=not meta)
    if (folder / IDENTITY_FILE).is_file():
        raise InputError(f"{key} ({name}) is a run folder. Give its final folder, or one of its checkpoints.")
    checkpoint = _checkpoint_in(name, folder)
    is_adapter = checkpoint.is_adapter if checkpoint else (folder / peft.CONFIG_FILE).is_file()
    if is_adapter:
        base = base or _base_of(key, name, folder, checkpoint)
    elif base and checkpoint and checkpoint.job.config.model.lora:
        raise InputError(f"{key} ({name}) was trained with another adapter merged in. Give it as a whole model.")
    elif base:
        raise InputError(f"{key} ({name}) is not a LoRA adapter: it has no {peft.CONFIG_FILE}.")
    base = base or (_whole_model(key, name, checkpoint) if checkpoint else find_model(key, name, commit))
    description = checkpoint.description if checkpoint else folder
    base = base.with_first_release(as_first_release or goes_on_as_first_release(description))
    images = read_image_settings(description) or read_image_settings(base.folder)
    if meta and not checkpoint:
        is_scorer = not (writes_text or key.startswith("model.") or base.is_classifier)
        zeros = {SCORE: np.zeros((1, base.architecture.hidden_size), np.float32)} if is_scorer else {}
        adapter = _meta_adapter(folder, base) if is_adapter else None
        # With no processor's file, the family's defaults hold.
        return Model(key, name, commit, base, folder, adapter, zeros, image_settings=images or {"do_resize": True})

    adapter, head = None, open_value_head(folder)
    has_value_head = bool(head)
    if is_adapter:
        policy = _adapter_in(key, name, checkpoint, meta) if checkpoint else Policy(*peft.open_adapter(folder))
        assert policy.lora
        adapter = peft.read_adapter(policy.tensors, policy.lora, base.naming)
        if SCORE in policy.tensors and not head:
            head = {name: tensor for name, tensor in policy.tensors.items() if is_score(name)}
    arrays = {name: tensor.whole().astype(np.float32) for name, tensor in head.items()}
    stamp = read_json_if_present(description / STAMP_FILE)
    template, variables = stamp.get("chat_template"), stamp.get("template_variables", {})
    tokenizer_folder = description if tokenizer_file(description, base.config) else base.folder
    model = Model(key, name, commit, base, tokenizer_folder, adapter, arrays, has_value_head, template, variables)
    return replace(model, image_settings=images, was_trained_tied=was_trained_tied(description))


def merged(model: Model) -> Model:
    """The same model with its adapter added into its base, as each tensor is read."""
    if not model.adapter:
        return model
    policy, base = _policy_of(model.adapter), model.base
    tensors = policy.merged(model, base).tensors
    config = with_vocabulary_of(base.config, tensors) if policy.changes_vocabulary else base.config
    return replace(model, base=replace(base, config=config, own_weights=tensors), adapter=None)


def why_merged(model: Model) -> str | None:
    """What keeps the engines from holding a model's adapter beside its base, if anything."""
    return _policy_of(model.adapter).why_merged(model.base) if model.adapter else None


def for_engines(model: Model, meta: bool) -> Model:
    """The model, with its adapter merged if the engines cannot hold that beside its base."""
    if not (reason := why_merged(model)):
        return model
    log.info(f"{model} {reason}, so it is merged into a copy of its base, and what is trained on it is exported whole.")
    if meta:  # which has no values to merge
        return replace(model, base=replace(model.base, own_weights=Deferred(dict)), adapter=None)
    return merged(model)


def log_export_limits(policy: Model, is_reward_model: bool) -> None:
    """Says what the export of a model that is about to be trained will lack."""
    if is_reward_model and (lack := missing_classifier(policy.base.config)):
        log.info(lack)
    if not is_reward_model and any(name.startswith(MTP) for name in policy.base.weights):
        log.info(f"The {MTP}* layers of {policy.base} are not trained. A whole model's export has them unchanged.")


def with_start_merged(checkpoint: Checkpoint, base: ModelFiles) -> ModelFiles:
    """The base that a checkpoint's adapter was trained on: its model.path, with any adapter that the run merged in."""
    if not (name := checkpoint.job.merged_adapter):
        return base
    return merged(open_model(f"the adapter that {checkpoint.folder} was trained on", name, base=base)).base


def _policy_of(adapter: peft.Adapter) -> Policy:
    return Policy.held(adapter.tensors, adapter.lora)


def _checkpoint_in(name: str, folder: Path) -> Checkpoint | None:
    """The checkpoint that `folder` holds, if any. Of one on a store, only the manifest is checked, until `_fetched`."""
    if is_url(name) and (folder / DESCRIPTION).is_dir():
        if (checkpoint := Checkpoint(folder)).damaged_file() == folder / MANIFEST:
            raise InputError(f"{name}/{MANIFEST} is missing or damaged. Use another checkpoint.")
        return checkpoint
    return Checkpoint.whole_at(folder)


def _fetched(key: str, name: str, checkpoint: Checkpoint) -> Checkpoint:
    if is_url(name) and (damaged := Checkpoint(download(key, name, None, ["*"])).damaged_file()):
        file = damaged.relative_to(checkpoint.folder)
        raise InputError(f"{name}/{file} is missing or damaged. Use another checkpoint.")
    return checkpoint


def _adapter_in(key: str, name: str, checkpoint: Checkpoint, meta: bool) -> Policy:
    if not (meta and is_url(name)):
        return _fetched(key, name, checkpoint).policy()
    lora, prefix = checkpoint.job.config.model.lora, f"{POLICY}/"
    assert lora
    shapes = {name.removeprefix(prefix): x for name, x in checkpoint.job.shapes.items() if name.startswith(prefix)}
    zeros = {name: held(np.zeros(tuple(map(int, shape.split("x"))), np.float32)) for name, shape in shapes.items()}
    return Policy(*peft.unpadded(checkpoint.description, zeros, lora.rank, lora.alpha))


def _whole_model(key: str, name: str, checkpoint: Checkpoint) -> ModelFiles:
    if not is_url(name):
        return _read_whole_model(key, str(checkpoint.folder), checkpoint)
    if checkpoint.is_adapter:
        raise InputError(f"{key} ({name}) holds a LoRA adapter, where a whole model is needed.")
    job, config = checkpoint.job, read_json_object(checkpoint.description / CONFIG_FILE)
    config = as_classifier(config) if f"{POLICY}/{SCORE}" in job.shapes else config
    weights = Deferred(lambda: _read_whole_model(key, name, _fetched(key, name, checkpoint)).weights)
    return ModelFiles(key, name, None, checkpoint.description, config, weights, is_untied=job.is_untied)


def _read_whole_model(key: str, name: str, checkpoint: Checkpoint) -> ModelFiles:
    job, start = checkpoint.job, checkpoint.job.config.model
    if checkpoint.is_adapter or not start.lora:
        return checkpoint.as_model(key)
    base = with_start_merged(checkpoint, open_whole(f"the base of {key}", start.path, start.revision))
    if base.fingerprint() != job.fingerprints["model.path"]:
        raise InputError(f"{key} ({name}) was trained on {start.path} with {start.adapter}, and those have changed.")
    tensors = checkpoint.policy().merged(f"{key} ({name})", base).tensors
    config = as_classifier(base.config) if SCORE in tensors else base.config
    return ModelFiles(key, name, None, checkpoint.description, config, tensors)


def _base_of(key: str, adapter: str, folder: Path, checkpoint: Checkpoint | None) -> ModelFiles:
    if checkpoint:
        name, revision = checkpoint.job.config.model.path, checkpoint.job.config.model.revision
    else:
        settings = read_json_object(folder / peft.CONFIG_FILE)
        name, revision = settings.get("base_model_name_or_path", ""), settings.get("revision")
    advice = "Give it as model.adapter, and its base as model.path."
    if key == "model.reference":
        advice = "Give it as model.reference_adapter, and its base as model.reference."
    if key.startswith("algorithm."):
        advice = f"Name its base as base_model_name_or_path in its {peft.CONFIG_FILE}."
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
    checkpoint = _checkpoint_in(name, folder_of(key, name))
    model = _whole_model(key, name, checkpoint) if checkpoint else find_model(key, name, revision)
    return model.with_first_release(goes_on_as_first_release(model.folder))


def _meta_adapter(folder: Path, base: ModelFiles) -> peft.Adapter:
    file, arch = folder / peft.CONFIG_FILE, base.architecture
    settings = PeftConfig.of(file, read_json_object(file))
    paths = for_file(base.naming, {path: path for path in arch.linears}, is_adapter=True)
    covered = list(filter(settings.covers, paths))
    # Patterns that were written for other releases of transformers may match nothing.
    targets = tuple({target_of(paths[name]) for name in covered}) or arch.targets()
    lora = peft.Lora(max(map(settings.rank, covered), default=settings.r), settings.lora_alpha, targets)
    shapes = arch.tensor_shapes((), lora)
    # The decoder's other tensors that it changes tell that it is to be merged.
    others = (x for x in (HEAD, *shapes) if component_of(x) == LANGUAGE and module_of(x) not in arch.linears)
    names = (*filter(is_lora, shapes), *(name for name in others if settings.names(module_of(name))))
    zeros = {name: np.broadcast_to(np.float32(0), shapes.get(name, ())) for name in names}
    covers_all = PeftConfig(lora.rank, lora.alpha, use_dora=settings.use_dora)
    return peft.Adapter(lora.rank, lora.alpha, zeros, config=covers_all)
