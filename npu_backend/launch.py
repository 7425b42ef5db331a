"""Runs a program on every visible device: in this process, under the user's torchrun, or in new processes."""

import atexit
import math
import os
import pickle
import sys
import tempfile
from contextlib import closing
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from jaxrl.config import Config
from jaxrl.distributed.children import started_ranks
from jaxrl.distributed.leader import FetchModels, Program, run_as_rank, without_objects
from jaxrl.distributed.remote import Channel, Server
from jaxrl.engine.machine import is_under_torchrun
from jaxrl.engine.torch_devices import find_kind, select, visible
from jaxrl.errors import InputError
from npu_backend import child
from npu_backend.engine import TorchEngine
from npu_backend.ranks import Ranks

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}


def launch(program: Program) -> Any:
    """Runs `program` and returns its task's result, or None on a rank of torchrun's that is not the first."""
    config = program.config
    kind = find_kind(config.device)
    if is_under_torchrun():
        with closing(_join(config, "env://")) as ranks:
            return run_as_rank(program, ranks, partial(TorchEngine, ranks=ranks))
    if config.cluster.coordinator or config.cluster.processes not in ("auto", 1):
        raise InputError("cluster: torchrun starts the torch engine on several hosts. See docs/clusters.md.")
    # A CPU is one device, unless the mesh asks for several processes on it.
    sizes = [size for size in (config.mesh.data, config.mesh.fsdp, config.mesh.sequence) if size != "auto"]
    count = math.prod(sizes) if kind == "cpu" else visible(kind)
    if count > 1:
        return _run_with_children(program, count)
    return program.lead(config, partial(TorchEngine, ranks=Ranks(select(kind, 0))))


def _join(config: Config, meeting_point: str) -> Ranks:
    kind, rank, size = find_kind(config.device), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = select(kind, int(os.environ["LOCAL_RANK"]))
    if not dist.is_initialized():  # a script may train twice, or have a group of its own
        limit = timedelta(seconds=config.cluster.timeout + 300)  # after the watchdog, which says more
        dist.init_process_group(BACKENDS[kind], meeting_point, limit, size, rank)
        atexit.register(dist.destroy_process_group)
    return Ranks(device, rank, size)


def _run_with_children(program: Program, count: int) -> Any:
    """Runs the task here, on an engine whose ranks are new processes. They meet in a private folder."""
    variables = {
        "OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // count, 1)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    with tempfile.TemporaryDirectory() as folder:
        serve = partial(_serve, without_objects(program.config), program.fetch_models, Path(folder, "store"))
        (run := Path(folder, "run.pickle")).write_bytes(pickle.dumps(serve))
        with started_ranks(["-m", child.__name__, str(run), program.config.device], count, variables) as children:
            ranks = cache(children.receive)  # they start while the task reads its data
            return program.lead(program.config, lambda setup: children.engine(TorchEngine(setup, ranks()), setup))


def _serve(config: Config, fetch_models: FetchModels, meeting_point: Path, channel: Channel) -> None:
    """A child's part. Rank 0 alone uses the channel."""
    ranks, server = _join(config, meeting_point.as_uri()), Server(channel, fetch_models)
    if not ranks.rank:
        channel.calls.send(ranks)
    program = Program(config, server.serve, fetch_models)
    run_as_rank(program, ranks, partial(TorchEngine, ranks=ranks), server.should_abandon)
    dist.destroy_process_group()
