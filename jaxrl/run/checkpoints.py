"""checkpoints/<step>/: the engine's files, the algorithm's state, and a manifest that vouches for both."""

import json
import logging
import os
import re
import shutil
import sys
import zlib
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.numpy import load_file

from jaxrl.config.roles import POLICY
from jaxrl.engine.arrays import AlgorithmState
from jaxrl.engine.machine import call_in_child
from jaxrl.engine.pools import writer
from jaxrl.engine.protocol import Engine
from jaxrl.errors import InputError
from jaxrl.formats.files import copy_files, read_json_object, whole_folder, write_json
from jaxrl.formats.huggingface import (
    CONFIG_FILE,
    GENERATION_FILE,
    PROCESSOR_FILES,
    STAMP_FILE,
    TEMPLATE_FILE,
    TOKENIZER_FILES,
    as_classifier,
    write_image_settings,
)
from jaxrl.formats.names import LANGUAGE, SCORE, component_of
from jaxrl.formats.tensors import Stored, open_tensors, require_shapes, shapes_of, under, write_tensors
from jaxrl.formats.training_state import KINDS, TrainingState, backend_of, open_state, write_state
from jaxrl.models.model import Model, ModelFiles
from jaxrl.run.export import Policy
from jaxrl.run.identity import Identity

log = logging.getLogger(__name__)

FORMAT = 2  # 1 differs only in the layout of the algorithm's state, which the algorithm tells by its keys
MANIFEST = "manifest.json"
ALGORITHM_STATE = "algorithm.safetensors"
UNTRAINED = "untrained.safetensors"
DESCRIPTION = "description"


class WriteFailed(InputError):
    """A checkpoint could not be written, as on a full disk."""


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

    def damaged_file(self) -> Path | None:
        """The first file that is missing or fails its checksum, if any."""
        try:
            manifest = dict(self.manifest)
        except InputError:
            return self.folder / MANIFEST
        # The oldest manifests have four keys and no checksum. A flipped bit in the checksum's key still leaves five.
        if manifest.pop("own_crc32", None) != _manifest_checksum(manifest) and len(self.manifest) > 4:
            return self.folder / MANIFEST
        require_known_format(self.folder / MANIFEST, manifest.get("format"), FORMAT)
        for name, checksum in self.manifest["crc32"].items():
            if not (self.folder / name).is_file() or _checksum(self.folder / name) != checksum:
                return self.folder / name
        return None

    def state(self) -> TrainingState:
        """The trained weights and Adam's state. Tensors other than those that the job trains are refused."""
        state, shapes = open_state(self.folder), self.job.shapes
        expected = {f"{kind}/{name}": tuple(map(int, shapes[name].split("x"))) for kind in KINDS for name in shapes}
        require_shapes(self.folder, shapes_of(state.tensors), expected)
        return TrainingState({name: state.tensors[name] for name in expected}, state.adam_count)

    def policy(self) -> Policy:
        tensors, lora = under(f"weights/{POLICY}/", self.state().tensors), self.job.config.model.lora
        if lora:
            return Policy.of_adapter(tensors, lora.rank, lora.alpha)
        return Policy(tensors | open_tensors(*self.folder.glob(UNTRAINED)))

    def as_model(self, key: str) -> ModelFiles:
        """The checkpoint as a whole model, which it is only if every weight was trained."""
        policy, config = self.policy(), read_json_object(self.description / CONFIG_FILE)
        if policy.lora:
            raise InputError(f"{key} ({self.folder}) holds a LoRA adapter, where a whole model is needed.")
        config = as_classifier(config) if SCORE in policy.tensors else config
        return ModelFiles(key, str(self.folder), None, self.description, config, policy.tensors)

    def convert(self, backend: str, folder: Path) -> None:
        """Writes the same checkpoint in the format of `backend`."""
        write_state(folder, backend, self.state())
        copy_files(self.folder, folder, (ALGORITHM_STATE, UNTRAINED, f"{DESCRIPTION}/**/*"))
        _seal(folder, self.manifest["step"], self.job)

    def restore(self, engine: Engine) -> AlgorithmState:
        if self.backend == engine.backend:
            engine.restore(self.folder)
        else:
            self._restore_converted(engine)
        return load_file(self.folder / ALGORITHM_STATE)

    def _restore_converted(self, engine: Engine) -> None:
        """A child process converts, so that this one imports one framework only, and the accelerator stays its own."""
        log.info(f"Converting it from {self.backend} to {engine.backend}.")
        converted = self.folder.with_name(".converted")
        shutil.rmtree(converted, ignore_errors=True)
        try:
            child = call_in_child(partial(self._convert_as_child, engine.backend, converted), capture=True)
            if child.returncode:
                reason = child.stderr.decode(errors="replace").strip()
                raise InputError(f"{self.folder} could not be converted, and is as it was.\n{reason}")
            engine.restore(converted)
        finally:
            shutil.rmtree(converted, ignore_errors=True)

    def _convert_as_child(self, backend: str, folder: Path) -> None:
        os.environ["JAX_PLATFORMS"] = "cpu"  # Orbax starts JAX, which would take an accelerator
        try:
            folder.mkdir()
            self.convert(backend, folder)
        except (InputError, OSError, SafetensorError) as error:
            sys.exit(str(error))


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def at(self, step: int) -> Checkpoint:
        return Checkpoint(self.folder / str(step))

    def save(self, step: int, job: Identity, policy: Model, engine: Engine, state: AlgorithmState) -> Future[None]:
        """Writes a checkpoint in the background. Its folder gets its name only when all of it is on the disk."""

        def finish(unfinished: ExitStack, state: AlgorithmState) -> None:
            with self._as_one_error(step), unfinished:
                written.result()
                write_tensors(folder / ALGORITHM_STATE, state)
                if untrained := _untrained(job, policy.base):
                    write_tensors(folder / UNTRAINED, {name: tensor.whole() for name, tensor in untrained.items()})
                _describe(Checkpoint(folder).description, step, policy)
                _seal(folder, step, job)

        with self._as_one_error(step), ExitStack() as unfinished:
            folder = unfinished.enter_context(whole_folder(self.at(step).folder))
            written = engine.save(folder)
            return writer.submit(finish, unfinished.pop_all(), dict(state))

    def remove(self, step: int) -> None:
        """Deletes a checkpoint. It is renamed first, so that a kill cannot leave half of it under its name."""
        shutil.rmtree(self.at(step).folder.rename(self.folder / f".{step}.removed"), ignore_errors=True)

    def remove_leftovers(self) -> None:
        """Deletes the scratch folders that a killed run left behind."""
        for suffix in ("partial", "replaced", "removed"):
            for path in self.folder.glob(f".*.{suffix}"):
                shutil.rmtree(path, ignore_errors=True)

    @contextmanager
    def _as_one_error(self, step: int) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:  # Orbax's store raises ValueError
            cause = getattr(error, "strerror", None) or re.sub(r" \[\w[\w ]*=.*", "", str(error), flags=re.DOTALL)
            raise WriteFailed(
                f"The checkpoint of step {step} could not be written to {self.folder} ({cause})."
            ) from error

    def newest_whole(self) -> int:
        """The step to resume from, or 0 for a run that has saved nothing."""
        steps = self.steps()
        for step in reversed(steps):
            damaged = self.at(step).damaged_file()
            if not damaged:
                return step
            log.warning(f"checkpoint {step} is passed over, because {damaged} is missing or damaged.")
        if steps:
            raise InputError(f"No checkpoint in {self.folder} is whole. Restore one, or choose another output_dir.")
        return 0


