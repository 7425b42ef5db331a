"""`jaxrl doctor`. Its output names no path, user, host or secret, so that it can be pasted into a bug report."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from safetensors import SafetensorError

from jaxrl.cli.doctor.checks import CHECKS, Request, write_models
from jaxrl.cli.doctor.redaction import redact
from jaxrl.cli.doctor.self_test import tasks_of
from jaxrl.cli.doctor.supervisor import TIMEOUT, Supervisor
from jaxrl.cli.doctor.versions import describe_machine
from jaxrl.config import ClusterConfig
from jaxrl.config.loading import build_config
from jaxrl.distributed.cluster import is_one_of_several
from jaxrl.engine.machine import choose_backend, installed_accelerator, is_under_torchrun
from jaxrl.errors import InputError


def doctor(backend: str | None, device: str, only: Sequence[str] | None = None, overrides: Sequence[str] = ()) -> int:
    """Test this machine's devices against the CPU, time a few steps, and print a report. It downloads nothing.

    The exit status is 1 if a check fails, and 2 if the engine that a run would choose cannot start.
    """
    cluster, names, verdicts = _cluster_of(overrides), only or list(CHECKS), {}
    is_launched = is_one_of_several(cluster)
    may_follow = is_launched or installed_accelerator() == "tpu"  # only the cloud may know of a pod
    chosen = choose_backend(backend or ("torch" if is_under_torchrun() else "auto"), device)
    heading = describe_machine()  # it waits for the first result, which only the first of a launcher's ranks has

    def show(text: str) -> None:
        print(*heading, text, sep="\n", flush=True)
        heading.clear()

    for name in [chosen] if backend or is_launched else ["jax", "torch"]:
        heading.append(f"\nEngine {name}")
        if not may_follow:
            show(heading.pop())
        with ExitStack() as stack:
            try:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
                write_models(folder, with_large="speed" in names and device != "cpu" and bool(installed_accelerator()))
            except (OSError, SafetensorError) as error:
                raise InputError(f"The test's models cannot be written ({redact(str(error))}). Set TMPDIR.") from None
            verdicts[name] = Supervisor(Request(name, device, cluster), folder, tasks_of(names), show, may_follow).run()
        if verdicts[name] == "followed":
            return 0

    if failed := [name for name in verdicts if verdicts[name] == "failed"]:
        show(f"\nThe self-test failed on {' and '.join(failed)}. Do not train there; please report this output.")
        return 1
    if verdicts[chosen] == "unusable":
        show(f"\nThe {chosen} engine cannot run here. The fix is above.")
        return 2
    show(f"\nThe self-test passed on {' and '.join(name for name in verdicts if verdicts[name] == 'passed')}.")
    return 0


def _cluster_of(overrides: Sequence[str]) -> ClusterConfig:
    if others := [x.partition("=")[0] for x in overrides if not x.startswith("cluster.")]:
        raise InputError(
            f"{others[0]}: `jaxrl doctor` takes only the settings of `cluster`, as in cluster.timeout=900."
        )
    job = {"model": {"path": "none"}, "cluster": {"timeout": TIMEOUT}, "output_dir": "none"}
    return build_config("doctor", job, overrides, may_be_partial=True).cluster
