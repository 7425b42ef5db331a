"""Plays a rollout on a thread of its own, while the thread that started it trains."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from jaxrl.distributed import stopping
from jaxrl.engine.phases import phase
from jaxrl.rewards.deadline import POLL_SECONDS, settle

T = TypeVar("T")


@contextmanager
def in_background(work: Callable[[Callable[[], None]], T]) -> Iterator[Callable[[], T]]:
    """Yields the function that waits for the result. `work` gets a check, which raises once the block has ended."""
    outcome, has_ended = Future[T](), threading.Event()

    def check() -> None:
        if has_ended.is_set():
            raise stopping.Abandoned

    @phase("rollout")
    def result() -> T:
        while not wait([outcome], POLL_SECONDS).done:
            stopping.check()
        return outcome.result()

    thread = threading.Thread(target=settle, args=(outcome, partial(work, check)), name="jaxrl-rollout", daemon=True)
    thread.start()
    try:
        yield result
    finally:
        has_ended.set()
        thread.join()
