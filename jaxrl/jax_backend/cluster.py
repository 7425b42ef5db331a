"""How the JAX processes of a job find each other."""

import os

import jax

from jaxrl.config import ClusterConfig
from jaxrl.distributed.watchdog import SILENCE
from jaxrl.engine.machine import installed_accelerator
from jaxrl.errors import as_input_error, log


def join(cluster: ClusterConfig, device: str) -> bool:
    """Joins the job's other processes, and returns whether there are any. Call it before JAX looks at a device."""
    if jax.distributed.is_initialized():
        return jax.process_count() > 1
    if _is_one_of_several(cluster):
        advice = "Give cluster.coordinator, cluster.processes and cluster.process"
        with as_input_error("cluster: the processes cannot find each other", ValueError, advice=advice):
            _initialize(cluster)
    elif cluster.processes == "auto" and device in ("auto", "tpu") and installed_accelerator() == "tpu":
        # Only the cloud knows whether this VM is part of a pod. `Processes` refuses a pod that has not joined.
        try:
            _initialize(cluster)
        except (ValueError, RuntimeError, OSError) as error:
            cause = str(error).partition("\n")[0]
            log.warning(
                f"this TPU host could not join a pod ({cause}), so it runs alone. "
                "On a single host, set cluster.processes=1 to skip the attempt."
            )
    return jax.distributed.is_initialized() and jax.process_count() > 1


def _initialize(cluster: ClusterConfig) -> None:
    processes, process = (None if value == "auto" else value for value in (cluster.processes, cluster.process))
    is_explicit = cluster.coordinator and None not in (processes, process)
    is_local = (cluster.coordinator or "").startswith(("127.", "localhost:"))
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM for itself
    jax.distributed.initialize(
        cluster.coordinator,
        processes,
        process,
        cluster_detection_method="deactivate" if is_explicit else None,
        coordinator_bind_address=cluster.coordinator if is_local else None,
        heartbeat_timeout_seconds=2 * int(SILENCE),  # after the watchdog, which says more
    )


def _is_one_of_several(cluster: ClusterConfig) -> bool:
    if cluster.processes != "auto":
        return cluster.processes > 1
    is_under_srun = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1
    return bool(cluster.coordinator) or is_under_srun or "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")
