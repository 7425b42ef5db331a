"""Keeps a run's logs, records and models on an object store as they are in its working folder.

A store renames nothing, so every change is ordered such that a kill between two requests leaves a run that resumes.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from jaxrl.formats.stores import Store, in_threads
from jaxrl.run.checksums import file_names
from jaxrl.run.folder import IDENTITY_FILE
from jaxrl.run.row_record import JOURNAL_FILE

MODEL = r"(?:earlier-\d+/)?(?:final|best)|\.best/\d+"
IN_MODEL = re.compile(rf"({MODEL})/.+")
RECORD = re.compile(
    r"(earlier-\d+/)?(metrics|samples|eval_samples|bad_rows)\.(jsonl|pending|damaged)|run\.json|config\.yaml"
    r"|rows\.(npz|journal)|report\.html|\.ended|thumbnails/\w+\.jpg|tensorboard/[^/]+|wandb/id"
)
# run.json makes it a run folder, and a journal must not outlive the record that it adds to.
FIRST = (IDENTITY_FILE, JOURNAL_FILE)
# A line of metrics vouches for its step's samples, and one that was pending is in metrics.jsonl by then.
LAST = ("metrics.jsonl", "metrics.pending")

Signature = tuple[int, int, int]  # a file's inode, size and time of change, which a renaming keeps


class Mirror:
    def __init__(self, store: Store, folder: Path) -> None:
        self._store, self._folder = store, folder
        self._stored: dict[str, Signature | None] = {}  # None for an object that may be in any state

    def pull(self, names: Iterable[str]) -> None:
        def download(name: str) -> None:
            self._store.download(name, self._folder / name)
            self._stored[name] = self._signature(name)

        in_threads(download, [name for name in names if name not in self._stored])

    def push(self) -> None:
        """Uploads what has changed. New things go first and deletions last, so what has moved is always somewhere."""
        names = filter(lambda name: RECORD.fullmatch(name) or IN_MODEL.fullmatch(name), file_names(self._folder))
        local = {name: self._signature(name) for name in names}
        changed = {name for name in local if local[name] != self._stored.get(name)}
        gone = self._stored.keys() - local.keys()
        records = set(filter(RECORD.fullmatch, changed)) - {*FIRST, *LAST}
        present, whole = _models(local), _models(name for name in self._stored if self._stored[name])

        for name in filter(changed.__contains__, FIRST):
            self._send(name)
        for wave in (records - self._stored.keys(), records & self._stored.keys()):
            in_threads(self._send, wave)
        for name in filter(changed.__contains__, LAST):
            self._send(name)
        for model in sorted(_models(changed | gone), key=lambda model: (model not in present, model in whole, model)):
            self._replace(model, [name for name in local if name.startswith(f"{model}/")])
        for name in filter(RECORD.fullmatch, gone):
            self._store.delete(name)
            del self._stored[name]

    def _replace(self, model: str, names: list[str]) -> None:
        """No file of the old model is left when the first of the new arrives, and its configs come last."""
        old = [name for name in self._stored if name.startswith(f"{model}/")]
        self._stored |= dict.fromkeys([*old, *names])
        try:
            self._store.begin(model)
            in_threads(self._send, [name for name in names if not name.endswith(".json")])
            in_threads(self._send, [name for name in names if name.endswith(".json")])
            self._store.finish(model)
        except BaseException:
            self._stored |= dict.fromkeys(names)  # so that the next push does it all again
            raise
        for name in set(old) - set(names):
            del self._stored[name]

    def _send(self, name: str) -> None:
        file, signature = self._folder / name, self._signature(name)
        if not IN_MODEL.fullmatch(name):
            self._store.write(name, file.read_bytes())  # in one read, since a tracker's thread may be adding to it
        elif source := next((x for x, known in list(self._stored.items()) if known == signature), None):
            self._store.copy(source, self._store, name)
        else:
            self._store.upload(file, name)
        self._stored[name] = signature

    def _signature(self, name: str) -> Signature:
        stat = (self._folder / name).stat()
        return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _models(names: Iterable[str]) -> set[str]:
    return {found[1] for found in map(IN_MODEL.fullmatch, names) if found}
