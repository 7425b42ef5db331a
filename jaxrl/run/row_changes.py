"""How a set has changed since a run was last started, and the selection with which that run can go on."""

from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from jaxrl.data.datasets import STREAM_BLOCK, with_join
from jaxrl.data.row_sets import GONE, NONE, RowSet, Selection, SmallSet, StreamSet
from jaxrl.engine.arrays import Indices
from jaxrl.run.row_record import RowRecord

SLACK = 256  # rows by which mending may have moved a stream's


@dataclass(frozen=True)
class Changes:
    """A set as it is now, against its record. Indices are of the set as it is now."""

    rows: RowSet
    record: RowRecord
    moved: Indices  # for each recorded row, its index now, or GONE
    edited: Indices  # the rows that were not bad, and differ
    removed: int  # of the rows that were not bad
    mended: Indices  # those that were bad, and differ
    added: Indices
    still_bad: Indices
    is_mend: bool  # whether the rows differ only where they were bad

    @classmethod
    def find(cls, rows: RowSet, record: RowRecord, position: int) -> "Changes":
        """`position` is the number of rows that the run's finished steps have drawn."""
        is_stream = isinstance(rows, StreamSet)
        # What lies further on in a stream was read only by steps that were lost.
        count = min(len(record.digests), (position // STREAM_BLOCK + 2) * STREAM_BLOCK) if is_stream else None
        old, was_bad = record.digests[:count], record.is_bad[:count]
        new = rows.digests(len(old) + SLACK)
        # A small set's bad rows have no place in the order, so they may come and go.
        present = np.flatnonzero(new) if isinstance(rows, SmallSet) else np.arange(len(new))
        aligned = align(old, was_bad, new[present], is_stream)
        if aligned is not None:
            moved = np.append(present, GONE)[aligned]
        else:
            moved = np.arange(len(old)) if is_stream or len(old) == len(new) else _match(old, new)
        if isinstance(rows, SmallSet):
            moved[was_bad] = GONE
        is_kept = moved != GONE
        differs = is_kept & (np.pad(new, (0, 1))[moved] != old)
        is_new = np.zeros(len(new), bool)
        is_new[present], is_new[moved[is_kept]] = not is_stream, False
        return cls(
            rows=rows,
            record=record,
            moved=moved,
            edited=moved[differs & ~was_bad],
            removed=int((~is_kept & ~was_bad).sum()),
            mended=moved[differs & was_bad],
            added=np.flatnonzero(is_new),
            still_bad=moved[is_kept & was_bad & ~differs],
            is_mend=aligned is not None,
        )

    @property
    def removed_bad(self) -> int:
        """The number of bad rows that have been removed, if nothing else has changed."""
        if isinstance(self.rows, SmallSet):
            return max(len(self.moved) - len(self.rows.rows), 0)
        return int((self.moved == GONE).sum())

    def selection(self, position: int) -> Selection:
        """The recorded selection, with each row where it is now."""
        train, held_out = (np.append(self.moved, GONE)[indices] for indices in self.record.selection[:2])
        return joined(self.rows, Selection(train, held_out, self.record.selection.joins), self.added, position)

    def retokenised(self) -> Indices:
        """The checked rows that are the same, but give other tokens."""
        recorded = self.record.tokens[: len(self.moved)]
        now = self.rows.token_digests(len(self.rows.digests()))
        indices = self.moved[differs := (recorded != 0) & (recorded != np.pad(now, (0, 1))[self.moved])]
        return np.setdiff1d(indices[np.isin(indices, list(self.rows.checked))], self.edited) if differs.any() else NONE


def joined(rows: RowSet, selection: Selection, added: Indices, position: int) -> Selection:
    """The selection with more rows to train on. They come at the end of the epoch that is under way."""
    if isinstance(rows, SmallSet):
        added = np.array(rows.may_train_on(added.tolist(), selection.held_out), np.int64)
    if not len(added):
        return selection
    joins = with_join(selection.joins, len(selection.train), position)
    return Selection(np.concatenate([selection.train, added]), selection.held_out, joins)


def align(old: Indices, was_bad: NDArray[np.bool_], new: Indices, may_go_on: bool) -> Indices | None:
    """Where each of the `old` digests is among the `new`, or None if they differ in more than the bad rows.

    Mending a bad row may remove it or split it in two. With `may_go_on`, anything may follow the last row.
    """
    edges = np.flatnonzero(np.diff(~was_bad, prepend=False, append=False)).reshape(-1, 2).tolist()
    moved, place, last_end = np.full(len(old), GONE), 0, 0
    for start, end in [*edges, (len(old), len(old))]:  # each run of rows that were not bad
        gap = start - last_end
        for count in sorted(range(2 * gap + 1), key=lambda count: abs(count - gap)):
            first, rest = place + count, len(new) - (place + count + end - start)
            if rest < 0 or (rest and start == end and not may_go_on):
                continue
            if start == end or (
                new[first] == old[start] and np.array_equal(new[first:][: end - start], old[start:end])
            ):
                break
        else:
            return None
        moved[last_end:start][:count] = np.arange(place, place + min(count, gap))
        moved[start:end] = np.arange(first, first + end - start)
        place, last_end = first + end - start, end
    return moved


def _match(old: Indices, new: Indices) -> Indices:
    places = defaultdict[int, deque[int]](deque)
    for index, digest in enumerate(new.tolist()):
        places[digest].append(index)
    return np.array([places[digest].popleft() if places.get(digest) else GONE for digest in old.tolist()], np.int64)
