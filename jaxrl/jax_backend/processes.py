"""Several JAX processes: how they find each other, and what they exchange on the host."""

import os
import pickle
from contextlib import suppress
from functools import cache
from itertools import count
from typing import Any

import jax
from jax._src.distributed import global_state  # its store has no public name. Orbax reaches it this way too

from jaxrl.config import ClusterConfig
from jaxrl.distributed.watchdog import SILENCE
from jaxrl.engine.machine import installed_accelerator
from jaxrl.errors import InputError, as_input_error, log

PATIENCE_MS = 7 * 24 * 3600 * 1000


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


class Processes:
    """The JAX engine's `Peers`, on the coordinator's key-value store."""

    def __init__(self) -> None:
        self.rank, self.size = jax.process_index(), jax.process_count()
        self._client: Any = global_state.client
        self._numbers = count()
        if self.size > 1 and not self._client:
            raise InputError(f"cluster: these devices span {self.size} hosts. Start the job on each; see clusters.md.")

    def from_leader(self, value: Any = None) -> Any:
        return self._send({"all": value}, "all")

    def scatter(self, shares: list[Any] | None) -> Any:
        """Returns this process's share, of the `shares` that the first one gives."""
        return self._send({str(rank): share for rank, share in enumerate(shares or ())}, str(self.rank))

    def meet(self) -> None:
        if self.size > 1:
            self._client.wait_at_barrier("jaxrl/meet", PATIENCE_MS)

    def put(self, key: str, value: str) -> None:
        self._client.key_value_set(f"jaxrl/{key}", value, allow_overwrite=True)

    def get(self, key: str) -> str | None:
        with suppress(RuntimeError):  # not set yet
            return self._client.key_value_try_get(f"jaxrl/{key}")
        return None

    def _send(self, values: dict[str, Any], name: str) -> Any:
        folder = f"jaxrl/sent/{next(self._numbers)}/"
        if self.rank:
            value = pickle.loads(self._client.blocking_key_value_get_bytes(folder + name, PATIENCE_MS))
            self.meet()
            return value
        for key, value in values.items():
            self._client.key_value_set_bytes(folder + key, pickle.dumps(value))
        self.meet()
        self._client.key_value_delete(folder)
        return values[name]


processes = cache(Processes)
