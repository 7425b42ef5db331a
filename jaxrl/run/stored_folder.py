"""A run folder on an object store. The job works in a local folder, and the store is the only record that counts."""

import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from jaxrl.config import Config
from jaxrl.config.fields import leaves
from jaxrl.engine.arrays import AlgorithmState
from jaxrl.engine.protocol import Engine
from jaxrl.errors import InputError, as_input_error, log
from jaxrl.formats.huggingface import STAMP_FILE
from jaxrl.formats.stores import INCOMPLETE, HostPath, Store, StoreError, cache_place, in_threads, is_url
from jaxrl.models.model import ModelFiles
from jaxrl.run.checkpoints import MANIFEST
from jaxrl.run.checksums import Checksums, OnRanks, alone, file_names
from jaxrl.run.folder import RunFolder
from jaxrl.run.identity import Identity, flat_settings
from jaxrl.run.lease import LEASE_FILE, Lease
from jaxrl.run.mirror import MODEL, RECORD, Mirror
from jaxrl.run.stored_shards import ALWAYS_LOCAL, StoredShards

KEY = "output_dir"
WORKING = "runs"  # the part of the cache that holds working folders
SYNC_SECONDS = 60.0
TIME_SHARE = 0.02  # the most of a long run's time that goes to uploads of its logs between checkpoints
# The marks that a job leaves in what it is writing or deleting.
MARK = re.compile(rf"((?:{MODEL}|checkpoints/\d+|\.dry-run|\.\w+\.fresh)/)?{re.escape(INCOMPLETE)}")
# All that is read before a run resumes, or for its report.
OUTLINE = re.compile(
    rf"(?!earlier-)({RECORD.pattern})|(final|best)/{STAMP_FILE}|checkpoints/\d+/({'|'.join(ALWAYS_LOCAL)})"
)


def working_folder(location: str) -> Path:
    """Where on this host a job writes its run."""
    return Path(HostPath(cache_place(WORKING, location))) if is_url(location) else RunFolder(location).path


@contextmanager
def open_run(location: str) -> Iterator[RunFolder]:
    """The folder for a job to train in."""
    if not is_url(location):
        yield RunFolder(location)
        return
    with (folder := StoredRunFolder(location)).opened():
        yield folder


