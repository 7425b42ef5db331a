"""Frees and refills the device memory of offloaded tensors.

A tensor keeps its object and its shape, and only its storage is resized, as FSDP2 does with a gathered weight. So
modules, views and FSDP2's padded shards need not know.
"""

import socket
from collections import defaultdict
from collections.abc import Collection

import torch
from torch import Tensor

from npu_backend.ranks import Ranks


class Releasable:
    """A tensor on the device whose memory can be given up. It starts with none."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._bytes = tensor, tensor.untyped_storage().nbytes()
        self.free()

    def free(self) -> None:
        self.tensor.untyped_storage().resize_(0)

    def allocate(self) -> Tensor:
        """Gives the tensor memory again, with any values."""
        if not (storage := self.tensor.untyped_storage()).nbytes():
            storage.resize_(self._bytes)
        return self.tensor


class HostCopies:
    """This rank's rows of the offloaded parts, in pageable memory. torch pads a pinned block to a power of two."""

    def __init__(self, trained: Collection[str]) -> None:
        self._trained = trained
        self._parts: dict[str, list[tuple[Releasable, Tensor]]] = defaultdict(list)

    def add(self, key: str, tensor: Tensor) -> Tensor:
        """Frees a tensor of the part `key` that has no values yet. Returns the host's, for the caller to fill."""
        copy = torch.empty(tensor.shape, dtype=tensor.dtype)
        self._parts[key].append((Releasable(tensor), copy))
        return copy

    def fetch(self, key: str) -> None:
        for on_device, copy in self._parts[key]:
            on_device.allocate().copy_(copy)

    def release(self, key: str) -> None:
        for on_device, copy in self._parts[key]:
            if key in self._trained:  # a frozen part's copy is still right
                copy.copy_(on_device.tensor)
            on_device.free()


def devices_on_host(ranks: Ranks) -> int:
    return ranks.gather(name := socket.gethostname()).count(name)
