"""checkpoints/<step>/: the engine's files, the algorithm's state, and a manifest that vouches for both."""

import json
import os
import sys
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load_file

from jaxrl.config.data import PROMPT_SETTINGS, DataConfig
from jaxrl.config.roles import POLICY
from jaxrl.engine.arrays import AlgorithmState
from jaxrl.engine.machine import call_in_child
from jaxrl.engine.protocol import Engine
from jaxrl.errors import InputError, as_input_error, log
from jaxrl.formats import huggingface as hf
from jaxrl.formats.files import copy_files, read_json_object, write_json
from jaxrl.formats.names import LANGUAGE, SCORE, component_of
from jaxrl.formats.peft import unpadded, write_modules
from jaxrl.formats.tensors import open_tensors, require_shapes, shapes_of, write_tensors
from jaxrl.formats.training_state import KINDS, TrainingState, backend_of, open_state, write_state
from jaxrl.models.first_release import goes_on_as_first_release
from jaxrl.models.model import Model, ModelFiles
from jaxrl.run.checksums import Checksums, checksums_of, file_names
from jaxrl.run.export import Policy, write_stop_tokens
from jaxrl.run.identity import Identity

FORMAT = 2  # 1 differs only in the layout of the algorithm's state, which the algorithm tells by its keys
MANIFEST = "manifest.json"
OLDEST_KEYS = {"format": int, "step": int, "job": dict, "crc32": dict}
ALGORITHM_STATE = "algorithm.safetensors"
UNTRAINED = "untrained.safetensors"
DESCRIPTION = "description"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @classmethod
    def whole_at(cls, folder: Path) -> "Checkpoint | None":
        """The checkpoint in `folder`, or None if that is a folder of another kind. A damaged one is refused."""
        if not (folder / MANIFEST).is_file() or not (folder / DESCRIPTION).is_dir():
            return None
        if damaged := cls(folder).damaged_file():
            raise InputError(f"{damaged} is missing or damaged. Use another checkpoint.")
        return cls(folder)

    @property
    def description(self) -> Path:
        """The folder of the policy's configs and tokenizer."""
        return self.folder / DESCRIPTION

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return read_json_object(self.folder / MANIFEST)

    @property
    def job(self) -> Identity:
        return Identity.from_record(self.manifest["job"])

    @property
    def backend(self) -> str:
        return backend_of(self.folder)

    @property
    def is_adapter(self) -> bool:
        """Whether it holds an adapter for the job's model.path. With another merged into that, it is a whole model."""
        return bool(self.job.config.model.lora) and not self.job.merged_adapter

    def damaged_file(self, ask_ranks: Callable[[Checksums], Sequence[Checksums]] = lambda _: ()) -> Path | None:
        """The first file that is missing or fails its checksum, if any. Those that no rank checks are read here."""
        try:
            manifest = dict(self.manifest)
        except InputError:
            return self.folder / MANIFEST
        # The oldest manifests have no checksum. A flipped bit in the checksum's key does not make one of those.
        is_oldest = {key: type(value) for key, value in manifest.items()} == OLDEST_KEYS and manifest["format"] == 1
        if not is_oldest and manifest.pop("own_crc32", None) != _manifest_checksum(manifest):
            return self.folder / MANIFEST
        require_known_format(self.folder / MANIFEST, manifest.get("format"), FORMAT)
        reports = [*ask_ranks(expected := self.manifest["crc32"])]
        reports.append(checksums_of(self.folder, set(expected).difference(*reports)))
        damaged = {name for report in reports for name in report if report[name] != expected[name]}
        damaged |= set(expected).difference(*reports)
        return self.folder / min(damaged) if damaged else None

    def state(self) -> TrainingState:
        """The trained weights and Adam's state. Tensors other than those that the job trains are refused."""
        state, shapes = open_state(self.folder), self.job.shapes
        expected = {f"{kind}/{name}": tuple(map(int, shapes[name].split("x"))) for kind in KINDS for name in shapes}
        require_shapes(self.folder, shapes_of(state.tensors), expected)
        return TrainingState({name: state.tensors[name] for name in expected}, state.adam_count)

    def policy(self) -> Policy:
        prefix, stored = f"weights/{POLICY}/", self.state().tensors
        tensors = {name.removeprefix(prefix): stored[name] for name in stored if name.startswith(prefix)}
        if lora := self.job.config.model.lora:
            return Policy(*unpadded(self.description, tensors, lora.rank, lora.alpha))
        return Policy(tensors | open_tensors(*self.folder.glob(UNTRAINED)))

    def as_model(self, key: str) -> ModelFiles:
        """The checkpoint as a whole model, which it is only if every weight was trained."""
        policy, config = self.policy(), read_json_object(self.description / hf.CONFIG_FILE)
        if policy.lora:
            raise InputError(f"{key} ({self.folder}) holds a LoRA adapter, where a whole model is needed.")
        config = hf.as_classifier(config) if SCORE in policy.tensors else config
        model = ModelFiles(key, str(self.folder), None, self.description, config, policy.tensors)
        return model.with_first_release(goes_on_as_first_release(self.description))

    def convert(self, backend: str, folder: Path) -> None:
        """Writes the same checkpoint in the format of `backend`."""
        write_state(folder, backend, self.state())
        copy_files(self.folder, folder, (ALGORITHM_STATE, UNTRAINED, f"{DESCRIPTION}/**/*"))
        _seal(folder, self.manifest["step"], self.job, {})

    def complete(self, step: int, job: Identity, policy: Model, state: AlgorithmState, shards: Checksums) -> None:
        """Adds all the rest to the `shards` that an engine's ranks have written and checksummed."""
        write_tensors(self.folder / ALGORITHM_STATE, state)
        if not job.config.model.lora and (untrained := _untrained(job, policy.base)):
            write_tensors(self.folder / UNTRAINED, untrained)
        _describe(self.description, step, policy, job.config.data)
        _seal(self.folder, step, job, shards)

    def restore(self, engine: Engine) -> AlgorithmState:
        """Loads the engine's state, from either engine's format, and returns the algorithm's."""
        if self.backend == engine.backend:
            engine.restore(self.folder)
        else:
            log.info(f"Converting it from {self.backend} to {engine.backend}.")
            scratch = partial(TemporaryDirectory, ".partial", ".", self.folder.parent, ignore_cleanup_errors=True)
            failure = f"{self.folder} could not be converted, and is as it was"
            with as_input_error(failure, OSError), scratch() as converted:
                # A child converts, so that this process imports one framework only, and keeps the accelerator.
                child = call_in_child(partial(self._convert_as_child, engine.backend, Path(converted)), capture=True)
                if child.returncode:
                    raise InputError(f"{failure}.\n{child.stderr.decode(errors='replace').strip()}")
                engine.restore(Path(converted))
        return self.algorithm_state()

    def algorithm_state(self) -> AlgorithmState:
        return load_file(self.folder / ALGORITHM_STATE)

    def _convert_as_child(self, backend: str, folder: Path) -> None:
        os.environ["JAX_PLATFORMS"] = "cpu"  # Orbax starts JAX, which would take an accelerator
        try:
            self.convert(backend, folder)
        except (InputError, OSError, SafetensorError) as error:
            sys.exit(str(error))


