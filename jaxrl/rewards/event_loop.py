"""The one event loop on which a user's async rewards, tools and environments run."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import Any

from jaxrl.rewards.deadline import settle

_LOCK = threading.Lock()


def schedule(awaitable: Awaitable[Any]) -> Future[Any]:
    """Starts `awaitable` on the loop. Cancelling the future cancels it."""
    with _LOCK:  # `cache` alone would make a loop for each of the threads that ask first
        loop = _event_loop()
    return asyncio.run_coroutine_threadsafe(asyncio.wait_for(awaitable, None), loop)


def awaited(results: list[Any]) -> list[Any]:
    """The results of some calls of one function. If it is async, they are awaited side by side."""
    if not inspect.isawaitable(results[0]):
        return results
    futures = list(map(schedule, results))
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:
            future.cancel()


class _DaemonThreads(ThreadPoolExecutor):
    """Serves `asyncio.to_thread`. The default has a few threads, which hung calls use up and Python joins at exit."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future[Any]:
        future: Future[Any] = Future()
        threading.Thread(target=settle, args=(future, partial(function, *arguments, **keywords)), daemon=True).start()
        return future


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop serves all steps, since the user's clients and semaphores bind to it.

    It has a thread to itself, since a notebook already runs a loop in the main one.
    """
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonThreads())

    def serve() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # a task that raises these stops the loop too
                loop.run_forever()

    threading.Thread(target=serve, daemon=True).start()
    return loop
