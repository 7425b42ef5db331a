"""Caps the sets of data.train or data.eval, and joins or interleaves their rows."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from jaxrl.config.data import DataConfig, Source
from jaxrl.data.sources.columns import Columns
from jaxrl.data.sources.file_rows import read_rows
from jaxrl.data.sources.hub_rows import HubRows
from jaxrl.data.sources.paths import find_files, find_sources, is_on_hub
from jaxrl.data.sources.row import Row
from jaxrl.data.sources.spool import Spool
from jaxrl.engine.randomness import generator
from jaxrl.errors import InputError

Item = TypeVar("Item")


@dataclass(frozen=True)
class Rows(Sequence[Row]):
    """The mixed rows of several sets, with random access. Few of them are in memory."""

    sets: Sequence[tuple[Sequence[Row], Columns]]
    places: NDArray[Any]  # [rows, 2]: the number of each row's set, and its index there

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        which, place = self.places[index].tolist()
        rows, columns = self.sets[which]
        return columns.read(rows[place])

    def fingerprint(self) -> str:
        digests = "".join(rows.digest for rows, _ in self.sets if isinstance(rows, Spool))
        return hashlib.sha256(digests.encode() + self.places.tobytes()).hexdigest()

    def split(self, held_out: int) -> tuple["Rows", "Rows"]:
        """The rows to train on, and `held_out` random others. A row that the mix repeats stays on one side."""
        keys = self.places[:, 0] << 40 | self.places[:, 1]
        distinct, first = np.unique(keys, return_index=True)
        chosen = np.sort(generator(0, "held out").permutation(len(distinct))[:held_out])
        is_held_out = np.isin(keys, distinct[chosen])
        return Rows(self.sets, self.places[~is_held_out]), Rows(self.sets, self.places[first[chosen]])


def open_rows(key: str, config: DataConfig) -> Rows:
    """Reads and indexes all the rows under `key`, which is data.train or data.eval."""
    sources, sets, places = find_sources(key, config), [], []
    for which, source in enumerate(sources):
        columns, limit = Columns(source), None if source.sample_rows else source.max_rows
        file_rows = islice(_file_rows(key, source, config, columns), limit)
        rows = HubRows(key, source) if is_on_hub(source) else Spool(file_rows)
        if not len(rows):
            raise InputError(f"{key}: there are no rows in {source.path}.")
        indices = np.arange(len(rows))
        if source.sample_rows:
            indices = np.resize(generator(0, "sample").permutation(len(rows)), source.sample_rows)
        sets.append((rows, columns))
        places.append(np.stack([np.full(len(indices), which), indices], axis=1)[: source.max_rows])
    if config.mix == "join" or key == "data.eval":
        return Rows(sets, np.concatenate(places))
    mixed = _interleave([partial(iter, set_places) for set_places in places], sources, config.mix)
    return Rows(sets, np.fromiter(mixed, (np.int64, 2)))


def stream_rows(key: str, config: DataConfig) -> Iterator[Row]:
    """One pass over the rows under `key`, which keeps none of them."""
    sources = find_sources(key, config)
    if any(source.sample_rows for source in sources):
        raise InputError(f"{key}: sample_rows draws from a whole set, which data.streaming lacks. Use max_rows.")

    def rows_of(source: Source) -> Iterator[Row]:
        columns = Columns(source)
        rows = HubRows(key, source, streaming=True) if is_on_hub(source) else _file_rows(key, source, config, columns)
        return map(columns.read, islice(rows, source.max_rows))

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


def _file_rows(key: str, source: Source, config: DataConfig, columns: Columns) -> Iterator[Row]:
    for file in find_files(key, source):
        yield from read_rows(file, config, columns.known)
