"""What images do to a sequence: which vision feature each image token reads, its positions, and what it sees."""

from collections.abc import Iterable
from copy import copy
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np

from jaxrl.engine.arrays import Indices, Ints
from jaxrl.engine.sequences import PromptImages, common_prefix
from jaxrl.models.architecture import Architecture
from jaxrl.models.listed import vision_of


class DecoderInput(NamedTuple):
    """One sequence as the decoder reads it."""

    ids: Ints  # an image's token is -1 - its row among the features, so only equal images count as a shared prefix
    positions: Ints  # [tokens, axes]
    runs: tuple[range, ...] = ()  # the tokens of each all see each other: PaliGemma's prefix, or an image of Gemma 3
    prefix: int = 0  # a window hides nothing from this many tokens at its start. In any other run it looks back as ever

    def shared_with(self, other: "DecoderInput") -> int:
        """The tokens that need computing only once for both. A two-way run is shared whole or not at all."""
        unlike = {*self.runs} ^ {*other.runs}
        return min([self.run_across(common_prefix(self.ids, other.ids)).start, *(run.start for run in unlike)])

    def run_across(self, cut: int) -> range:
        """The run that a cut after that many tokens would part, or else an empty one at the cut."""
        return next((run for run in self.runs if run.start < cut < run.stop), range(cut, cut))

    def run_bounds(self) -> tuple[Indices, Indices]:
        """The start and the end of each token's run. A token that is in none is a run of its own."""
        starts, ends = np.arange(len(self.ids)), np.arange(len(self.ids)) + 1
        for run in self.runs:
            starts[run.start : run.stop], ends[run.start : run.stop] = run.start, run.stop
        return starts, ends


class ImageLayout:
    """The distinct images of a batch, whose vision features lie one after another in a table."""

    def __init__(self, arch: Architecture | None = None, prompts: Iterable[PromptImages] = ()) -> None:
        self.axes = 3 if arch and arch.rope.axes else 1
        self.images = list(dict.fromkeys(image for prompt in prompts for image in prompt.images))
        self._placeholder = vision.token_ids[0] if arch and (vision := vision_of(arch)) else None
        self._is_two_way = bool(arch and arch.vision and arch.vision.has_two_way_images)
        self._starts = dict(zip(self.images, accumulate((x.tokens for x in self.images), initial=0), strict=False))

    def only(self, prompts: Iterable[PromptImages]) -> Self:
        """What a rank with these prompts needs of the layout. Their features keep their rows in the whole table."""
        part = copy(self)
        part._starts = {image: self._starts[image] for prompt in prompts for image in prompt.images}
        part.images = list(part._starts)
        return part

    def decoder_input(self, ids: Ints, prompt: PromptImages = PromptImages()) -> DecoderInput:
        """Points the placeholders at their features. `ids` may end before the last of the prompt's images."""
        ids, positions = ids.copy(), np.arange(len(ids), dtype=np.int32)[:, None].repeat(self.axes, axis=1)
        placeholders = np.flatnonzero(ids == self._placeholder) if prompt.images else np.arange(0)
        runs = [range(prompt.prefix)] if prompt.prefix else []
        for image in prompt.images:
            places, placeholders = np.split(placeholders, [image.tokens])
            ids[places] = -1 - self._starts[image] - np.arange(len(places))
            if self._is_two_way:
                tiles = np.split(places, np.cumsum([rows * columns for rows, columns in image.grids]))
                runs += [range(tile[0], tile[-1] + 1) for tile in tiles if len(tile)]
            if self.axes > 1 and len(places):
                # Qwen-VL: an image takes one moment, and the text goes on after its longer side.
                (grid,), start = image.grids, positions[places[0], 0]
                positions[places] = start + np.indices((1, *grid)).reshape(3, -1).T
                positions[places[-1] + 1 :] -= image.tokens - max(grid)
        return DecoderInput(ids, positions, tuple(runs), prompt.prefix)
