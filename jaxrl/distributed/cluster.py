"""This process's place in a job, from its launcher and the `cluster` settings. Both engines start from it."""

import socket
import zlib
from typing import Any

from jaxrl.config import ClusterConfig, Config
from jaxrl.engine.launchers import (
    TORCHRUN,
    Launch,
    find_coordinator,
    gpus_per_task,
    is_in_tpu_pod,
    is_loopback,
    number,
    read_launchers,
)
from jaxrl.engine.machine import device_files, is_under_torchrun
from jaxrl.engine.setup import Task
from jaxrl.errors import InputError, as_input_error, log, warn_once

ALONE = "With cluster.processes=1, each runs a job of its own"
CANNOT_MEET = "cluster: the processes cannot find each other"


def find_launch(cluster: ClusterConfig) -> Launch | None:
    """Returns this process's place, or None if it is the job's only one. A launch that cannot work is refused."""
    launches = read_launchers()
    if launches and cluster.processes == "auto" and _starts_separate_torchruns(outer := launches[-1]):
        if not number("LOCAL_RANK"):
            warn_once(
                f"{outer.launcher} started torchrun {outer.size} times, but its --nnodes is "
                f"{number('GROUP_WORLD_SIZE')}, so they run separate jobs. For one job, make the two equal."
            )
        launches.pop()
    launch = launches[0] if launches else None
    if launch and launch.launcher == TORCHRUN:
        return launch
    if cluster.processes == 1:
        return None
    if launch and cluster.processes not in ("auto", launch.size):
        if cluster.process == "auto":
            raise InputError(f"cluster.processes is {cluster.processes}, but {launch.launcher} started {launch.size}.")
        launch = None  # the user numbers them
    if not (launch := launch or _from_settings(cluster)):
        return None
    rank = launch.rank if cluster.process == "auto" else cluster.process
    launch = launch._replace(rank=rank, coordinator=cluster.coordinator or launch.coordinator)
    if not 0 <= rank < launch.size:
        raise InputError(f"cluster: this process has the number {rank}, but the job has only {launch.size}.")
    if not launch.coordinator:
        raise InputError(
            f"cluster: the {launch.size} processes do not know where to meet. Give the host of the first and a free "
            f"port, as in cluster.coordinator=host0:29500. {ALONE}."
        )
    if not rank:
        log.info(f"Waiting at {launch.coordinator} for {launch.size} processes. cluster.processes=1 runs alone.")
    return launch


def is_one_of_several(cluster: ClusterConfig) -> bool:
    """Whether the variables or the settings speak of other processes. It checks nothing, and says nothing."""
    if cluster.processes != "auto":
        return cluster.processes > 1 or is_under_torchrun()
    return bool(read_launchers() or cluster.coordinator) or is_in_tpu_pod()


def job_digest(config: Config, task: Task) -> int:
    """A number that the processes of one job have in common, and those of a sweep do not."""
    fields: Any = {"output_dir"} if task == "train" else {"model": {"path", "adapter"}, "data": {"train", "eval"}}
    return zlib.crc32(repr(config.model_dump(include=fields)).encode())


def refuse_sweep(launch: Launch, cluster: ClusterConfig, may_go_on: bool = False) -> None:
    """For processes that have met with different jobs. Unless they were told to meet, all but one job would be lost."""
    if launch.launcher == TORCHRUN or cluster.processes != "auto" or cluster.coordinator:
        return
    problem = f"the {launch.size} processes of this launch were given different jobs"
    advice = f"{ALONE}, and with cluster.processes={launch.size} all work on that of the first."
    if not may_go_on:
        raise InputError(f"cluster: {problem}. {advice}")
    warn_once(f"{problem}, and only the first one's runs. {advice}")


def take_devices(launch: Launch, visible: int) -> range:
    """Returns this process's devices among those that it sees, and says if its host's processes leave some idle."""
    own, started = launch.own_devices(visible), f"{launch.launcher} started {launch.local_size} processes on this host"
    on_host = 0 if launch.launcher == TORCHRUN or gpus_per_task() else device_files()
    if not own or 0 < on_host < launch.local_size:
        raise InputError(
            f"{started}, which has devices for {visible}. Start one for each device, or for each host. {ALONE}."
        )
    if not launch.local_rank and 0 < (used := len(own) * launch.local_size) < visible:
        warn_once(f"{started}, which use only {used} of its {visible} devices.")
    return own


def listen(launch: Launch) -> socket.socket:
    """Opens the first process's port: on every interface, unless the job stays on loopback."""
    host, port = launch.address
    is_local = is_loopback(host)
    is_dual = not is_local and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual or ":" in host else socket.AF_INET
    advice = "Give a free one in cluster.coordinator"
    with as_input_error(f"cluster: cannot listen on port {port}", OSError, OverflowError, advice=advice):
        return socket.create_server((host * is_local, port), family=family, dualstack_ipv6=is_dual)


def _from_settings(cluster: ClusterConfig) -> Launch | None:
    """Without a launcher that counts the processes. An indexed Job of Kubernetes only numbers them."""
    index = number("JOB_COMPLETION_INDEX", -1)
    rank = index if cluster.process == "auto" else cluster.process
    if cluster.processes != "auto" and rank >= 0:
        return Launch("The launcher", rank, cluster.processes, coordinator=find_coordinator())
    advice = "Give cluster.coordinator, cluster.processes" + " and cluster.process" * (index < 0)
    if cluster.processes != "auto" or cluster.coordinator:
        raise InputError(f"{CANNOT_MEET}. {advice}. {ALONE}.")
    if rank >= 0:  # as in a sweep. The run folder's lock stops a second one that was meant to join
        who = "pod of an indexed Job" if index >= 0 else "process"
        warn_once(f"this {who} runs alone. To join others, {advice.lower()}. cluster.processes=1 silences this.")
    if (nodes := number("SLURM_JOB_NUM_NODES")) > 1:
        warn_once(f"this job runs on one of its {nodes} Slurm nodes. To use them all, start it with srun.")
    return None


def _starts_separate_torchruns(outer: Launch) -> bool:
    return outer.launcher != TORCHRUN and 0 < number("GROUP_WORLD_SIZE") < outer.size
