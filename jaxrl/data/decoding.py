"""Decodes and resizes pictures in the background."""

from collections.abc import Sequence
from dataclasses import replace

from converters.errors import InputError, StepError
from jaxrl.data.examples import Example
from jaxrl.pools import picture_pool


def start_decoding(examples: Sequence[Example]) -> list[Example]:
    """The same examples, which keep their pixels for as long as they live."""
    pictures = dict.fromkeys(picture for example in examples for picture in example.scene.pictures)
    started = {picture: replace(picture, tiles=picture_pool().submit(picture.tiles).result) for picture in pictures}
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
