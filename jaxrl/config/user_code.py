"""Imports a user's function, limits its time, and says where it failed."""

import importlib.util
import os
import signal
import sys
import sysconfig
import threading
import time
import traceback
import zlib
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl.errors import InputError

# Not SIGALRM, which answer checkers such as math-verify set and cancel for limits of their own.
INTERRUPT = signal.SIGVTALRM


class Overdue(BaseException):
    """A call ran out of time. It is not an Exception, so that a retry loop in the user's code does not catch it."""


def import_function(key: str, reference: str) -> tuple[Callable[..., Any], str, ModuleType]:
    """The function that `file.py:name` or `package.module:name` stands for, its name, and that module."""
    source, _, name = reference.rpartition(":")
    is_file = source.endswith(".py")
    if is_file and not os.path.isfile(source):  # noqa: PTH113  (Path.is_file can raise)
        raise InputError(f"{key}: {source} does not exist.")
    # As for a script or `python -m`, the code's neighbours can be imported.
    folder = str(Path(source).parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)
    try:
        module = _import_file(Path(source)) if is_file else importlib.import_module(source)
    except Exception as error:
        raise InputError(f"{key}: importing {source} raised {describe(error)}") from error
    if not callable(function := getattr(module, name, None)):
        raise InputError(f"{key}: {source} has no function {name}.")
    return function, name, module


def _import_file(path: Path) -> ModuleType:
    # Under a made-up name, since users call their files math.py and utils.py.
    name = f"_jaxrl_user_{zlib.crc32(bytes(path)):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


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

    threading.Thread(target=call, daemon=True).start()
    if not wait([outcome], seconds).done:
        raise Overdue
    return outcome.result()


def describe(error: BaseException) -> str:
    """The error and the line that raised it, in place of a traceback."""
    return f"{type(error).__name__}: {error}{place_of(error)}"


def place_of(error: BaseException) -> str:
    """The innermost line of the error's traceback that is neither jaxrl's nor a library's."""
    others = ("<", str(Path(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib")))
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(others)]
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
