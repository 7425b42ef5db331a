"""Caps the sets of data.train or data.eval, and joins or interleaves their rows."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from jaxrl.config.data import DataConfig, MemorySource, Source
from jaxrl.data.sources.columns import Columns
from jaxrl.data.sources.file_rows import read_rows
from jaxrl.data.sources.hub_rows import HubRows
from jaxrl.data.sources.limits import MAX_REPEATS
from jaxrl.data.sources.memory_rows import read_memory
from jaxrl.data.sources.paths import find_files, find_sources, is_function, is_on_hub, path_of
from jaxrl.data.sources.row import Restorers, Row
from jaxrl.data.sources.spool import Spool
from jaxrl.engine.randomness import generator
from jaxrl.errors import InputError

Item = TypeVar("Item")
UNKNOWN = 1  # the digest of each row of a hub set, which is not read before the run


class SetReader:
    """Reads one set. `rows` are as its files have them, and `read` finds the columns of a row's dialogue."""

    def __init__(self, key: str, source: Source, config: DataConfig) -> None:
        self._key, self._source, self._config, self._columns = key, source, config, Columns(source)
        self._restorers: Restorers = {}

    def indexed(self) -> Sequence[Row]:
        source = self._source
        if is_on_hub(source):
            return HubRows(self._key, source, self._restorers)
        rows = islice(self.rows(), None if source.sample_rows else source.max_rows)
        return Spool(
            source.name, rows, may_hold_objects=isinstance(source, MemorySource) or is_function(Path(source.path))
        )

    def rows(self) -> Iterator[Row]:
        source = self._source
        if is_on_hub(source):
            return iter(HubRows(self._key, source, self._restorers, streaming=True))
        if isinstance(source, MemorySource):
            return read_memory(source.name, source.rows, self._restorers)
        files = find_files(self._key, source)
        if files != [path_of(self._key, source)]:  # they have chosen a folder's files, and name no sheet
            source = source.model_copy(update={"subset": None, "split": None})
        read = partial(read_rows, source=source, config=self._config, known=self._columns.known)
        return chain.from_iterable(read(file, restorers=self._restorers) for file in files)

    def read(self, row: Row) -> Row:
        read = self._columns.read(row)
        if read.problem or not (restore := self._restorers.get(row.file)):
            return read
        # Rewards get the columns as Arrow has them, since a function may count on a key being there.
        restored = self._columns.read(replace(row, content=restore(row.content)))
        return replace(restored, content=read.content, declared=restored.fields)


@dataclass(frozen=True)
class Rows(Sequence[Row]):
    """The mixed rows of several sets, with random access. Few of them are in memory."""

    sets: Sequence[tuple[Sequence[Row], SetReader]]
    places: NDArray[Any]  # [rows, 2]: the number of each row's set, and its index there

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        which, place = self.places[index].tolist()
        rows, reader = self.sets[which]
        return reader.read(rows[place])

    @property
    def holds_objects(self) -> bool:
        return any(isinstance(rows, Spool) and rows.holds_objects for rows, _ in self.sets)

    def hub_files(self) -> list[Path]:
        return [file for rows, _ in self.sets if isinstance(rows, HubRows) for file in rows.files]

    def fingerprint(self, indices: NDArray[Any]) -> str:
        """A digest of the sets, and of which rows of them are at `indices`."""
        digests = "".join(rows.digest for rows, _ in self.sets if isinstance(rows, Spool))
        return hashlib.sha256(digests.encode() + self.places[indices].tobytes()).hexdigest()

    def digests(self) -> NDArray[np.uint32]:
        digests = np.full(len(self), UNKNOWN, np.uint32)
        for which, (rows, _) in enumerate(self.sets):
            if isinstance(rows, Spool):
                is_own = self.places[:, 0] == which
                digests[is_own] = np.asarray(rows.row_digests)[self.places[is_own, 1]]
        return digests

    def split(self, held_out: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """The indices to train on, and `held_out` random others. A row that the mix repeats stays on one side."""
        keys = self.places[:, 0] << 40 | self.places[:, 1]
        distinct, first = np.unique(keys, return_index=True)
        chosen = np.sort(generator(0, "held out").permutation(len(distinct))[:held_out])
        return np.flatnonzero(~np.isin(keys, distinct[chosen])), first[chosen]


def open_rows(key: str, config: DataConfig) -> Rows:
    """Reads and indexes all the rows under `key`, which is data.train or data.eval."""
    sources, sets, places = find_sources(key, config), [], []
    for which, source in enumerate(sources):
        rows = (reader := SetReader(key, source, config)).indexed()
        if not len(rows):
            raise InputError(f"{key}: there are no rows in {source.name}.")
        indices = np.arange(len(rows))
        if source.sample_rows:
            count = min(source.sample_rows, source.max_rows or source.sample_rows)
            _require_few_repeats(count - len(rows), f"{key}: sample_rows", "Lower it, and raise train.epochs")
            indices = np.resize(generator(0, "sample").permutation(len(rows)), count)
        sets.append((rows, reader))
        places.append(np.stack([np.full(len(indices), which), indices], axis=1)[: source.max_rows])
    if config.mix == "join" or key == "data.eval":
        return Rows(sets, np.concatenate(places))
    if config.mix == "interleave_over":
        sizes, weights = np.array(list(map(len, places))), np.array([source.weight for source in sources])
        epoch = (sizes / weights).max() * weights.sum()
        _require_few_repeats(epoch - sizes.sum(), f"{key}: interleave_over", "Raise the smallest weight")
    mixed = _interleave([partial(iter, set_places) for set_places in places], sources, config.mix)
    return Rows(sets, np.fromiter(mixed, (np.int64, 2)))


def stream_rows(key: str, config: DataConfig) -> Iterator[Row]:
    """One pass over the rows under `key`, which keeps none of them."""
    sources = find_sources(key, config)
    if any(source.sample_rows for source in sources):
        raise InputError(f"{key}: sample_rows draws from a whole set, which data.streaming lacks. Use max_rows.")

    def rows_of(source: Source) -> Iterator[Row]:
        reader = SetReader(key, source, config)
        return map(reader.read, islice(reader.rows(), source.max_rows))

    if config.mix == "join" or key == "data.eval":
        return chain.from_iterable(map(rows_of, sources))
    return _interleave([partial(rows_of, source) for source in sources], sources, config.mix)


def _interleave(starts: Sequence[Callable[[], Iterator[Item]]], sources: Sequence[Source], mix: str) -> Iterator[Item]:
    """Draws each item's set by weight, until one set has run out, or with `interleave_over` until each has."""
    weights, draws = np.array([source.weight for source in sources]), generator(0, "interleave")
    running, ended = [start() for start in starts], set()
    upcoming = [next(items, None) for items in running]
    while all(item is not None for item in upcoming):
        for which in draws.choice(len(starts), 1024, p=weights / weights.sum()):
            yield upcoming[which]
            upcoming[which] = next(running[which], None)
            if upcoming[which] is None:
                ended.add(which)
                if mix == "interleave_under" or len(ended) == len(starts):
                    return
                running[which] = starts[which]()
                upcoming[which] = next(running[which], None)


def _require_few_repeats(repeats: float, cause: str, advice: str) -> None:
    if repeats > MAX_REPEATS:
        raise InputError(f"{cause} would repeat over {MAX_REPEATS:,} rows in an epoch. {advice}.")
