"""Keeps a run folder on an object store to one job. A store has no locks, so the holder shows that it is alive."""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from jaxrl.errors import InputError, log
from jaxrl.formats.stores import Store, StoreError

LEASE_FILE = ".lease"  # holds the job's token and a count of its heartbeats
BEAT_SECONDS = 10.0
SILENT_BEATS = 6  # after which a holder counts as dead. No two clocks are compared


class LeaseLost(InputError):
    pass


class Lease:
    def __init__(self, store: Store) -> None:
        self._store, self.token = store, uuid.uuid4().hex
        self._beats, self._released, self.is_lost = count(), threading.Event(), False

    @contextmanager
    def held(self, note: Path) -> Iterator[None]:
        """Holds the lease for the block. `note` has the token of this host's last job, which is known to have ended."""
        if (found := self._read()) and not (note.exists() and found[0] == note.read_text()):
            self._outwait(found)
        note.write_text(self.token)
        self._beat()
        (heart := threading.Thread(target=self._keep, name="lease", daemon=True)).start()
        try:
            yield
        finally:
            self._released.set()
            heart.join(BEAT_SECONDS)
            with suppress(InputError):  # the next job then waits it out
                self.check()
                self._store.delete(LEASE_FILE)

    def check(self) -> None:
        """Comes before each change to the store. A job that was frozen or cut off may have been taken for dead."""
        if self.is_lost or self._read()[:1] != [self.token]:
            self.is_lost = True
            raise LeaseLost(f"Another job has taken over {self._store.url}, or it was deleted. So this job stops.")

    def _outwait(self, found: list[str]) -> None:
        url, seconds = self._store.url, SILENT_BEATS * BEAT_SECONDS
        log.info(f"Another job has held {url}. Waiting up to {seconds:.0f} s, to see whether it still runs.")
        for _ in range(2 * SILENT_BEATS):
            time.sleep(BEAT_SECONDS / 2)
            if not (now := self._read()):
                return
            if now != found:
                raise InputError(f"Another job is running in {url}. Wait, or change output_dir.")

    def _keep(self) -> None:
        with suppress(LeaseLost):
            while not self._released.wait(BEAT_SECONDS):
                with suppress(StoreError):
                    self.check()
                    self._beat()

    def _beat(self) -> None:
        self._store.write(LEASE_FILE, f"{self.token} {next(self._beats)}".encode())

    def _read(self) -> list[str]:
        return (self._store.read(LEASE_FILE) or b"").decode(errors="replace").split()
