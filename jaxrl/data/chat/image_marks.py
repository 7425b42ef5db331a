"""Finds the images of a row, and where in its prompt each one stands."""

from dataclasses import replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any

from jaxrl.data.chat.dialogue import Dialogue
from jaxrl.data.chat.messages import IMAGES, MARK
from jaxrl.data.images.files import inspect_image, locate_image
from jaxrl.data.sources.row import Row
from jaxrl.errors import InputError

IMAGE_COLUMNS = ("images", "image")
SIDED_COLUMNS = tuple(f"{side}_{column}" for side in ("chosen", "rejected") for column in IMAGE_COLUMNS)


class ImageFinder:
    def __init__(self, takes_images: bool, image_dir: str | None) -> None:
        self.takes_images, self._image_dir = takes_images, image_dir
        self._inspect = lru_cache(256)(inspect_image)

    def add_images(self, row: Row, dialogue: Dialogue) -> Dialogue:
        """The dialogue with the row's images, each decoded once as a check, and a mark for each in its prompt."""
        cells = _cells(row.fields, dialogue)
        if not self.takes_images:
            if cells:
                raise InputError("it has images, which a text model would not see")
            return dialogue
        turns = [{key: value for key, value in turn.items() if key != IMAGES} for turn in dialogue.prompt]
        marks = sum(turn["content"].count(MARK) for turn in turns if turn["role"] != "assistant")
        if cells and not marks and any(MARK in turn["content"] for turn in chain(*dialogue.completions)):
            raise InputError(f"its {MARK} marks are in a completion. Images belong to the prompt")
        if not marks:
            first = next((turn for turn in turns if turn["role"] == "user"), turns[0])
            first["content"] = MARK * len(cells) + first["content"]
        elif marks != len(cells):
            raise InputError(f"its prompt marks {marks} images, and it has {len(cells)}")
        folders = list(dict.fromkeys((Path(self._image_dir or Path(row.file).parent), Path.cwd())))
        images = tuple(self._inspect(*locate_image(cell, folders)) for cell in cells)
        return replace(dialogue, prompt=turns, images=images)


def column_cells(content: dict[str, Any]) -> list[Any]:
    """The images in a row's `images` or `image` column. Null, an empty list and empty text all mean none."""
    value: Any = next((content[name] for name in IMAGE_COLUMNS if content.get(name)), [])
    return value if isinstance(value, list) else [value]


def _cells(content: dict[str, Any], dialogue: Dialogue) -> list[Any]:
    if any(map(content.get, SIDED_COLUMNS)) or any(IMAGES in turn for turn in chain(*dialogue.completions)):
        raise InputError("a completion has images of its own. Images belong to the prompt, which a pair shares")
    held, listed = [cell for turn in dialogue.prompt for cell in turn.get(IMAGES, ())], column_cells(content)
    if held and len(held) != len(listed) and (listed or None in held):
        raise InputError(f"its messages have {len(held)} images, and its `images` {len(listed)}")
    return listed or held
