"""`jaxrl doctor`. Its output names no path, user or host, so that it can be pasted into a bug as it is."""

import os
import platform
from contextlib import suppress
from functools import partial
from importlib import metadata

import psutil

from jaxrl.cli.doctor.self_test import FAILED, PASSED, UNUSABLE, self_test
from jaxrl.engine.machine import call_in_child, choose_backend, installed_accelerator

PACKAGES = "jax jaxlib jax-cuda13-plugin libtpu flax optax orbax-checkpoint torch torch-npu transformers peft numpy"
# Only those that choose devices or kernels. Others may hold secrets.
VARIABLES = (
    *("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES"),
    *("PYTORCH_NPU_ALLOC_CONF", "TASK_QUEUE_ENABLE", "TORCH_NPU_FALLBACK_CPU_DISABLE"),
)


def doctor(backend: str | None, device: str) -> int:
    """List versions and devices, and test the accelerator against the CPU. It downloads nothing.

    The exit status is 1 if a test fails, and 2 if the engine that a run would choose cannot start.
    """
    _print_machine()
    chosen, statuses = choose_backend(backend or "auto", device), {}
    for name in [backend] if backend else ["jax", "torch"]:
        print(f"\nEngine {name}", flush=True)
        # In a process of its own: an engine keeps the accelerator's memory, and a bad driver may crash it.
        statuses[name] = call_in_child(partial(self_test, name, device)).returncode
        if statuses[name] not in (PASSED, FAILED, UNUSABLE):
            print(f"  FAIL The test crashed with status {statuses[name]}. Its error is above.")

    if failed := [name for name, status in statuses.items() if status not in (PASSED, UNUSABLE)]:
        print(f"\nThe self-test failed on {' and '.join(failed)}. Do not train there; please report this output.")
        return 1
    if statuses[chosen] == UNUSABLE:
        print(f"\nThe {chosen} engine cannot run here. The fix is above.")
        return 2
    print(f"\nThe self-test passed on {' and '.join(name for name in statuses if statuses[name] == PASSED)}.")
    return 0


def _print_machine() -> None:
    memory = psutil.virtual_memory().total / 2**30
    facts = {
        "system": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, {memory:.0f} GiB",
        "accelerator": installed_accelerator() or "none found",
        "python": platform.python_version(),
    }
    for name in ("jaxrl", *PACKAGES.split()):
        with suppress(metadata.PackageNotFoundError):
            facts[name] = metadata.version(name)
    facts |= {name: os.environ[name] for name in VARIABLES if name in os.environ}
    print("\n".join(f"{name:18} {fact}" for name, fact in facts.items()))
