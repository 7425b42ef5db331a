"""Where each device lies on the mesh. The last axes talk most, so they get the closest devices."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh
from numpy.typing import NDArray

from jaxrl.errors import warn_once


def build_mesh(shape: Mapping[str, int], devices: Sequence[Any]) -> Mesh:
    return Mesh(arrange(shape, devices), tuple(shape), (AxisType.Auto,) * len(shape))


def arrange(shape: Mapping[str, int], devices: Sequence[Any]) -> NDArray[Any]:
    """Returns the devices as an array of this `shape`. The first axes are the ones to cross TPU slices."""
    sizes = list(shape.values())
    if devices[0].platform != "tpu":
        return np.reshape(devices, sizes)  # they are listed host by host
    slices: dict[int, list[Any]] = {}
    for device in devices:
        slices.setdefault(getattr(device, "slice_index", 0), []).append(device)
    across = _factors(len(slices), sizes)
    if crossing := [f"mesh.{axis}" for axis, count in list(zip(shape, across, strict=True))[1:] if count > 1]:
        warn_once(
            f"{' and '.join(crossing)} must cross the slow network between TPU slices. "
            f"To avoid that, make mesh.data a multiple of their number, {len(slices)}."
        )
    within = [size // count for size, count in zip(sizes, across, strict=True)]
    blocks = np.stack([_arrange_slice(within, slices[index]) for index in sorted(slices)])
    return _merge(blocks, [across, within])


def _arrange_slice(sizes: list[int], chips: list[Any]) -> NDArray[Any]:
    try:
        return mesh_utils.create_device_mesh(sizes, chips, allow_split_physical_axes=True)
    except (TypeError, ValueError):  # JAX takes 7 for the only prime factor of 28, so it cannot split v5p's 4x4x28
        sides = [len(set(axis)) for axis in zip(*((*x.coords, x.core_on_chip) for x in chips), strict=True)]
        cuts = []
        for size in reversed(sizes):  # each axis takes a box out of what the later ones left
            cuts.append(_factors(size, sides))
            sides = [side // cut for side, cut in zip(sides, cuts[-1], strict=True)]
        in_order = np.array(sorted(chips, key=lambda chip: (*chip.coords, chip.core_on_chip)))
        return _merge(in_order, np.transpose(cuts[::-1]).tolist())


def _factors(number: int, limits: Sequence[int]) -> list[int]:
    """Splits `number` into a divisor of each limit. The first ones are as large as they can be."""
    factors = []
    for limit in limits:
        factors.append(math.gcd(number, limit))
        number //= factors[-1]
    return factors


def _merge(devices: NDArray[Any], levels: list[list[int]]) -> NDArray[Any]:
    """Regroups devices that are ordered by level, such as slice and chip, by axis. Each level has a size for each."""
    sizes = np.array(levels)
    by_axis = np.arange(sizes.size).reshape(sizes.shape).T.ravel()
    return devices.reshape(sizes.ravel()).transpose(by_axis).reshape(sizes.prod(0))
