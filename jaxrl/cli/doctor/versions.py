"""The head of the report: the machine, its driver, the packages and the variables that bear on a run."""

import os
import platform
import re
from contextlib import suppress
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path

import psutil

from jaxrl.cli.doctor.redaction import SHOWN_VARIABLES, redact
from jaxrl.engine.machine import installed_accelerator
from jaxrl.engine.memory import GIB

PACKAGES = (
    *(
        "jaxrl",
        "jax",
        "jaxlib",
        "jax-cuda*-plugin",
        "libtpu",
        "flax",
        "optax",
        "orbax-checkpoint",
        "torch",
        "torch-npu",
    ),
    *("nvidia-cuda-runtime*", "nvidia-cudnn-cu*", "nvidia-nccl-cu*", "transformers", "peft", "numpy"),
)
DRIVERS = {
    "NVIDIA driver": ("proc/driver/nvidia/version", r"NVRM.*?\s(\d{3,}(?:\.\d+)+)"),
    "Ascend driver": ("usr/local/Ascend/driver/version.info", r"(?m)^Version=([\w.]+)"),
}


def describe_machine(root: Path = Path("/")) -> list[str]:
    memory = psutil.virtual_memory().total / GIB
    facts = {
        "system": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GiB",
        "accelerator": installed_accelerator(root) or "none found",
    }
    for name, (file, pattern) in DRIVERS.items():
        with suppress(OSError):
            facts[name] = next(iter(re.findall(pattern, (root / file).read_text(errors="replace"))), "unknown")
    facts["python"] = platform.python_version()
    installed = sorted({re.sub(r"[_.]", "-", (x.name or "").lower()) for x in metadata.distributions()})
    facts |= {name: metadata.version(name) for pattern in PACKAGES for name in installed if fnmatch(name, pattern)}
    facts |= {name: redact(os.environ[name]) for name in SHOWN_VARIABLES if name in os.environ}
    return [f"{name:18} {fact}" for name, fact in facts.items()]
