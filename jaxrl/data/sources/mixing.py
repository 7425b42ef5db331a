"""From the entries of data.train or data.eval to their rows: found, capped, and joined or interleaved."""

import hashlib
import os
import pickle
import re
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from jaxrl.config.data import DataConfig, Source
from jaxrl.data.sources.columns import Columns
from jaxrl.data.sources.dataset_info import MODELSCOPE, read_entry
from jaxrl.data.sources.files import read_rows
from jaxrl.data.sources.hub_sets import HubRows, stream_hub_rows
from jaxrl.data.sources.row import Row
from jaxrl.engine.randomness import generator
from jaxrl.errors import InputError
from jaxrl.models.hub import prefers_modelscope

Item = TypeVar("Item")

DATA_FILE = re.compile(r"\.((nd)?jsonl?|[ct]sv|parquet|arrow)(\.gz)?$", re.IGNORECASE)
NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
HUB_ID = re.compile(rf"({MODELSCOPE})?\w[\w.-]*/\w[\w.-]*")
HELD_OUT_SPLITS = ("test", "validation", "valid", "val", "dev", "eval")
IN_MEMORY = 2**26  # bytes of one set's rows


def find_sources(key: str, config: DataConfig) -> list[Source]:
    """It refuses a missing file, and reads no rows."""
    sources = [
        Source(path=each) if isinstance(each, str) else each for each in getattr(config, key.removeprefix("data."))
    ]
    if config.dataset_info:
        sources = [_registered(Path(config.dataset_info), source) for source in sources]
    for source in sources:
        if not _is_on_hub(source):
            find_files(key, source)
    return sources


def find_files(key: str, source: Source) -> list[Path]:
    path = Path(source.path, source.folder or "")
    if ".py:" in path.name or os.path.isfile(path):  # noqa: PTH113  (Path.is_file can raise)
        if source.split not in (None, "train"):
            raise InputError(
                f"{key}: {path} is one file, with no split {source.split}. Hold rows out with data.eval_size."
            )
        return [path]
    if not os.path.isdir(path):  # noqa: PTH112
        raise InputError(f"{key}: {path} does not exist. Give a data file, a folder of them, or a hub id.")
    path = path / source.subset if source.subset else path
    for pattern in ("[!.]*", "[!.]*/[!.]*"):  # the hub and `save_to_disk` keep them one folder down
        if files := sorted(x for x in path.glob(pattern) if DATA_FILE.search(x.name) and x.name not in NOT_DATA):
            return _of_split(key, path, files, source.split)
    raise InputError(f"{key}: the folder {path} holds no JSON, JSONL, CSV, TSV, Parquet or Arrow file.")


@dataclass(frozen=True)
class Rows(Sequence[Row]):
    """Any of them can be read at any time, and few are in memory."""

    sets: Sequence[tuple[Sequence[Row], Columns]]
    places: NDArray[Any]  # [rows, 2]: each one's set, and its place there

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, index: Any) -> Any:
        which, place = self.places[index].tolist()
        rows, columns = self.sets[which]
        return columns.read(rows[place])

    def fingerprint(self) -> str:
        digests = "".join(rows.digest for rows, _ in self.sets if isinstance(rows, _Spool))
        return hashlib.sha256(digests.encode() + self.places.tobytes()).hexdigest()

    def split(self, held_out: int) -> tuple["Rows", "Rows"]:
        """A row that the mix repeats stays on one side."""
        keys = self.places[:, 0] << 40 | self.places[:, 1]
        distinct, first = np.unique(keys, return_index=True)
        chosen = np.sort(generator(0, "held out").permutation(len(distinct))[:held_out])
        return replace(self, places=self.places[~np.isin(keys, distinct[chosen])]), replace(
            self, places=self.places[first[chosen]]
        )