class StoredCheckpoints(RunFolder):
    """A working folder whose checkpoints go to the store. `place` is where in the run it lies, for a scratch run."""

    remedy = "Check the store, and the room on each host's disk"

    def __init__(self, shards: StoredShards, lease: Lease, place: str = "") -> None:
        super().__init__(str(Path(shards.working, place)), f"{shards.store.url}/{place}".rstrip("/"))
        self._shards, self._store, self._lease, self._ranks = shards, shards.store, lease, 1

    def share_work(self, on_ranks: OnRanks) -> None:
        super().share_work(on_ranks)
        self._ranks = len(self._await(partial(self._shards.join, self._lease.token)))

    def damaged_file(self, step: int) -> Path | None:
        """Downloads the checkpoint to each host, which checks what has arrived."""
        return self.checkpoint(step).damaged_file(partial(self._download, step))

    def restore(self, step: int, engine: Engine) -> AlgorithmState:
        self._bring_back(step, to_each_host=True)
        if self._ranks == 1:
            return super().restore(step, engine)
        if (checkpoint := self.checkpoint(step)).backend != engine.backend:
            raise InputError(
                f"{self.location} was saved by {checkpoint.backend}, and several ranks cannot convert it on a store. "
                f"Run `jaxrl convert to-engine {engine.backend}` on it, and upload the result."
            )
        engine.restore(self._on_each_host(checkpoint.folder))
        return checkpoint.algorithm_state()

    def write_model(self, step: int, base: ModelFiles, folder: Path) -> None:
        self._bring_back(step, to_each_host=False)
        super().write_model(step, base, folder)

    @contextmanager
    def new_checkpoint(self, step: int) -> Iterator[Path]:
        name = self._name(self.checkpoint(step).folder)
        self.sync()  # first, so that no checkpoint on the store is ahead of its logs
        self._lease.check()
        self._store.begin(name)
        self._on_ranks(partial(self._shards.evict, ""))
        try:
            with super().new_checkpoint(step) as scratch:
                yield scratch
                stored = self._store.objects(name)
                rest = [x for x in file_names(scratch) if f"{name}/{x}" not in stored and x != MANIFEST]
                in_threads(lambda x: self._store.upload(scratch / x, f"{name}/{x}"), rest)
                self._lease.check()
                self._store.upload(scratch / MANIFEST, f"{name}/{MANIFEST}")
                self._store.finish(name)
        except Exception:
            with suppress(InputError):  # or the next start does it
                self._remove(name)
            raise

    def save_shards(self, step: int, scratch: Path, engine: Engine) -> tuple[Future[None], Future[list[Checksums]]]:
        upload = partial(self._shards.upload, self._name(scratch), self._name(self.checkpoint(step).folder))
        return engine.save(self._on_each_host(scratch)), self._on_ranks(upload)

    def remove_checkpoint(self, step: int) -> None:
        try:
            self._remove(self._name(self.checkpoint(step).folder))
        except StoreError as error:
            log.warning(f"{error} That is tried again after the next checkpoint.")
        else:
            super().remove_checkpoint(step)

    def _bring_back(self, step: int, to_each_host: bool) -> None:
        """Downloads what is lacking of a checkpoint that this job has written or checked."""
        folder, expected = self.checkpoint(step).folder, self.checkpoint(step).manifest["crc32"]
        reports = self._download(step, expected, to_each_host)
        for name, checksum in expected.items():
            if not (folder / name).exists() or any(found.get(name, checksum) != checksum for found in reports):
                raise StoreError(f"{self.shown(folder / name)} is missing or damaged.")

    def _download(self, step: int, expected: Checksums, to_each_host: bool = True) -> list[Checksums]:
        name = self._name(self.checkpoint(step).folder)
        return self._await(partial(self._shards.download, name, expected), to_each_host)

    def _remove(self, name: str) -> None:
        self._lease.check()
        self._store.remove(name)

    def _await(self, task: Callable[[int, int], Any], on_each_rank: bool = True) -> list[Any]:
        try:
            return (self._on_ranks if on_each_rank else alone)(task).result()
        except OSError as error:  # which is also how one of several ranks reports a failed request
            raise StoreError(f"Cannot keep a copy of {self.location} on this job's disks ({error})") from error

    def _name(self, path: Path) -> str:
        return path.relative_to(self._shards.working).as_posix()

    def _on_each_host(self, path: Path) -> PathLike[str]:
        return HostPath(self._shards.working.place / self._name(path)) if self._ranks > 1 else path


