"""The phases of a step: how long each takes, and what to change when one runs out of memory."""

import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from jaxrl.errors import InputError

SHORTER = "data.max_prompt_tokens, data.max_tokens or data.max_image_pixels"
SEE_PLAN = "`jaxrl plan` shows what each phase needs."
ADVICE = {
    "loading": "Raise mesh.fsdp, or set train.offload, model.quantization or a reward's quantization",
    "rollout": f"Lower rollout.batch_size, rollout.max_new_tokens, {SHORTER}",
    "weights": "Train with model.lora, so that the servers get an adapter in place of the whole model",
    "rewards": "Lower train.micro_batch_size, or set the reward's quantization",
    "forward": f"Lower train.micro_batch_size, {SHORTER}",
    "update": f"Set train.remat=true or train.offload, raise mesh.fsdp, or lower train.micro_batch_size, {SHORTER}",
}
# As XLA, CUDA or CANN, and torch on a CPU put it.
OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|out of memory|can't allocate memory", re.IGNORECASE)


class _Timings(threading.local):
    """Each thread has its own, so that a rollout in the background adds nothing to the step that it overlaps."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.current: list[str] = []


_timings = _Timings()


class OutOfMemory(InputError):
    pass


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Times a block or a function, and gives advice if it runs out of memory.

    A phase within another, as a reward model's pass is, counts as the outer one.
    """
    _timings.current.append(name)
    started = time.perf_counter()
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        if isinstance(error, InputError) or not (isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error))):
            raise
        cause, advice = str(error).partition("\n")[0][:200], f"{ADVICE[_timings.current[0]]}. {SEE_PLAN}"
        raise OutOfMemory(f"Out of memory in the {_timings.current[0]} phase ({cause}). {advice}") from None
    finally:
        _timings.current.pop()
        if not _timings.current:
            _timings.seconds[name] += time.perf_counter() - started


def add_seconds(spent: dict[str, float]) -> None:
    """Counts phases that another process went through for this one."""
    for name in () if _timings.current else spent:
        _timings.seconds[name] += spent[name]


def take_seconds() -> dict[str, float]:
    """Returns the seconds spent in each phase since the last call."""
    seconds = dict(_timings.seconds)
    _timings.seconds.clear()
    return seconds
