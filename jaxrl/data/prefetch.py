"""Decodes and resizes a step's images in the background."""

from collections.abc import Sequence
from dataclasses import replace

from jaxrl.data.examples import Example
from jaxrl.engine.pools import image_pool
from jaxrl.errors import InputError, StepError


def prefetch_images(examples: Sequence[Example]) -> list[Example]:
    """Returns the same examples, which now keep their pixels for as long as they live."""
    images = dict.fromkeys(image for example in examples for image in example.prompt_images.images)
    started = {image: replace(image, tiles=image_pool().submit(image.tiles).result) for image in images}

    def with_pixels(example: Example) -> Example:
        prompt = example.prompt_images._replace(images=tuple(map(started.__getitem__, example.prompt_images.images)))
        sequences = tuple(sequence._replace(prompt_images=prompt) for sequence in example.sequences)
        return replace(example, sequences=sequences, prompt_images=prompt)

    return list(map(with_pixels, examples))


def await_images(examples: Sequence[Example]) -> Sequence[Example]:
    for example in examples:
        for image in example.prompt_images.images:
            try:
                image.tiles()
            except InputError as error:
                raise StepError(f"{example.row}: {error}. Restore it, and run the same command again.") from None
    return examples