def require_known_format(path: Path, found: object, newest: int) -> None:
    if isinstance(found, int) and found > newest:
        raise InputError(f"{path} has format {found}, and this jaxrl reads up to format {newest}. Upgrade jaxrl.")


def _untrained(job: Identity, base: ModelFiles) -> dict[str, Any]:
    """What a checkpoint of a whole decoder lacks to be a whole model, such as a frozen vision encoder."""
    never_trained = base.architecture.buffers | base.architecture.routers
    others = [name for name in base.weights if component_of(name) != LANGUAGE or name in never_trained]
    if not job.config.algorithm.trains_reward_model:
        others += [name for name in base.weights if name.startswith(hf.MTP)]
    return {name: base.weights[name].whole() for name in others if f"{POLICY}/{name}" not in job.shapes}


def _describe(folder: Path, step: int, policy: Model, data: DataConfig) -> None:
    copy_files(policy.base.folder, folder, (hf.CONFIG_FILE, hf.GENERATION_FILE, *hf.PROCESSOR_FILES))
    if policy.base.own_weights:  # a merged adapter may have changed its vocabulary
        write_json(folder / hf.CONFIG_FILE, policy.base.config)
    copy_files(policy.template_folder, folder, (hf.TEMPLATE_FILE,))
    copy_files(policy.tokenizer_folder, folder, hf.TOKENIZER_FILES)
    if policy.adapter:
        write_modules(folder, policy.adapter)
    if policy.image_settings:
        hf.write_image_settings(folder, policy.image_settings)
    write_stop_tokens(folder, policy)
    prompts = data.model_dump(mode="json", include=PROMPT_SETTINGS, exclude_defaults=True)
    if policy.new_template:
        hf.write_template(folder, policy.new_template)
        del prompts["chat_template"]  # it is now the model's own
    stamp = {"step": step, "chat_template": policy.chat_template, "data": prompts, "is_untied": policy.base.is_untied}
    stamp["as_first_release"] = policy.base.as_first_release
    if policy.chat_template and "chat_template_kwargs" in prompts:  # a reward model is read with them
        stamp["template_variables"] = prompts["chat_template_kwargs"]
    write_json(folder / hf.STAMP_FILE, stamp)


def _seal(folder: Path, step: int, job: Identity, known: Checksums) -> None:
    """Writes the manifest, with a checksum of every file."""
    checksums = dict(sorted((known | checksums_of(folder, file_names(folder) - known.keys())).items()))
    manifest = {"format": FORMAT, "step": step, "job": job.record(), "crc32": checksums}
    write_json(folder / MANIFEST, manifest | {"own_crc32": _manifest_checksum(manifest)})


def _manifest_checksum(manifest: dict[str, Any]) -> int:
    """The manifest's CRC-32. Every format computes it so, or a flipped bit could be taken for a newer format."""
    return zlib.crc32(json.dumps(manifest).encode())
