"""Moves sharded arrays between the devices and their hosts. Each shard stays with its own process."""

import socket
import zlib
from collections.abc import Collection, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from jaxrl.jax_backend.modules.network import Weights

DEVICE, HOST = "device", "pinned_host"  # JAX's memory kinds


class HostCopies:
    """Swaps the offloaded parts' arrays in the dicts that hold them, between the devices' and the host's."""

    def __init__(self, offloaded: Collection[str], trained: Collection[str]) -> None:
        self._offloaded, self._trained = offloaded, trained
        self._frozen: dict[str, Weights] = {}  # they are kept, so that leaving the device costs no copy

    def add(self, key: str, weights: Weights) -> Weights:
        """Takes a part that was just loaded, and returns it where it is to wait."""
        if key in self._offloaded:
            weights = moved_to(HOST, weights)
            self._frozen |= {} if key in self._trained else {key: weights}
        return weights

    def fetch(self, key: str, holders: Sequence[Weights]) -> None:
        fetched = copied_to(DEVICE, holders[0] if key in self._trained else self._frozen[key])
        for holder in holders:
            holder.update(fetched)

    def release(self, key: str, holders: Sequence[Weights]) -> None:
        copies = copied_to(HOST, holders[0]) if key in self._trained else self._frozen[key]
        free([holders[0][name] for name in copies])
        for holder in holders:
            holder.update(copies)


def copied_to(memory: str, tree: Any) -> Any:
    """The arrays of `tree` in that memory, sharded as they are. It waits, so that the originals can be freed."""
    return jax.block_until_ready(jax.device_put(tree, shardings_in(memory, tree)))


def moved_to(memory: str, tree: Any) -> Any:
    """As `copied_to`, for arrays that are in the other memory. They are freed, whoever else refers to them."""
    copies = copied_to(memory, tree)
    free(tree)
    return copies


def free(tree: Any) -> None:
    for array in jax.tree.leaves(tree):
        array.delete()


def shardings_in(memory: str, tree: Any) -> Any:
    return jax.tree.map(lambda x: x.sharding.with_memory_kind(memory), tree)


def devices_on_host(mesh: Mesh) -> int:
    """The mesh's devices on this host, which may run several of the job's processes."""
    if jax.process_count() == 1:
        return mesh.size
    hosts = multihost_utils.process_allgather(np.uint32(zlib.crc32(socket.gethostname().encode())))
    return sum(int(hosts[device.process_index] == hosts[jax.process_index()]) for device in mesh.devices.flat)
