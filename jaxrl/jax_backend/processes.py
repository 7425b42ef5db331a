"""What the JAX processes of a job exchange on the host."""

import pickle
from contextlib import suppress
from functools import cache
from itertools import count
from typing import Any

import jax
from jax._src.distributed import global_state  # its store has no public name. Orbax reaches it this way too

from jaxrl.errors import InputError

PATIENCE_MS = 7 * 24 * 3600 * 1000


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
