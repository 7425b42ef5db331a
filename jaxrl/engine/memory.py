"""The `auto` settings for how much work goes to a device at once. A run and `jaxrl plan` share them."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from jaxrl.config import Config
from jaxrl.config.roles import POLICY
from jaxrl.engine.balancing import SIZE_STEP, Limits
from jaxrl.engine.footprint import Cost, Footprint
from jaxrl.engine.offloading import host_memory
from jaxrl.engine.packing import bucket
from jaxrl.engine.roles import Network
from jaxrl.engine.setup import Task
from jaxrl.errors import InputError
from jaxrl.formats.training_state import TORCH
from jaxrl.models.listed import ListedArchitecture

GIB = 2**30
WORKING_SHARE = 0.8  # of what the weights leave. The rest is lost between blocks
FETCH_SLACK = 0.1  # of the weights that come from the host, each of which has to find an unbroken block
HOST_SHARE = 0.9  # of a host's memory, for what is offloaded
SIZES = (1, 4, 6, 16, 64)  # that JAX compiles, in sixteenths of the default budget. Sums of 4s and 6s leave small gaps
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

    @property
    def weight_bytes(self) -> float:
        """The most that the device holds of weights and optimiser state at one time."""
        fetched = max(map(self._fetched_in_passes, self.footprint.specs.roles), default=0)
        return sum(self.footprint.held_by_role.values()) + fetched

    def require_room_for_weights(self) -> None:
        if (held := self.weight_bytes) >= self.capacity:
            raise InputError(
                f"The weights and optimiser state need {held / GIB:.1f} GiB on each device, which has "
                f"{self.capacity / GIB:.1f}. `jaxrl plan` names the smallest change that fits."
            )

    def require_room_on_host(self, devices: int) -> None:
        """Refuses to offload more than a host with that many of the job's devices can keep."""
        needed, usable = devices * sum(self.footprint.on_host.values()), HOST_SHARE * host_memory()
        if needed > usable:
            raise InputError(
                f"train.offload: offloading {', '.join(self.footprint.offload)} takes {needed / GIB:.1f} GiB of this "
                f"host's memory, of which {usable / GIB:.1f} can be used. Offload less, quantise a model, or raise "
                "mesh.fsdp, since each replica has a copy of its own. `jaxrl plan` shows what each takes."
            )

    def describe_offload(self) -> str:
        """Lines for the start of a job, each after a line break. There are none unless anything is to be offloaded."""
        asked, footprint, lines = self.config.train.offload, self.footprint, ""
        if footprint.offload:
            why = " (train.offload is auto, and the job does not fit otherwise)" * (asked == "auto")
            size = sum(footprint.on_host.values()) / GIB
            lines += f"\nOffloading {', '.join(footprint.offload)}{why}. The host keeps {size:.1f} GiB for each device."
            lines += "\nwarning: on a CPU, train.offload frees no memory." * self._is_cpu
        if asked != "auto" and (idle := [name for name in asked if name not in footprint.offload]):
            lines += f"\ntrain.offload: this job has no idle weights of their own for {', '.join(idle)}."
        return lines

    def room_beside(self, fetched: float) -> float:
        """The bytes that are left for a phase's work, while it has that many offloaded ones on the device."""
        return WORKING_SHARE * (self.capacity - self.footprint.held - fetched) - FETCH_SLACK * fetched

    def rollout_room(self, network: Network) -> float:
        """The bytes that are left for the KV cache, while the role with this network samples."""
        roles = (role for role, spec in self.footprint.specs.roles.items() if spec.network is network)
        return self.room_beside(self.footprint.fetched_for(roles))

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

        remat, room = train.remat, self._room_in_passes[role]
        if remat == "auto":
            remat = self.pass_cost(role, remat=False).of(max(given or self.useful_tokens // 4, longest)) > room
        affordable = self.pass_cost(role, remat).most_within(room)
        most = given or affordable // SIZE_STEP * SIZE_STEP or affordable
        usual, wanted = given or min(self.useful_tokens, most), max(longest, min(sharing, most))
        if not compiles:
            return Limits(max(usual, wanted), rows, (), remat)
        smaller = [size for part in SIZES if (size := self.useful_tokens // 16 * part) < usual]
        raised = min(bucket(wanted), most) if wanted <= most else bucket(wanted, per_doubling=4)
        sizes = (*smaller, usual, raised) if wanted > usual else (*smaller, usual)
        is_default = not given and sizes[-1] == self.useful_tokens
        return Limits(sizes[-1], rows, sizes, remat, worth_largest=usual * 5 // 4 * is_default)

    def pass_cost(self, role: str, remat: bool) -> Cost:
        """The memory of the most demanding pass that splits its batches as `role` does."""
        if (role, remat) not in self._costs:
            specs, footprint = self.footprint.specs, self.footprint
            networks = specs.sizing(role)
            is_trained = POLICY in specs.trained and networks == specs.sizing(POLICY)
            self._costs[role, remat] = footprint.update(networks, remat) if is_trained else footprint.forward(networks)
        return self._costs[role, remat]

    @cached_property
    def _costs(self) -> dict[tuple[str, bool], Cost]:
        """Those worked out so far. Each length of sequence asks again."""
        return {}

    @cached_property
    def _room_in_passes(self) -> dict[str, float]:
        """Each role's bytes for activations. Roles that split their batches alike get the least of theirs."""
        specs = self.footprint.specs
        return {x: self.room_beside(max(map(self._fetched_in_passes, specs.sized_like(x)))) for x in specs.roles}

    def _fetched_in_passes(self, role: str) -> float:
        return self.footprint.fetched_for(self.footprint.specs.behind(role), is_update=role == POLICY)

    @property
    def _is_cpu(self) -> bool:
        return self.footprint.platform == "cpu"
