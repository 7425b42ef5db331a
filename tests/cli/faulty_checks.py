"""Stands in for the checks of `jaxrl doctor`, in its child process."""

import os
import resource
import signal
import time
from pathlib import Path

from jaxrl.cli.doctor.self_test import Event
from jaxrl.errors import log


def self_test(request, tasks, send):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    send(Event("joined" if request.cluster.coordinator else "found", ["one device"]))
    for name, _ in tasks:
        send(Event("begins", [name]))
        print(f"a library says {os.environ['HF_TOKEN']}", end="")
        if name == "raises":
            raise RuntimeError(f"no room in {Path.cwd()} on 192.0.2.7:29500 for {os.environ['HF_TOKEN']}")
        if name == "crashes":
            os.kill(os.getpid(), signal.SIGSEGV)
        if name == "hangs":
            time.sleep(600)
        log.info("")
        log.warning(f"a slower way is taken, as {Path.cwd()} is missing")
        send(Event("ok", ["its figures"]))
