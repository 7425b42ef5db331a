"""The vision features of a step's images, which are computed once and wait on the host for every pass.

The vision encoder runs apart from the decoder, so that neither one's shapes multiply the other's. To train it, the
passes' gradients for the features are summed here, and go back through it once. Rank 0 keeps all the features, and
each other rank gets those that its own tokens read.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from jaxrl.engine.arrays import Floats, Indices, Ints
from jaxrl.engine.decoding import Tokens
from jaxrl.engine.memory import Budget
from jaxrl.engine.packing import Packed
from jaxrl.engine.pools import image_pool
from jaxrl.engine.positions import ImageLayout
from jaxrl.engine.sequences import PromptImages, SizedImage
from jaxrl.engine.tiles import Tiles, lay_out, tile_batches, token_places
from jaxrl.formats.names import VISION_ENCODER
from jaxrl.models.listed import ImageInputs

Features = NDArray[Any]  # [tokens, feature size]
# For a listed model, which runs its own vision encoder: each image's inputs, by the id of that image's first token.
InputsById = dict[int, ImageInputs]


class VisionEncoders(ABC):
    """An engine's vision encoders, as rank 0 calls them."""

    @abstractmethod
    def encode_tiles(self, role: str, tiles: Tiles) -> NDArray[Any]:
        """Returns [tiles, tokens, feature size]."""

    @abstractmethod
    def backward_tiles(self, role: str, tiles: Tiles, gradients: Floats) -> None:
        """Adds to the gradients of the update that is under way."""


@dataclass(frozen=True)
class BatchFeatures:
    """The vision features of one batch, or of a rank's share of it, for each of the roles that read it."""

    layout: ImageLayout
    roles: Sequence[str]
    tables: list[Features | InputsById | None]
    trained: Sequence[int] = ()  # the indices of the roles whose vision encoders get gradients
    rows: Indices | None = None  # in a share, the rows of the whole tables that it has

    @cached_property
    def gradients(self) -> dict[int, Floats]:
        """Like `tables`, by the index of each role that is `trained`."""
        tables: list[Any] = self.tables
        return {index: np.zeros(tables[index].shape, np.float32) for index in self.trained}

    def share(self, ids: Iterable[Ints]) -> Self:
        """What a rank needs for these tokens."""
        if not self.layout.images:
            return self
        read = np.unique(np.concatenate([np.arange(0), *(-1 - x[x < 0] for x in ids)]))
        rows = read if len(read) else np.arange(1)  # for text to gather

        def own(table: Any) -> Any:
            is_inputs = isinstance(table, dict)
            return {x: table[x] for x in (-1 - read).tolist() if x in table} if is_inputs else table[rows]

        return replace(self, layout=self.layout.only(()), tables=list(map(own, self.tables)), rows=rows)

    def gather(self, packed: Packed | Tokens) -> list[Any]:
        """For each role, a feature for each packed token. A text token gets the first, and makes no use of it."""
        return [x[np.maximum(self._rows_of(packed.ids), 0)] if isinstance(x, np.ndarray) else x for x in self.tables]

    def add_gradients(self, packed: Packed, gradients: Mapping[int, NDArray[Any]]) -> None:
        """The backward pass of `gather`."""
        rows = self._rows_of(packed.ids.ravel())
        places = np.flatnonzero(rows >= 0)
        for index, gradient in gradients.items():
            # An image may occur twice, but not within a run of rising rows.
            for run in np.split(places, np.flatnonzero(np.diff(rows[places]) <= 0) + 1):
                self.gradients[index][rows[run]] += gradient.reshape(len(rows), -1)[run]

    def add_share(self, rows: Indices | None, gradients: Mapping[int, Floats]) -> None:
        """The backward pass of `share`. With one rank, the gradients are this object's already."""
        for index, gradient in gradients.items() if rows is not None else ():
            self.gradients[index][rows] += gradient

    def _rows_of(self, ids: Ints) -> Indices:
        """The row that each token reads, which is negative for text."""
        return -1 - ids if self.rows is None else np.searchsorted(self.rows, -1 - ids, side="right") - 1


