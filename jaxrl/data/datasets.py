"""The examples of a job. A small set is checked whole before the run. Of a large one or a stream, a sample is."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice

import numpy as np

from jaxrl.config.data import DataConfig
from jaxrl.config.schedules import count_of
from jaxrl.data.chat.layouts import IMAGE_COLUMNS, column_cells
from jaxrl.data.chat.messages import Dialogue
from jaxrl.data.examples import Example, token_limit
from jaxrl.data.reader import Reader
from jaxrl.data.sources.mixing import open_rows, stream_rows
from jaxrl.data.sources.row import Row
from jaxrl.engine.arrays import Indices
from jaxrl.engine.randomness import generator
from jaxrl.engine.sequences import TokenSequence
from jaxrl.errors import InputError, StepError

CHECKED_WHOLE, SAMPLE = 10_000, 1000  # rows
STREAM_BLOCK = 1024  # rows that a stream shuffles at a time
MOST_BAD_IN_A_ROW = 200
IMAGE_IN_A_MESSAGE = re.compile(r"'type': '(?:input_)?image")


@dataclass(frozen=True)
class Dataset:
    examples: list[Example]  # those that were checked before the run
    bad_rows: list[Row]  # those that have been met so far

    @property
    def size(self) -> int | None:
        """The rows of an epoch. A stream has none."""
        return len(self.examples)

    def __getitem__(self, place: int) -> Example:
        return replace(self.examples[place], place=place)

    def places(self, seed: int, step: int, batch_size: int) -> list[int]:
        """The indices of a step's rows. The step is the whole position, so a resume has nothing to restore.

        Epochs follow each other, each in its own order, so no batch is short. A stream has blocks in their place.
        """
        rows, stride = (self.size, 0) if self.size else (STREAM_BLOCK, STREAM_BLOCK)
        positions = (divmod(position, rows) for position in range((step - 1) * batch_size, step * batch_size))
        return [epoch * stride + int(_order(seed, epoch, rows)[offset]) for epoch, offset in positions]

    def expect(self, places: Sequence[int]) -> None:
        """Starts to read the rows that will be asked for soon."""

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for example in self.examples:
            # Images go by their content, so that they may move.
            columns = {name: value for name, value in example.columns.items() if name not in IMAGE_COLUMNS}
            digest.update(example.ids.tobytes() + json.dumps(columns, sort_keys=True, default=repr).encode())
            digest.update("".join(image.digest for image in example.dialogue.images).encode())
            for ids, loss_mask, _ in example.sequences:
                digest.update(ids[len(example.ids) :].tobytes() + loss_mask[len(example.ids) :].tobytes())
        return digest.hexdigest()

    def longest(self, count: int) -> list[Example]:
        """A batch of the longest rows, and the one with the largest image."""
        examples = sorted(self.examples, key=lambda example: -example.tokens)
        widest = max(range(len(examples)), key=lambda place: math.prod(examples[place].largest_tile))
        if widest >= count > 1:
            examples[count - 1] = examples[widest]
        return (examples[:count] * count)[:count]

    def split(self, held_out: int) -> tuple["Dataset", "Dataset"]:
        """Holds rows out by a hash of their prompts, so that jobs on one file agree and no prompt is on both sides."""
        keys = [hashlib.sha256(_question(example.dialogue).encode()).digest() for example in self.examples]
        held = set(sorted(keys)[:held_out])
        train = [example for key, example in zip(keys, self.examples, strict=True) if key not in held]
        rest = [example for key, example in zip(keys, self.examples, strict=True) if key in held]
        _require_some(len(train), held_out, len(keys))
        return Dataset(train, self.bad_rows), Dataset(rest, [])


@dataclass(frozen=True)
class LargeDataset(Dataset):
    """A set whose rows are checked when a step draws them. A random other row takes the place of a bad one."""

    reader: Reader[Example]
    row_at: Callable[[int], Row]
    length: int | None
    content: str = ""  # a digest of the rows that are not in the sample
    _started: dict[int, Callable[[], Example | Row]] = field(default_factory=dict)

    @property
    def size(self) -> int | None:
        return self.length

    def __getitem__(self, place: int) -> Example:
        first, count = (0, self.length) if self.length else (place - place % STREAM_BLOCK, STREAM_BLOCK)
        substitutes = first + generator(0, "in place of", place).integers(count, size=MOST_BAD_IN_A_ROW)
        for drawn in (place, *substitutes.tolist()):
            outcome = (self._started.pop(drawn, None) or self.reader.start(self.row_at(drawn)))()
            if isinstance(outcome, Example):
                return replace(outcome, place=place)
            self.bad_rows.append(bad := self.reader.skipped(outcome))
        raise StepError(f"{MOST_BAD_IN_A_ROW} rows that were drawn in a row are bad. One is {bad}: {bad.problem}.")

    def expect(self, places: Sequence[int]) -> None:
        self._started.update({place: self.reader.start(self.row_at(place)) for place in places})

    def fingerprint(self) -> str:
        return super().fingerprint() + self.content

    def longest(self, count: int) -> list[Example]:
        """The longest rows, padded to the config's limit, since any row that is still to come may reach it."""
        return list(map(self._padded_to_limit, super().longest(count)))

    def _padded_to_limit(self, example: Example) -> Example:
        key, end = "max_tokens" if example.sequences else "max_prompt_tokens", len(example.ids)
        places = [end] * max(token_limit(self.reader.config, key, example.prompt_images.tokens) - example.tokens, 0)
        sequences = (
            TokenSequence(np.insert(ids, places, 0), np.insert(mask, places, False), images)
            for ids, mask, images in example.sequences
        )
        return replace(example, ids=np.pad(example.ids, (0, len(places))), sequences=tuple(sequences))


