"""The ranks that share a sequence, as torch code on each of them sees them."""

from functools import partial
from typing import Any

import array_api_compat.torch as xp
import torch
import torch.distributed as dist
from torch import Tensor

from jaxrl.engine.sequence_sharding import SequenceShards


def sequence_shards(group: Any) -> SequenceShards:
    """Those of a process group, or with None, of a rank that has whole sequences."""
    if group is None:
        return SequenceShards(xp)
    return SequenceShards(xp, group.size(), group.rank(), partial(_AllToAll.apply, group))


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Any, x: Tensor) -> Tensor:
        ctx.group, sent = group, x.contiguous()
        dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return None, _AllToAll.apply(ctx.group, gradient)
