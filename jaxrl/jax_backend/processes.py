"""What the JAX processes of a job exchange on the host."""

import pickle
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import count
from typing import Any, NamedTuple

import jax
from jax._src.distributed import global_state  # its store has no public name. Orbax reaches it this way too

from jaxrl.errors import InputError
from jaxrl.jax_backend.courier import Courier

PATIENCE_MS = 7 * 24 * 3600 * 1000


class _Scattered(NamedTuple):
    """Says that each process's share follows through the courier."""

    longest: int  # in bytes


class Processes:
    """The JAX engine's `Peers` and `Transport`.

    Short notices go through the coordinator's key-value store, where a process may wait for days at no cost. Shares and
    results go through the courier's collectives, which a process enters only once they are ready.
    """

    def __init__(self) -> None:
        self.rank, self.size = jax.process_index(), jax.process_count()
        self._client: Any = global_state.client
        self._numbers, self._courier_on = count(), cache(Courier)
        if self.size > 1 and not self._client:
            raise InputError(f"cluster: these devices span {self.size} hosts. Start the job on each; see clusters.md.")

    def connect(self, devices: Sequence[Any]) -> None:
        """Compiles the courier's programs. Every process calls it, before any share is sent."""
        self.meet()  # or a slow disk would run out the first collective's time to connect
        if self.size > 1:
            self._courier = self._courier_on(tuple(devices))

    def from_leader(self, value: Any = None) -> Any:
        value = self._notice(value)
        return pickle.loads(self._courier.scatter([], value.longest)) if isinstance(value, _Scattered) else value

    def scatter(self, shares: Sequence[Any]) -> None:
        if messages := [pickle.dumps(share, pickle.HIGHEST_PROTOCOL) for share in shares]:
            self._courier.scatter(messages, *self._notice(_Scattered(max(map(len, messages)))))

    def to_leader(self, value: Any) -> list[Any]:
        if self.rank:
            return self._courier.gather(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        return [value, *map(pickle.loads, self._courier.gather(b"") if self.size > 1 else ())]

    def largest(self, number: int) -> int:
        return self._courier.largest(number) if self.size > 1 else number

    def meet(self) -> None:
        if self.size > 1:
            self._client.wait_at_barrier("jaxrl/meet", PATIENCE_MS)

    def put(self, key: str, value: str) -> None:
        self._client.key_value_set(f"jaxrl/{key}", value, allow_overwrite=True)

    def get(self, key: str) -> str | None:
        with suppress(RuntimeError):  # not set yet
            return self._client.key_value_try_get(f"jaxrl/{key}")
        return None

    def _notice(self, value: Any) -> Any:
        """Returns the first process's value, which must be small: the store is slow, and serves every process."""
        key = f"jaxrl/sent/{next(self._numbers)}"
        if self.rank:
            value = pickle.loads(self._client.blocking_key_value_get_bytes(key, PATIENCE_MS))
            self.meet()
        else:
            self._client.key_value_set_bytes(key, pickle.dumps(value))
            self.meet()
            self._client.key_value_delete(key)
        return value


processes = cache(Processes)
