"""Where a user's tools and environments run, and how a call that hangs is given up.

Every thread is a daemon. Python joins those of `concurrent.futures` at exit, hung or not.
"""

import ctypes
import inspect
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

from jaxrl.rewards.deadline import GRACE_SECONDS, STOPS, Overdue, call_within, settle, stack_of
from jaxrl.rewards.event_loop import awaited, schedule

T = TypeVar("T")
Task = tuple[Future[Any], Callable[[], Any]]


class MainThread:
    """Does the work of a Pool and its workers at once, on the calling thread."""

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        settle(future, work)
        if isinstance(error := future.exception(), STOPS):
            raise error
        return future

    def worker(self) -> "MainThread":
        return self

    def call(self, function: Callable[[], Any], seconds: float, released: Future[None] | None) -> Any:
        return call_within(seconds, lambda: awaited([function()])[0], is_clean_up=released is None)

    def stop(self) -> None:
        pass


class Pool:
    """Does work in the order that it came, on at most `size` threads, which end when there is none.

    They run no user's code. Each waits for a Worker, so that it is free again when a call is given up.
    """

    def __init__(self, size: int) -> None:
        self._free, self._queue, self._lock = size, deque[Task](), threading.Lock()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            self._queue.append((future, work))
            if self._free:
                threading.Thread(target=self._serve, name="jaxrl-pool", daemon=True).start()
                self._free -= 1
        return future

    def worker(self) -> "Worker":
        return Worker()

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._free += 1
                    return
                task = self._queue.popleft()
            settle(*task)


class Worker:
    """Makes one call at a time, on a thread that lasts until the worker is stopped or collected."""

    def __init__(self) -> None:
        self._thread: _Thread | None = None
        self._latest: Future[Any] = Future()
        self.stop: Callable[[], object] = lambda: None

    def call(self, function: Callable[[], Any], seconds: float, released: Future[None] | None) -> Any:
        """What `function` gives, awaited if need be. It raises Overdue after `seconds`, or once `released` is done.

        Clean-up has no `released`, and goes on in a run that is stopping.
        """
        thread = self._free_thread()
        due = time.monotonic() + seconds

        def ends_in_time(future: Future[Any]) -> bool:
            wait([future, released or future], min(due - time.monotonic(), threading.TIMEOUT_MAX), FIRST_COMPLETED)
            return future.done()

        self._latest = Future()
        thread.tasks.put((self._latest, function))
        if not ends_in_time(self._latest):
            stack = stack_of(thread)
            if not self._latest.cancel():
                thread.interrupt()
            raise Overdue().with_traceback(stack)
        if not inspect.isawaitable(result := self._latest.result()):
            return result
        if not ends_in_time(task := schedule(result)):
            task.cancel()
            raise Overdue
        return task.result()

    def _free_thread(self) -> "_Thread":
        """The same thread each time, unless a call that was given up still holds it."""
        if not self._thread or not wait([self._latest], GRACE_SECONDS).done:
            self.stop()
            self._thread = _Thread()
            self._thread.start()
            self.stop = weakref.finalize(self, self._thread.tasks.put, None)
        return self._thread


class _Thread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="jaxrl-worker", daemon=True)
        self.tasks = SimpleQueue[Task | None]()
        self._is_busy, self._busy_lock = False, threading.Lock()

    def run(self) -> None:
        while task := self.tasks.get():
            settle(task[0], partial(self._interruptibly, task[1]))
            del task  # it may refer to the worker, which could then never be collected

    def interrupt(self) -> None:
        """Raises Overdue in the call under way, at its next line. A loop would otherwise slow the whole run."""
        with self._busy_lock:
            if self._is_busy:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self.ident or 0), ctypes.py_object(Overdue))

    def _interruptibly(self, function: Callable[[], Any]) -> Any:
        try:
            self._is_busy = True
            return function()
        finally:
            with self._busy_lock:
                self._is_busy = False
