"""Encodes rows for a job. A bad row is named and counted, never cut or guessed at."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Generic, TypeVar

from jaxrl.config.data import DataConfig
from jaxrl.data.chat.layouts import image_cells, marked_prompt, read_dialogue, with_system
from jaxrl.data.chat.messages import PARTS, Dialogue
from jaxrl.data.episode_rows import EpisodeRows
from jaxrl.data.images.files import inspect_image, locate_image
from jaxrl.data.locations import location_of
from jaxrl.data.sources.row import Row
from jaxrl.data.unread import UnreadColumns
from jaxrl.engine.pools import image_pool
from jaxrl.errors import InputError
from jaxrl.formats.stores import StoreError

Item = TypeVar("Item")
MAX_BAD_SHARE = 0.25


class Reader(Generic[Item]):
    """Reads each row as a dialogue and hands it to `encode`. A bad row comes back as a `Row` with its problem."""

    def __init__(
        self,
        config: DataConfig,
        encode: Callable[[Row, Dialogue], Item],
        takes_images: bool = False,
        parts: Collection[str] = PARTS,
        episodes: EpisodeRows | None = None,
    ) -> None:
        """`parts` are those of a dialogue that `encode` reads."""
        self.config, self.episodes, self._encode, self._takes_images = config, episodes, encode, takes_images
        self._inspect, self.unread = lru_cache(256)(inspect_image), UnreadColumns(parts)

    def start(self, row: Row) -> Callable[[], Item | Row]:
        """Starts to decode the row's images in the background, and returns the call that finishes the row."""
        dialogue: Callable[[], Dialogue] = partial(self.dialogue, row)
        if self._takes_images:
            dialogue = image_pool.submit(dialogue).result
        return partial(self._finish, row, dialogue)

    def read(self, rows: Iterable[Row]) -> Iterator[Item | Row]:
        rows = iter(rows)
        while started := list(map(self.start, islice(rows, 256))):
            yield from (finish() for finish in started)

    def usable(self, key: str, rows: Iterable[Row]) -> tuple[list[Item], list[Row]]:
        """The encoded rows and the bad ones. It stops if there are no rows, or if too many are bad."""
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
        """Returns the bad row, or stops if data.on_bad_row says so."""
        if self.config.on_bad_row == "error":
            raise InputError(f"{row}: {row.problem}. Mend the row, or set data.on_bad_row=skip.")
        return row

    def _finish(self, row: Row, dialogue: Callable[[], Dialogue]) -> Item | Row:
        try:
            item = self._encode(row, read := dialogue())
        except StoreError:  # the row may be sound, and to skip it would make the run depend on the network
            raise
        except InputError as error:
            return Row(row.file, row.number, problem=str(error))
        self.unread.add(row, read)
        return item

    def dialogue(self, row: Row) -> Dialogue:
        if row.problem:
            raise InputError(row.problem)
        dialogue = self.episodes.dialogue(row) if self.episodes else read_dialogue(row.fields)
        # Beside whole conversations, a `prompt` only repeats their first turn.
        has_turns = any(isinstance(row.fields.get(key), list | dict) for key in ("messages", "chosen", "completion"))
        is_string = (
            isinstance(row.fields.get("prompt"), str)
            and dialogue.is_text
            and len(dialogue.prompt) == 1
            and not has_turns
        )
        if self.config.raw_strings and is_string:
            dialogue = replace(dialogue, is_raw=True)
        dialogue = with_system(dialogue, self.config.system)
        cells = image_cells(row.fields, dialogue)
        if not self._takes_images:
            if cells:
                raise InputError("it has images, which a text model would not see")
            return dialogue
        prompt = marked_prompt(dialogue, len(cells))
        place = location_of("an image", self.config.image_dir or row.file)
        folders = list(dict.fromkeys((place if self.config.image_dir else place.parent, Path.cwd())))
        images = tuple(self._inspect(*locate_image(cell, folders)) for cell in cells)  # decodes each, as a check
        return replace(dialogue, prompt=prompt, images=images)
