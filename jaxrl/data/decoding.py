"""Decodes and resizes pictures in the background. Pillow lets other threads run while it works."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

from converters.errors import InputError, StepError
from jaxrl.data.examples import Example


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "pictures")


def start_decoding(examples: Sequence[Example]) -> list[Example]:
    """The same examples, which keep their pixels for as long as they live."""
    pictures = dict.fromkeys(picture for example in examples for picture in example.scene.pictures)
    started = {picture: replace(picture, tiles=_pool().submit(picture.tiles).result) for picture in pictures}
    return [
        replace(each, scene=each.scene._replace(pictures=tuple(map(started.__getitem__, each.scene.pictures))))
        for each in examples
    ]


def finish_decoding(examples: Sequence[Example]) -> Sequence[Example]:
    for example in examples:
        for picture in example.scene.pictures:
            try:
                picture.tiles()
            except InputError as error:
                raise StepError(f"{example.row}: {error}. Restore it, and run the same command again.") from None
    return examples