def require_known_format(path: Path, found: object, newest: int) -> None:
    if found not in range(1, newest + 1):
        raise InputError(f"{path} has format {found}, and this jaxrl reads up to format {newest}. Upgrade jaxrl.")


def _untrained(job: Identity, base: ModelFiles) -> dict[str, Stored]:
    """What a checkpoint of a whole decoder lacks to be a whole model, such as a frozen vision encoder."""
    if job.config.model.lora:
        return {}
    others = [name for name in base.weights if component_of(name) != LANGUAGE or name in base.architecture.buffers]
    return {name: base.weights[name] for name in others if f"{POLICY}/{name}" not in job.shapes}


def _describe(folder: Path, step: int, policy: Model) -> None:
    copy_files(policy.base.folder, folder, (CONFIG_FILE, GENERATION_FILE, *PROCESSOR_FILES))
    copy_files(policy.template_folder, folder, (TEMPLATE_FILE,))
    copy_files(policy.tokenizer_folder, folder, TOKENIZER_FILES)
    if policy.image_settings:
        write_image_settings(folder, policy.image_settings)
    write_json(folder / STAMP_FILE, {"step": step, "chat_template": policy.chat_template})


def _seal(folder: Path, step: int, job: Identity) -> None:
    """Writes the manifest, with a checksum of every file."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    checksums = {path.relative_to(folder).as_posix(): _checksum(path) for path in files}
    manifest = {"format": FORMAT, "step": step, "job": job.record(), "crc32": checksums}
    write_json(folder / MANIFEST, manifest | {"own_crc32": _manifest_checksum(manifest)})


def _manifest_checksum(manifest: dict[str, Any]) -> int:
    """The manifest's CRC-32. Every format computes it so, or a flipped bit could be taken for a newer format."""
    return zlib.crc32(json.dumps(manifest).encode())


def _checksum(path: Path) -> int:
    """A file's CRC-32. Orbax itself restores a flipped bit without noticing."""
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
