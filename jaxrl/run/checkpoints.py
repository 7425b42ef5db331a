"""checkpoints/<step>/: the engine's files, the algorithm's state, and a manifest that vouches for both."""

import zlib
from dataclasses import dataclass
from pathlib import Path

from safetensors.numpy import load_file

from converters.errors import InputError
from converters.files import read_json_object, whole_folder, write_json
from converters.tensors import write_tensors
from jaxrl.engine import AlgorithmState, Engine
from jaxrl.run.terminal import say

FORMAT = 1
MANIFEST = "manifest.json"
ALGORITHM_STATE = "algorithm.safetensors"


@dataclass(frozen=True)
class Checkpoints:
    folder: Path

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def save(self, step: int, engine: Engine, state: AlgorithmState) -> None:
        with whole_folder(self.folder / str(step)) as folder:
            engine.save(folder)
            write_tensors(folder / ALGORITHM_STATE, state)
            files = sorted(path for path in folder.rglob("*") if path.is_file())
            checksums = {path.relative_to(folder).as_posix(): _checksum(path) for path in files}
            write_json(folder / MANIFEST, {"format": FORMAT, "step": step, "crc32": checksums})

    def newest_whole(self) -> int:
        """The step to resume from, or 0 for a run that has saved nothing."""
        steps = self.steps()
        for step in reversed(steps):
            damaged = _damaged_file(self.folder / str(step))
            if not damaged:
                return step
            say(f"warning: checkpoint {step} is passed over, because {damaged} is missing or damaged.")
        if steps:
            raise InputError(f"No checkpoint in {self.folder} is whole. Restore one, or choose another output_dir.")
        return 0

    def restore(self, step: int, engine: Engine) -> AlgorithmState:
        engine.restore(self.folder / str(step))
        return load_file(self.folder / str(step) / ALGORITHM_STATE)


def require_known_format(path: Path, found: object, known: int) -> None:
    if found != known:
        raise InputError(f"{path} has format {found}, and this jaxrl reads format {known}. Upgrade jaxrl.")


def _damaged_file(folder: Path) -> Path | None:
    try:
        manifest = read_json_object(folder / MANIFEST)
    except InputError:
        return folder / MANIFEST
    require_known_format(folder / MANIFEST, manifest.get("format"), FORMAT)
    for name, checksum in manifest["crc32"].items():
        if not (folder / name).is_file() or _checksum(folder / name) != checksum:
            return folder / name
    return None


def _checksum(path: Path) -> int:
    """Orbax restores a flipped bit without noticing."""
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
