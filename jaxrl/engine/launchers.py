"""What a launcher's environment variables say about this process's place in a job. It opens no connection."""

import os
import re
import zlib
from typing import NamedTuple

import psutil

from jaxrl.errors import as_input_error

TORCHRUN = "torchrun"
FIRST_PORT, PORTS = 61440, 4096  # above those that Linux gives to outgoing connections
# The variables for a process's number, their count and the first one's host, where each has a pod to itself.
PODS = (
    ("Kubeflow", "JAX_PROCESS_ID", "JAX_NUM_PROCESSES", "JAX_COORDINATOR_ADDRESS"),
    ("Kubeflow", "PROCESS_ID", "NUM_PROCESSES", "COORDINATOR_ADDRESS"),
    ("Kubeflow", "PET_NODE_RANK", "PET_NNODES", "PET_MASTER_ADDR"),
    ("The launcher", "RANK", "WORLD_SIZE", "MASTER_ADDR"),
)
# The host and the port of the first process, as a launcher or the user may export them.
ADDRESSES = (
    ("JAX_COORDINATOR_ADDRESS", "JAX_COORDINATOR_PORT"),
    ("COORDINATOR_ADDRESS", "COORDINATOR_PORT"),
    ("MASTER_ADDR", "MASTER_PORT"),
    ("PET_MASTER_ADDR", "PET_MASTER_PORT"),
)


class Launch(NamedTuple):
    """One of a job's several processes. The local rank and size count those on its host."""

    launcher: str
    rank: int
    size: int
    local_rank: int = 0
    local_size: int = 1
    coordinator: str | None = None  # the host:port of the first process

    @property
    def address(self) -> tuple[str, int]:
        host, _, port = str(self.coordinator).rpartition(":")
        return host.strip("[]"), int(port)

    def own_devices(self, visible: int) -> range:
        """Returns which of the devices that this process sees are its own. The processes of a host get equal shares."""
        if self.launcher == TORCHRUN:
            return range(self.local_rank, self.local_rank + 1)
        if self._sees_only_its_own(visible):
            return range(visible)
        share = visible // self.local_size
        return range(self.local_rank * share, (self.local_rank + 1) * share)

    def _sees_only_its_own(self, visible: int) -> bool:
        """Whether the launcher, or a script under it, has hidden the other processes' devices."""
        if self.local_size == 1 or visible == gpus_per_task() or visible < number("SLURM_GPUS_ON_NODE"):
            return True
        return visible == 1 and bool({"CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"} & os.environ.keys())


def read_launchers() -> list[Launch]:
    """Returns each launcher that has started several processes, from the innermost: srun may run torchrun."""
    launches = [_torchrun(), _mpirun() or _srun() or _pod()]
    return [launch for launch in launches if launch and launch.size > 1]


def gpus_per_task() -> int:
    """Returns the number in Slurm's --gpus-per-task, which may have a kind before it, or 0."""
    given = f"gres/gpu:{os.environ.get('SLURM_GPUS_PER_TASK', '')},{os.environ.get('SLURM_TRES_PER_TASK', '')},"
    return int(found[1]) if (found := re.search(r"gres/gpu[^,]*?[:=](\d+),", given)) else 0


def is_in_tpu_pod() -> bool:
    return "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")


def is_loopback(address: str) -> bool:
    """Whether a host, with or without a port, is this one by its very name."""
    return bool(re.fullmatch(r"(127(\.\d+){3}|localhost|\[::1\])(:\d+)?|::1", address))


def number(variable: str, default: int = 0) -> int:
    with as_input_error(f"The environment variable {variable} should be a whole number", ValueError):
        return int(os.environ.get(variable) or default)


def find_coordinator(host: str | None = None, job: str = "") -> str | None:
    """Returns the host:port that the variables give. Without them it is `host`, and a port that follows from `job`."""
    hosts = [(os.environ[name], number(port)) for name, port in ADDRESSES if os.environ.get(name)]
    host, port = hosts[0] if hosts else (host, number("JAX_COORDINATOR_PORT") or number("MASTER_PORT"))
    if not host or re.fullmatch(r"([^:]+|\[.+\]):\d+", host):
        return host
    return f"{host}:{port or FIRST_PORT + zlib.crc32(job.encode()) % PORTS}"


def _torchrun() -> Launch | None:
    if "LOCAL_RANK" not in os.environ:
        return None
    rank, size, local_rank, local_size = map(number, ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
    coordinator = f"{os.environ.get('MASTER_ADDR')}:{number('MASTER_PORT')}"
    return Launch(TORCHRUN, rank, size, local_rank, local_size, coordinator)


def _mpirun() -> Launch | None:
    """Open MPI's, or MPICH's. Under Slurm it comes first, since the tasks of srun are then its daemons."""
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        names = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    elif "MPI_LOCALNRANKS" in os.environ:
        names = ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"]
    else:
        return None
    rank, size, local_rank, local_size = map(number, names)
    host = "127.0.0.1" if local_size == size else _host_of_mpirun(rank)
    coordinator = find_coordinator(host, os.environ.get("PMIX_NAMESPACE", ""))
    return Launch("mpirun", rank, size, local_rank, local_size or 1, coordinator)


def _host_of_mpirun(rank: int) -> str | None:
    """Open MPI 4 says where mpirun runs. That is of no use if the first process runs elsewhere."""
    found = re.search(r"tcp://([\d.]+)", os.environ.get("OMPI_MCA_orte_hnp_uri", ""))  # noqa: SIM112
    here = {address.address for addresses in psutil.net_if_addrs().values() for address in addresses}
    return found[1] if found and (rank or found[1] in here) else None


def _srun() -> Launch | None:
    is_shell = "SLURM_PTY_PORT" in os.environ and os.isatty(0)  # of `srun --pty bash`, where only one task has a user
    if is_shell or (size := number("SLURM_STEP_NUM_TASKS")) < 2:
        return None
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))  # as in 8(x2),4
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))][number("SLURM_NODEID") :]
    local_size = by_node[0] if by_node else -(-size // number("SLURM_STEP_NUM_NODES", 1))
    first_node = re.sub(r"\[(\d+)[^\]]*\]", r"\1", os.environ.get("SLURM_STEP_NODELIST", "")).partition(",")[0]
    coordinator = find_coordinator(first_node or None, f"{number('SLURM_JOB_ID')}.{number('SLURM_STEP_ID')}")
    return Launch("srun", number("SLURM_PROCID"), size, number("SLURM_LOCALID"), local_size, coordinator)


def _pod() -> Launch | None:
    if "GROUP_WORLD_SIZE" in os.environ:  # torchrun has read these variables, and set its own
        return None
    for launcher, rank, size, address in PODS:
        if {rank, address} <= os.environ.keys() and os.environ.get(size, "").isdecimal():
            return Launch(launcher, number(rank), number(size), coordinator=find_coordinator())
    return None
