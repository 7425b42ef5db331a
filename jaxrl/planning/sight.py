"""A vision tower runs apart from the decoder, so that neither one's shapes multiply the other's.

Its features wait on the host for every role and pass that needs them. To train it, the passes' gradients for those
features are summed here, and go back through the tower once.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from converters.names import TOWER
from jaxrl.engine import Floats, Ints, Picture, Scene
from jaxrl.planning.memory import Budget
from jaxrl.planning.packing import Packed
from jaxrl.planning.scenery import Scenery
from jaxrl.planning.tiles import Tiles, lay_out, tile_batches, token_places
from jaxrl.pools import picture_pool

Features = NDArray[Any]  # [tokens, feature width]


class Towers(Protocol):
    """An engine's. The tiles are None in a process that does not read the data."""

    def encode_tiles(self, role: str, tiles: Tiles | None) -> NDArray[Any]:
        """[tiles, tokens, feature width]"""

    def backward_tiles(self, role: str, tiles: Tiles | None, gradients: Floats) -> None:
        """Adds to the gradients of the update that is under way."""


@dataclass(frozen=True)
class View:
    """The pictures of one batch, as each of the roles that read it sees them."""

    scenery: Scenery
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
            # A picture may occur twice, but not within a run of rising rows.
            for run in np.split(places, np.flatnonzero(np.diff(rows[places]) <= 0) + 1):
                self.gradients[index][rows[run]] += own.reshape(len(rows), -1)[run]


class Sight:
    def __init__(self, towers: Towers, budget: Budget, has_pixels: bool) -> None:
        self._towers, self._budget, self._has_pixels, self._cast = towers, budget, has_pixels, budget.footprint.cast
        self._kept: dict[tuple[tuple[str, ...], str], dict[Picture, Features]] = {}  # by the tower's parts, and sizing

    def look(self, roles: Sequence[str], scenes: Sequence[Scene], for_update: bool = False) -> View:
        scenery = Scenery(self._cast.roles[roles[0]].network.arch, scenes)
        tables = [self._features(role, scenery.pictures) for role in roles]
        trained = [n for n, role in enumerate(roles) if for_update and self._cast.trains_tower(role)]
        gradients = {n: np.zeros(x.shape, np.float32) for n, x in enumerate(tables) if n in trained and x is not None}
        return View(scenery, roles, tables, gradients)

    def backward(self, view: View) -> None:
        for index, gradients in view.gradients.items():
            self._backward(view.roles[index], view.scenery.pictures, gradients)

    def forget_trained(self) -> None:
        """For when the trained weights have changed."""
        self._kept = {key: kept for key, kept in self._kept.items() if self._cast.trained.keys().isdisjoint(key[0])}

    def _features(self, role: str, pictures: Sequence[Picture]) -> Features | None:
        """Of all the pictures, one after another. A new picture means a new step, and the old step's are let go."""
        if not pictures:
            return None
        kept = self._kept.setdefault((self._cast.keys(role, TOWER), pictures[0].sizing), {})
        if missing := [picture for picture in pictures if picture not in kept]:
            for old in kept.keys() - set(pictures):
                del kept[old]
            tiles = [np.zeros(0)] * sum(len(picture.grids) for picture in missing)
            for indices, places, batch, _ in self._batches(role, missing):
                for index, own, encoded in zip(indices, places, self._towers.encode_tiles(role, batch), strict=False):
                    tiles[index] = encoded[own]
            in_order = iter(tiles)
            kept |= {picture: np.concatenate([next(in_order) for _ in picture.grids]) for picture in missing}
        return np.concatenate([kept[picture] for picture in pictures])

    def _backward(self, role: str, pictures: Sequence[Picture], gradients: Floats) -> None:
        ends = np.cumsum([rows * columns for picture in pictures for rows, columns in picture.grids])
        by_tile = np.split(gradients, ends[:-1])
        for indices, places, batch, shape in self._batches(role, pictures):
            laid_out = np.zeros((*shape, gradients.shape[-1]), np.float32)
            for slot, (index, own) in enumerate(zip(indices, places, strict=True)):
                laid_out[slot, own] = by_tile[index]
            self._towers.backward_tiles(role, batch, laid_out)

    def _batches(
        self, role: str, pictures: Sequence[Picture]
    ) -> Iterator[tuple[list[int], list[Ints], Tiles | None, tuple[int, int]]]:
        """The tiles' indices, their tokens' places, their patches, and the [tiles, tokens] of the tower's output."""
        vision, budget = self._cast.roles[role].network.arch.vision, self._budget
        assert vision
        grids = [grid for picture in pictures for grid in picture.grids]
        # A step's own are decoded already, but not those of another processor.
        pixels = [tile for tiles in picture_pool().map(lambda picture: picture.tiles(), pictures) for tile in tiles]
        for indices, shape in tile_batches(vision, grids, budget.row_shards, budget.patches_at_once, budget.tile_sizes):
            batch = lay_out(vision, [pixels[index] for index in indices], shape) if self._has_pixels else None
            places = [token_places(vision.window, grids[index]) for index in indices]
            yield indices, places, batch, (shape[0], shape[1] // vision.merge**2)
