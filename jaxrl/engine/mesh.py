"""How many devices lie along each axis of the mesh."""

import math

from jaxrl.config import MeshConfig
from jaxrl.errors import InputError


def mesh_shape(
    config: MeshConfig, devices: int, shards_needed: float, hidden_size: int | None = None
) -> dict[str, int]:
    """`auto` replicates what fits. `shards_needed` is the number of devices that one copy of the weights needs.

    An engine that cannot split a weight unevenly gives the model's `hidden_size`.
    """

    def splits_evenly(size: int) -> bool:
        return hidden_size is None or hidden_size % size == 0

    fixed = {name: size for name, size in config if size != "auto"}
    free, remainder = divmod(devices, math.prod(fixed.values()))
    if remainder or (len(fixed) == 3 and free != 1):
        given = ", ".join(f"{name}={size}" for name, size in config)
        raise InputError(f"mesh: the sizes ({given}) must multiply to {devices}, the number of devices.")
    shape = dict.fromkeys(("data", "fsdp", "tensor"), 1) | fixed
    if "data" not in fixed and "fsdp" not in fixed:
        sizes = [size for size in range(1, free + 1) if free % size == 0 and splits_evenly(size)]
        shape["fsdp"] = next((size for size in sizes if size * shape["tensor"] >= shards_needed), sizes[-1])
        shape["data"] = free // shape["fsdp"]
    elif unset := [name for name in shape if name not in fixed]:
        shape[unset[0]] = free
    for name in ("fsdp", "tensor"):
        if not splits_evenly(shape[name]):
            raise InputError(
                f"mesh.{name}: {shape[name]} shards cannot split the model's width of {hidden_size} evenly."
            )
    return shape
