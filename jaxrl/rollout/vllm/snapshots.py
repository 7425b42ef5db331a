"""The versions of a job's weights, as folders that the servers read."""

import shutil
import socket
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError

from jaxrl.config.roles import POLICY
from jaxrl.engine.phases import phase
from jaxrl.engine.protocol import Engine
from jaxrl.errors import as_input_error
from jaxrl.rollout.vllm.served_roles import ServedRoles


@dataclass(frozen=True)
class Snapshot:
    """A role's weights at one moment. Without a folder, they are those that the server started with."""

    name: str = ""  # of no other weights, in this run or another, so that nothing cached for those is read
    folder: Path | None = None
    is_whole: bool = False
    version: int = 0  # the updates that the weights have had

    @property
    def is_adapter(self) -> bool:
        return bool(self.folder) and not self.is_whole

    def remove(self) -> None:
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)


class SnapshotWriter:
    """Writes an engine's weights under `parent`. Only the thread that trains may call it.

    Its folder is named after the `run` folder, so that a resume on this host removes what a killed run left.
    """

    def __init__(self, engine: Engine, served: ServedRoles, parent: Path, run: Path) -> None:
        self._engine, self._served = engine, served
        # By inode, since containers may have different folders at one path.
        owner = f"{socket.gethostname()} {run.stat().st_dev} {run.stat().st_ino}"
        self._folder = parent / f"jaxrl-{uuid.uuid5(uuid.NAMESPACE_OID, owner).hex[:12]}"
        self._written_at: int | None = None
        self.close()

    def changed(self) -> dict[str, Snapshot]:
        """The snapshots of the roles that have changed since the last call. At first those are all."""
        if (now := self._engine.optimiser_steps) == self._written_at:
            return {}
        snapshots = {role: self._write(role) for role in (self._served.roles if self._written_at is None else [POLICY])}
        self._written_at = now
        return snapshots

    def close(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    @phase("weights")
    def _write(self, role: str) -> Snapshot:
        if self._served.is_base(role):
            return Snapshot()
        name = f"jaxrl-{role}-{uuid.uuid4().hex}"
        advice = "Make room there, or set rollout.weights_dir. The same command then resumes"
        with as_input_error(f"Cannot write to {self._folder.parent}", OSError, SafetensorError, advice=advice):
            self._folder.mkdir(parents=True, exist_ok=True)
            self._served.write(self._engine, role, self._folder / name)
        _share_files(self._folder / name)
        version = self._engine.updates() if role == POLICY else 0
        return Snapshot(name, self._folder / name, self._served.are_whole, version)


def _share_files(folder: Path) -> None:
    """Lets whoever may read the folder read its files. safetensors writes for the owner alone, whatever the umask."""
    with suppress(OSError):  # some mounts have no modes
        for file in folder.iterdir():
            file.chmod(folder.stat().st_mode & 0o666)
