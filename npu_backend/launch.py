"""Runs a task on every visible device: in this process, under the user's torchrun, or in processes that it starts."""

import atexit
import math
import os
import pickle
import pkgutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException, start_processes

from converters.errors import InputError
from jaxrl.config import Config
from jaxrl.machine import exit_now, is_under_torchrun, python_path
from npu_backend import devices
from npu_backend.child import OUTCOME_FILE, TASK_FILE
from npu_backend.ranks import Ranks

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
# Ranks wait this long for the leader's downloads, rewards and files. They notice at once if it dies.
PATIENCE = timedelta(days=7)


def run_task(config: Config, task: str) -> Any:
    """Returns `task(config, build_engine)`, or None on a rank of torchrun's that is not the first."""
    kind = devices.find_kind(config.device)
    if is_under_torchrun():
        return run_as_rank(config, task, "env://")
    # A CPU is one device, unless the mesh asks for several processes on it.
    sizes = [size for size in (config.mesh.data, config.mesh.fsdp) if size != "auto"]
    count = math.prod(sizes) if kind == "cpu" else devices.visible(kind)
    if count > 1:
        return _run_in_children(config, task, count)
    from npu_backend.engine import TorchEngine

    return pkgutil.resolve_name(task)(config, partial(TorchEngine, ranks=Ranks.on(devices.select(kind, 0))))


def run_as_rank(config: Config, task: str, meeting_point: str) -> Any:
    from npu_backend.leader import Leader, follow

    kind, rank, size = devices.find_kind(config.device), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    device = devices.select(kind, int(os.environ["LOCAL_RANK"]))
    if not dist.is_initialized():  # a script may train twice, or have a group of its own
        dist.init_process_group(BACKENDS[kind], meeting_point, rank=rank, world_size=size)
        atexit.register(dist.destroy_process_group)
    ranks = Ranks.on(device, rank, size, dist.new_group(backend="gloo", timeout=PATIENCE))
    leader = Leader(ranks)
    try:
        return follow(ranks) if rank else pkgutil.resolve_name(task)(config, leader.build_engine)
    except BaseException as error:
        if rank or leader.is_in_call:
            _abandon(error)
        raise
    finally:
        if not rank:
            leader.dismiss()


def _abandon(error: BaseException) -> NoReturn:
    """The other ranks may be inside a collective. A clean exit would wait for them there, and they for this one."""
    if not isinstance(error, KeyboardInterrupt):
        traceback.print_exception(error)
    exit_now(1)


def _run_in_children(config: Config, task: str, count: int) -> Any:
    """Through the launcher that torchrun is built on. The ranks meet in a private folder, and talk over loopback."""
    shared = python_path() | {
        "WORLD_SIZE": str(count),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // count, 1))),
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo"),
    }
    with tempfile.TemporaryDirectory() as name, _own_signal_handlers() as ignored:
        folder = Path(name)
        (folder / TASK_FILE).write_bytes(pickle.dumps((config, task, os.getpid())))
        children = start_processes(
            "jaxrl",
            sys.executable,
            args=dict.fromkeys(range(count), ("-P", "-m", "npu_backend.child", name)),
            envs={rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)},
            logs_specs=DefaultLogsSpecs(name),
        )
        try:
            for number in ignored:  # as nohup ignores SIGHUP
                signal.signal(number, signal.SIG_IGN)
            result = children.wait(period=0.1)
        except SignalException as stop:
            raise KeyboardInterrupt if stop.sigval == signal.SIGINT else SystemExit(128 + stop.sigval) from None
        finally:
            children.close()
        if not (folder / OUTCOME_FILE).exists():
            assert result
            first = min(result.failures.values(), key=lambda failure: failure.exitcode == -signal.SIGTERM)
            raise RuntimeError(f"Rank {first.local_rank} ended with status {first.exitcode}. Its own error is above.")
        outcome = pickle.loads((folder / OUTCOME_FILE).read_bytes())
    if isinstance(outcome, InputError):
        raise outcome
    return outcome


@contextmanager
def _own_signal_handlers() -> Iterator[list[signal.Signals]]:
    """torch's launcher puts in its own, and leaves them there. Yields the signals that are ignored now."""
    handlers = {number: signal.getsignal(number) for number in signal.Signals}
    try:
        yield [number for number, handler in handlers.items() if handler == signal.SIG_IGN]
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) != handler:
                signal.signal(number, handler)
