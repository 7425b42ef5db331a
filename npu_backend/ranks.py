"""The processes of a run, one for each device, and how they exchange what is on the host."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
import torch
import torch.distributed as dist

from jaxrl.engine.torch_devices import has_bfloat16
from jaxrl.errors import InputError
from npu_backend import devices

T = TypeVar("T")
PATIENCE = timedelta(days=7)  # for the leader's downloads, rewards and files. The watchdog notices if it dies


class Ranks:
    """The torch engine's `Peers` and `Transport`. Several ranks need torch's default process group first."""

    def __init__(self, device: torch.device, rank: int = 0, size: int = 1) -> None:
        self.device, self.rank, self.size = device, rank, size
        self.device_name, self._writers = devices.name_of(device), None
        if size > 1:  # the threads that write checkpoints need a group of their own, and the watchdog a connection
            self._hosts, self._writers = (dist.new_group(backend="gloo", timeout=PATIENCE) for _ in range(2))
            self._store = self._hosts.get_group_store().clone()
        # Those of the weakest device: ranks that planned from their own would split one batch in different ways.
        self.capacity = min(self.gather(devices.memory_of(device, size)))
        self.has_bfloat16 = all(self.gather(has_bfloat16(device)))

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the facts from which an engine is built, and no way to the other ranks."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def close(self) -> None:
        """Ends the threads of its groups. One that frees a tensor while Python exits aborts the process."""
        if self.size > 1:
            dist.destroy_process_group(self._hosts)
            dist.destroy_process_group(self._writers)
            del self._hosts, self._writers  # only a group's destructor waits for its threads

    def compute_dtype(self, dtype: str) -> np.dtype[Any]:
        if dtype == "bfloat16" and not self.has_bfloat16:
            raise InputError(f"model.dtype: the {self.device_name} has no bfloat16. Set it to auto or float32.")
        is_faster = self.has_bfloat16 and self.device.type != "cpu"
        return np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" or (dtype == "auto" and is_faster) else np.float32)

    def gather(self, value: T, group: Any = None) -> list[T]:
        """Returns every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group or self._hosts)
        return values

    def meet(self) -> None:
        self.gather(None)

    def all_succeed(self, write: Callable[[], None]) -> None:
        """Returns once every rank's `write` has, and raises on every rank if any has failed."""
        problem = None
        try:
            write()
        except Exception as error:  # safetensors has a kind of its own
            problem = f"rank {self.rank}: {error}" if self.size > 1 else str(error)
        if problems := list(filter(None, self.gather(problem, self._writers))):
            raise OSError(problems[0])

    def sum_in_place(self, array: np.ndarray[Any, Any]) -> None:
        if self.size > 1:
            dist.all_reduce(torch.from_numpy(array), group=self._hosts)

    def from_leader(self, value: Any = None) -> Any:
        if self.rank:
            return self._scatter(None)
        self.scatter([value] * (self.size - 1))
        return value

    def scatter(self, shares: Sequence[Any]) -> None:
        if shares:
            self._scatter([None, *shares])

    def to_leader(self, value: Any) -> list[Any]:
        values = [] if self.rank else [None] * self.size
        if self.size > 1:
            dist.gather_object(value if self.rank else None, values or None, 0, self._hosts)
        return values and [value, *values[1:]]

    def put(self, key: str, value: str) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> str | None:
        return self._store.get(key).decode() if self._store.check([key]) else None

    def _scatter(self, shares: list[Any] | None) -> Any:
        dist.scatter_object_list(box := [None], shares, 0, self._hosts)
        return box[0]
