"""Where each rank lies on the mesh, and the groups in which its device talks."""

from datetime import timedelta
from typing import TypeVar

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from torch.distributed.device_mesh import DeviceMesh

from npu_backend.ranks import Ranks

T = TypeVar("T")


class Mesh:
    """The ranks as replicas, each sharded over neighbours. FSDP2 works within a replica, and one sum across them."""

    def __init__(self, ranks: Ranks, shards: int, sequence: int, timeout: float) -> None:
        """Of a replica's `shards`, each run of `sequence` neighbours shares its sequences."""
        self.ranks, self.shards, self.is_first_replica = ranks, shards, ranks.rank < shards
        grid, limit = np.arange(ranks.size).reshape(-1, shards), time_limit(timeout)
        within = _own_group(grid, limit)
        self.within_replica = DeviceMesh.from_group(within, ranks.device.type) if within else None
        self.across_replicas = _own_group(grid.T, limit)
        self.within_sequence = _own_group(grid.reshape(-1, sequence), limit)

    def own_rows(self, rows: int) -> slice:
        """Returns this rank's part of a weight's first axis, as FSDP2 cuts it. It may be empty."""
        size, index = -(-rows // self.shards), self.ranks.rank % self.shards
        return slice(min(index * size, rows), min((index + 1) * size, rows))

    def gather_shards(self, value: T) -> list[T]:
        """Returns the value of each rank of the first replica."""
        return self.ranks.gather(value)[: self.shards]


def time_limit(timeout: float) -> timedelta:
    """Returns torch's limit on a collective. It is above `cluster.timeout`, so that the watchdog speaks first."""
    return timedelta(seconds=timeout + 300)


def _own_group(groups: NDArray[np.int_], limit: timedelta) -> dist.ProcessGroup | None:
    """Makes a group of each row of ranks, and returns this rank's. Those of `init_device_mesh` have torch's limit."""
    if groups.shape[1] == 1:
        return None
    return dist.new_subgroups_by_enumeration(groups.tolist(), limit)[0] if len(groups) > 1 else dist.group.WORLD
