"""The one table that maps logical axes onto the mesh."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal, get_args

import jax
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxrl.engine.shares import Rows

Phase = Literal["stored", "packed", "decoding", "decoding in place"]
PHASES = get_args(Phase)
# The devices that share a sequence hold other tokens and other weights, as those of `fsdp` do.
DATA, FSDP, TENSOR = ("data",), ("fsdp", "sequence"), ("tensor",)

# A pass over packed sequences gathers each layer's weights, and splits the tokens over `fsdp`. Decoding would pay for
# that at every token, so it takes a copy of the weights for which `fsdp` is more tensor parallelism. Where no copy
# fits, the weights stay as they are stored, and every matmul's result is summed over `fsdp`.
# Experts never move. The tokens that are `routed` to them are gathered instead.
RULES: dict[str | None, tuple[tuple[str, ...], ...]] = {
    # logical axis: stored, packed, decoding, decoding in place
    "tokens": ((), DATA + FSDP, DATA, DATA),
    "rows": (DATA + FSDP,) * 4,
    "routed": (DATA,) * 4,
    "experts": (TENSOR + FSDP,) * 4,
    "embed": (FSDP, (), (), FSDP),
    "rank": (FSDP, (), (), FSDP),
    "heads": (TENSOR, TENSOR, TENSOR + FSDP, TENSOR),
    "mlp": (TENSOR, TENSOR, TENSOR + FSDP, TENSOR),
    "vocab": (TENSOR, TENSOR, TENSOR + FSDP, TENSOR),
    None: ((),) * 4,
}


@dataclass(frozen=True)
class Layout:
    """How arrays lie on the mesh in one phase."""

    mesh: Mesh
    phase: Phase = "stored"
    fused_attention: bool = False

    @property
    def platform(self) -> str:
        return self.mesh.devices.flat[0].platform

    @property
    def decoding(self) -> bool:
        return self.phase.startswith("decoding")

    def during(self, phase: Phase) -> "Layout":
        return replace(self, phase=phase)

    def mesh_axes(self, axis: str | None) -> tuple[str, ...]:
        return RULES[axis][PHASES.index(self.phase)]

    def shards(self, axis: str | None) -> int:
        """Into how many pieces the rules cut a logical axis."""
        return math.prod(self.mesh.shape[name] for name in self.mesh_axes(axis))

    def sharding(self, shape: Sequence[int], axes: Sequence[str | None]) -> NamedSharding:
        """How an array with these logical axes is split over the mesh.

        Axes past those that are named are replicated. So is any that the mesh does not divide: `log_unsplit` says so.
        """
        named = zip(shape, axes, strict=False)
        spec = (None if size % self.shards(axis) else self.mesh_axes(axis) or None for size, axis in named)
        return NamedSharding(self.mesh, PartitionSpec(*spec))

    def constrain(self, x: Array, axes: Sequence[str | None]) -> Array:
        return x if self.mesh.size == 1 else jax.lax.with_sharding_constraint(x, self.sharding(x.shape, axes))

    def constrain_tokens(self, x: Array, features: str | None) -> Array:
        """Constrains an activation of shape [tokens, ..., features]."""
        return self.constrain(x, ("tokens", *[None] * (x.ndim - 2), features))

    def by_rows(self, x: Array, features: str) -> Array:
        """In decoding, brings together the features that `fsdp` splits, since each shard caches and samples its rows.

        It belongs on both sides of such work, while the features are one axis. XLA then trades rows for features in an
        all-to-all. Left to itself, it may gather every row on every device.
        """
        return self.during("packed").constrain_tokens(x, features) if self.decoding else x

    def on_each_shard(self, function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        """`function` of each device's own part of its arguments, which the specs give."""
        if self.mesh.size == 1:
            return function
        return jax.shard_map(function, mesh=self.mesh, in_specs=inputs, out_specs=outputs, check_vma=False)

    @property
    def spans_processes(self) -> bool:
        return jax.process_count() > 1 and self.mesh.is_multi_process

    @property
    def rows_by_process(self) -> list[Rows]:
        count = self.shards("rows")
        if not self.spans_processes:
            return [Rows(range(count), count)]
        return _rows_by_process(self.sharding((count,), ("rows",)), count)

    def put_rows(self, tree: Any) -> Any:
        """Puts host arrays onto the devices, split along their first axis. They have only this process's rows."""
        if not self.spans_processes:
            return jax.tree.map(lambda x: self.put(x, ("rows",)), tree)
        own, total = self.rows_by_process[jax.process_index()]

        def put(x: Any) -> Array:
            each = len(x) // len(own)
            shape, pieces = (each * total, *x.shape[1:]), dict(zip(own, np.split(x, len(own)), strict=True))

            def piece(index: Any) -> Any:
                return pieces[(index[0].start or 0) // each]

            return jax.make_array_from_callback(shape, self.sharding(shape, ("rows",)), piece)

        return jax.tree.map(put, tree)

    def own_rows(self, tree: Any, axis: int = 0) -> Any:
        """The way back from `put_rows`: of each array, the rows along that axis that this process's devices hold."""

        def own(x: Array) -> Any:
            x = jax.device_put(x, self.sharding(x.shape, (*[None] * axis, "rows")))
            pieces = {shard.index[axis].start or 0: shard.data for shard in x.addressable_shards}
            return np.concatenate(jax.device_get([pieces[start] for start in sorted(pieces)]), axis)

        return jax.tree.map(own, tree) if self.spans_processes else tree

    def put(self, array: Any, axes: Sequence[str | None] = ()) -> Array:
        return jax.make_array_from_callback(array.shape, self.sharding(array.shape, axes), array.__getitem__)


@cache
def _rows_by_process(sharding: NamedSharding, count: int) -> list[Rows]:
    rows: list[set[int]] = [set() for _ in range(jax.process_count())]
    device: Any
    for device, (local,) in sharding.devices_indices_map((count,)).items():
        rows[device.process_index].update(range(count)[local])
    return [Rows(sorted(own), count) for own in rows]


def to_host(tree: Any) -> Any:
    """The arrays of `tree` on the host. One that is split over processes is gathered whole in each."""

    def whole(x: Any) -> Any:
        is_split = isinstance(x, Array) and not (x.is_fully_addressable or x.is_fully_replicated)
        return multihost_utils.process_allgather(x, tiled=True) if is_split else x

    return jax.device_get(jax.tree.map(whole, tree) if jax.process_count() > 1 else tree)
