"""Reads a job's sets, and selects the rows to train on and to hold out.

A small set is checked whole before the run. Of a large one or a stream, a sample is.
"""

import hashlib
import json
import re
import zlib
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple

import numpy as np

from jaxrl.config.data import DataConfig
from jaxrl.config.schedules import count_of
from jaxrl.data.chat.layouts import column_cells, image_cells, marked_prompt, read_dialogue, with_system
from jaxrl.data.datasets import STREAM_BLOCK, BlankDataset, Dataset, Joins, LargeDataset, example_bytes
from jaxrl.data.episode_rows import blank_rows
from jaxrl.data.examples import Example
from jaxrl.data.reader import Reader
from jaxrl.data.sources.digests import files_digest, row_digest, stable_text
from jaxrl.data.sources.mixing import Rows, open_rows, stream_rows
from jaxrl.data.sources.paths import data_files
from jaxrl.data.sources.row import Row
from jaxrl.engine.arrays import Indices
from jaxrl.engine.randomness import generator
from jaxrl.errors import InputError
from jaxrl.formats.stores import StoreError

CHECKED_WHOLE, SAMPLE = 10_000, 1000  # rows
IMAGE_IN_A_MESSAGE = re.compile(r"'type': '(?:input_)?image")
TRAIN, EVAL = "data.train", "data.eval"
GONE = -1  # in place of the index of a row that has left its set since the run started
NONE: Indices = np.zeros(0, np.int64)


class Selection(NamedTuple):
    """The indices of a set's rows that a run uses. A resume keeps each row in its place."""

    train: Indices
    held_out: Indices
    joins: Joins = ()  # as in `Dataset`


class RowSet(ABC):
    """The rows under data.train or data.eval."""

    def __init__(self, key: str, reader: Reader[Example], rows: Sequence[Row]) -> None:
        self.key, self.reader, self.rows = key, reader, rows
        self.checked: dict[int, Example | None] = {}  # by index, with None for a bad row
        # It is told of each row that is read after the start, with the row's digest, and of each bad one, with 0.
        self.journal: Callable[[int, int], None] = lambda index, digest: None

    @abstractmethod
    def first_selection(self) -> Selection:
        """The selection of a new run."""

    @abstractmethod
    def datasets(self, selection: Selection) -> tuple[Dataset, Dataset]:
        """The training rows and the held-out ones."""

    @abstractmethod
    def digests(self, count: int = 0) -> Indices:
        """A digest of each row, or 0 for one that is known to be bad. A stream gives at least the first `count`."""

    def files_digest(self) -> int:
        """A digest of the files that hold rows which `digests` does not cover, or 0."""
        return 0

    def row(self, index: int) -> Row:
        return self.rows[index]

    def token_digests(self, count: int) -> Indices:
        """For each of `count` rows, a digest of its tokens, columns and images, or 0 if it is bad or unchecked."""
        digests = np.zeros(count, np.uint32)
        for index, example in self.checked.items():
            digests[index] = zlib.crc32(example_bytes(example)) or 1 if example else 0
        return digests

    def _check(self, key: str, indices: Iterable[int], rows: Iterable[Row]) -> Dataset:
        checked, found = Dataset(*self.reader.usable(key, rows := list(rows))), 0
        for index, row in zip(indices, rows, strict=False):
            example = checked.examples[found] if found < len(checked.examples) else None
            is_usable = example is not None and example.row is row
            self.checked[index], found = example if is_usable else None, found + is_usable
        return checked


