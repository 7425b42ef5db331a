"""A time limit on a call."""

import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from types import TracebackType
from typing import Any

# Not SIGALRM, which answer checkers such as math-verify set and cancel for limits of their own.
INTERRUPT = signal.SIGVTALRM


class Overdue(BaseException):
    """A call ran out of time. It is not an Exception, so that a retry loop in the user's code does not catch it."""


def call_within(seconds: float, function: Callable[[], Any]) -> Any:
    """Calls `function`, and raises Overdue once it has taken `seconds`.

    A call from the main thread stays there, since code that uses signals raises on any other.
    """
    if threading.current_thread() is not threading.main_thread():
        return _call_in_thread(seconds, function)
    finished, is_running, due = threading.Event(), True, time.monotonic() + seconds

    def interrupt(*_: object) -> None:
        if is_running and time.monotonic() >= due:
            raise Overdue

    def watch() -> None:
        patience = seconds
        while not finished.wait(patience):  # again and again, since its clean-up may hang too
            signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT)
            patience = 1

    previous, watcher = signal.signal(INTERRUPT, interrupt), threading.Thread(target=watch, daemon=True)
    watcher.start()
    # The watcher cannot run while a regular expression holds the interpreter. The kernel counts CPU time for that.
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds, 1)
    try:
        return function()
    finally:
        is_running = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        finished.set()
        watcher.join()
        signal.signal(INTERRUPT, previous)


def _call_in_thread(seconds: float, function: Callable[[], Any]) -> Any:
    outcome: Future[Any] = Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    if not wait([outcome], seconds).done:
        raise Overdue().with_traceback(_stack_of(thread))
    return outcome.result()


def _stack_of(thread: threading.Thread) -> TracebackType | None:
    """Where a thread is now, as a traceback, so that a message can name the line that hangs."""
    innermost, stack = sys._current_frames().get(thread.ident or 0), None
    for frame, line in traceback.walk_stack(innermost) if innermost else ():
        stack = TracebackType(stack, frame, frame.f_lasti, line)
    return stack
