"""Calls a function in a process of its own, and tells from its output why it crashed or where it hung."""

import faulthandler
import pickle
import re
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from jaxrl.engine.machine import exit_now, python_path
from jaxrl.errors import BAD_INPUT, InputError, log

CALL = "import pickle, sys; pickle.loads(bytes.fromhex(sys.argv[1]))()"
SHOW_STACK = signal.SIGUSR2
ERROR = re.compile(
    r"\S*(error|exception)\b|(?!warning)\S.*(fatal|terminate called|check failed|\berror\b)", re.IGNORECASE
)
# A traceback has a comma after the line's number, and faulthandler, which lists the innermost frame first, has none.
OUR_FRAME = re.compile(r'File ".*/((?:jaxrl|npu_backend)/[\w/]+)\.py", line (\d+)(,?) in (\w+)')
MOST_LINES = 6


def start_child(
    function: Callable[[], None], variables: Mapping[str, str], folder: Path | None = None
) -> "subprocess.Popen[str]":
    """Its standard error joins its output."""
    return subprocess.Popen(
        [sys.executable, "-P", "-u", "-c", CALL, pickle.dumps(partial(_main, function)).hex()],
        cwd=folder,
        env={**variables, **python_path()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    )


def kill(child: "subprocess.Popen[str]") -> None:
    """Ends it and all that it started, which would keep the devices."""
    with suppress(psutil.Error):
        if child.poll() is None:
            family = [parent := psutil.Process(child.pid), *parent.children(recursive=True)]
            for process in family:
                with suppress(psutil.Error):
                    process.kill()
            psutil.wait_procs(family[1:], timeout=5)
    with suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver cannot be ended
        child.wait(30)


def errors_in(output: Sequence[str]) -> list[str]:
    """The lines that state an error, or else the last few."""
    plain = [line for line in output if line[:1].strip() and not line.startswith(("Traceback", "Stack ("))]
    found = list(dict.fromkeys(line.removeprefix("error: ") for line in plain if ERROR.match(line)))
    return (found or plain)[-MOST_LINES:]


def place_in(output: Sequence[str]) -> str | None:
    """Our innermost frame in the first traceback or stack that names one."""
    place = None
    for line in output:
        if frame := OUR_FRAME.search(line):
            place = f"{frame[1].replace('/', '.')}.{frame[4]}, line {frame[2]}"
        if place and (not frame[3] if frame else line[:1].strip()):
            break
    return place


def _main(function: Callable[[], None]) -> None:
    faulthandler.enable(all_threads=False)
    faulthandler.register(SHOW_STACK, all_threads=False)
    try:
        function()
    except InputError as error:
        log.error(" ".join(str(error).split()))
        exit_now(BAD_INPUT)
    except Exception:  # Python's own exit would wait for threads that may be stuck in the device
        traceback.print_exc()
        exit_now(1)
