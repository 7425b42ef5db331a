"""The data with which a run goes on. Bad rows may be mended; any other change needs data.accept_changes."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from jaxrl.config.data import DataConfig, Source
from jaxrl.data.datasets import LargeDataset, rows_drawn
from jaxrl.data.row_sets import EVAL, TRAIN, Data, LargeSet, RowSet, Selection, SmallSet, StreamSet
from jaxrl.data.sources.row import Row
from jaxrl.engine.arrays import Indices
from jaxrl.errors import InputError
from jaxrl.run.folder import RunFolder
from jaxrl.run.identity import Identity
from jaxrl.run.row_changes import Changes, joined
from jaxrl.run.row_record import RowRecord, read_records

MOST_REMOVED = 0.25  # of a set. With more, it is another set
DIGEST = 64  # characters. A large set's fingerprint is that of its sample's tokens, and then that of all its rows


@dataclass(frozen=True)
class Resume:
    """A job's data against that of the run in its folder."""

    folder: RunFolder
    earlier: Identity
    config: DataConfig

    def data(self, data: Data) -> Data:
        """The data with each row in the place that the run gave it. A change that is not allowed is refused."""
        records = read_records(self.folder.path, list(data.sets))
        return self._by_fingerprints(data) if records is None else self._by_records(data, records)

    @property
    def _position(self) -> int:
        for step in sorted(self.folder.saved_steps(), reverse=True):
            with suppress(OSError, SafetensorError):  # the run passes over a damaged checkpoint too
                state = self.folder.checkpoint(step).algorithm_state()
                return rows_drawn(step, self.earlier.config.train.batch_size, state)
        return 0

    def _by_records(self, data: Data, records: dict[str, RowRecord]) -> Data:
        sets, selections, notes = dict(data.sets), dict(data.selections), list[str]()
        if not isinstance(rows := sets[TRAIN], StreamSet) and records[TRAIN].is_large != isinstance(rows, LargeSet):
            sets[TRAIN] = (LargeSet if records[TRAIN].is_large else SmallSet)(TRAIN, rows.reader, rows.rows)
        found = {key: Changes.find(sets[key], records[key], self._position) for key in sets}
        for key, changes in found.items():
            if not changes.is_mend:
                is_another = key == TRAIN and changes.removed > MOST_REMOVED * len(changes.moved)
                notes.append(self._accepted(f"the content of {key} differs: {_summary(changes)}", is_another))
            elif len(mended := np.union1d(changes.mended, changes.added)):
                notes.append(_mend_note(changes.rows, mended))
            elif gone := changes.removed_bad:
                notes.append(f"{key} has lost {gone:,} of its bad rows, and is otherwise the same. The run goes on.")
            if changes.is_mend or key == TRAIN:
                selections[key] = changes.selection(self._position)
        if sets != data.sets or not all(_is_same(selections[key], data.selections[key]) for key in sets):
            data = Data.of(sets, selections)
        for key, changes in found.items():
            if len(rows_now := changes.retokenised()):
                cause = "Their images, the set's `columns`, the tokenizer or jaxrl itself has changed"
                notes.append(self._accepted(f"{key} gives other tokens for {_some(sets[key], rows_now)}. {cause}"))
        if not notes and sets[TRAIN].files_digest() != records[TRAIN].files:
            compared = "that the run has read" if isinstance(sets[TRAIN], StreamSet) else "that were checked"
            notes.append(f"the files of {TRAIN} have changed, though not in the rows {compared}. The run goes on.")
        return replace(data, changes=tuple(notes), known_bad={key: found[key].still_bad for key in found})

    def _by_fingerprints(self, data: Data) -> Data:
        """For a run of the first release, which recorded one digest of all tokens, and listed its bad rows."""
        selections, notes = dict(data.selections), list[str]()
        for key, rows in data.sets.items():
            is_same = self._matches(data, key, None)
            if isinstance(rows, SmallSet) and not is_same:
                usable, is_same = self._usable_at_start(data, rows)
                mended = np.setdiff1d(rows.usable, usable)
                selections[key] = joined(rows, rows.released_selection(usable), mended, self._position)
                notes += [_mend_note(rows, mended)] if len(mended) and is_same else []
            if is_same:
                continue
            if self._has_same_rows(data, key):
                notes.append(
                    f"{key} is as it was, but gives other tokens or bad rows: this version of jaxrl reads some rows "
                    "differently from the one that started the run. The run goes on with them as they are read now."
                )
            else:
                change = (
                    f"the content of {key} differs, or the tokenizer does, or else this version of jaxrl reads some "
                    "rows differently from the one that started the run. The run's record cannot tell which"
                )
                notes.append(self._accepted(change))
        is_new = any(not _is_same(selections[key], data.selections[key]) for key in selections)
        return replace(Data.of(data.sets, selections) if is_new else data, changes=tuple(notes))

    def _usable_at_start(self, data: Data, rows: SmallSet) -> tuple[list[int], bool]:
        """The rows that the run could use when it started, and whether its fingerprints confirm that.

        Where they do not, the rows that it did not list as bad are the best guess.
        """
        listed = {(Path(row["file"]).name, row["row"]) for row in self.folder.bad_rows.read()}
        unlisted = [index for index, row in enumerate(rows.rows) if (_name(row), row.number) not in listed]
        for usable in (rows.usable, unlisted):
            if set(usable) <= set(rows.usable) and self._matches(data, rows.key, rows.released_selection(usable)):
                return usable, True
        return unlisted, False

    def _matches(self, data: Data, key: str, selection: Selection | None) -> bool:
        """Whether a set gives the recorded fingerprints, with this selection or else with that of a new run."""
        rows, recorded = data.sets[key], self.earlier.fingerprints
        train, held_out = (data.train, data.held_out) if selection is None else rows.datasets(selection)
        is_split = bool(self.config.eval_size) and not self.config.streaming
        # That release's digest of all rows took in the addresses of objects, and so could never be met again.
        end = DIGEST if isinstance(rows, LargeSet) and rows.rows.holds_objects else None
        has_train = key == EVAL or train.fingerprint()[:end] == recorded[TRAIN][:end]
        return has_train and (is_split != (key == TRAIN) or held_out.fingerprint() == recorded[EVAL])

    def _has_same_rows(self, data: Data, key: str) -> bool:
        """Whether the rows are known to be unchanged. Only a large set has a digest of them apart from its tokens."""
        key = key if key == TRAIN or self.config.eval else TRAIN
        if _settings(self.config, key) != _settings(self.earlier.config.data, key):
            return False
        rows, train = data.sets[key], data.train
        if not isinstance(train, LargeDataset) or not isinstance(rows, LargeSet):
            return False
        is_digested = not rows.rows.hub_files() and not rows.rows.holds_objects
        return is_digested and train.content == self.earlier.fingerprints[TRAIN][DIGEST:]

    def _accepted(self, change: str, is_another_set: bool = False) -> str:
        if is_another_set:
            way_on = "To train further on other data, give a checkpoint as the model of a new run"
            raise InputError(f"{self.folder.location}: {change}. Undo that, or change output_dir. {way_on}.")
        if not self.config.accept_changes:
            way_on = "set data.accept_changes=true. To start anew, change output_dir"
            if self.earlier.config.rollout.has_episodes:
                change += ". A prompt shows the docstrings and arguments of any tools, so an edit of those counts too"
            raise InputError(f"{self.folder.location}: {change}. To keep the finished steps and go on, {way_on}.")
        return f"{change}. The run goes on with the rows as they are now."


