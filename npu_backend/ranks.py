"""The processes of a run, one for each device, and how they exchange what is on the host."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from jaxrl.engine.torch_devices import has_bfloat16
from jaxrl.errors import InputError
from npu_backend import devices

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int
    size: int
    hosts: Any  # a gloo group of all the ranks
    writers: Any  # another, for the threads that write checkpoints
    # Those of the weakest device: ranks that planned from their own would split one batch in different ways.
    capacity: int
    has_bfloat16: bool

    @classmethod
    def on(cls, device: torch.device, rank: int = 0, size: int = 1, hosts: Any = None, writers: Any = None) -> "Ranks":
        ranks = cls(device, rank, size, hosts, writers, devices.memory_of(device, size), has_bfloat16(device))
        capacities, supports = ranks.gather(ranks.capacity), ranks.gather(ranks.has_bfloat16)
        return replace(ranks, capacity=min(capacities), has_bfloat16=all(supports))

    def compute_dtype(self, dtype: str) -> np.dtype[Any]:
        if dtype == "bfloat16" and not self.has_bfloat16:
            raise InputError(
                f"model.dtype: the {devices.name_of(self.device)} has no bfloat16. Set it to auto or float32."
            )
        is_faster = self.has_bfloat16 and self.device.type != "cpu"
        return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" or (dtype == "auto" and is_faster) else np.float32)

    def gather(self, value: T, group: Any = None) -> list[T]:
        """Returns every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group or self.hosts)
        return values

    def meet(self) -> None:
        self.gather(None)

    def all_succeed(self, write: Callable[[], None]) -> None:
        """Returns once every rank's `write` has, and raises on every rank if any has failed."""
        problem = None
        try:
            write()
        except Exception as error:  # safetensors has a kind of its own
            problem = f"rank {self.rank}: {error}" if self.size > 1 else str(error)
        if problems := list(filter(None, self.gather(problem, self.writers))):
            raise OSError(problems[0])

    def scatter(self, shares: list[T] | None) -> T:
        """Returns this rank's share, of the `shares` that rank 0 gives."""
        box: list[Any] = [shares[0] if shares else None]
        if self.size > 1:
            dist.scatter_object_list(box, shares, 0, self.hosts)
        return box[0]

    def sum_in_place(self, array: np.ndarray[Any, Any]) -> None:
        if self.size > 1:
            dist.all_reduce(torch.from_numpy(array), group=self.hosts)

    def from_leader(self, value: Any = None) -> Any:
        box = [value]
        dist.broadcast_object_list(box, 0, self.hosts)
        return box[0]


class SharedStore:
    """The watchdog's `Store`. It has its own connection, since the main thread may be waiting on the group's."""

    def __init__(self, group: Any) -> None:
        self._store = group.get_group_store().clone()

    def put(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None


@dataclass(frozen=True)
class Mesh:
    """The ranks as replicas, each sharded over neighbours. FSDP2 works within a replica, and one sum across them."""

    ranks: Ranks
    shards: int
    grid: DeviceMesh | None

    @classmethod
    def over(cls, ranks: Ranks, shards: int) -> "Mesh":
        if ranks.size == 1:
            return cls(ranks, 1, None)
        shape = (ranks.size // shards, shards)
        return cls(ranks, shards, init_device_mesh(ranks.device.type, shape, mesh_dim_names=("data", "fsdp")))

    @property
    def within_replica(self) -> DeviceMesh | None:
        return self.grid["fsdp"] if self.grid is not None and self.shards > 1 else None

    @property
    def is_first_replica(self) -> bool:
        return self.ranks.rank < self.shards

    def own_rows(self, rows: int) -> slice:
        """Returns this rank's part of a weight's first axis, as FSDP2 cuts it. It may be empty."""
        size, index = -(-rows // self.shards), self.ranks.rank % self.shards
        return slice(min(index * size, rows), min((index + 1) * size, rows))

    def gather_shards(self, value: T) -> list[T]:
        """Returns the value of each rank of the first replica."""
        return self.ranks.gather(value)[: self.shards]

    def sum_over_replicas(self, tensor: torch.Tensor) -> None:
        assert tensor.dtype == torch.float32, "HCCL has no float64, and ranks must not differ in dtype"
        if self.grid is not None and self.ranks.size > self.shards:
            dist.all_reduce(tensor, group=self.grid.get_group("data"))
