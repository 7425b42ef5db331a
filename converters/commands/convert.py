"""The commands that write. None changes its source, and each leaves a whole output or none."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError

from converters.commands.sources import ORBAX_FOLDER, Source, open_source
from jaxrl.config import MeshConfig
from jaxrl.errors import InputError, as_input_error, log
from jaxrl.formats.files import copy_files, read_json_object, whole_folder, write_json
from jaxrl.formats.huggingface import CONFIG_FILE as MODEL_CONFIG
from jaxrl.formats.huggingface import (
    MTP,
    missing_classifier,
    open_value_head,
    prefer_tokenizer,
    was_trained_tied,
    write_description,
)
from jaxrl.formats.names import HEAD, SCORE, SCORE_BIAS, from_file
from jaxrl.formats.orbax import write_orbax
from jaxrl.formats.stores import local_path
from jaxrl.formats.tensors import float_type, require_shapes
from jaxrl.models.first_release import goes_on_as_first_release
from jaxrl.models.model import ModelFiles
from jaxrl.run.export import Policy
from jaxrl.run.folder import CONFIG_FILE, RunFolder
from jaxrl.trainer.saved_models import open_whole, with_start_merged


def to_hf(source: str, output: str, merge: bool, base: str | None, dtype: str | None, shard_size: int) -> None:
    """Write the policy as files that transformers or PEFT loads."""
    opened = open_source(source)
    policy, model = _policy_and_base(opened, merge, base, dtype)
    with _new_folder(output, opened, model) as folder:
        policy.write(folder, model, shard_size)
    log.result(f"Wrote {'a PEFT adapter' if policy.lora else 'a Hugging Face model'} to {output}")
    _log_limits(policy, model)
    if open_value_head(opened.folder):
        log.result("LLaMA-Factory's value head is left out. If this is a reward model, use to-classifier.")


def to_classifier(source: str, output: str, base: str | None, dtype: str | None, shard_size: int) -> None:
    """Write a reward model as a sequence classifier."""
    opened = open_source(source)
    head = open_value_head(opened.folder)
    if SCORE not in head and SCORE not in opened.policy.tensors:
        raise InputError(f"{source} has no trained score head: no {SCORE}, and no value_head file.")
    policy, model = _policy_and_base(opened, bool(opened.policy.lora), base, None)
    if head:
        require_shapes(source, {SCORE: head[SCORE].shape}, {SCORE: (1, model.architecture.hidden_size)})
        policy = policy.with_score(head[SCORE], model)
    # transformers passes over a final pad id. LLaMA-Factory reads there, and the text may end with EOS.
    skips_eos = bool(head) and model.config.get("pad_token_id") in model.eos_ids()
    with _new_folder(output, opened, model) as folder:
        (policy.as_type(float_type(dtype)) if dtype else policy).write(folder, model, shard_size)
        if skips_eos:
            write_json(folder / MODEL_CONFIG, read_json_object(folder / MODEL_CONFIG) | {"pad_token_id": None})
    log.result(f"Wrote a sequence classifier to {output}")
    _log_limits(policy, model)
    if head:
        log.result(
            f"Its head has no place for the bias, {float(head[SCORE_BIAS].whole()[0]):.6g}: add that to a score to get "
            "LLaMA-Factory's. The order of scores and their differences are unchanged."
        )
    if skips_eos:
        log.result("Its pad id was an EOS id, and is unset so that the same token is scored. Score one text at a time.")


def to_orbax(source: str, output: str, merge: bool, base: str | None, dtype: str | None) -> None:
    """Write a model's weights as an Orbax checkpoint."""
    opened = open_source(source)
    policy, model = _policy_and_base(opened, merge, base, dtype)
    if policy.lora:
        raise InputError(f"{source} holds a LoRA adapter, and to-orbax writes whole models. Add --merge.")
    with _new_folder(output, opened, model) as folder:
        write_orbax(folder / ORBAX_FOLDER, policy.tensors)
        write_description(folder, policy.tensors, like=model.folder)
    log.result(f"Wrote the weights to {Path(output, ORBAX_FOLDER)}, and the config and tokenizer beside them")


