"""What images do to a sequence: which vision feature each image token reads, and the M-RoPE positions."""

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from jaxrl.engine.arrays import Ints
from jaxrl.engine.sequences import PromptImages, common_prefix
from jaxrl.models.architecture import Architecture


class DecoderInput(NamedTuple):
    """One sequence as the decoder reads it."""

    ids: Ints  # an image's token is -1 - its row among the features, so only equal images count as a shared prefix
    positions: Ints  # [tokens, axes]
    prefix: int = 0  # this many tokens at its start attend in both directions

    def shared_with(self, other: "DecoderInput") -> int:
        """The tokens that need computing only once for both. A two-way prefix is shared whole or not at all."""
        shared = common_prefix(self.ids, other.ids)
        return shared if self.prefix == other.prefix <= shared else 0


class ImageLayout:
    """The distinct images of a batch, whose vision features lie one after another in a table."""

    def __init__(self, arch: Architecture | None = None, prompts: Iterable[PromptImages] = ()) -> None:
        self.axes = 3 if arch and arch.rope.axes else 1
        self.images = list(dict.fromkeys(image for prompt in prompts for image in prompt.images))
        self._placeholder = arch.vision.token_ids[0] if arch and arch.vision else None
        self._starts = dict(zip(self.images, accumulate((x.tokens for x in self.images), initial=0), strict=False))

    def decoder_input(self, ids: Ints, prompt: PromptImages = PromptImages()) -> DecoderInput:
        """Points the placeholders at their features. `ids` may end before the last of the prompt's images."""
        ids, positions = ids.copy(), np.arange(len(ids), dtype=np.int32)[:, None].repeat(self.axes, axis=1)
        placeholders = np.flatnonzero(ids == self._placeholder) if prompt.images else np.arange(0)
        for image in prompt.images:
            places, placeholders = np.split(placeholders, [image.tokens])
            ids[places] = -1 - self._starts[image] - np.arange(len(places))
            if self.axes > 1 and len(places):
                # Qwen-VL: an image takes one moment, and the text goes on after its longer side.
                (grid,), start = image.grids, positions[places[0], 0]
                positions[places] = start + np.indices((1, *grid)).reshape(3, -1).T
                positions[places[-1] + 1 :] -= image.tokens - max(grid)
        return DecoderInput(ids, positions, prompt.prefix)
