"""Where each device lies on the mesh."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh


def build_mesh(shape: Mapping[str, int], devices: Sequence[Any]) -> Mesh:
    sizes, names, types = tuple(shape.values()), tuple(shape), (AxisType.Auto,) * len(shape)
    if devices[0].platform == "tpu":
        return jax.make_mesh(sizes, names, types, devices=devices)
    # In order, so that the last axes, which talk most, stay within a host. make_mesh refuses several hosts of GPUs.
    return Mesh(np.reshape(devices, sizes), names, types)
