"""The `auto` settings for how much work goes to a device at once. A run and `jaxrl plan` share them."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxrl.config import Config
from jaxrl.config.roles import POLICY
from jaxrl.engine.balancing import SIZE_STEP, Limits
from jaxrl.engine.footprint import Cost, Footprint
from jaxrl.engine.packing import bucket
from jaxrl.engine.setup import Task
from jaxrl.errors import InputError
from jaxrl.formats.training_state import TORCH
from jaxrl.models.listed import ListedArchitecture

GIB = 2**30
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
        """The devices that each decode rows of their own, or hold tokens of their own in a pass."""
        return self.footprint.mesh["data"] * self.footprint.fsdp

    @property
    def pass_shards(self) -> int:
        """The parts of a micro-batch that each have sequences of their own. `mesh.sequence` devices share each."""
        return self.footprint.mesh["data"] * self.footprint.mesh["fsdp"]

    @property
    def useful_tokens(self) -> int:
        """The default token budget. A larger micro-batch gains too little speed for the memory that it takes."""
        each = 16_384 if not self._is_cpu else 1280 if self.footprint.backend == TORCH else 2048
        return each * self.footprint.sequence

    @property
    def patches_at_once(self) -> int:
        """The patches that each device gives the vision encoder at a time. A larger tile goes alone."""
        return 1024 if self._is_cpu else 8192

    def packs(self, role: str) -> bool:
        """Whether a role's passes read packed tokens. A family that only transformers knows reads padded rows."""
        return not any(isinstance(x.arch, ListedArchitecture) for x in self.footprint.specs.sizing(role))

    def limits(self, role: str, longest: int, sharing: int = 0) -> Limits:
        """A shard's token budget where the longest sequence or pair has that many tokens, and whether to remat.

        As far as memory allows, it is raised to the `sharing` tokens that let a group compute its prompt once.
        """
        train, algorithm, compiles = self.config.train, self.config.algorithm, self.footprint.backend != TORCH
        group = algorithm.sequences_per_row if role in algorithm.roles else 1
        rows = MOST_ROWS if train.micro_batch_size == "auto" else train.micro_batch_size * group
        given = None if train.micro_batch_tokens == "auto" else train.micro_batch_tokens * self.footprint.sequence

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
