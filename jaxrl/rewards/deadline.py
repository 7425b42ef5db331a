"""A time limit on a call, which a request to stop brings forward."""

import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from types import FrameType, TracebackType
from typing import Any

from jaxrl.distributed import stopping

# Not SIGALRM, which answer checkers such as math-verify set and cancel for limits of their own.
INTERRUPT = signal.SIGVTALRM
GRACE_SECONDS = 1.0  # from one interruption to the next
POLL_SECONDS = 0.1  # between two looks for a request to stop
STOPS = (KeyboardInterrupt, stopping.Abandoned)  # all else that a function raises is its failure, Exception or not


class Overdue(BaseException):
    """A call ran out of time. It is not an Exception, so that a retry loop in the user's code does not catch it."""


def call_within(seconds: float, function: Callable[[], Any], is_clean_up: bool = False) -> Any:
    """Calls `function`, and raises Overdue once it has taken `seconds`, even if it catches that with a bare `except`.

    A call from the main thread stays there, since code that uses signals raises on any other. There, a request to stop
    ends it as surely, with Abandoned, unless it `is_clean_up`.
    """
    if threading.current_thread() is not threading.main_thread():
        return _call_in_thread(seconds, function)
    if is_clean_up:
        return _call_in_main_thread(seconds, function, lambda: False)
    stopping.check()
    try:
        result = _call_in_main_thread(seconds, function, stopping.should_abandon)
    except (Exception, Overdue):
        stopping.check()
        raise
    stopping.check()
    return result


def _call_in_main_thread(seconds: float, function: Callable[[], Any], should_abandon: Callable[[], bool]) -> Any:
    finished, is_running, due = threading.Event(), True, time.monotonic() + seconds
    interruptions, caller, tracer = list[Overdue](), sys._getframe(), sys.gettrace()

    def interrupt(_: int, innermost: FrameType | None) -> None:
        if is_running and not interruptions and should_abandon():
            interruptions.append(Overdue())  # stands for the Abandoned that the stop's own signal has raised
            signal.setitimer(signal.ITIMER_VIRTUAL, GRACE_SECONDS, GRACE_SECONDS)
        elif is_running and time.monotonic() >= due:
            # The first interruption lets the function clean up. If it is still running after that, it has no say.
            is_stubborn = interruptions and time.monotonic() >= due + GRACE_SECONDS
            for frame, _ in traceback.walk_stack(innermost) if is_stubborn else ():
                if frame is caller:
                    break
                _raise_at_each_line(frame, lambda: is_running)
            interruptions.append(Overdue())
            raise interruptions[-1]

    def watch() -> None:
        nonlocal due
        while time.monotonic() < due and not finished.wait(min(POLL_SECONDS, due - time.monotonic())):
            if should_abandon():
                due = time.monotonic()
        while not finished.is_set():  # again and again, since its clean-up may hang too
            signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT)
            finished.wait(GRACE_SECONDS)

    previous, watcher = signal.signal(INTERRUPT, interrupt), threading.Thread(target=watch, daemon=True)
    try:
        watcher.start()
        # The watcher cannot run while a regular expression holds the interpreter. The kernel counts CPU time for that.
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds, GRACE_SECONDS)
        result = function()
    except Overdue as error:  # the first has the line that hung. From Python 3.12, one from a trace function has none
        raise next(iter(interruptions), error) from None
    finally:
        is_running = False
        if interruptions:
            sys.settrace(tracer)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        finished.set()
        if watcher.is_alive():  # a stop may have cut its start short
            watcher.join()
        signal.signal(INTERRUPT, previous)
    if interruptions:  # it caught the interruption, and returned what it makes of a failure
        raise interruptions[0]
    return result


def _raise_at_each_line(frame: FrameType, is_running: Callable[[], bool]) -> None:
    """Raises Overdue at every line that a frame goes on to, those of its `except` clauses too, until it has unwound."""

    def trace(_: FrameType, event: str, __: object) -> None:
        if event == "line" and is_running():
            raise Overdue

    if is_running() and frame.f_trace is None:
        frame.f_trace = partial(trace)
        # Python drops a trace function that raises, and an outer `except` may catch that in turn.
        weakref.finalize(frame.f_trace, _raise_at_each_line, frame, is_running)
        sys.settrace(lambda *_: None)


def settle(future: Future[Any], function: Callable[[], Any]) -> None:
    """Gives `future` what `function` returns or raises, unless it has been cancelled."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)


def _call_in_thread(seconds: float, function: Callable[[], Any]) -> Any:
    outcome: Future[Any] = Future()
    thread = threading.Thread(target=settle, args=(outcome, function), daemon=True)
    thread.start()
    if not wait([outcome], seconds).done:
        raise Overdue().with_traceback(stack_of(thread))
    return outcome.result()


def stack_of(thread: threading.Thread) -> TracebackType | None:
    """Where a thread is now, as a traceback, so that a message can name the line that hangs."""
    innermost, stack = sys._current_frames().get(thread.ident or 0), None
    for frame, line in traceback.walk_stack(innermost) if innermost else ():
        stack = TracebackType(stack, frame, frame.f_lasti, line)
    return stack
