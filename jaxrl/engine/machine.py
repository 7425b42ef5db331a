"""This machine and this process, as far as they can be known or set before a framework is imported."""

import ctypes
import os
import pickle
import platform
import re
import resource
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from jaxrl.engine.launchers import TORCHRUN, number, read_launchers

GOOGLE_PCI_VENDOR = "0x1ae0"
TPU_PCI_DEVICES = ("0x0027", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076")  # v2 and v3, v4, v5p, v5e, v6e, 7x
USABLE_SHARE = 0.9  # of a GPU's or an NPU's memory. The driver and the collectives need the rest
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8  # from malloc.h


def installed_accelerator(root: Path = Path("/")) -> str | None:
    """Returns gpu, tpu or npu, by the machine's device files. A GPU that the environment hides does not count."""
    if any(root.glob("dev/nvidia[0-9]*")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        return "gpu"
    return "tpu" if _tpu_chips(root) else "npu" if any(root.glob("dev/davinci[0-9]*")) else None


def visible_devices(root: Path = Path("/"), is_alone: bool = False) -> int:
    """Counts the devices of the whole job, as far as its launcher and this host's device files tell.

    `is_alone` stands for cluster.processes=1, where the launcher's other processes have jobs of their own.
    """
    kind, launches = installed_accelerator(root), read_launchers()
    if is_alone and not is_under_torchrun():
        return _tpu_chips(root) if kind == "tpu" else local_devices(kind, root) if kind else 1
    if kind == "tpu":
        hosts = launches[0].size if launches else len(os.environ.get("TPU_WORKER_HOSTNAMES", "").split(","))
        return _tpu_chips(root) * hosts
    visible = local_devices(kind, root) if kind else 1
    if launches:
        return launches[0].size * (len(launches[0].own_devices(visible)) or 1)
    return ranks if (ranks := number("WORLD_SIZE")) > 1 else visible


def local_devices(kind: str, root: Path = Path("/")) -> int:
    """Counts the GPUs or the NPUs that this process sees."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES" if kind == "gpu" else "ASCEND_RT_VISIBLE_DEVICES")
    return len(listed.split(",")) if listed else device_files(root)


def device_files(root: Path = Path("/")) -> int:
    """Counts this host's GPUs or NPUs, with those that the environment hides."""
    return len(list(root.glob("dev/nvidia[0-9]*")) or list(root.glob("dev/davinci[0-9]*")))


def _tpu_chips(root: Path) -> int:
    cards = (file.parent for file in root.glob("sys/bus/pci/devices/*/vendor") if GOOGLE_PCI_VENDOR in file.read_text())
    return sum((pci / "device").read_text().strip() in TPU_PCI_DEVICES for pci in cards)


def nvidia_driver(root: Path = Path("/")) -> int | None:
    """Returns the major version of the NVIDIA driver that is loaded, if there is one."""
    with suppress(OSError):
        if version := re.search(r"NVRM.*?\s(\d{3,})\.\d", (root / "proc/driver/nvidia/version").read_text()):
            return int(version[1])
    return None


def choose_backend(backend: str, device: str) -> str:
    if backend != "auto":
        return backend
    return "torch" if (installed_accelerator() if device == "auto" else device) == "npu" else "jax"


def is_under_torchrun() -> bool:
    return any(launch.launcher == TORCHRUN for launch in read_launchers())


def python_path() -> dict[str, str]:
    """Returns the variable with which a child that is started with -P imports just what this process would."""
    return {"PYTHONPATH": os.pathsep.join(sys.path)}


def call_in_child(function: Callable[[], int | None], capture: bool = False) -> subprocess.CompletedProcess[bytes]:
    """Calls `function` in a new process, whose exit status is what it returns.

    multiprocessing would run the user's script again there, unless that checks for `__main__`.
    """
    command = [sys.executable, "-P", "-c", "import pickle, sys; sys.exit(pickle.load(sys.stdin.buffer)())"]
    return subprocess.run(command, input=pickle.dumps(function), env=os.environ | python_path(), capture_output=capture)


def keep_freed_memory(device: str) -> None:
    """Makes glibc reuse large blocks on a CPU. Call it before any thread starts and takes a heap.

    Both engines allocate their scratch space anew for every call. By default that memory goes back to the kernel each
    time, and the page faults take as long as the arithmetic.
    """
    if platform.libc_ver()[0] == "glibc" and (device == "cpu" or (device == "auto" and not installed_accelerator())):
        for option, value in ((M_TRIM_THRESHOLD, -1), (M_MMAP_MAX, 0), (M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def release_freed_memory() -> None:
    """Gives free heap memory back to the kernel. A rollout and the passes cannot use the holes that the other left."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def exit_now(status: int) -> NoReturn:
    """Ends this process, without waiting for other threads or processes."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)


def allow_open_files() -> None:
    """Raises the limit on open files, which often starts at 1,024, to the most that the system grants."""
    with suppress(ValueError, OSError):  # macOS grants less than it says
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
