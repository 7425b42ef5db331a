"""Meshes on stand-ins for TPU chips, which have only their coordinates."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import pytest

from jaxrl.errors import warn_once
from jaxrl.jax_backend.mesh import arrange, build_mesh
from tests import tiny

AXES = ("data", "fsdp", "sequence", "tensor")
FLAT = ["1x1x1", "2x2x1", "2x4x1", "4x4x1", "4x8x1", "8x8x1", "8x16x1", "16x16x1"]
BELOW_A_CUBE = ["2x2x1", "2x2x2", "2x2x4", "2x4x4"]


@dataclass(frozen=True)
class Chip:
    device_kind: str
    coords: tuple[int, ...]
    slice_index: int
    id: int
    platform = "tpu"
    core_on_chip = process_index = 0


def chips(kind, topology, slices=1):
    places = itertools.product(range(slices), np.ndindex(*map(int, reversed(topology.split("x")))))
    return [Chip(f"TPU {kind}", place[::-1], index, number) for number, (index, place) in enumerate(places)]


def splits(count, axes):
    """Every way to write `count` as a product of that many sizes."""
    if axes == 1:
        return [(count,)]
    return [(x, *rest) for x in range(1, count + 1) if count % x == 0 for rest in splits(count // x, axes - 1)]


def assert_builds(devices, sizes):
    grid = arrange(dict(zip(AXES, sizes, strict=True)), devices)
    assert grid.shape == sizes and len({chip.id for chip in grid.flat}) == len(devices)
    # The chips of the axis that talks most are neighbours: they fill a box.
    size = next((size for size in reversed(sizes) if size > 1), 1)
    coords = np.array([chip.coords for chip in grid.flat[-size:]])
    assert (np.ptp(coords, axis=0) + 1).prod() == size, sizes


@pytest.mark.parametrize(
    ("kind", "topology"),
    [
        *itertools.product(("v5 lite", "v6 lite"), FLAT[:6]),
        *itertools.product(("v4", "v5p"), [*BELOW_A_CUBE, "4x4x4"]),
        *(tiny.long(kind, topology) for kind in ("v5 lite", "v6 lite") for topology in FLAT[6:]),
        *(tiny.long("v5p", topology) for topology in ("4x4x8", "4x4x12", "4x4x20", "4x8x8", "4x4x28")),
    ],
)
def test_every_mesh_builds_on_a_slice(kind, topology):
    devices = chips(kind, topology)
    for sizes in splits(len(devices), 4):
        assert_builds(devices, sizes)


def test_a_side_with_a_large_prime_factor_can_be_split():
    devices = chips("v5p", "4x4x28")
    for data, fsdp in splits(len(devices), 2):
        assert_builds(devices, (data, fsdp, 1, 1))


@pytest.mark.long
def test_every_fsdp_builds_on_slices_of_whole_cubes():
    """For each number of cubes up to v5p's largest slice, the shape that is closest to a cube."""
    for cubes in range(1, 97):
        devices = chips("v5p", "x".join(str(4 * side) for side in min(splits(cubes, 3), key=sum)))
        for data, fsdp in splits(len(devices), 2):
            assert_builds(devices, (data, fsdp, 1, 1))


@pytest.mark.parametrize(("kind", "topology", "slices"), [("v6 lite", "4x4x1", 2), ("v5p", "2x2x2", 6)])
def test_only_the_first_axes_cross_slices(kind, topology, slices, capsys):
    devices = chips(kind, topology, slices)
    for sizes in splits(len(devices), 4):
        warn_once.cache_clear()
        grid = arrange(dict(zip(AXES, sizes, strict=True)), devices)
        assert grid.shape == sizes and len(set(grid.flat)) == len(devices)
        indices = np.vectorize(lambda chip: chip.slice_index)(grid)
        for axes in (1, 2, 3):
            if (groups := math.prod(sizes[:axes])) % slices == 0:
                assert not np.ptp(indices.reshape(groups, -1), axis=1).any(), sizes
        assert ("between TPU slices" in capsys.readouterr().err) == bool(sizes[0] % slices)


def test_the_mesh_has_the_axes_in_their_order():
    shape = dict(zip(AXES, (2, 8, 1, 1), strict=True))
    assert list(build_mesh(shape, chips("v6 lite", "4x4x1")).shape.items()) == list(shape.items())
