"""Ends a rank, with the reason, when another has died or stalled. Its main thread may be stuck in a collective."""

import threading
import time
from contextlib import suppress
from typing import Any, Protocol

from jaxrl.distributed import stopping
from jaxrl.engine.machine import exit_now
from jaxrl.errors import log

SILENCE = 100.0  # seconds without a heartbeat, after which a rank counts as lost
BEAT = 0.5


class Peers(Protocol):
    """How the ranks talk on the host. `put` and `get` share text. The others wait until the watchdog ends the rank."""

    rank: int
    size: int

    def from_leader(self, value: Any = None) -> Any: ...

    def meet(self) -> None: ...

    def put(self, key: str, value: str) -> None: ...

    def get(self, key: str) -> str | None: ...


class Watchdog:
    """Exchanges heartbeats between rank 0 and each other rank. A heartbeat also carries a request to stop."""

    def __init__(self, peers: Peers, timeout: float) -> None:
        self._peers, self._timeout, self._silence = peers, timeout, min(SILENCE, timeout)
        self._heard = dict.fromkeys([0] if peers.rank else range(1, peers.size), ("", time.monotonic()))
        self.call: tuple[str, float] | None = None  # the engine call under way, and from when it is timed
        self._verdict = ""
        self._finished = threading.Event()
        self._exchanger = threading.Thread(target=self._exchange, daemon=True)
        self._exchanger.start()
        threading.Thread(target=self._judge, daemon=True).start()  # apart, because the store itself may hang

    def finish(self) -> None:
        self._finished.set()
        self._exchanger.join(5)

    def _exchange(self) -> None:
        while not self._finished.wait(BEAT):
            with suppress(RuntimeError):  # a store that is gone is silence too
                self._peers.put(f"beat/{self._peers.rank}", f"{time.time()} {stopping.requested()} {self._verdict}")
                for rank, (last, _) in list(self._heard.items()):
                    if (beat := self._peers.get(f"beat/{rank}")) and beat != last:
                        self._heard[rank] = beat, time.monotonic()
                        _, signal, verdict = beat.split(" ", 2)
                        self._verdict = self._verdict or verdict
                        if int(signal) and not stopping.requested():
                            stopping.request(int(signal))

    def _judge(self) -> None:
        while not self._verdict:
            if self._finished.wait(BEAT):
                return
            self._verdict = self._verdict or self._fault()
        log.error(f"rank {self._peers.rank} stops, because {self._verdict}. The same command resumes the run.")
        time.sleep(4 * BEAT)  # for the others to hear why
        exit_now(1)

    def _fault(self) -> str:
        now, call = time.monotonic(), self.call
        for rank, (_, when) in list(self._heard.items()):
            if now - when > self._silence:
                return f"rank {rank} has been silent for {self._silence:g} s: it has died or is frozen"
        if call and now - call[1] > self._timeout + 4 * BEAT:
            return (
                f"`{call[0]}` has taken over cluster.timeout ({self._timeout:g} s). A device or a link has stalled, "
                "or the limit is too low: compiling counts too"
            )
        return ""
