"""A signal to stop as a request. Work that has changed no weight is abandoned at once, and other work is finished."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxrl.engine.protocol import Engine

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_requests: list[int] = []
_conditions: list[Callable[[], bool]] = []  # of the `abandonable` block under way
_engine_calls: list[object] = []  # under way
request = _requests.append  # takes a signal's number


class Abandoned(BaseException):
    """Work was given up for a stop. It is not an Exception, so that a retry loop in a reward does not catch it."""


def requested() -> int:
    """Returns the number of the signal that asked for a stop, or 0."""
    return _requests[0] if _requests else 0


def as_exception(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def handled(handler: Callable[[int], None] = request) -> Iterator[None]:
    """Sends SIGNALS to `handler`. One that is ignored, as under nohup or in a shell's background job, stays so."""
    is_main = threading.current_thread() is threading.main_thread()
    heeded = [number for number in SIGNALS if is_main and signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, lambda number, _: handler(number)) for number in heeded}
    try:
        yield
    finally:
        for number, old_handler in previous.items():
            signal.signal(number, old_handler or signal.SIG_DFL)
        _requests.clear()


@contextmanager
def abandonable(is_safe: Callable[[], bool]) -> Iterator[None]:
    """A block that a request to stop ends with Abandoned, for as long as `is_safe` returns true."""
    try:
        _conditions.append(is_safe)
        check()
        yield
        check()  # a reward may have caught it, and returned a wrong score
    finally:
        _conditions.clear()


def should_abandon() -> bool:
    return bool(_requests) and any(is_safe() for is_safe in _conditions)


def check() -> None:
    if should_abandon():
        raise Abandoned


def interrupt() -> None:
    """For a signal's handler: abandons the host's work, such as a slow reward, wherever it is."""
    if not _engine_calls:
        check()


@dataclass
class Shielded:
    """An engine whose calls are abandoned only before or after them, or between two micro-batches.

    Anywhere else, its state could be left half changed, and other ranks inside a collective.
    """

    engine: Engine

    def __post_init__(self) -> None:
        self.engine.between_micro_batches = check

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.engine, name)
        return partial(_call_whole, attribute) if callable(attribute) else attribute


def _call_whole(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    check()
    _engine_calls.append(method)
    try:
        result = method(*arguments, **keywords)
    finally:
        _engine_calls.pop()
    check()
    return result