def to_engine(backend: str, source: str, output: str) -> None:
    """Write a run or a checkpoint for the other engine to resume."""
    opened = open_source(source)
    if not (checkpoint := opened.checkpoint):
        raise InputError(f"{source} is {opened.kind}. Either engine reads that as it is; to-engine is for runs.")
    with _new_folder(output, opened) as folder:
        target = folder
        if opened.is_run:
            target = folder / checkpoint.folder.relative_to(opened.folder)
            run = RunFolder(str(opened.folder))
            copy_files(run.path, folder, ["[!.]*", f"{run.final.name}/**/*"])
            output_dir = str(Path(output).expanduser().resolve())
            place = {"backend": backend, "device": "auto", "mesh": MeshConfig(), "output_dir": output_dir}
            job = replace(checkpoint.job, config=checkpoint.job.config.model_copy(update=place))
            RunFolder(output_dir).describe(job, into=folder)
            target.mkdir(parents=True)
        checkpoint.convert(backend, target)
    log.result(f"Wrote step {checkpoint.manifest['step']} for {backend} to {output}")
    if opened.is_run:
        log.result(f"Go on with: jaxrl train {Path(output, CONFIG_FILE)}")


def _log_limits(policy: Policy, model: ModelFiles) -> None:
    if SCORE in policy.tensors and (lack := missing_classifier(model.config)):
        log.result(lack)
    if any(name.startswith(MTP) for name in policy.tensors):
        log.result(f"Its {MTP}* layers, for speculative decoding, are copied as they were. jaxrl does not train them.")


def _policy_and_base(source: Source, merge: bool, base: str | None, dtype: str | None) -> tuple[Policy, ModelFiles]:
    policy = source.policy
    if merge and not policy.lora:
        raise InputError(f"--merge: {source.folder} holds no LoRA adapter.")
    if source.model:
        if base:
            raise InputError(f"--base: {source.folder} is a whole model, and has no base.")
        model = source.model
        model.architecture.require_fit(model, policy.tensors, ("score" if model.is_classifier else "tokens",))
    else:
        model = _find_base(source, base, needs_weights=merge or base is not None)
    if policy.lora:
        tensors = from_file(model.naming, policy.tensors)
        policy = Policy(tensors, lora := policy.lora.for_base(model.naming, tensors))
        if merge or model.own_weights:  # PEFT could not load a checkpoint or a merge as its base
            policy = policy.merged(source.folder, model)
        elif reason := policy.why_merged(model):
            raise InputError(f"{source.folder} {reason}, which jaxrl can only merge into its base. Add --merge.")
        else:
            model.require_adapter_fit(source.folder, tensors, lora)
    if HEAD in policy.tensors and was_trained_tied(source.description):
        policy = _without_unused_head(policy, model)
    return policy.as_type(float_type(dtype)) if dtype else policy, model


def _without_unused_head(policy: Policy, model: ModelFiles) -> Policy:
    """The policy without a stored head that its training did not use, which loaders would prefer to the tied one."""
    if HEAD in model.architecture.tensor_shapes(("tokens",)):
        return policy
    return Policy({name: tensor for name, tensor in policy.tensors.items() if name != HEAD})


def _find_base(source: Source, given: str | None, needs_weights: bool) -> ModelFiles:
    if not (name := given or source.base):
        raise InputError(f"{source.folder} does not name its base model. Give it as --base.")
    try:
        model = open_whole("the base model", name, source.base_revision if name == source.base else None)
    except InputError as error:
        raise InputError(f"{error} --base says where it is.") from None
    model = model.with_first_release(goes_on_as_first_release(source.description))
    if source.checkpoint:
        job, model = source.checkpoint.job, with_start_merged(source.checkpoint, model)
        needs_weights |= bool(job.merged_adapter)
        if model.config != job.base_config or (needs_weights and model.fingerprint() != job.fingerprints["model.path"]):
            raise InputError(f"{model} is not the model that {source.folder} was trained from. Give that as --base.")
    return model


@contextmanager
def _new_folder(name: str, source: Source, base: ModelFiles | None = None) -> Iterator[Path]:
    """Yields the output folder. What is written from a `base` gets the source's tokenizer over that of the base."""
    # Orbax starts JAX, which would otherwise take an accelerator and most of its memory.
    os.environ["JAX_PLATFORMS"] = "cpu"
    path = local_path("the output", name).resolve()
    if path.exists() and (path.is_file() or any(path.iterdir())):
        raise InputError(f"{name} exists already. Choose another output folder.")
    for folder in (source.folder, (base or source).folder):
        if path.is_relative_to(folder.resolve()):
            raise InputError(f"{name} lies inside {folder}, which is only read. Choose another output folder.")
    with as_input_error(f"Cannot write to {name}", OSError, SafetensorError), whole_folder(path) as folder:
        yield folder
        if base:
            prefer_tokenizer(source.description, folder)
