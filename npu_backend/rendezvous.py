"""Where the processes that a launcher started meet, number their devices, and choose gloo's network interface."""

import json
import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from functools import cache
from itertools import count
from typing import NamedTuple

import psutil
from torch.distributed import PrefixStore, Store, TCPStore, rendezvous  # type: ignore[attr-defined]

from jaxrl.distributed.cluster import CANNOT_MEET, listen
from jaxrl.engine.launchers import TORCHRUN, Launch, is_loopback
from jaxrl.errors import as_input_error, log

INTERFACE = "GLOO_SOCKET_IFNAME"

_meetings = count()  # a script may train twice


class Meeting(NamedTuple):
    """A job's ranks, one for each device, as one process sees them. It can be pickled for that process's children."""

    launch: Launch
    prefix: str  # of its keys in the store
    first_rank: int  # of this process's devices
    size: int
    jobs_differ: bool = False  # between the processes, as in a sweep

    def store(self, limit: timedelta, is_child: bool = False) -> Store:
        return PrefixStore(self.prefix, _connect(self.launch, limit, not self.launch.rank and not is_child))


def meet(launch: Launch, devices: int, job: int, limit: timedelta) -> Meeting:
    """Waits for all the launcher's processes. Each brings some `devices`, and the digest of its `job`."""
    meeting = Meeting(launch, f"jaxrl/{next(_meetings)}", 0, 0)
    with as_input_error(f"{CANNOT_MEET} at {launch.coordinator}", RuntimeError, ValueError):
        store = meeting.store(limit)
        store.set(f"process/{launch.rank}", json.dumps([devices, _resolve(launch.address[0]), job]))
        answers = store.multi_get([f"process/{rank}" for rank in range(launch.size)])
        store.set(f"answered/{launch.rank}", "")
        if not launch.rank:  # it may be the server, and must not leave before all know why
            store.wait([f"answered/{rank}" for rank in range(launch.size)])
    counts, addresses, jobs = zip(*map(json.loads, answers), strict=True)
    if INTERFACE not in os.environ and (interface := choose_interface(addresses)):
        os.environ[INTERFACE] = interface
    return meeting._replace(first_rank=sum(counts[: launch.rank]), size=sum(counts), jobs_differ=len(set(jobs)) > 1)


def choose_interface(addresses: Sequence[str]) -> str | None:
    """Returns the interface for gloo, from the `addresses` at which the processes found the first one.

    By itself gloo listens at the address of its host's name. That is often loopback, which no other host can reach.
    """
    if not (remote := [address for address in addresses if not is_loopback(address)]):
        return _interface_towards("127.0.0.1")  # they share a host
    if not is_loopback(_resolve(socket.gethostname())):
        return None
    with as_input_error(f"cluster: no network interface leads to {remote[0]}", OSError, advice=f"Set {INTERFACE}"):
        interface = _interface_towards(remote[0])
    log.info(f"This host's name resolves to loopback, so gloo uses {interface}. {INTERFACE} chooses another.")
    return interface


@cache
def _connect(launch: Launch, limit: timedelta, is_server: bool) -> Store:
    if launch.launcher == TORCHRUN:  # its agent may be the server
        return next(rendezvous("env://", timeout=limit))[0]
    listener = listen(launch).detach() if is_server else None
    return TCPStore(*launch.address, None, is_server, limit, wait_for_workers=False, master_listen_fd=listener)


def _resolve(host: str) -> str:
    with suppress(OSError):
        return str(socket.getaddrinfo(host, None)[0][4][0])
    return "127.0.0.1"  # as gloo has it


def _interface_towards(address: str) -> str:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # it sends nothing, and only looks up the route
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, known in interfaces if any(x.address.partition("%")[0] == own for x in known))
