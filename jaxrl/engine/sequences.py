"""The sequence, which is the one unit from data to loss, and the flat batch that holds many of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from PIL.Image import Image

from jaxrl.engine.arrays import Bools, Floats, Indices, Ints


@dataclass(frozen=True)
class SizedImage:
    """An image as one model's processor has sized it. Equal ones have equal pixels, and so equal vision features."""

    content: str  # a digest of its file
    sizing: str  # a digest of the processor's settings
    grids: tuple[tuple[int, int], ...]  # the rows and columns of tokens in each of its tiles
    tiles: Callable[[], Sequence[Floats]] = field(default=list, compare=False)  # normalised, [height, width, 3]
    rgb_tiles: Callable[[], Sequence[Image]] = field(default=list, compare=False)  # the same, not yet normalised

    @property
    def tokens(self) -> int:
        return sum(rows * columns for rows, columns in self.grids)

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves the pixels out, since only the process that reads the data needs them."""
        return SizedImage, (self.content, self.sizing, self.grids)


class PromptImages(NamedTuple):
    """A prompt's images, and the length of any prefix that attends in both directions."""

    images: tuple[SizedImage, ...] = ()  # in the order of their placeholders
    prefix: int = 0

    @property
    def tokens(self) -> int:
        return sum(image.tokens for image in self.images)


class TokenSequence(NamedTuple):
    """A prompt with its completion, a whole conversation, or an episode.

    It is one context, unless a chat template rewrote an episode's earlier turns. Then it is several, end to end, and
    still one sequence to every loss. Each attends only to itself, with positions from 0.
    """

    ids: Ints
    loss_mask: Bools  # the tokens that the loss reads. It may have holes, and never holds a context's first token
    prompt_images: PromptImages = PromptImages()  # a context reads as many of them as it has placeholders for
    restarts: tuple[int, ...] = ()  # the indices in `ids` at which another context starts

    @classmethod
    def of(cls, prompt: Ints, completion: Ints, prompt_images: PromptImages = PromptImages()) -> Self:
        ids = np.concatenate([prompt, completion], dtype=np.int32)
        return cls(ids, np.arange(len(ids)) >= len(prompt), prompt_images)

    @classmethod
    def joined(cls, sequences: Sequence["TokenSequence"]) -> Self:
        """One sequence with the contexts of all of these. The last one's images must begin with those of each other."""
        ids, masks, images, _ = zip(*(context for sequence in sequences for context in sequence.contexts), strict=True)
        restarts = tuple(accumulate(map(len, ids[:-1])))
        return cls(np.concatenate(ids), np.concatenate(masks), images[-1], restarts)

    @property
    def contexts(self) -> list["TokenSequence"]:
        bounds = pairwise((0, *self.restarts, len(self.ids)))
        return [TokenSequence(self.ids[a:b], self.loss_mask[a:b], self.prompt_images) for a, b in bounds]


@dataclass(frozen=True)
class Batch:
    """Sequences laid end to end, with no padding. A group is the sequences of one row of the data, side by side.

    The tokens within the loss mask are its loss tokens. Log-probs, values, advantages and every other per-token array
    have one entry for each of those, in order, so nothing that reads them meets a prompt, a hole or padding.
    """

    ids: Ints  # [tokens]
    loss_mask: Bools  # [tokens]
    offsets: Indices  # [sequences + 1]: where each sequence starts in those two
    groups: Indices  # [sequences]: the number of each one's group, counted from 0
    prompt_images: Sequence[PromptImages]
    restarts: Sequence[tuple[int, ...]]  # each counted from its own sequence's start
    coupled: bool = False  # whether the loss reads a group's sequences together, so that no micro-batch may part them

    @classmethod
    def of(cls, groups: Iterable[Iterable[TokenSequence]], coupled: bool = False) -> Self:
        numbers, sequences = zip(*((n, one) for n, group in enumerate(groups) for one in group), strict=True)
        ids, masks, images, restarts = zip(*sequences, strict=True)
        assert not any(x.loss_mask[n] for x in sequences for n in (0, *x.restarts)), "nothing predicts a first token"
        offsets = offsets_of([len(sequence) for sequence in ids])
        return cls(np.concatenate(ids), np.concatenate(masks), offsets, np.array(numbers), images, restarts, coupled)

    def __len__(self) -> int:
        return len(self.groups)

    def __iter__(self) -> Iterator[TokenSequence]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> TokenSequence:
        span = slice(self.offsets[index], self.offsets[index + 1])
        return TokenSequence(self.ids[span], self.loss_mask[span], self.prompt_images[index], self.restarts[index])

    @cached_property
    def members(self) -> list[range]:
        """The sequences of each group."""
        return [range(*ends) for ends in pairwise(offsets_of(np.bincount(self.groups)))]

    @cached_property
    def loss_lengths(self) -> Indices:
        """The number of loss tokens in each sequence."""
        return np.add.reduceat(self.loss_mask, self.offsets[:-1], dtype=int)

    @cached_property
    def loss_offsets(self) -> Indices:
        """Where each sequence starts in a per-token array."""
        return offsets_of(self.loss_lengths)

    def only(self, is_kept: Bools) -> Self:
        """The batch without some of its sequences, and without the groups that this leaves empty."""
        groups = ([self[index] for index in group if is_kept[index]] for group in self.members)
        return self if is_kept.all() else self.of(filter(None, groups), self.coupled)

    def take(self, sequences: Indices) -> Self:
        """The batch of these sequences, whose indices rise. There may be none."""
        tokens, groups = spans(self.offsets, sequences), np.unique(self.groups[sequences], return_inverse=True)[1]
        images, restarts = ([each[n] for n in sequences] for each in (self.prompt_images, self.restarts))
        offsets = offsets_of(np.diff(self.offsets)[sequences])
        return type(self)(self.ids[tokens], self.loss_mask[tokens], offsets, groups, images, restarts, self.coupled)

    def sum(self, per_token: Floats) -> Floats:
        """Each sequence's sum, in float64."""
        return np.bincount(self.broadcast(np.arange(len(self))), per_token, len(self)).astype(float)

    def broadcast(self, per_sequence: Any) -> Any:
        """Gives each loss token its sequence's value."""
        return np.repeat(np.ravel(per_sequence), self.loss_lengths)


def offsets_of(lengths: Sequence[int] | Indices) -> Indices:
    return np.cumulative_sum(np.asarray(lengths, int), include_initial=True)


def spans(offsets: Indices, sequences: Iterable[int]) -> Indices:
    """The indices that these sequences take in a flat array with those offsets."""
    return np.concatenate([np.arange(0), *(np.arange(offsets[n], offsets[n + 1]) for n in sequences)])


def common_prefix(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
