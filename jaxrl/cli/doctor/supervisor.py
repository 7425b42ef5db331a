"""Runs an engine's checks in a child process, and starts another after one that crashes or hangs.

The child's own output may hold anything. The report takes only its warnings and errors, and redacts them.
"""

import json
import math
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from subprocess import Popen, TimeoutExpired
from typing import IO, Literal

from jaxrl.cli.doctor.checks import Request
from jaxrl.cli.doctor.child import SHOW_STACK, errors_in, kill, place_in, start_child
from jaxrl.cli.doctor.redaction import redact
from jaxrl.cli.doctor.self_test import Event, Task, self_test
from jaxrl.errors import BAD_INPUT

MARK = "jaxrl doctor event: "
TIMEOUT = 600  # seconds for one check, by default
POLL_SECONDS = 1

Verdict = Literal["passed", "failed", "unusable", "followed"]  # the last for a rank that is not the first


@dataclass
class Supervisor:
    request: Request
    folder: Path
    tasks: list[Task]  # those that have not begun
    show: Callable[[str], None]
    may_follow: bool = False  # whether this may be a launcher's rank other than the first, which reports nothing
    test: Callable[[Request, Sequence[Task], Callable[[Event], None]], None] = self_test
    _verdict: Verdict = "followed"
    _has_found: bool = False
    _is_launched: bool = False
    _title: str = ""  # of the task under way
    _output: list[str] = field(default_factory=list)  # since it began
    _warned: set[str] = field(default_factory=set)

    def run(self) -> Verdict:
        # A launcher's ranks could not agree on where to go on.
        while self._run_child() and self.tasks and not self._is_launched:
            pass
        if self.tasks and self._verdict == "failed" and self._has_found:
            self.show(f"  Not run: {', '.join(dict.fromkeys(name for name, _ in self.tasks))}.")
        return self._verdict

    def _run_child(self) -> bool:
        """Returns whether the child was lost in a task."""
        self._title, self._output, variables = "", [], os.environ | {"HF_HUB_OFFLINE": "1"}
        child = start_child(partial(self.test, self.request, self.tasks, _send), variables, self.folder)
        try:
            status = self._follow(child)
        finally:
            kill(child)
        if status == 0 and not self._title:
            return False
        errors = list(map(redact, errors_in(self._output)))
        if status == BAD_INPUT and not self._has_found:
            self._verdict = "unusable"
            self.show(f"  cannot run: {' '.join(errors)}")
            return False
        how = _how_it_ended(status, max(self.request.cluster.timeout, 0 if self._title else TIMEOUT))
        place, was_in_task = place_in(self._output), bool(self._title)
        self._title = self._title or ("this rank" if self.may_follow and not self._has_found else "the engine")
        self._handle(Event("FAIL", [f"{how}, in {place}" if place else how, *errors]))
        return was_in_task

    def _follow(self, child: "Popen[str]") -> int | None:
        """Handles the child's output until it ends. Returns its exit status, or None if it hangs."""
        lines, limit = SimpleQueue[str | None](), self.request.cluster.timeout
        patience = max(limit, TIMEOUT)  # for an engine to start or to close
        threading.Thread(target=_read, args=(child.stdout, lines), daemon=True).start()
        deadline, has_hung = math.inf if self.may_follow else time.monotonic() + patience, False
        while True:
            if time.monotonic() > deadline:
                if has_hung:
                    return None
                child.send_signal(SHOW_STACK)
                deadline, has_hung = time.monotonic() + POLL_SECONDS, True
            try:
                line = lines.get(timeout=POLL_SECONDS)
            except Empty:
                if child.poll() is not None:  # a process that it started may still hold the pipe
                    return None if has_hung else child.returncode
                continue
            if line is None:
                with suppress(TimeoutExpired):
                    return None if has_hung else child.wait(patience)
                return None
            if MARK in line:
                self._handle(Event(*json.JSONDecoder().raw_decode(line.partition(MARK)[2])[0]))
                deadline, has_hung = time.monotonic() + (limit if self._title else patience), False
            else:
                self._output.append(line)

    def _handle(self, event: Event) -> None:
        if event.kind in ("found", "joined"):
            if not self._has_found:
                self._has_found, self._is_launched, self._verdict = True, event.kind == "joined", "passed"
                self.show("\n".join(f"  {line}" for line in event.lines))
        elif event.kind == "begins":
            (self._title,), self.tasks = event.lines, self.tasks[1:]
        else:
            warnings = dict.fromkeys(redact(line) for line in self._output if line.startswith("warning: "))
            lines = [*event.lines, *(warning for warning in warnings if warning not in self._warned)]
            if event.lines:
                self.show("\n         ".join([f"  {event.kind:4} {self._title}", *lines]))
                self._warned.update(warnings)
            self._verdict = "failed" if event.kind == "FAIL" else self._verdict
            self._title, self._output = "", []


def _how_it_ended(status: int | None, limit: float) -> str:
    if status is None:
        return f"it had not ended after {limit:g} s (cluster.timeout)"
    if status < 0:
        return f"it was ended by signal {-status} ({signal.strsignal(-status)})"
    return f"it ended with status {status}"


def _send(event: Event) -> None:
    os.write(1, f"\n{MARK}{json.dumps(event)}\n".encode())  # in one piece, beside other threads' output


def _read(output: IO[str], lines: SimpleQueue[str | None]) -> None:
    with output:
        for line in output:
            lines.put(line.rstrip())
    lines.put(None)
