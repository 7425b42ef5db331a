"""Runs a program with a rank for each device: in this process, in those of a launcher, or in new ones."""

import atexit
import math
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist
from torch.distributed import FileStore, Store  # type: ignore[attr-defined]

from jaxrl.config import Config
from jaxrl.distributed.children import Children, started_ranks
from jaxrl.distributed.cluster import find_launch, refuse_sweep, take_devices
from jaxrl.distributed.leader import FetchModels, Program, run_as_rank, without_objects
from jaxrl.distributed.remote import Channel, Server
from jaxrl.engine.launchers import TORCHRUN, Launch, number
from jaxrl.engine.torch_devices import find_kind, select, visible
from jaxrl.errors import warn_once
from npu_backend import child
from npu_backend.engine import TorchEngine
from npu_backend.mesh import time_limit
from npu_backend.ranks import Ranks
from npu_backend.rendezvous import INTERFACE, Meeting, meet

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}


def launch(program: Program, job: int) -> Any:
    """Runs `program` and returns its task's result, or None in a launcher's process that is not the first.

    `job` is this process's `job_digest`.
    """
    config = program.config
    kind = find_kind(config.device)
    # A CPU is one device, unless the mesh asks for several processes on it.
    sizes = [size for size in (config.mesh.data, config.mesh.fsdp, config.mesh.sequence) if size != "auto"]
    count = math.prod(sizes) if kind == "cpu" else visible(kind)
    if not (launched := find_launch(config.cluster)):
        if count > 1:
            return _run_with_children(program, count)
        return program.lead(config, partial(TorchEngine, ranks=Ranks(select(kind, 0))))
    if launched.launcher == TORCHRUN and not launched.rank:
        _check_shutdown_timeout()
    if kind != "cpu":
        return _run_launched(program, launched, take_devices(launched, count), job)
    share = 1 if launched.launcher == TORCHRUN else count // launched.size or 1
    return _run_launched(program, launched, range(share), job)


def _run_launched(program: Program, launched: Launch, devices: range, job: int) -> Any:
    """This process is the rank of the first of its `devices`, and starts a rank for each of the others."""
    config = program.config
    device, limit = select(find_kind(config.device), devices[0]), time_limit(config.cluster.timeout)
    with ExitStack() as stack:
        if not dist.is_initialized():  # a script may train twice, or have a group of its own
            meeting = meet(launched, len(devices), job, limit)
            if meeting.jobs_differ:
                refuse_sweep(launched, config.cluster)
            if others := dict(enumerate(devices[1:], meeting.first_rank + 1)):
                follow = partial(_follow, without_objects(config), program.fetch_models, meeting)
                stack.enter_context(stack.enter_context(_started(follow, config, others, meeting.size)).watched())
            _join(config, meeting.store(limit), meeting.first_rank, meeting.size)
            # A group with children ends with them. Any other stays for the script.
            (atexit.register if meeting.size == launched.size else stack.callback)(dist.destroy_process_group)
        elif len(devices) > 1:
            warn_once(f"this script has its own process group, so a process uses one of its {len(devices)} devices.")
        ranks = stack.enter_context(closing(Ranks(device, dist.get_rank(), dist.get_world_size())))
        return run_as_rank(program, ranks, partial(TorchEngine, ranks=ranks))


def _run_with_children(program: Program, count: int) -> Any:
    """Runs the task here, on an engine whose ranks are new processes. They meet in a private folder."""
    with tempfile.TemporaryDirectory() as folder:
        serve = partial(_serve, without_objects(program.config), program.fetch_models, Path(folder, "store"))
        with _started(serve, program.config, {rank: rank for rank in range(count)}, count) as children:
            ranks = cache(children.receive)  # they start while the task reads its data
            return program.lead(program.config, lambda setup: children.engine(TorchEngine(setup, ranks()), setup))


@contextmanager
def _started(
    part: Callable[[Channel], None], config: Config, devices: Mapping[int, int], size: int
) -> Iterator[Children]:
    """Starts a child that calls `part` for each of these ranks, which `devices` maps to their devices."""
    variables = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // len(devices), 1))}
    if len(devices) == size:
        variables[INTERFACE] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        (run := Path(folder, "run.pickle")).write_bytes(pickle.dumps(part))
        with started_ranks(["-m", child.__name__, str(run), config.device], devices, size, variables) as children:
            yield children


def _serve(config: Config, fetch_models: FetchModels, store: Path, channel: Channel) -> None:
    """A child's part, where its parent is no rank. Rank 0 alone uses the channel."""
    ranks = _join_as_child(config, FileStore(str(store), number("WORLD_SIZE")))
    server = Server(channel, fetch_models)
    if not ranks.rank:
        channel.calls.send(ranks)
    program = Program(config, server.serve, fetch_models)
    run_as_rank(program, ranks, partial(TorchEngine, ranks=ranks), server.should_abandon)
    dist.destroy_process_group()


def _follow(config: Config, fetch_models: FetchModels, meeting: Meeting, _: Channel) -> None:
    """A child's part, where its parent is a rank too. So it never leads."""
    ranks = _join_as_child(config, meeting.store(time_limit(config.cluster.timeout), is_child=True))
    run_as_rank(Program(config, lambda *_: None, fetch_models), ranks, partial(TorchEngine, ranks=ranks))
    dist.destroy_process_group()


def _join_as_child(config: Config, store: Store) -> Ranks:
    device, rank, size = select(find_kind(config.device), number("LOCAL_RANK")), number("RANK"), number("WORLD_SIZE")
    _join(config, store, rank, size)
    return Ranks(device, rank, size)


def _join(config: Config, store: Store, rank: int, size: int) -> None:
    store.set_timeout(limit := time_limit(config.cluster.timeout))
    dist.init_process_group(BACKENDS[find_kind(config.device)], timeout=limit, world_size=size, rank=rank, store=store)


def _check_shutdown_timeout() -> None:
    """Warns where torchrun would kill its ranks before a large model is saved."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return
    given = list(os.environ)
    with suppress(psutil.Error):
        given += [word for parent in psutil.Process().parents()[:3] for word in parent.cmdline()]
    if not any("shutdown_timeout" in word.lower().replace("-", "_") for word in given):
        warn_once(
            "torchrun kills its ranks 30 seconds after a signal to stop, which may be before they have saved. Give it "
            "--shutdown-timeout=600. If this torchrun lacks that flag, start the job without it: see docs/clusters.md."
        )
