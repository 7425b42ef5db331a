"""The mesh, and the one table that maps logical axes onto it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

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


def build_mesh(shape: Mapping[str, int], devices: Sequence[Any]) -> Mesh:
    return jax.make_mesh(tuple(shape.values()), tuple(shape), (AxisType.Auto,) * 3, devices=devices)