def _mend_note(rows: RowSet, mended: Indices) -> str:
    use = "The held-out rows stay as they were" if rows.key == EVAL or rows.reader.config.eval_size else "It uses them"
    return f"{rows.key} has changed only where it had bad rows: {_some(rows, mended)}. The run goes on. {use}."


def _summary(changes: Changes) -> str:
    parts = [f"there are changes in {_some(changes.rows, changes.edited)}"] if len(changes.edited) else []
    parts += [f"{changes.removed:,} of its rows are gone"] if changes.removed else []
    parts += [f"it has gained {_some(changes.rows, changes.added)}"] if len(changes.added) else []
    return ", and ".join(parts) or "its rows are in another order"


def _some(rows: RowSet, indices: Indices) -> str:
    first = rows.row(int(indices[0]))
    return f"1 row ({first})" if len(indices) == 1 else f"{len(indices):,} rows (the first is {first})"


def _is_same(one: Selection, other: Selection) -> bool:
    return one.joins == other.joins and all(map(np.array_equal, one[:2], other[:2]))


def _name(row: Row) -> str:
    return Path(row.file).name


def _settings(config: DataConfig, key: str) -> list[object]:
    """How the sets under `key` are read, wherever they lie."""
    entries = getattr(config, key.removeprefix("data.")) or ()
    return [(Source(path=x) if isinstance(x, str) else x).model_dump(exclude={"path"}) for x in entries]