def open_rows(key: str, config: DataConfig) -> Rows:
    sources, sets, places = find_sources(key, config), [], []
    for which, source in enumerate(sources):
        columns, most = Columns(source), None if source.sample_rows else source.max_rows
        rows = (
            HubRows(key, source)
            if _is_on_hub(source)
            else _Spool(islice(_file_rows(key, source, config, columns), most))
        )
        if not len(rows):
            raise InputError(f"{key}: there are no rows in {source.path}.")
        own = (
            np.resize(generator(0, "sample").permutation(len(rows)), source.sample_rows)
            if source.sample_rows
            else np.arange(len(rows))
        )
        sets.append((rows, columns))
        places.append(np.stack([np.full(len(own), which), own], axis=1)[: source.max_rows])
    if config.mix == "join" or key == "data.eval":
        return Rows(sets, np.concatenate(places))
    mixed = _interleave([own.__iter__ for own in places], sources, config.mix)
    return Rows(sets, np.fromiter(mixed, (np.int64, 2)))


def stream_rows(key: str, config: DataConfig) -> Iterator[Row]:
    """One pass, with nothing kept."""
    sources = find_sources(key, config)
    if any(source.sample_rows for source in sources):
        raise InputError(
            f"{key}: sample_rows draws from a whole set, which data.streaming does not have. Use max_rows."
        )

    def rows_of(source: Source) -> Iterator[Row]:
        columns = Columns(source)
        rows = stream_hub_rows(key, source) if _is_on_hub(source) else _file_rows(key, source, config, columns)
        return map(columns.read, islice(rows, source.max_rows))

    if config.mix == "join" or key == "data.eval":
        return chain.from_iterable(map(rows_of, sources))
    return _interleave([partial(rows_of, source) for source in sources], sources, config.mix)


def _interleave(starts: Sequence[Callable[[], Iterator[Item]]], sources: Sequence[Source], mix: str) -> Iterator[Item]:
    """Each item is from a set that is drawn by weight, until one has run out, or with `over` until each has."""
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


class _Spool(Sequence[Row]):
    """Rows that were read once. A large set goes to a temporary file, where later edits to its own cannot reach it."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._file, self._ends, digest = tempfile.SpooledTemporaryFile(IN_MEMORY), array("q", [0]), hashlib.sha256()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for row in rows:
            digest.update(ascii(row.content).encode())
            try:
                packed = pickle.dumps((row.file, row.number, row.content, row.problem))
            except (pickle.PicklingError, TypeError, AttributeError) as error:  # from a function
                packed = pickle.dumps((row.file, row.number, None, f"it holds a value that cannot be stored ({error})"))
            try:
                self._ends.append(self._ends[-1] + self._file.write(packed))
            except OSError as error:
                raise InputError(
                    f"{row.file} cannot be indexed ({error.strerror}). Set TMPDIR, or data.streaming=true."
                ) from None
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        self._file.seek(self._ends[index])
        return Row(*pickle.loads(self._file.read(self._ends[index + 1] - self._ends[index])))


def _file_rows(key: str, source: Source, config: DataConfig, columns: Columns) -> Iterator[Row]:
    return (row for file in find_files(key, source) for row in read_rows(file, config, columns.known))


def _is_on_hub(source: Source) -> bool:
    path = source.path
    return bool(HUB_ID.fullmatch(path)) and not DATA_FILE.search(path) and not os.path.exists(path)  # noqa: PTH110


def _registered(registry: Path, source: Source) -> Source:
    """What the config gives beside the name wins."""
    own = source.model_dump(exclude={"path"}, exclude_defaults=True)
    try:
        return Source.model_validate(read_entry(registry, source.path, prefers_modelscope()) | own)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{registry}: in {source.path}, {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None


def _of_split(key: str, folder: Path, files: list[Path], split: str | None) -> list[Path]:
    def named(*splits: str) -> list[Path]:
        pattern = rf"(?<![a-z])({'|'.join(map(re.escape, splits))})(?![a-z])"
        return [file for file in files if re.search(pattern, str(file.relative_to(folder)), re.IGNORECASE)]

    if not split and named("train") and named(*HELD_OUT_SPLITS):
        raise InputError(f"{key}: {folder} holds several splits. Name one: {key}={{path: {folder}, split: train}}")
    found = named(split) if split else files
    if not found and split == "train" and not named(*HELD_OUT_SPLITS):
        return files
    if not found:
        raise InputError(f"{key}: no file in {folder} is named after the split {split}.")
    return found
