"""Starts ranks as children of this process, shows their output here, and ends them with it."""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any

from jaxrl.distributed.remote import END, Channel, RemoteEngine
from jaxrl.engine.machine import exit_now, python_path
from jaxrl.engine.protocol import Engine
from jaxrl.engine.setup import Setup
from jaxrl.errors import BAD_INPUT, InputError, log

PARENT = "JAXRL_PARENT"  # the variable with its process id, and the file descriptors of the channel to it
POLL_SECONDS, LAST_WORD_SECONDS, EXIT_SECONDS = 0.2, 2, 30


@dataclass
class Children:
    channel: Channel
    processes: dict[int, subprocess.Popen[bytes]] = field(default_factory=dict)  # by rank
    engines: list[RemoteEngine] = field(default_factory=list)

    def engine(self, unloaded: Engine, setup: Setup) -> Any:
        self.engines.append(RemoteEngine(unloaded, setup, self.channel, self.receive))
        return self.engines[-1]

    def receive(self) -> Any:
        """Rank 0's next message. It raises if a rank ends first."""
        with suppress(EOFError, ConnectionError):
            while not self.channel.calls.poll(POLL_SECONDS):
                if self._ended() and not self.channel.calls.poll(LAST_WORD_SECONDS):  # rank 0 may yet say why
                    raise self._failure()
            message = self.channel.calls.recv()
            if isinstance(getattr(message, "error", None), RuntimeError):  # a lost connection, if a rank has ended
                time.sleep(POLL_SECONDS)
                if self._ended():
                    raise self._failure()
            return message
        self.processes[0].wait()
        raise self._failure()

    @contextmanager
    def watched(self) -> Iterator[None]:
        """For a parent that is a rank too. It ends if a child fails, since it may be waiting for that one to join."""

        def watch() -> None:
            while not finished.wait(POLL_SECONDS):
                if any(self._ended().values()) and not finished.wait(LAST_WORD_SECONDS):
                    log.error(str(failure := self._failure()))
                    exit_now(BAD_INPUT if isinstance(failure, InputError) else 1)

        finished = threading.Event()
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            finished.set()
            self.wait()

    def wait(self) -> None:
        """Gives ranks that were dismissed the time to end by themselves."""
        with suppress(subprocess.TimeoutExpired):
            for process in self.processes.values():
                process.wait(EXIT_SECONDS)

    def _ended(self) -> dict[int, int]:
        return {rank: x.returncode for rank, x in self.processes.items() if x.poll() is not None}

    def _failure(self) -> Exception:
        # Status 1 is that of a rank which has only lost another.
        rank, status = min(self._ended().items(), key=lambda ended: (ended[1] == 0, ended[1] == 1))
        if status == BAD_INPUT:
            return InputError(f"Rank {rank} has stopped, and says why above.")
        return RuntimeError(f"Rank {rank} ended with status {status}. Its own error is above.")


@contextmanager
def started_ranks(
    arguments: Sequence[str], devices: Mapping[int, int], size: int, defaults: Mapping[str, str]
) -> Iterator[Children]:
    """Starts Python with these `arguments` for each rank that `devices` maps to a device, of a job with `size` ranks.

    `defaults` are for variables that the user has not set. The ranks have a session of their own, so that Ctrl-C
    reaches this process alone, which saves before it ends them.
    """
    ours, theirs = (Channel(*ends) for ends in zip(Pipe(), Pipe(), strict=True))
    children, readers, descriptors = Children(ours), [], [end.fileno() for end in theirs]
    shared = {**defaults, **os.environ, **python_path(), "WORLD_SIZE": str(size), "PYTHONUNBUFFERED": "1"}
    shared[PARENT] = " ".join(map(str, (os.getpid(), *descriptors)))
    try:
        with theirs.calls, theirs.writes:
            for rank, device in devices.items():
                process = subprocess.Popen(
                    [sys.executable, "-P", *arguments],
                    env=shared | {"RANK": str(rank), "LOCAL_RANK": str(device)},
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=descriptors,
                    start_new_session=True,
                )
                children.processes[rank] = process
                readers.append(threading.Thread(target=_show, args=(process.stdout,), daemon=True))
                readers[-1].start()
        yield children
    finally:
        try:
            if children.engines and not any(engine.failed_in for engine in children.engines):
                with suppress(ConnectionError):
                    ours.calls.send_bytes(END)  # at which rank 0 dismisses the others
                children.wait()
        finally:
            for process in children.processes.values():
                process.kill()
            for process, reader in zip(children.processes.values(), readers, strict=False):
                process.wait()
                reader.join(LAST_WORD_SECONDS)
            for end in ours:
                end.close()


def _show(output: IO[bytes]) -> None:
    """Through the log, since a notebook may show nothing that is written to a file descriptor."""
    with output:
        for text in output:
            log.info(text.decode(errors="replace").rstrip())


def join_parent() -> Channel:
    """In a child: returns its channel, and ends it with its parent. One that is killed cannot stop its ranks."""
    parent, *descriptors = map(int, os.environ.pop(PARENT).split())

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    channel = Channel(*map(Connection, descriptors))
    if os.environ["RANK"] != "0":  # or the parent would not see the channel close when rank 0 dies
        for end in channel:
            end.close()
    return channel
