"""The `auto` settings: the mesh, and how much work goes to a device at once. A run and `jaxrl plan` share them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxrl.config import Config, MeshConfig
from jaxrl.config.roles import POLICY
from jaxrl.engine.balancing import Limits
from jaxrl.engine.footprint import Cost, Footprint
from jaxrl.engine.packing import bucket
from jaxrl.engine.roles import Network, role_specs
from jaxrl.engine.setup import Setup
from jaxrl.errors import InputError
from jaxrl.formats.training_state import TORCH

GIB = 2**30
WEIGHT_SHARE = 0.5  # of a device's memory, before the mesh shards the weights
WORKING_SHARE = 0.8  # of what the weights leave. The rest is lost between blocks
COPY_SHARE = 0.5  # of that, for a copy of the weights that decodes faster
MOST_ROWS = 512  # in a micro-batch. A loss's sums by sequence take memory for rows times tokens


class Hardware(NamedTuple):
    backend: str
    platform: str  # cpu, gpu, tpu or npu
    count: int  # type: ignore[assignment]
    capacity: int  # the bytes that a program can use on each device


class Buckets(NamedTuple):
    """How many sizes a shape has for each doubling. More of them waste less, and cost more compiling."""

    rows: int
    lengths: int
    tokens: int
    prefill: int  # the tokens of a round's prompts
    short: int  # not a count: the length up to which all sequences share one shape


@dataclass(frozen=True)
class Budget:
    """A job's memory on one device, and the sizes that follow from it."""

    config: Config
    footprint: Footprint
    capacity: int

    @classmethod
    def of(cls, setup: Setup, hardware: Hardware, dtype: DTypeLike) -> "Budget":
        specs, mesh, is_torch = role_specs(setup, np.dtype(dtype)), setup.config.mesh, hardware.backend == TORCH
        if is_torch and mesh.tensor not in ("auto", 1):
            raise InputError("mesh.tensor: the torch engine has no tensor parallelism. Use mesh.fsdp, or backend=jax.")
        whole = Footprint(specs, hardware.backend, hardware.platform, {"fsdp": 1, "tensor": 1})
        needed = sum(whole.held_by_role.values()) / (WEIGHT_SHARE * hardware.capacity)
        mesh = mesh.model_copy(update={"tensor": 1}) if is_torch else mesh
        shape = mesh_shape(mesh, hardware.count, needed, None if is_torch else specs.hidden_size)
        return cls(
            setup.config,
            Footprint(specs, hardware.backend, hardware.platform, shape, setup.config.model.fused_attention),
            hardware.capacity,
        )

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
    def buckets(self) -> Buckets:
        if self.footprint.backend == TORCH:  # it compiles nothing
            return Buckets(32, 32, 32, 32, short=256)
        # Beside compiling, attention's padding costs a CPU much, and an accelerator little.
        return Buckets(2, 2, 8, 4, short=256) if self._is_cpu else Buckets(1, 2, 8, 1, short=2048)

    @property
    def useful_tokens(self) -> int:
        """The default token budget. A larger micro-batch gains too little speed for the memory that it takes."""
        return 16_384 if not self._is_cpu else 1280 if self.footprint.backend == TORCH else 2048

    @property
    def patches_at_once(self) -> int:
        """The patches that each device gives the vision encoder at a time. A larger tile goes alone."""
        return 1024 if self._is_cpu else 8192

    def limits(self, role: str, longest: int, sharing: int = 0) -> Limits:
        """The token budget of a micro-batch whose longest sequence has that length, and whether to remat.

        As far as memory allows, it is raised to the `sharing` tokens that let a group compute its prompt once.
        """
        train, algorithm, length = self.config.train, self.config.algorithm, bucket(longest, self.buckets.lengths)
        is_reward = role not in algorithm.roles
        group, fewest_rows = (1, 1) if is_reward else (algorithm.sequences_per_row, algorithm.coupled_sequences)
        given_rows = None if train.micro_batch_size == "auto" else train.micro_batch_size * group
        given = [x for x in (train.micro_batch_tokens, given_rows and given_rows * length) if isinstance(x, int)]

        remat = train.remat
        if remat == "auto":
            smallest = max(min(given, default=self.useful_tokens // 4), fewest_rows * longest)
            remat = self.pass_cost(role, length, remat=False).of(smallest, 2 * smallest) > self.room
        cost = self.pass_cost(role, length, remat)
        # Attention may pad to twice the tokens, and further if memory allows and a group can then share its prompt.
        affordable = cost.most_within(self.room, attention_ratio=2)
        tokens = max(min(given, default=min(max(self.useful_tokens, sharing), affordable)), longest)
        padded = min(max(2 * tokens, group * length), tokens + (self.room - cost.of(tokens)) / cost.attention)
        rows = max(min(int(max(padded, tokens) // length), MOST_ROWS), fewest_rows)
        return Limits(tokens, given_rows or rows, length, remat)

    def pass_cost(self, role: str, length: int, remat: bool) -> Cost:
        """The memory of the most demanding pass that splits its batches as `role` does."""
        specs = self.footprint.specs
        networks = specs.sizing(role)
        if POLICY in specs.trained and networks == specs.sizing(POLICY):
            return self.footprint.update(networks, length, remat)
        return self.footprint.forward(networks, length)

    def prompt_sizes(self, longest: int) -> tuple[int, int]:
        """The length to which a rollout pads its prompts, and their slots in the cache."""
        if self.footprint.backend == TORCH:
            return (bucket(longest, self.buckets.lengths),) * 2
        # The slots have fewer sizes still, since the decode loop is the slowest program to compile.
        return bucket(longest, smallest=32), bucket(longest, smallest=128)

    def rollout_batch(self, role: str, slots: int, new_tokens: int) -> int:
        """The completions that one device decodes at a time."""
        if self.config.rollout.batch_size != "auto":
            return self.config.rollout.batch_size
        network = self.footprint.specs.roles[role].network
        return self.footprint.rollout(network, slots, new_tokens, self.decoding_copy(network)).most_within(self.room)

    def decoding_copy(self, network: Network) -> float:
        """The bytes of a copy of the weights that decodes faster, or 0 where none is made."""
        needed = self.footprint.decoding_copy(network)
        return needed if needed <= COPY_SHARE * self.room else 0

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
