"""Tells what a folder holds, and opens it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jaxrl.errors import InputError
from jaxrl.formats import peft
from jaxrl.formats.experts import fused_experts
from jaxrl.formats.files import read_json_object
from jaxrl.formats.huggingface import CONFIG_FILE
from jaxrl.formats.names import from_file
from jaxrl.formats.orbax import open_orbax
from jaxrl.formats.stores import Store, fetch, is_url
from jaxrl.formats.tensors import PICKLED_MODEL_FILE, Stored, model_file_names, open_pickles
from jaxrl.models.first_release import goes_on_as_first_release
from jaxrl.models.hub import find_folder
from jaxrl.models.model import ModelFiles, find_model
from jaxrl.run.checkpoints import MANIFEST, Checkpoint
from jaxrl.run.export import Policy
from jaxrl.run.folder import IDENTITY_FILE, RunFolder
from jaxrl.run.reading import read_saved_run

ORBAX_FOLDER = "orbax"
KEY = "the source"  # in messages


@dataclass(frozen=True)
class Source:
    """What a command reads: a run, a checkpoint, an adapter or a whole model."""

    kind: str
    folder: Path
    policy: Policy
    model: ModelFiles | None = None  # a whole model is its own base
    base: str | None = None  # for the others, a folder or hub id
    base_revision: str | None = None
    checkpoint: Checkpoint | None = None

    @property
    def description(self) -> Path:
        """The folder of its configs and its tokenizer."""
        return self.checkpoint.description if self.checkpoint else self.folder

    @property
    def is_run(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.folder != self.folder


def open_source(name: str) -> Source:
    if is_url(name):
        is_run = Store(KEY, name).objects(IDENTITY_FILE)
        name = str(read_saved_run(KEY, name).path if is_run else fetch(KEY, name))
    folder = Path(name).expanduser().absolute()
    if is_on_hub := not folder.exists():
        folder, _ = find_folder(KEY, name)
    if RunFolder(str(folder)).holds_run:
        run = RunFolder(name)
        if not (step := run.newest_whole()):
            raise InputError(f"{name} is a run folder with no checkpoint.")
        return _open_checkpoint("a run folder", folder, run.checkpoint(step))
    if checkpoint := Checkpoint.whole_at(folder):
        return _open_checkpoint("a checkpoint", folder, checkpoint)
    if (folder / peft.CONFIG_FILE).is_file():
        policy, config = Policy(*peft.open_adapter(folder)), read_json_object(folder / peft.CONFIG_FILE)
        base, revision = config.get("base_model_name_or_path"), config.get("revision")
        return Source("a PEFT LoRA adapter", folder, policy, None, base, revision)
    if folder.is_dir() and not (folder / CONFIG_FILE).is_file():
        marks = ", ".join((IDENTITY_FILE, MANIFEST, peft.CONFIG_FILE, CONFIG_FILE))
        raise InputError(f"{name} is no run folder, checkpoint, adapter or model: it has none of {marks}.")

    model = find_model(KEY, name, folder.name) if is_on_hub else find_model(KEY, str(folder))
    model = model.with_first_release(goes_on_as_first_release(folder))
    has_safetensors = model.fetch_weights(or_pickles=True)
    pickles = [folder / file for file in model_file_names(folder, PICKLED_MODEL_FILE)]
    if not has_safetensors and (folder / ORBAX_FOLDER).is_dir():
        return Source("a model in Orbax's format", folder, Policy(open_orbax(folder / ORBAX_FOLDER)), model)
    if not has_safetensors and any(file.exists() for file in pickles):
        tensors = from_file(model.naming, open_pickles(*pickles))
        return Source("a pickled Hugging Face model", folder, _policy_of(model, tensors), model)
    return Source("a Hugging Face model", folder, _policy_of(model, model.open_files()), model)


def _policy_of(model: ModelFiles, tensors: Mapping[str, Stored]) -> Policy:
    """A model's tensors, in the layout in which jaxrl holds them, whichever its files have."""
    with suppress(InputError):  # a damaged config is refused where it is needed
        if not model.why_unsupported:
            tensors = fused_experts(tensors, model.architecture.tensor_shapes(()))
        elif model.why_listed:
            tensors = model.weights
    return Policy(tensors)


def _open_checkpoint(kind: str, folder: Path, checkpoint: Checkpoint) -> Source:
    model = checkpoint.job.config.model
    whole = None if model.lora else checkpoint.as_model(KEY)
    return Source(kind, folder, checkpoint.policy(), whole, model.path, model.revision, checkpoint)
