"""Where each rank lies on the mesh, and the groups in which its device talks."""

from typing import TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from npu_backend.ranks import Ranks

T = TypeVar("T")


class Mesh:
    """The ranks as replicas, each sharded over neighbours. FSDP2 works within a replica, and one sum across them."""

    def __init__(self, ranks: Ranks, shards: int, sequence: int = 1) -> None:
        """Of a replica's `shards`, each run of `sequence` neighbours shares its sequences."""
        self.ranks, self.shards, self.is_first_replica = ranks, shards, ranks.rank < shards
        if ranks.size > 1:
            shape = (ranks.size // shards, shards)
            grid = init_device_mesh(ranks.device.type, shape, mesh_dim_names=("data", "fsdp"))
        self.within_replica = grid["fsdp"] if shards > 1 else None
        self.across_replicas = grid.get_group("data") if ranks.size > shards else None
        self.within_sequence = dist.new_subgroups(sequence)[0] if sequence > 1 else None

    def own_rows(self, rows: int) -> slice:
        """Returns this rank's part of a weight's first axis, as FSDP2 cuts it. It may be empty."""
        size, index = -(-rows // self.shards), self.ranks.rank % self.shards
        return slice(min(index * size, rows), min((index + 1) * size, rows))

    def gather_shards(self, value: T) -> list[T]:
        """Returns the value of each rank of the first replica."""
        return self.ranks.gather(value)[: self.shards]
