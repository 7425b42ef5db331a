"""Decodes and resizes images in the background."""

from collections.abc import Sequence
from dataclasses import replace

from jaxrl.data.examples import Example
from jaxrl.engine.pools import image_pool
from jaxrl.errors import InputError, StepError


def start_decoding(examples: Sequence[Example]) -> list[Example]:
    """The same examples, which keep their pixels for as long as they live."""
    images = dict.fromkeys(image for example in examples for image in example.prompt_images.images)
    started = {image: replace(image, tiles=image_pool().submit(image.tiles).result) for image in images}
    return [
        replace(
            each,
            prompt_images=each.prompt_images._replace(
                images=tuple(map(started.__getitem__, each.prompt_images.images))
            ),
        )
        for each in examples
    ]


def finish_decoding(examples: Sequence[Example]) -> Sequence[Example]:
    for example in examples:
        for image in example.prompt_images.images:
            try:
                image.tiles()
            except InputError as error:
                raise StepError(f"{example.row}: {error}. Restore it, and run the same command again.") from None
    return examples
