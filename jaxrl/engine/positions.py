"""What images do to a sequence: which vision feature each image token reads, and the M-RoPE positions."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from jaxrl.engine.arrays import Ints
from jaxrl.engine.sequences import PromptImages
from jaxrl.models.architecture import Architecture


class DecoderInput(NamedTuple):
    """One sequence."""

    ids: Ints  # an image's token is -1 - its row among the features, so only equal images count as a shared prefix
    positions: Ints  # [tokens, axes]
    prefix: int = 0

    @classmethod
    def of_text(cls, ids: Ints, axes: int = 1, prefix: int = 0) -> "DecoderInput":
        return cls(ids, np.arange(len(ids), dtype=np.int32)[:, None].repeat(axes, axis=1), prefix)


class ImageLayout:
    def __init__(self, arch: Architecture | None = None, prompt_images: Sequence[PromptImages] = ()) -> None:
        self._scenes, self.axes = prompt_images, 3 if arch and arch.rope.axes else 1
        self._placeholder = arch.vision.token_ids[0] if arch and arch.vision else None
        # The features are those of these images, one after another.
        self.images = list(dict.fromkeys(image for prompt_images in prompt_images for image in prompt_images.images))
        self._starts = dict(zip(self.images, accumulate((x.tokens for x in self.images), initial=0), strict=False))

    def line(self, row: int, ids: Ints) -> DecoderInput:
        """`ids` may end before the last of the row's images."""
        prompt_images = self._scenes[row] if self._scenes and len(ids) else PromptImages()
        line = DecoderInput.of_text(ids.copy(), self.axes, prompt_images.prefix)
        places = np.flatnonzero(ids == self._placeholder) if prompt_images.images else np.zeros(0, int)
        for image in prompt_images.images:
            own, places = places[: image.tokens], places[image.tokens :]
            line.ids[own] = -1 - self._starts[image] - np.arange(len(own))
            if self.axes > 1 and len(own):
                # Qwen-VL: an image takes one moment, and the text goes on after its longer side.
                (grid,), start = image.grids, line.positions[own[0], 0]
                line.positions[own] = start + np.indices((1, *grid)).reshape(3, -1).T
                line.positions[own[-1] + 1 :] -= image.tokens - max(grid)
        return line
