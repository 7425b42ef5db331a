"""The `auto` settings: the mesh, and how much work goes to a device at once. A run and `jaxrl plan` share them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from jaxrl.config import Config
from jaxrl.config.roles import POLICY
from jaxrl.engine.footprint import Footprint
from jaxrl.engine.mesh import mesh_shape
from jaxrl.engine.packing import bucket
from jaxrl.engine.roles import Network, role_specs
from jaxrl.engine.setup import Setup
from jaxrl.errors import InputError
from jaxrl.formats.training_state import TORCH

GIB = 2**30
WEIGHT_SHARE = 0.5  # of a device's memory, before the mesh shards the weights
WORKING_SHARE = 0.8  # of what the weights leave. The rest is lost between blocks
COPY_SHARE = 0.5  # of that, for a copy of the weights that decodes faster


class Hardware(NamedTuple):
    backend: str
    platform: str  # cpu, gpu, tpu or npu
    count: int  # type: ignore[assignment]
    capacity: int  # the bytes that a program can use on each device


class Fineness(NamedTuple):
    """How many sizes there are for each doubling. More of them waste less, and cost more compiling."""

    classes: int
    lengths: int
    tokens: int


@dataclass(frozen=True)
class Budget:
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
        """For activations or the KV cache."""
        return WORKING_SHARE * (self.capacity - self.footprint.held)

    @property
    def row_shards(self) -> int:
        return self.footprint.mesh["data"] * self.footprint.mesh["fsdp"]

    @property
    def fineness(self) -> Fineness:
        """torch compiles nothing. In JAX, padding costs a CPU more than compiling does, and an accelerator less."""
        if self.footprint.backend == TORCH:
            return Fineness(8, 32, 32)
        return Fineness(1, 2, 8) if self._is_cpu else Fineness(1, 1, 2)

    @property
    def useful_tokens(self) -> int:
        """A larger micro-batch than this gains too little speed for the memory that it takes."""
        return 16_384 if not self._is_cpu else 1536 if self.footprint.backend == TORCH else 2560

    @property
    def patches_at_once(self) -> int:
        """For a vision tower, on each device. A larger tile goes alone."""
        return 1024 if self._is_cpu else 8192

    @property
    def tile_sizes(self) -> int:
        """For each doubling of a tile's area."""
        return min(self.fineness.tokens, 2)

    def split(self, role: str, longest: int, samples: int) -> tuple[int, bool]:
        """The prompts per device in a pass, each with `samples` sequences, and whether to remat."""
        specs, length = self.footprint.specs, bucket(longest, self.fineness.lengths)
        networks, remat, size = specs.sizing(role), self.config.train.remat, self.config.train.micro_batch_size
        if remat == "auto":
            rows = max(self.useful_tokens // 4 // length, samples) if size == "auto" else size * samples
            remat = self.footprint.update(networks, length, remat=False).of(rows * length) > self.room
        if size == "auto":
            is_trained = POLICY in specs.trained and networks == specs.sizing(POLICY)
            cost = (
                self.footprint.update(networks, length, remat)
                if is_trained
                else self.footprint.forward(networks, length)
            )
            size = max(min(self.useful_tokens, cost.most_within(self.room)) // (length * samples), 1)
        return size, remat

    def prompt_sizes(self, longest: int) -> tuple[int, int]:
        """The length to which a rollout fills up its prompts, and their slots in the cache."""
        if self.footprint.backend == TORCH:
            return (bucket(longest, self.fineness.lengths),) * 2
        # Fewer slots still: of all programs, the decode loop is the slowest to compile.
        return bucket(longest, smallest=32), bucket(longest, smallest=128)

    def rollout_batch(self, network: Network, slots: int, new_tokens: int) -> int:
        """Answers per device."""
        if self.config.rollout.batch_size != "auto":
            return self.config.rollout.batch_size
        return self.footprint.rollout(network, slots, new_tokens, self.decoding_copy(network)).most_within(self.room)

    def decoding_copy(self, network: Network) -> float:
        """Its bytes, or 0 where none is made."""
        wanted = self.footprint.decoding_copy(network)
        return wanted if wanted <= COPY_SHARE * self.room else 0

    @property
    def _is_cpu(self) -> bool:
        return self.footprint.platform == "cpu"
