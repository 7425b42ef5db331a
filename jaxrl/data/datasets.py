"""The examples that a job trains on or holds out, and the order in which its steps draw them."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from jaxrl.data.chat.layouts import IMAGE_COLUMNS
from jaxrl.data.examples import Example, token_limit
from jaxrl.data.reader import Reader
from jaxrl.data.sources.digests import stable_text
from jaxrl.data.sources.row import Row
from jaxrl.engine.arrays import AlgorithmState, Indices
from jaxrl.engine.randomness import generator
from jaxrl.engine.sequences import TokenSequence
from jaxrl.errors import InputError

STREAM_BLOCK = 1024  # rows that a stream shuffles at a time
MOST_BAD_IN_A_ROW = 200
EXTRA_ROWS = "extra_rows"  # in an algorithm's state: how many it has drawn beyond the steps' batches
Joins = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Dataset:
    examples: list[Example]  # those that were checked before the run
    bad_rows: list[Row]  # those that have been met so far
    # For each time that rows joined a run, as mended ones do: the epoch at whose end they come, and the size before.
    joins: Joins = field(default=(), kw_only=True)

    @property
    def size(self) -> int | None:
        """The rows of an epoch. A stream has none."""
        return len(self.examples)

    def __getitem__(self, place: int) -> Example:
        return replace(self.examples[place], place=place)

    def places(self, seed: int, start: int, count: int) -> list[int]:
        """The indices of the `count` rows that a run draws once it has drawn `start`.

        Epochs follow each other, each in its own order, so no batch is short. A stream has blocks in their place.
        """
        rows, stride = (self.size, 0) if self.size else (STREAM_BLOCK, STREAM_BLOCK)
        drawn = (_locate(self.joins, rows, position) for position in range(start, start + count))
        return [
            epoch * stride + (int(_order(seed, epoch, shuffled)[offset]) if offset < shuffled else offset)
            for epoch, offset, shuffled in drawn
        ]

    def expect(self, places: Sequence[int]) -> None:
        """Starts to read the rows that will be asked for soon."""

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for example in self.examples:
            digest.update(example_bytes(example))
        return digest.hexdigest()

    def longest(self, count: int) -> list[Example]:
        """A batch of the longest rows, and the one with the largest image."""
        examples = sorted(self.examples, key=lambda example: -example.tokens)
        widest = max(range(len(examples)), key=lambda place: math.prod(examples[place].largest_tile))
        if widest >= count > 1:
            examples[count - 1] = examples[widest]
        return (examples[:count] * count)[:count]


@dataclass(frozen=True)
class LargeDataset(Dataset):
    """A set whose rows are checked when a step draws them. A random other row takes the place of a bad one."""

    reader: Reader[Example]
    row_at: Callable[[int], Row | None]  # None where the row has been removed since the run started
    length: int | None
    on_bad_row: Callable[[int], None]  # it is told the place
    content: str = ""  # a digest of the rows that are not in the sample
    _started: dict[int, Callable[[], Example | Row | None]] = field(default_factory=dict)

    @property
    def size(self) -> int | None:
        return self.length

    def __getitem__(self, place: int) -> Example:
        first, count = (0, self.length) if self.length else (place - place % STREAM_BLOCK, STREAM_BLOCK)
        substitutes = first + generator(0, "in place of", place).integers(count, size=MOST_BAD_IN_A_ROW)
        one = ""
        for drawn in (place, *substitutes.tolist()):
            outcome = (self._started.pop(drawn, None) or self._start(drawn))()
            if isinstance(outcome, Example):
                return replace(outcome, place=place)
            if outcome:
                self.on_bad_row(drawn)
                self.bad_rows.append(bad := self.reader.skipped(outcome))
                one = f" One is {bad}: {bad.problem}."
        raise InputError(f"{MOST_BAD_IN_A_ROW} rows that were drawn in a row are bad.{one}")

    def expect(self, places: Sequence[int]) -> None:
        self._started.update({place: self._start(place) for place in places})

    def _start(self, place: int) -> Callable[[], Example | Row | None]:
        return self.reader.start(row) if (row := self.row_at(place)) else lambda: None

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
            for ids, mask, images, _ in example.sequences
        )
        return replace(example, ids=np.pad(example.ids, (0, len(places))), sequences=tuple(sequences))


@dataclass(frozen=True)
class BlankDataset(Dataset):
    """The one blank row of a job without data, at every place. Its episodes differ by their seeds."""

    @property
    def size(self) -> None:
        return None

    def __getitem__(self, place: int) -> Example:
        return replace(self.examples[0], place=place)


def rows_drawn(steps: int, batch_size: int, state: AlgorithmState) -> int:
    """A run's position in the order of its rows, after that many steps, which left that state."""
    return steps * batch_size + int(state.get(EXTRA_ROWS, 0))


def example_bytes(example: Example) -> bytes:
    """All that a run uses of an example. Images go by their content, so that they may move."""
    columns = {name: value for name, value in example.columns.items() if name not in IMAGE_COLUMNS}
    text, end = stable_text(columns) + "".join(image.digest for image in example.dialogue.images), len(example.ids)
    rest = (ids[end:].tobytes() + loss_mask[end:].tobytes() for ids, loss_mask, *_ in example.sequences)
    return b"".join((example.ids.tobytes(), text.encode(), *rest))


def with_join(joins: Joins, size: int, position: int) -> Joins:
    """The joins of a set of `size` rows that gains some, once `position` rows have been drawn from it."""
    epoch = _locate(joins, size, max(position - 1, 0))[0]
    return joins if joins and epoch <= joins[-1][0] else (*joins, (epoch, size))


def _locate(joins: Joins, size: int, position: int) -> tuple[int, int, int]:
    """A position's epoch, its offset in that, and the number of rows that the epoch shuffles."""
    first = 0
    for (epoch, before), after in zip(joins, [*(rows for _, rows in joins[1:]), size], strict=False):
        if position < (earlier := (epoch - first) * before):
            return first + position // before, position % before, before
        if position < earlier + after:
            return epoch, position - earlier, before
        first, position = epoch + 1, position - earlier - after
    return first + position // size, position % size, size


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, rows: int) -> Indices:
    return generator(seed, "data order", epoch).permutation(rows)
