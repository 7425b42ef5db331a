"""The mesh, and the one table that maps logical axes onto it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from converters.errors import InputError
from jaxrl.config import MeshConfig

Phase = Literal["stored", "packed", "decoding"]
PHASES = ("stored", "packed", "decoding")
DATA, FSDP, TENSOR = ("data",), ("fsdp",), ("tensor",)

# A pass over packed sequences gathers each layer's weights, and splits the tokens over `fsdp`. Decoding would pay for
# that at every token, so there the weights stay where they are stored, and the few activations travel instead.
RULES: dict[str | None, tuple[tuple[str, ...], ...]] = {
    # logical axis: stored, packed, decoding
    "tokens": ((), DATA + FSDP, DATA),
    "rows": (DATA + FSDP,) * 3,
    "embed": (FSDP, (), FSDP),
    "rank": (FSDP, (), FSDP),
    "heads": (TENSOR,) * 3,
    "mlp": (TENSOR,) * 3,
    "vocab": (TENSOR,) * 3,
    None: ((),) * 3,
}


@dataclass(frozen=True)
class Layout:
    mesh: Mesh
    phase: Phase = "stored"

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform

    @property
    def decoding(self) -> bool:
        return self.phase == "decoding"

    @property
    def row_shards(self) -> int:
        """The number of parts that a batch is split into."""
        return self.mesh.shape["data"] * self.mesh.shape["fsdp"]

    def during(self, phase: Phase) -> "Layout":
        return replace(self, phase=phase)

    def sharding(self, shape: Sequence[int], axes: Sequence[str | None]) -> NamedSharding:
        """Axes past those that are named, and any that the mesh does not divide, are replicated."""
        spec = []
        for size, axis in zip(shape, axes, strict=False):
            names = RULES[axis][PHASES.index(self.phase)]
            spec.append(names if names and size % math.prod(self.mesh.shape[name] for name in names) == 0 else None)
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def constrain(self, x: Array, axes: Sequence[str | None]) -> Array:
        return x if self.mesh.size == 1 else jax.lax.with_sharding_constraint(x, self.sharding(x.shape, axes))

    def constrain_tokens(self, x: Array, features: str | None) -> Array:
        """For an activation of shape [tokens, ..., features]."""
        return self.constrain(x, ("tokens", *[None] * (x.ndim - 2), features))

    def put_rows(self, tree: Any) -> Any:
        """Host arrays onto the devices, split along their first axis."""
        return jax.device_put(tree, jax.tree.map(lambda x: self.sharding(x.shape, ("rows",)), tree))


def build_mesh(config: MeshConfig, devices: Sequence[Any], shards_needed: float, width: int) -> Mesh:
    """`auto` replicates what fits. `shards_needed` is the number of devices that one copy of the weights needs."""
    fixed = {name: size for name, size in config if size != "auto"}
    free, remainder = divmod(len(devices), math.prod(fixed.values()))
    if remainder or (len(fixed) == 3 and free != 1):
        given = ", ".join(f"{name}={size}" for name, size in config)
        raise InputError(f"mesh: the sizes ({given}) must multiply to {len(devices)}, the number of devices.")
    shape = dict.fromkeys(("data", "fsdp", "tensor"), 1) | fixed
    if "data" not in fixed and "fsdp" not in fixed:
        sizes = [size for size in range(1, free + 1) if free % size == 0 and width % size == 0]
        shape["fsdp"] = next((size for size in sizes if size * shape["tensor"] >= shards_needed), sizes[-1])
        shape["data"] = free // shape["fsdp"]
    elif unset := [name for name in shape if name not in fixed]:
        shape[unset[0]] = free
    for name in ("fsdp", "tensor"):
        if width % shape[name]:
            raise InputError(f"mesh.{name}: {shape[name]} shards cannot split the model's width of {width} evenly.")
    return jax.make_mesh(tuple(shape.values()), tuple(shape), (AxisType.Auto,) * 3, devices=devices)