class SmallSet(RowSet):
    """A set whose rows are all checked. Under data.eval, all are held out."""

    def __init__(self, key: str, reader: Reader[Example], rows: Sequence[Row], name: str = "") -> None:
        super().__init__(key, reader, rows)
        self._bad_rows = self._check(name or key, range(len(rows)), rows).bad_rows if rows or name else []
        self.usable = [index for index, example in self.checked.items() if example]

    def first_selection(self) -> Selection:
        """Holds rows out by a hash of their prompts, so that jobs on one file agree and no prompt is on both sides."""
        selection = self._split(self.usable, lambda index: self.questions[index])
        if self.key == TRAIN and self._held_out_count:
            _require_some(len(selection.train), self._held_out_count, len(self.usable))
        return selection

    def released_selection(self, usable: Sequence[int]) -> Selection:
        """What the first release selected, if it could use those rows. Its hash took in data.system."""
        return self._split(usable, lambda index: self._question(index, self.reader.config.system))

    def datasets(self, selection: Selection) -> tuple[Dataset, Dataset]:
        found = [self.checked.get(index) for index in selection.train.tolist()]
        if not (usable := list(filter(None, found))) and found:
            raise InputError(f"{self.key}: none of the rows that the run trained on is left. Change output_dir.")
        train = [x or usable[generator(0, "in place of", place).integers(len(usable))] for place, x in enumerate(found)]
        held_out = list(filter(None, map(self.checked.get, selection.held_out.tolist())))
        return Dataset(train, list(self._bad_rows), joins=selection.joins), Dataset(held_out, [])

    def digests(self, count: int = 0) -> Indices:
        return self.token_digests(len(self.rows))

    def may_train_on(self, indices: Collection[int], held_out: Indices) -> list[int]:
        """Those of the rows whose prompt is not held out, by this run or by a new one on the same set."""
        if self.key == EVAL or not indices or not self._held_out_count:
            return [] if self.key == EVAL else list(indices)
        held = {self.questions[index] for index in {*held_out, *self.first_selection().held_out} - {GONE}}
        return [index for index in indices if self.questions[index] not in held]

    @cached_property
    def questions(self) -> list[bytes | None]:
        return [self._question(index) for index in range(len(self.rows))]

    @property
    def _held_out_count(self) -> int:
        return count_of(self.reader.config.eval_size, len(self.rows))

    def _split(self, indices: Sequence[int], question: Callable[[int], bytes | None]) -> Selection:
        among = np.array(indices, np.int64)
        if self.key == EVAL or not self._held_out_count:
            return Selection(NONE, among) if self.key == EVAL else Selection(among, NONE)
        keys = list(map(question, indices))
        held = set(sorted(filter(None, keys))[: self._held_out_count])
        is_held = np.array([key in held for key in keys], bool)
        return Selection(among[~is_held], among[is_held])

    def _question(self, index: int, system: str | None = None) -> bytes | None:
        """A hash of the row's own prompt and images, or None if it has none. Plain text goes by all of itself."""
        example = self.checked[index]
        if (row := example.row if example else self.rows[index]).problem:
            return None
        if self.reader.episodes and self.reader.episodes.has_environment:
            return _task(example) if example else None
        try:
            dialogue = with_system(read_dialogue(row.fields), None if example and example.dialogue.is_raw else system)
            prompt, images = dialogue.prompt, ""
            if cells := image_cells(row.fields, dialogue):
                files = (example.dialogue if example else self.reader.dialogue(row)).images
                prompt, images = marked_prompt(dialogue, len(cells)), "".join(image.digest for image in files)
        except StoreError:
            raise
        except InputError:
            return None
        turns = prompt if prompt[-1]["content"] else [prompt, dialogue.completions]
        return hashlib.sha256((json.dumps(turns, default=repr) + images).encode()).digest()


class BlankSet(SmallSet):
    """It stands for data.train in a job that has none, whose environment gives each prompt."""

    _held_out_count = 0

    def __init__(self, reader: Reader[Example]) -> None:
        super().__init__(TRAIN, reader, blank_rows(1))

    def datasets(self, selection: Selection) -> tuple[Dataset, Dataset]:
        train, held_out = super().datasets(selection)
        return BlankDataset(train.examples, []), held_out


class LargeSet(RowSet):
    """A set whose rows are checked when a step draws them."""

    rows: Rows

    def first_selection(self) -> Selection:
        if not (count := count_of(self.reader.config.eval_size, len(self.rows))):
            return Selection(np.arange(len(self.rows)), NONE)
        train, held_out = self.rows.split(count)
        _require_some(len(train), count, len(self.rows))
        return Selection(train, held_out)

    def datasets(self, selection: Selection) -> tuple[Dataset, Dataset]:
        def check(key: str, indices: Indices) -> Dataset:
            present = indices[indices != GONE].tolist()
            return self._check(key, present, map(self.row, present)) if present else Dataset([], [])

        def row_at(place: int) -> Row | None:
            return None if train[place] == GONE else self.row(int(train[place]))

        train, held_out = selection.train, check("data.eval_size", selection.held_out)
        sample = np.sort(generator(0, "checked").choice(len(train), min(SAMPLE, len(train)), replace=False))
        checked = check(self.key, train[sample])
        dataset = LargeDataset(
            examples=checked.examples,
            bad_rows=checked.bad_rows,
            reader=self.reader,
            row_at=row_at,
            length=len(train),
            on_bad_row=lambda place: self.journal(int(train[place]), 0),
            content=self.rows.fingerprint(train),
            joins=selection.joins,
        )
        return dataset, held_out

    def digests(self, count: int = 0) -> Indices:
        return self.rows.digests()

    def files_digest(self) -> int:
        return files_digest(self.rows.hub_files())