def read_datasets(reader: Reader[Example]) -> tuple[Dataset, Dataset]:
    """The training rows and the held-out ones."""
    config, held_out = reader.config, Dataset([], [])
    if config.eval:
        eval_rows = (stream_rows if config.streaming else open_rows)("data.eval", config)
        held_out = Dataset(*reader.usable("data.eval", eval_rows))
    if config.streaming:
        if count := int(config.eval_size):
            held_out = Dataset(*reader.usable("data.eval_size", islice(stream_rows("data.train", config), count)))
        stream = _Stream(lambda: islice(stream_rows("data.train", config), count, None))
        checked = reader.usable("data.train", islice(stream.start(), SAMPLE))
        return LargeDataset(*checked, reader, stream.row_at, None), held_out

    rows = open_rows("data.train", config)
    count = count_of(config.eval_size, len(rows))
    if len(rows) <= CHECKED_WHOLE:
        train = Dataset(*reader.usable("data.train", rows))
        return train.split(count) if count else (train, held_out)
    if count:
        (rows, rest), whole = rows.split(count), len(rows)
        _require_some(len(rows), count, whole)
        held_out = Dataset(*reader.usable("data.eval_size", rest))
    sample = np.sort(generator(0, "checked").choice(len(rows), SAMPLE, replace=False))
    checked = reader.usable("data.train", map(rows.__getitem__, sample))
    return LargeDataset(*checked, reader, rows.__getitem__, len(rows), rows.fingerprint()), held_out


def count_rows(config: DataConfig, takes_images: bool) -> tuple[int, int]:
    """The number of training rows, bad ones included or 0 for a stream, and the most images in a sampled row."""
    sample: Iterator[Row]
    if config.streaming:
        count, sample = 0, islice(stream_rows("data.train", config), SAMPLE)
    else:
        rows = open_rows("data.train", config)
        count = max(len(rows) - count_of(config.eval_size, len(rows)), 0)
        sample = map(rows.__getitem__, range(0, len(rows), len(rows) // CHECKED_WHOLE + 1))
    contents = (row.fields for row in sample if isinstance(row.fields, dict))
    images = (len(column_cells(content) or IMAGE_IN_A_MESSAGE.findall(repr(content))) for content in contents)
    return count, max(images, default=0) if takes_images else 0


class _Stream:
    """A stream that starts again where it ends. A place is a count of rows, so a resume reads its way there."""

    def __init__(self, start: Callable[[], Iterator[Row]]) -> None:
        self.start, self._rows, self._read = start, self._endless(), 0
        self._kept: dict[int, Row] = {}

    def row_at(self, place: int) -> Row:
        if place < self._read and place not in self._kept:
            self._rows, self._read, self._kept = self._endless(), 0, {}
        while self._read <= place:
            self._kept[self._read] = next(self._rows)
            self._kept.pop(self._read - 3 * STREAM_BLOCK, None)
            self._read += 1
        return self._kept[place]

    def _endless(self) -> Iterator[Row]:
        while True:
            rows = self.start()
            if (first := next(rows, None)) is None:
                raise StepError("data.train: the stream has no rows any more.")
            yield first
            yield from rows


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, rows: int) -> Indices:
    return generator(seed, "data order", epoch).permutation(rows)


def _require_some(left: int, held_out: int, rows: int) -> None:
    if not left:
        raise InputError(f"data.eval_size: holding out {held_out} of {rows} rows leaves none to train on.")


def _question(dialogue: Dialogue) -> str:
    """What tells one prompt from another. Plain text has no prompt, and goes by all of itself."""
    turns = dialogue.prompt if dialogue.prompt[-1]["content"] else [dialogue.prompt, dialogue.completions]
    return json.dumps(turns, default=repr) + "".join(image.digest for image in dialogue.images)
