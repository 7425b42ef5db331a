"""How the JAX processes of a job find each other."""

import os
from importlib.util import find_spec
from typing import Any

import jax

from jaxrl.config import ClusterConfig
from jaxrl.distributed.cluster import CANNOT_MEET, find_launch, listen, refuse_sweep, take_devices
from jaxrl.distributed.watchdog import SILENCE
from jaxrl.engine.launchers import Launch, is_in_tpu_pod, is_loopback, read_launchers
from jaxrl.engine.machine import installed_accelerator, local_devices
from jaxrl.errors import as_input_error, log
from jaxrl.jax_backend.processes import processes


def join(cluster: ClusterConfig, device: str, job: int) -> bool:
    """Joins the job's other processes, and returns whether there are any. Call it before JAX looks at a device.

    `job` is this process's `job_digest`.
    """
    if jax.distributed.is_initialized():
        return jax.process_count() > 1
    if cluster.processes != 1 and not read_launchers() and _cloud_knows(cluster, device):
        _ask_the_cloud(cluster)
    elif launch := find_launch(cluster):
        gpus = _own_gpus(launch, device)
        if not launch.rank:
            listen(launch).close()  # on a port that is taken, JAX crashes or shares it with another job
        with as_input_error(CANNOT_MEET, ValueError, RuntimeError):
            _initialize(launch.coordinator, launch.size, launch.rank, gpus, cluster_detection_method="deactivate")
        if _jobs_differ(job):  # srun's tasks have always joined, and a script may put the time in its output_dir
            refuse_sweep(launch, cluster, may_go_on=launch.launcher == "srun")
    return jax.distributed.is_initialized() and jax.process_count() > 1


def _jobs_differ(job: int) -> bool:
    if (peers := processes()).size == 1:
        return False
    if peers.from_leader(job) != job:
        peers.put("jobs differ", "yes")
    peers.meet()
    return bool(peers.get("jobs differ"))


def _own_gpus(launch: Launch, device: str) -> list[int] | None:
    """None is all that the process sees, or those in JAX_LOCAL_DEVICE_IDS."""
    if device not in ("auto", "gpu") or launch.local_size == 1 or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    return list(take_devices(launch, local_devices("gpu") or launch.local_size))


def _cloud_knows(cluster: ClusterConfig, device: str) -> bool:
    """Whether JAX can ask for what the settings leave out: on a TPU, or in Kubernetes with that service's client."""
    if is_in_tpu_pod() or (device in ("auto", "tpu") and installed_accelerator() == "tpu"):
        return True
    is_half_given = (cluster.processes == "auto") == bool(cluster.coordinator)
    return is_half_given and "KUBERNETES_SERVICE_HOST" in os.environ and bool(find_spec("kubernetes"))


def _ask_the_cloud(cluster: ClusterConfig) -> None:
    size, rank = (None if value == "auto" else value for value in (cluster.processes, cluster.process))
    method = "deactivate" if cluster.coordinator and None not in (size, rank) else None
    if size or cluster.coordinator or is_in_tpu_pod():
        advice = "Give cluster.coordinator, cluster.processes and cluster.process"
        with as_input_error(CANNOT_MEET, ValueError, RuntimeError, advice=advice):
            _initialize(cluster.coordinator, size, rank, cluster_detection_method=method)
        return
    try:  # this VM may be a slice by itself. `Processes` refuses a pod that has not joined
        _initialize(None, None, rank)
    except (ValueError, RuntimeError, OSError) as error:
        cause = str(error).partition("\n")[0]
        log.warning(
            f"this TPU host could not join a pod ({cause}), so it runs alone. "
            "On a single host, set cluster.processes=1 to skip the attempt."
        )


def _initialize(
    coordinator: str | None, size: int | None, rank: int | None, gpus: list[int] | None = None, **options: Any
) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM for itself
    jax.distributed.initialize(
        coordinator_address=coordinator,
        num_processes=size,
        process_id=rank,
        local_device_ids=gpus,
        coordinator_bind_address=coordinator if is_loopback(coordinator or "") else None,
        heartbeat_timeout_seconds=2 * int(SILENCE),  # after the watchdog, which says more
        **options,
    )
