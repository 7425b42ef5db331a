"""From rows to what a job makes of them. A bad one is named and counted, never cut or guessed at."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Generic, TypeVar

from jaxrl.config.data import DataConfig
from jaxrl.data.chat.dialogue import Dialogue
from jaxrl.data.chat.image_marks import ImageFinder
from jaxrl.data.chat.layouts import read_dialogue
from jaxrl.data.sources.row import Row
from jaxrl.engine.pools import image_pool
from jaxrl.errors import InputError, StepError

Item = TypeVar("Item")
MAX_BAD_SHARE = 0.25


class Reader(Generic[Item]):
    def __init__(self, config: DataConfig, encode: Callable[[Row, Dialogue], Item], takes_images: bool = False) -> None:
        """`takes_images` is whether the model takes images."""
        self.config, self._encode, self._finder = config, encode, ImageFinder(takes_images, config.image_dir)

    def start(self, row: Row) -> Callable[[], Item | Row]:
        """Its images are decoded in the background. The call finishes it, or gives the row with its problem."""
        found: Future[Dialogue] | None = image_pool().submit(self._dialogue, row) if self._finder.takes_images else None
        return partial(self._finish, row, found.result if found else partial(self._dialogue, row))

    def read(self, rows: Iterable[Row]) -> Iterator[Item | Row]:
        rows = iter(rows)
        while started := list(map(self.start, islice(rows, 256))):
            yield from (finish() for finish in started)

    def usable(self, key: str, rows: Iterable[Row]) -> tuple[list[Item], list[Row]]:
        """And the bad rows."""
        usable, bad = list[Item](), list[Row]()
        for outcome in self.read(rows):
            if isinstance(outcome, Row):
                bad.append(self.skipped(outcome))
            else:
                usable.append(outcome)
        if not usable and not bad:
            raise InputError(f"{key}: there are no rows.")
        if len(bad) > MAX_BAD_SHARE * (len(bad) + len(usable)):
            first = "".join(f"\n  {row}: {row.problem}" for row in bad[:3])
            share = f"{len(bad)} of {len(bad) + len(usable)} rows are bad"
            raise InputError(f"{key}: {share}; at most {MAX_BAD_SHARE:.0%} may be skipped.{first}")
        return usable, bad

    def skipped(self, row: Row) -> Row:
        if self.config.on_bad_row == "error":
            raise StepError(f"{row}: {row.problem}. Mend the row, or set data.on_bad_row=skip.")
        return row

    def _finish(self, row: Row, dialogue: Callable[[], Dialogue]) -> Item | Row:
        try:
            return self._encode(row, dialogue())
        except InputError as error:
            return Row(row.file, row.number, problem=str(error))

    def _dialogue(self, row: Row) -> Dialogue:
        if row.problem:
            raise InputError(row.problem)
        dialogue = read_dialogue(row.fields)
        # Beside whole conversations, a `prompt` only repeats their first turn.
        has_turns = any(isinstance(row.fields.get(key), list | dict) for key in ("messages", "chosen", "completion"))
        is_string = isinstance(row.fields.get("prompt"), str) and len(dialogue.prompt) == 1 and not has_turns
        if self.config.raw_strings and is_string:
            dialogue = replace(dialogue, is_raw=True)
        if self.config.system and not dialogue.is_raw and dialogue.prompt[0]["role"] != "system":
            dialogue = replace(dialogue, prompt=[{"role": "system", "content": self.config.system}, *dialogue.prompt])
        return self._finder.add_images(row, dialogue)
