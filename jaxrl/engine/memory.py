"""The `auto` settings: the mesh, and how much work goes to a device at once. A run and `jaxrl plan` share them."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxrl.config import Config, MeshConfig
from jaxrl.config.roles import POLICY
from jaxrl.engine.balancing import SIZE_STEP, Limits
from jaxrl.engine.footprint import Cost, Footprint
from jaxrl.engine.packing import bucket
from jaxrl.engine.roles import role_specs
from jaxrl.engine.setup import Setup, Task
from jaxrl.errors import InputError
from jaxrl.formats.training_state import TORCH
from jaxrl.models.listed import ListedArchitecture

GIB = 2**30
WEIGHT_SHARE = 0.5  # of a device's memory, before the mesh shards the weights
WORKING_SHARE = 0.8  # of what the weights leave. The rest is lost between blocks
MOST_ROWS = 512  # in a micro-batch. A loss's sums by sequence take memory for rows times tokens


class Hardware(NamedTuple):
    backend: str
    platform: str  # cpu, gpu, tpu or npu
    count: int  # type: ignore[assignment]
    capacity: int  # the bytes that a program can use on each device


@dataclass(frozen=True)
class Budget:
    """A job's memory on one device, and the sizes that follow from it."""

    config: Config
    footprint: Footprint
    capacity: int
    task: Task = "train"

    @classmethod
    def of(cls, setup: Setup, hardware: Hardware, dtype: DTypeLike) -> "Budget":
        specs, mesh, is_torch = role_specs(setup, np.dtype(dtype)), setup.config.mesh, hardware.backend == TORCH
        if is_torch and mesh.tensor not in ("auto", 1):
            raise InputError("mesh.tensor: the torch engine has no tensor parallelism. Use mesh.fsdp, or backend=jax.")
        whole = Footprint(specs, hardware.backend, hardware.platform, {"fsdp": 1, "tensor": 1})
        needed = sum(whole.held_by_role.values()) / (WEIGHT_SHARE * hardware.capacity)
        mesh = mesh.model_copy(update={"tensor": 1}) if is_torch else mesh
        shape = mesh_shape(mesh, hardware.count, needed, None if is_torch else specs.hidden_size)
        is_fused, trains_entropy = setup.config.model.fused_attention, setup.config.algorithm.trains_entropy
        footprint = replace(whole, mesh=shape, fused_attention=is_fused, trains_entropy=trains_entropy)
        return cls(setup.config, footprint, hardware.capacity, setup.task)

    def require_room_for_weights(self) -> None:
        if (held := sum(self.footprint.held_by_role.values())) >= self.capacity:
            raise InputError(
                f"The weights and optimiser state need {held / GIB:.1f} GiB on each device, which has "
                f"{self.capacity / GIB:.1f}. `jaxrl plan` names the smallest change that fits."
            )

    @property
    def room(self) -> float:
        """The bytes that are left for activations or the KV cache."""
        return WORKING_SHARE * (self.capacity - self.footprint.held)

    @property
    def row_shards(self) -> int:
        return self.footprint.mesh["data"] * self.footprint.mesh["fsdp"]

    @property
    def useful_tokens(self) -> int:
        """The default token budget. A larger micro-batch gains too little speed for the memory that it takes."""
        return 16_384 if not self._is_cpu else 1280 if self.footprint.backend == TORCH else 2048

    @property
    def patches_at_once(self) -> int:
        """The patches that each device gives the vision encoder at a time. A larger tile goes alone."""
        return 1024 if self._is_cpu else 8192

    def packs(self, role: str) -> bool:
        """Whether a role's passes read packed tokens. A family that only transformers knows reads padded rows."""
        return not any(isinstance(x.arch, ListedArchitecture) for x in self.footprint.specs.sizing(role))

    def limits(self, role: str, longest: int, sharing: int = 0) -> Limits:
        """The token budget of a micro-batch whose longest sequence or pair has that many tokens, and whether to remat.

        As far as memory allows, it is raised to the `sharing` tokens that let a group compute its prompt once.
        """
        train, algorithm, compiles = self.config.train, self.config.algorithm, self.footprint.backend != TORCH
        group = algorithm.sequences_per_row if role in algorithm.roles else 1
        rows = MOST_ROWS if train.micro_batch_size == "auto" else train.micro_batch_size * group
        given = None if train.micro_batch_tokens == "auto" else train.micro_batch_tokens

        remat = train.remat
        if remat == "auto":
            remat = self.pass_cost(role, remat=False).of(max(given or self.useful_tokens // 4, longest)) > self.room
        affordable = self.pass_cost(role, remat).most_within(self.room)
        most = given or affordable // SIZE_STEP * SIZE_STEP or affordable
        usual, wanted = given or min(self.useful_tokens, most), max(longest, min(sharing, most))
        if not compiles:
            return Limits(max(usual, wanted), rows, (), remat)
        smaller = [size for power in range(4) if (size := self.useful_tokens // 16 * 4**power) < usual]
        raised = min(bucket(wanted), most) if wanted <= most else bucket(wanted, per_doubling=4)
        sizes = (*smaller, usual, raised) if wanted > usual else (*smaller, usual)
        return Limits(sizes[-1], rows, sizes, remat)

    def pass_cost(self, role: str, remat: bool) -> Cost:
        """The memory of the most demanding pass that splits its batches as `role` does."""
        specs = self.footprint.specs
        networks = specs.sizing(role)
        if POLICY in specs.trained and networks == specs.sizing(POLICY):
            return self.footprint.update(networks, remat)
        return self.footprint.forward(networks)

    @property
    def _is_cpu(self) -> bool:
        return self.footprint.platform == "cpu"


def mesh_shape(
    config: MeshConfig, devices: int, shards_needed: float, hidden_size: int | None = None
) -> dict[str, int]:
    """The size of each axis. `auto` replicates what fits, where one copy of the weights needs `shards_needed`.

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
                f"mesh.{name}: {shape[name]} shards cannot split the model's hidden size of {hidden_size} evenly."
            )
    return shape