class VisionFeatures:
    """Computes vision features, and keeps them until a step with other images comes or the weights change."""

    def __init__(self, encoders: VisionEncoders, budget: Budget) -> None:
        self._encoders, self._budget, self._specs = encoders, budget, budget.footprint.specs
        # By the encoder's parts and the processor's settings.
        self._cache: dict[tuple[tuple[str, ...], str], dict[SizedImage, Any]] = {}

    def of(self, roles: Sequence[str], prompts: Iterable[PromptImages], for_update: bool = False) -> BatchFeatures:
        layout = ImageLayout(self._specs.roles[roles[0]].network.arch, prompts)
        tables = [self._table(role, layout.images) if layout.images else None for role in roles]
        trained = [
            index
            for index, table in enumerate(tables)
            if for_update and isinstance(table, np.ndarray) and self._specs.trains_vision_encoder(roles[index])
        ]
        return BatchFeatures(layout, roles, tables, trained)

    def backward(self, features: BatchFeatures) -> None:
        images = features.layout.images
        ends = np.cumsum([rows * columns for image in images for rows, columns in image.grids])
        for index, gradients in features.gradients.items():
            role, by_tile = features.roles[index], np.split(gradients, ends[:-1])
            for tiles, places, batch, shape in self._batches(role, images):
                laid_out = np.zeros((*shape, gradients.shape[-1]), np.float32)
                for slot, tile in enumerate(tiles):
                    laid_out[slot, places[slot]] = by_tile[tile]
                self._encoders.backward_tiles(role, batch, laid_out)

    def forget_trained(self) -> None:
        """Drops the features of trained encoders, whose weights have changed."""
        self._cache = {key: kept for key, kept in self._cache.items() if self._specs.trained.keys().isdisjoint(key[0])}

    def encode(self, role: str, images: Sequence[SizedImage]) -> list[Any]:
        """Each image's features, or a listed model's inputs. A new image means a new step, and the old ones go."""
        if not images:
            return []
        kept = self._cache.setdefault((self._specs.keys(role, VISION_ENCODER), images[0].sizing), {})
        if missing := [image for image in images if image not in kept]:
            for old in kept.keys() - set(images):
                del kept[old]
            new = self._features(role, missing) if self._has_encoder(role) else self._inputs(missing)
            kept |= zip(missing, new, strict=True)
        return [kept[image] for image in images]

    def _has_encoder(self, role: str) -> bool:
        return bool(self._specs.roles[role].network.arch.vision)

    def _table(self, role: str, images: Sequence[SizedImage]) -> Features | InputsById:
        if self._has_encoder(role):
            return np.concatenate(self.encode(role, images))
        starts = accumulate((image.tokens for image in images), initial=0)
        return {-1 - start: inputs for start, inputs in zip(starts, self.encode(role, images), strict=False)}

    def _features(self, role: str, images: Sequence[SizedImage]) -> list[Features]:
        by_tile: dict[int, Features] = {}
        for tiles, places, batch, _ in self._batches(role, images):
            encoded = self._encoders.encode_tiles(role, batch)
            by_tile |= {tile: encoded[slot][places[slot]] for slot, tile in enumerate(tiles)}
        in_order = (by_tile[tile] for tile in sorted(by_tile))
        return [np.concatenate([next(in_order) for _ in image.grids]) for image in images]

    def _inputs(self, images: Sequence[SizedImage]) -> list[ImageInputs]:
        return list(image_pool.map(lambda image: image.tiles()[0], images))

    def _batches(
        self, role: str, images: Sequence[SizedImage]
    ) -> Iterator[tuple[list[int], list[Ints], Tiles, tuple[int, int]]]:
        """Yields the tiles' indices, their tokens' places, their patches, and the [tiles, tokens] of the output."""
        vision, budget = self._specs.roles[role].network.arch.vision, self._budget
        assert vision
        grids = [grid for image in images for grid in image.grids]
        # A step's images are decoded already, but not at the sizes of another model's processor.
        pixels = [tile for tiles in image_pool.map(lambda image: image.tiles(), images) for tile in tiles]
        for indices, shape in tile_batches(vision, grids, budget.row_shards, budget.patches_at_once):
            batch = lay_out(vision, [pixels[index] for index in indices], shape)
            places = [token_places(vision.window, grids[index]) for index in indices]
            yield indices, places, batch, (shape[0], shape[1] // vision.merge**2)
