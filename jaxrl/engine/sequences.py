"""Sequences."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxrl.engine.arrays import Bools, Floats, Ints


def common_prefix(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


@dataclass(frozen=True)
class SizedImage:
    """As one model's processor has sized it. Equal ones have equal pixels, so an engine may keep their features."""

    content: str  # a digest of its file
    sizing: str  # and one of the processor's settings
    grids: tuple[tuple[int, int], ...]  # the rows and columns of tokens in each of its tiles
    tiles: Callable[[], Sequence[Floats]] = field(default=list, compare=False)  # normalised, [height, width, 3]

    @property
    def tokens(self) -> int:
        return sum(rows * columns for rows, columns in self.grids)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the process that reads the data has pixels."""
        return SizedImage, (self.content, self.sizing, self.grids)


class PromptImages(NamedTuple):
    """What a row's tokens do not say."""

    images: tuple[SizedImage, ...] = ()  # in the order of their placeholders
    prefix: int = 0  # this many tokens at its start all see each other


@dataclass(frozen=True)
class Batch:
    """Responses to prompts. Masks come from `lengths`; what lies past a length is never read."""

    prompts: Sequence[Ints]
    responses: Ints  # [prompts, samples, tokens]
    lengths: Ints  # [prompts, samples], each at least 1, the stop token included
    loss_mask: Bools | None = None  # like `responses`: the tokens that get outputs, if not all of them
    prompt_images: Sequence[PromptImages] = ()  # one for each prompt, or none

    @property
    def mask(self) -> Bools:
        is_real = np.arange(self.responses.shape[-1]) < self.lengths[..., None]
        return is_real if self.loss_mask is None else is_real & self.loss_mask

    @property
    def input_lengths(self) -> Ints:
        """Each row's longest. The last token of a response is predicted and never read, so it takes no place."""
        return self.lengths.max(-1) + [len(prompt) - 1 for prompt in self.prompts]

    def take(self, rows: NDArray[np.integer[Any]]) -> "Batch":
        loss_mask = None if self.loss_mask is None else self.loss_mask[rows]
        prompt_images = [self.prompt_images[row] for row in rows] if self.prompt_images else ()
        return Batch(
            [self.prompts[row] for row in rows], self.responses[rows], self.lengths[rows], loss_mask, prompt_images
        )
