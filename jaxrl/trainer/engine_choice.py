"""Which engine `backend: auto` stands for. It is chosen before either is imported, from the models' configs alone."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from jaxrl.config import Config
from jaxrl.engine.machine import choose_backend, installed_accelerator
from jaxrl.engine.setup import Task
from jaxrl.errors import InputError
from jaxrl.formats import peft
from jaxrl.formats.files import read_json_object
from jaxrl.models.first_release import goes_on_as_first_release
from jaxrl.models.hub import find_folder, split_revision
from jaxrl.models.model import ModelFiles, find_model
from jaxrl.models.torch_import import import_torch
from jaxrl.run.checkpoints import DESCRIPTION
from jaxrl.run.reading import read_run
from jaxrl.trainer.resuming import resumes_as_first_release

TORCH_PACKAGES = ("torch", "peft", "array_api_compat")


def with_backend(config: Config, task: Task = "train", device: str | None = None) -> Config:
    """The config with torch in place of `auto`, if JAX lacks one of its models. `device` replaces the config's."""
    device = device or config.device
    if config.backend != "auto" or choose_backend("auto", device) == "torch":
        return config
    if not (reason := next(filter(None, _reasons(config, task)), None)):
        return config
    if (installed_accelerator() if device == "auto" else device) == "tpu":
        raise InputError(f"{reason} So it needs the torch engine, which does not run on a TPU.")
    import_torch(f"{reason} So it runs on the torch engine.", TORCH_PACKAGES)
    return config.model_copy(update={"backend": "torch"})


def _reasons(config: Config, task: Task) -> Iterator[str | None]:
    """Why JAX cannot run each of the algorithm's models. A reward model that it lacks needs no engine."""
    is_first = False
    # What cannot be opened is refused later, in its turn among the job's other faults.
    with suppress(InputError):
        if task == "train":
            folder, overwrite = read_run("output_dir", config.output_dir), config.overwrite
            config = folder.overwriting(config) if overwrite else folder.continuing(config)
            is_first = resumes_as_first_release(config, folder, overwrite)
    model, algorithm = config.model, config.algorithm
    named = [("model.path", model.path, model.revision, model.adapter)] * (task != "score")
    if task in ("train", "evaluate"):
        if model.reference:
            named.append(("model.reference", model.reference, model.reference_revision, model.reference_adapter))
        sources = (x.source for x in algorithm.roles.values() if x.source and (task == "train" or not x.is_trained))
        named += [(f"algorithm.{source}", *split_revision(getattr(algorithm, source)), None) for source in sources]
    for key, name, revision, adapter in named:
        with suppress(InputError):
            is_old_adapter = bool(adapter and goes_on_as_first_release(_description(key, *split_revision(adapter))[0]))
            yield _base(key, name, revision).with_first_release(is_first or is_old_adapter).why_listed


def _base(key: str, name: str, revision: str | None, may_be_adapter: bool = True) -> ModelFiles:
    """The whole model that a name stands on. Of a checkpoint it reads only the config, and checks no weights."""
    folder, commit = _description(key, name, revision)
    if may_be_adapter and (folder / peft.CONFIG_FILE).is_file():
        settings = read_json_object(folder / peft.CONFIG_FILE)
        base = _base(key, settings.get("base_model_name_or_path") or name, settings.get("revision"), False)
    else:
        base = ModelFiles(key, name, commit, folder, find_model(key, str(folder)).config)
    return base.with_first_release(goes_on_as_first_release(folder))


def _description(key: str, name: str, revision: str | None = None) -> tuple[Path, str | None]:
    folder, commit = find_folder(key, name, revision, with_adapter_weights=False)
    return folder / DESCRIPTION if (folder / DESCRIPTION).is_dir() else folder, commit