class StreamSet(RowSet):
    """A stream, which starts again where it ends. An index is a count of rows, so a resume reads its way there."""

    def __init__(self, reader: Reader[Example]) -> None:
        super().__init__(TRAIN, reader, ())
        self._rows, self._read = self._endless(), 0
        self._kept: dict[int, Row] = {}
        self._digests = array("I")

    def first_selection(self) -> Selection:
        return Selection(NONE, NONE)

    def datasets(self, selection: Selection) -> tuple[Dataset, Dataset]:
        return self._dataset, Dataset([], [])

    def digests(self, count: int = 0) -> Indices:
        if (count := max(count, len(self.checked))) > len(self._digests):
            self.row(count - 1)
        return np.array(self._digests)

    def files_digest(self) -> int:
        return files_digest(data_files(self.key, self.reader.config))

    def row(self, index: int) -> Row:
        if index < self._read and index not in self._kept:
            self._rows, self._read, self._kept = self._endless(), 0, {}
        while self._read <= index:
            self._kept[self._read] = row = next(self._rows)
            self._kept.pop(self._read - 3 * STREAM_BLOCK, None)
            if self._read == len(self._digests):
                self._digests.append(0 if row.problem else row_digest(row.content))
                self.journal(self._read, self._digests[-1])
            self._read += 1
        return self._kept[index]

    @cached_property
    def _dataset(self) -> Dataset:
        checked = self._check(self.key, range(SAMPLE), islice(self._one_pass(), SAMPLE))
        return LargeDataset(
            examples=checked.examples,
            bad_rows=checked.bad_rows,
            reader=self.reader,
            row_at=self.row,
            length=None,
            on_bad_row=lambda place: self.journal(place, 0),
        )

    def _one_pass(self) -> Iterator[Row]:
        return islice(stream_rows(self.key, self.reader.config), int(self.reader.config.eval_size), None)

    def _endless(self) -> Iterator[Row]:
        while True:
            rows = self._one_pass()
            if (first := next(rows, None)) is None:
                raise InputError("data.train: the stream has no rows any more.")
            yield first
            yield from rows


@dataclass(frozen=True)
class Data:
    """A job's sets under data.train and data.eval, and the examples that are selected from them."""

    sets: dict[str, RowSet]
    selections: dict[str, Selection]
    train: Dataset
    held_out: Dataset
    known_bad: dict[str, Indices] = field(default_factory=dict)  # the rows that were met earlier in the run
    changes: tuple[str, ...] = ()  # since the run was last started, for the user

    @classmethod
    def of(cls, sets: dict[str, RowSet], selections: dict[str, Selection]) -> "Data":
        (train, split_off), (bad, given) = (sets[key].datasets(selections[key]) for key in (TRAIN, EVAL))
        return cls(sets, selections, train, replace(given, bad_rows=bad.bad_rows) if sets[EVAL].rows else split_off)

    def fingerprints(self) -> dict[str, str]:
        return {TRAIN: self.train.fingerprint(), EVAL: self.held_out.fingerprint()}


def read_data(reader: Reader[Example]) -> Data:
    """The data as a new run uses it."""
    config = reader.config
    train: RowSet
    if config.eval:
        rows = list(stream_rows(EVAL, config)) if config.streaming else open_rows(EVAL, config)
        held_out = SmallSet(EVAL, reader, rows, EVAL)
    elif config.streaming and config.eval_size:
        first = list(islice(stream_rows(TRAIN, config), int(config.eval_size)))
        held_out = SmallSet(EVAL, reader, first, "data.eval_size")
    else:
        held_out = SmallSet(EVAL, reader, () if config.train else blank_rows(int(config.eval_size)))
    if not config.train:
        train = BlankSet(reader)
    elif config.streaming:
        train = StreamSet(reader)
    else:
        rows = open_rows(TRAIN, config)
        train = (SmallSet if len(rows) <= CHECKED_WHOLE else LargeSet)(TRAIN, reader, rows)
    sets: dict[str, RowSet] = {TRAIN: train, EVAL: held_out}
    return Data.of(sets, {key: sets[key].first_selection() for key in sets})


def read_held_out(reader: Reader[Example]) -> Data:
    """The rows of data.eval alone, for an evaluation. They stand in for the training rows too."""
    rows = SmallSet(EVAL, reader, open_rows(EVAL, reader.config), EVAL)
    sets: dict[str, RowSet] = {TRAIN: SmallSet(TRAIN, reader, ()), EVAL: rows}
    data = Data.of(sets, {key: sets[key].first_selection() for key in sets})
    return replace(data, train=data.held_out)


def count_rows(config: DataConfig, takes_images: bool) -> tuple[int, int]:
    """The number of training rows, bad ones included or 0 for a stream, and the most images in a sampled row."""
    sample: Iterator[Row]
    if not config.train:
        return 0, 0
    if config.streaming:
        count, sample = 0, islice(stream_rows(TRAIN, config), SAMPLE)
    else:
        rows = open_rows(TRAIN, config)
        count = max(len(rows) - count_of(config.eval_size, len(rows)), 0)
        sample = map(rows.__getitem__, range(0, len(rows), len(rows) // CHECKED_WHOLE + 1))
    contents = (row.fields for row in sample if isinstance(row.fields, dict))
    images = (len(column_cells(content) or IMAGE_IN_A_MESSAGE.findall(repr(content))) for content in contents)
    return count, max(images, default=0) if takes_images else 0


def _task(example: Example) -> bytes:
    """A hash of what an environment makes a task from. Rows without a prompt may differ by their seeds alone."""
    place = "" if example.dialogue.prompt[-1]["content"] else str(example.row.number)
    return hashlib.sha256(f"{stable_text(example.row.content)} {place}".encode()).digest()


def _require_some(left: int, held_out: int, rows: int) -> None:
    if not left:
        raise InputError(f"data.eval_size: holding out {held_out} of {rows} rows leaves none to train on.")
