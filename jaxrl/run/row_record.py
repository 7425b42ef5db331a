"""What a run folder keeps of a set's rows, so that a resume can tell which of them have changed."""

import io
import struct
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from jaxrl.data.row_sets import GONE, NONE, TRAIN, Data, LargeSet, Selection
from jaxrl.data.sources.mixing import UNKNOWN
from jaxrl.engine.arrays import Indices
from jaxrl.errors import InputError, as_input_error, log
from jaxrl.formats.files import flush_to_disk
from jaxrl.run.checkpoints import require_known_format

FORMAT = 1  # of the record and its journal
RECORD_FILE = "rows.npz"  # the sets as they were at the last start
JOURNAL_FILE = "rows.journal"  # what has been read of data.train since then, as `RowSet.journal` is told it
ENTRY = struct.Struct("<qq")


@dataclass(frozen=True)
class RowRecord:
    digests: Indices  # of each row, or of those that a stream has given
    tokens: Indices  # the digests of the rows that were checked, and otherwise 0
    is_bad: NDArray[np.bool_]
    selection: Selection
    files: int
    is_large: bool

    @classmethod
    def of(cls, data: Data, key: str) -> "RowRecord":
        rows, (train, held_out, joins) = data.sets[key], data.selections[key]
        is_bad = (digests := rows.digests()) == 0
        is_bad[[index for index, example in rows.checked.items() if not example]] = True
        is_bad[data.known_bad.get(key, NONE)] = True
        # A held-out row that is mended stays out, so that all evaluations are of the same rows.
        held_out = np.array([index for index in held_out if index != GONE and not is_bad[index]], np.int64)
        tokens, is_large = rows.token_digests(len(digests)), isinstance(rows, LargeSet)
        return cls(digests, tokens, is_bad, Selection(train, held_out, joins), rows.files_digest(), is_large)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, NDArray[Any]], key: str) -> "RowRecord":
        joins = tuple(map(tuple, arrays[f"{key}/joins"].tolist()))
        return cls(
            digests=arrays[f"{key}/digests"],
            tokens=arrays[f"{key}/tokens"],
            is_bad=arrays[f"{key}/is_bad"],
            selection=Selection(arrays[f"{key}/train"].astype(np.int64), arrays[f"{key}/held_out"], joins),
            files=int(arrays[f"{key}/files"]),
            is_large=bool(arrays[f"{key}/is_large"]),
        )

    def arrays(self, key: str) -> dict[str, NDArray[Any]]:
        """The record as its file holds it, under the set's config key."""
        return {
            f"{key}/digests": self.digests,
            f"{key}/tokens": self.tokens,
            f"{key}/is_bad": self.is_bad,
            f"{key}/train": self.selection.train,
            f"{key}/held_out": self.selection.held_out,
            f"{key}/joins": np.array(self.selection.joins, np.int64),
            f"{key}/files": np.array(self.files),
            f"{key}/is_large": np.array(self.is_large),
        }


def read_records(folder: Path, keys: list[str]) -> dict[str, RowRecord] | None:
    """The records by config key, or None for a run that the first release started."""
    if not (folder / RECORD_FILE).exists():
        return None
    try:
        with np.load(io.BytesIO((folder / RECORD_FILE).read_bytes())) as file:
            require_known_format(folder / RECORD_FILE, int(file["format"]), FORMAT)
            records = {key: RowRecord.from_arrays(file, key) for key in keys}
    except InputError:  # a newer format, which is no damage
        raise
    except (OSError, ValueError, KeyError, EOFError, BadZipFile, NotImplementedError):
        log.warning(f"{folder / RECORD_FILE} is damaged, so the data is compared only with the run's fingerprints.")
        return None
    journal = (folder / JOURNAL_FILE).read_bytes() if (folder / JOURNAL_FILE).is_file() else b""
    entries = np.frombuffer(journal[: len(journal) - len(journal) % ENTRY.size], "<i8").reshape(-1, 2)
    return records | {TRAIN: _with_entries(records[TRAIN], entries)}


def _with_entries(record: RowRecord, entries: Indices) -> RowRecord:
    indices, first = np.unique(entries[:, 0], return_index=True)
    is_new = indices >= len(record.digests)
    is_next = indices[is_new] == len(record.digests) + np.arange(is_new.sum())  # a full disk may have lost some
    added = entries[first[is_new][is_next], 1].astype(np.uint32)
    digests, is_bad = np.concatenate([record.digests, added]), np.pad(record.is_bad, (0, len(added)))
    bad = entries[entries[:, 1] == 0, 0]
    is_bad[bad[(bad >= 0) & (bad < len(digests))]] = True
    is_bad |= np.isin(digests, digests[is_bad]) & (digests != UNKNOWN)  # a mix or a stream may repeat a row
    return replace(record, digests=digests, tokens=np.pad(record.tokens, (0, len(added))), is_bad=is_bad)


@contextmanager
def recording_rows(data: Data, folder: Path) -> Iterator[None]:
    """Writes the record of a run that has claimed its folder, and keeps its journal until the block ends."""
    for change in data.changes:
        log.warning(change)
    arrays: dict[str, Any] = {"format": FORMAT}
    for key in data.sets:
        arrays |= RowRecord.of(data, key).arrays(key)
    with ExitStack() as stack:
        with as_input_error(f"Cannot write to {folder}", OSError, advice="Make room there. The same command resumes"):
            with (scratch := folder / f".{RECORD_FILE}.partial").open("wb") as file:
                np.savez(file, allow_pickle=False, **arrays)
            flush_to_disk(scratch)
            (folder / JOURNAL_FILE).unlink(missing_ok=True)  # first, since its indices are those of the old record
            scratch.replace(folder / RECORD_FILE)
            data.sets[TRAIN].journal = partial(_append, stack.enter_context((folder / JOURNAL_FILE).open("wb", 0)))
        stack.callback(setattr, data.sets[TRAIN], "journal", lambda index, digest: None)
        yield


def _append(journal: BinaryIO, index: int, digest: int) -> None:
    with suppress(OSError):  # a full disk must not end a step. The logs will say so
        journal.write(ENTRY.pack(index, digest))
