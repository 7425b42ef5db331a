"""From the tiles of images to a few fixed shapes for the vision encoder, on the host."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from jaxrl.engine.arrays import Array, Floats, Ints
from jaxrl.engine.packing import bucket
from jaxrl.models.vision import Vision

Grid = tuple[int, int]  # a tile's rows and columns of tokens


class Tiles(NamedTuple):
    """A batch of tiles. Patches lie window by window and token by token, so that each of those is a reshape."""

    patches: Array  # [tiles, patches, 3 * patch * patch]
    positions: Array  # [tiles, patches, 2]: row and column
    is_real: Array  # [tiles, patches]: false for the padding of a window, a tile or the batch
    corners: Array  # [tiles, patches, 4]: the entries of a learned position table that lie around each patch
    shares: Array  # [tiles, patches, 4]: their weights


def tile_batches(
    vision: Vision, grids: Sequence[Grid], shards: int, patches_at_once: int
) -> Iterator[tuple[list[int], tuple[int, int]]]:
    """The indices of tiles that go together, and the [tiles, patches] of their batch.

    A tile's size alone sets that shape. So few shapes are compiled, and no tile's features depend on its company.
    """

    def patches(index: int) -> int:
        windows = math.prod(math.ceil(side / vision.window) for side in grids[index])
        return (windows if vision.tile else bucket(windows, 2, 4)) * (vision.window * vision.merge) ** 2

    for size, group in groupby(sorted(range(len(grids)), key=patches), patches):
        indices, count = list(group), shards * min(max(patches_at_once // size, 1), 32)
        yield from ((indices[start : start + count], (count, size)) for start in range(0, len(indices), count))


def lay_out(vision: Vision, pixels: Sequence[Floats], shape: tuple[int, int]) -> Tiles:
    patch, merge = vision.patch, vision.merge
    tiles = Tiles(
        patches=np.zeros((*shape, 3 * patch**2), np.float32),
        positions=np.zeros((*shape, 2), np.int32),
        is_real=np.zeros(shape, bool),
        corners=np.zeros((*shape, 4), np.int32),
        shares=np.zeros((*shape, 4), np.float32),
    )
    for index, tile in enumerate(pixels):
        rows, columns = (side // (patch * merge) for side in tile.shape[:2])
        places = (token_places(vision.window, (rows, columns))[:, None] * merge**2 + np.arange(merge**2)).ravel()
        by_token = tile.reshape(rows, merge, patch, columns, merge, patch, 3).transpose(0, 3, 1, 4, 6, 2, 5)
        tiles.patches[index, places] = by_token.reshape(len(places), -1)
        row, column, down, right = np.indices((rows, columns, merge, merge)).reshape(4, -1)
        positions = np.stack([row * merge + down, column * merge + right], axis=-1)
        tiles.positions[index, places], tiles.is_real[index, places] = positions, True
        if vision.table_side:
            tiles.corners[index, places], tiles.shares[index, places] = _bilinear(positions, vision.table_side)
    return tiles


def _bilinear(positions: Ints, side: int) -> tuple[Ints, Floats]:
    """The entries and weights that resize a square table to a tile's patches, with the corners aligned."""
    exact = positions * (side - 1) / np.maximum(positions.max(axis=0), 1)
    around = np.floor(exact)[:, None] + [[0, 0], [0, 1], [1, 0], [1, 1]]
    return np.minimum(around, side - 1) @ [side, 1], np.prod(1 - np.abs(around - exact[:, None]), axis=-1)


@lru_cache(1024)
def token_places(window: int, grid: Grid) -> Ints:
    """Where each of a tile's tokens, taken row by row, lies in the vision encoder's output."""
    row, column = np.indices(grid, np.int32).reshape(2, -1)
    which = row // window * math.ceil(grid[1] / window) + column // window
    return (which * window + row % window) * window + column % window