class StoredRunFolder(StoredCheckpoints):
    def __init__(self, url: str) -> None:
        store = Store(KEY, url)
        if store.is_bucket:
            raise InputError(f"{KEY}: {url} is a whole bucket. Name a folder in it, such as {store.url}/run.")
        super().__init__(StoredShards(store, HostPath(cache_place(WORKING, url))), Lease(store))
        self._mirror, self._due = Mirror(store, self.path), 0.0

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Takes the lease, which also shows that the store can be written to, and starts from what the store holds."""
        with ExitStack() as held:
            with as_input_error(f"{KEY}: cannot write to its working folder, {self.path}", OSError):
                self.path.parent.mkdir(parents=True, exist_ok=True)
                try:
                    held.enter_context(FileLock(self.path.parent / ".lock").acquire(blocking=False))
                except Timeout:
                    raise InputError(f"Another job is running in {self.location}. Wait, or change {KEY}.") from None
                held.enter_context(self._lease.held(self.path.parent / LEASE_FILE))
                self._shards.join(self._lease.token)
                self._pull_outline()
            yield

    @contextmanager
    def claim(self, job: Identity, steps: int) -> Iterator[int]:
        with self._writing():
            self._mirror.pull(name for name in self._names if re.match(r"(final|best|\.best/\d+)/", name))
        with super().claim(job, steps) as done:
            try:
                yield done
            except BaseException as error:
                if not isinstance(error, KeyboardInterrupt):  # after a second Ctrl-C, nothing is waited for
                    with suppress(InputError):  # which must not hide the error
                        self.sync(is_needed=False)
                raise
            self.sync()
            self._await(partial(self._shards.discard, self._name(self.checkpoints)))

    def sync(self, is_needed: bool = True) -> None:
        started = time.monotonic()
        try:
            self._lease.check()
            self._mirror.push()
        except StoreError as error:
            if is_needed:
                raise
            log.warning(f"{error} The logs there are not up to date.")
        self._due = started + max(SYNC_SECONDS, (time.monotonic() - started) / TIME_SHARE)

    def sync_if_due(self) -> None:
        if time.monotonic() >= self._due or self._lease.is_lost:
            self.sync(is_needed=False)

    @contextmanager
    def scratch_run(self, name: str) -> Iterator[RunFolder]:
        """Several ranks need the store to bring their shards together."""
        if self._ranks == 1:
            with super().scratch_run(name) as scratch:
                yield scratch
            return
        self._lease.check()
        self._store.begin(name)
        (scratch := StoredCheckpoints(self._shards, self._lease, name)).share_work(self._on_ranks)
        scratch.path.mkdir(exist_ok=True)
        try:
            yield scratch
        finally:
            with suppress(InputError, RuntimeError):  # the next start does it, if the store or an engine call failed
                self._await(partial(self._shards.discard, name))
                self._remove(name)

    def move_aside(self, config: Config) -> None:
        """Copies the run to `<name>.old-N`, and only then deletes it."""
        if not (names := self._store.objects().keys() - {LEASE_FILE}):
            return
        for key, value in leaves("", flat_settings(config)):
            if key != f".{KEY}" and f"{value}/".startswith((f"{self.location}/", f"{self.path}/")):
                raise InputError(f"overwrite would move {self.location}, and {value} is in use there. Change {KEY}.")
        places = (Store(KEY, f"{self.location}.old-{number}") for number in count(1))
        moved = next(place for place in places if not (found := place.objects()) or INCOMPLETE in found)
        moved.begin("")
        in_threads(lambda name: self._store.copy(name, moved, name), names)
        moved.finish("")
        self._lease.check()
        self._store.write(INCOMPLETE, b"")
        with self._writing():
            shutil.rmtree(self.path)
            self._mirror = Mirror(self._store, self.path)
            self._pull_outline()
        log.info(f"What was in {self.location} is now in {moved.url}.")

    def _pull_outline(self) -> None:
        """Clears away what a killed job was writing or deleting, and downloads the small files of the rest."""
        names = self._store.objects().keys() - {LEASE_FILE}
        for folder in (marked := incomplete_folders(names)):
            self._store.remove(folder.rstrip("/"), but=[LEASE_FILE])
        self._names = [name for name in names if not name.startswith(marked)]
        self.path.mkdir(exist_ok=True)
        for found in filter(None, map(re.compile(r"(final|best|checkpoints/\d+|earlier-\d+)/").match, self._names)):
            (self.path / found[1]).mkdir(parents=True, exist_ok=True)
        outline = set(filter(OUTLINE.fullmatch, self._names))
        of_checkpoints = {name for name in outline if name.startswith("checkpoints/")}
        in_threads(lambda name: self._store.download(name, self.path / name), of_checkpoints)
        self._mirror.pull(outline - of_checkpoints)


def incomplete_folders(names: Iterable[str]) -> tuple[str, ...]:
    """The folders that are marked among a run's objects, each with its last slash. The whole run is ""."""
    return tuple(found[1] or "" for found in map(MARK.fullmatch, names) if found)
