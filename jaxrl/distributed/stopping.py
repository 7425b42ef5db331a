"""SIGTERM and Ctrl-C as a request, which the loop answers between two steps."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGTERM, signal.SIGINT)

_requests: list[int] = []
request = _requests.append  # takes a signal's number


def requested() -> int:
    """Returns the number of the signal that asked for a stop, or 0."""
    return _requests[0] if _requests else 0


def as_exception(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def handled(handler: Callable[[int], None] = request) -> Iterator[None]:
    """Sends SIGTERM and Ctrl-C to `handler`. A signal that is ignored, as in a shell's background job, stays so."""
    is_main = threading.current_thread() is threading.main_thread()
    heeded = [number for number in SIGNALS if is_main and signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, lambda number, _: handler(number)) for number in heeded}
    try:
        yield
    finally:
        for number, old_handler in previous.items():
            signal.signal(number, old_handler or signal.SIG_DFL)
        _requests.clear()
