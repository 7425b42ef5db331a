"""What each rank does for checkpoints on an object store. The hosts share no disk: each has a working folder."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from jaxrl.formats.stores import HostPath, Store, in_threads
from jaxrl.run.checkpoints import ALGORITHM_STATE, MANIFEST
from jaxrl.run.checksums import Checksums, checksum_own_shards, checksums_of

ALWAYS_LOCAL = (MANIFEST, ALGORITHM_STATE)  # of each checkpoint. They are read before an engine is
STAGING = re.compile(r"(?<=^jax/)rank-\d+/")  # each JAX process writes its files under a folder of its own


@dataclass(frozen=True)
class StoredShards:
    """Each method is a task for `Engine.on_ranks`, and names a folder by its place in the run."""

    store: Store
    working: HostPath

    def join(self, token: str, *_: int) -> None:
        """Empties this host's working folder, unless the job with this token has done so."""
        folder = Path(self.working)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with self._turn():
            if not (owner := folder.parent / ".owner").exists() or owner.read_text() != token:
                if folder.exists():
                    shutil.rmtree(folder)
                folder.mkdir()
                owner.write_text(token)

    def upload(self, scratch: str, checkpoint: str, rank: int, ranks: int) -> Checksums:
        """Checksums and uploads the rank's own shards. One of several ranks then deletes them."""
        folder = Path(self.working, scratch)
        checksums = checksum_own_shards(folder, rank, ranks)
        try:
            in_threads(lambda x: self.store.upload(folder / x, f"{checkpoint}/{STAGING.sub('', x)}"), checksums)
        finally:
            for name in checksums if ranks > 1 else ():
                (folder / name).unlink()
        return {STAGING.sub("", name): checksum for name, checksum in checksums.items()}

    def download(self, checkpoint: str, expected: Checksums, *_: int) -> Checksums:
        """Fetches the files that this host lacks, in place of any other checkpoint. Returns their checksums."""
        folder = Path(self.working, checkpoint)
        self.evict(checkpoint)
        with self._turn():
            stored = self.store.objects(checkpoint)
            missing = [name for name in expected if f"{checkpoint}/{name}" in stored and not (folder / name).exists()]
            in_threads(lambda name: self.store.download(f"{checkpoint}/{name}", folder / name), missing)
            for name, checksum in (found := checksums_of(folder, missing)).items():
                if checksum != expected[name]:  # so that no later look takes it for checked
                    (folder / name).unlink()
            return found

    def evict(self, kept: str, *_: int) -> None:
        """Frees this host's disk of the checkpoints other than `kept`, which are all on the store."""
        folder = Path(self.working)
        with self._turn():
            for path in list(folder.glob("checkpoints/[0-9]*/*")):
                if path.parent != folder / kept and path.name not in ALWAYS_LOCAL:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

    def discard(self, name: str, *_: int) -> None:
        shutil.rmtree(Path(self.working, name), ignore_errors=True)

    def _turn(self) -> FileLock:
        """The ranks of a host share its working folder."""
        return FileLock(Path(self.working).parent / ".turn")
