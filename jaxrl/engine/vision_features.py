"""A vision tower runs apart from the decoder, so that neither one's shapes multiply the other's.

Its features wait on the host for every role and pass that needs them. To train it, the passes' gradients for those
features are summed here, and go back through the tower once.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from jaxrl.engine.arrays import Floats, Ints
from jaxrl.engine.memory import Budget
from jaxrl.engine.packing import Packed
from jaxrl.engine.pools import image_pool
from jaxrl.engine.positions import ImageLayout
from jaxrl.engine.sequences import PromptImages, SizedImage
from jaxrl.engine.tiles import Tiles, lay_out, tile_batches, token_places
from jaxrl.formats.names import VISION_ENCODER

Features = NDArray[Any]  # [tokens, feature width]


class VisionEncoders(Protocol):
    """An engine's. The tiles are None in a process that does not read the data."""

    def encode_tiles(self, role: str, tiles: Tiles | None) -> NDArray[Any]:
        """[tiles, tokens, feature width]"""

    def backward_tiles(self, role: str, tiles: Tiles | None, gradients: Floats) -> None:
        """Adds to the gradients of the update that is under way."""


@dataclass(frozen=True)
class BatchFeatures:
    """The images of one batch, as each of the roles that read it sees them."""

    image_layout: ImageLayout
    roles: Sequence[str]
    tables: list[Features | None]
    gradients: dict[int, Floats]  # like `tables`, by the index of each role that trains its tower

    def features(self, packed: Packed) -> list[Features | None]:
        """For each role, a feature for each token. A text token gets the first, and makes no use of it."""
        return [None if table is None else table[np.maximum(-1 - packed.ids, 0)] for table in self.tables]

    def collect(self, packed: Packed, gradients: Mapping[int, NDArray[Any]]) -> None:
        """The way back from `features`."""
        rows = -1 - packed.ids.ravel()
        places = np.flatnonzero(rows >= 0)
        for index, own in gradients.items():
            # An image may occur twice, but not within a run of rising rows.
            for run in np.split(places, np.flatnonzero(np.diff(rows[places]) <= 0) + 1):
                self.gradients[index][rows[run]] += own.reshape(len(rows), -1)[run]


class VisionFeatures:
    def __init__(self, towers: VisionEncoders, budget: Budget, has_pixels: bool) -> None:
        self._encoders, self._budget, self._has_pixels, self._specs = towers, budget, has_pixels, budget.footprint.specs
        self._kept: dict[
            tuple[tuple[str, ...], str], dict[SizedImage, Features]
        ] = {}  # by the tower's parts, and sizing

    def look(
        self, roles: Sequence[str], prompt_images: Sequence[PromptImages], for_update: bool = False
    ) -> BatchFeatures:
        image_layout = ImageLayout(self._specs.roles[roles[0]].network.arch, prompt_images)
        tables = [self._features(role, image_layout.images) for role in roles]
        trained = [n for n, role in enumerate(roles) if for_update and self._specs.trains_vision_encoder(role)]
        gradients = {n: np.zeros(x.shape, np.float32) for n, x in enumerate(tables) if n in trained and x is not None}
        return BatchFeatures(image_layout, roles, tables, gradients)

    def backward(self, view: BatchFeatures) -> None:
        for index, gradients in view.gradients.items():
            self._backward(view.roles[index], view.image_layout.images, gradients)

    def forget_trained(self) -> None:
        """For when the trained weights have changed."""
        self._kept = {key: kept for key, kept in self._kept.items() if self._specs.trained.keys().isdisjoint(key[0])}

    def _features(self, role: str, images: Sequence[SizedImage]) -> Features | None:
        """Of all the images, one after another. A new image means a new step, and the old step's are let go."""
        if not images:
            return None
        kept = self._kept.setdefault((self._specs.keys(role, VISION_ENCODER), images[0].sizing), {})
        if missing := [image for image in images if image not in kept]:
            for old in kept.keys() - set(images):
                del kept[old]
            tiles = [np.zeros(0)] * sum(len(image.grids) for image in missing)
            for indices, places, batch, _ in self._batches(role, missing):
                for index, own, encoded in zip(indices, places, self._encoders.encode_tiles(role, batch), strict=False):
                    tiles[index] = encoded[own]
            in_order = iter(tiles)
            kept |= {image: np.concatenate([next(in_order) for _ in image.grids]) for image in missing}
        return np.concatenate([kept[image] for image in images])

    def _backward(self, role: str, images: Sequence[SizedImage], gradients: Floats) -> None:
        ends = np.cumsum([rows * columns for image in images for rows, columns in image.grids])
        by_tile = np.split(gradients, ends[:-1])
        for indices, places, batch, shape in self._batches(role, images):
            laid_out = np.zeros((*shape, gradients.shape[-1]), np.float32)
            for slot, (index, own) in enumerate(zip(indices, places, strict=True)):
                laid_out[slot, own] = by_tile[index]
            self._encoders.backward_tiles(role, batch, laid_out)

    def _batches(
        self, role: str, images: Sequence[SizedImage]
    ) -> Iterator[tuple[list[int], list[Ints], Tiles | None, tuple[int, int]]]:
        """The tiles' indices, their tokens' places, their patches, and the [tiles, tokens] of the tower's output."""
        vision, budget = self._specs.roles[role].network.arch.vision, self._budget
        assert vision
        grids = [grid for image in images for grid in image.grids]
        # A step's own are decoded already, but not those of another processor.
        pixels = [tile for tiles in image_pool().map(lambda image: image.tiles(), images) for tile in tiles]
        for indices, shape in tile_batches(vision, grids, budget.row_shards, budget.patches_at_once, budget.tile_sizes):
            batch = lay_out(vision, [pixels[index] for index in indices], shape) if self._has_pixels else None
            places = [token_places(vision.window, grids[index]) for index in indices]
            yield indices, places, batch, (shape[0], shape[1] // vision.merge**2)
