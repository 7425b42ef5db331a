"""Rank 0 alone runs the loop, and the other ranks follow its engine calls.

So a reward is asked once, about the whole batch, one process writes the logs, and no two ranks can take different
branches.
"""

import logging
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol

from jaxrl.config import Config
from jaxrl.distributed import stopping
from jaxrl.distributed.watchdog import Store, Watchdog
from jaxrl.engine.machine import exit_now
from jaxrl.engine.protocol import Engine
from jaxrl.engine.setup import Setup, Task
from jaxrl.errors import BAD_INPUT, InputError

log = logging.getLogger(__name__)

LOCAL = ("backend", "budget", "describe")
UNTIMED = ("load", "restore")  # they take as long as the disk does

BuildEngine = Callable[[Setup], Engine]


class Program(NamedTuple):
    """What the ranks run. Its functions must be picklable, since a launcher may hand them to new processes."""

    config: Config
    lead: Callable[[Config, BuildEngine], Any]  # the task, on rank 0
    fetch_models: Callable[[Config, Task], Setup]  # on the other ranks, since another host has a cache of its own


class Peers(Protocol):
    """How the ranks talk on the host. They wait for each other without a limit: the watchdog sets that."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def from_leader(self, value: Any = None) -> Any: ...

    def meet(self) -> None: ...


def run_as_rank(program: Program, peers: Peers, store: Store, build_engine: BuildEngine) -> Any:
    """Runs this rank's part of `program`. Returns the task's result on rank 0, and None on the others."""
    rank = _Rank(peers, Watchdog(store, peers.rank, peers.size, program.config.cluster.timeout), build_engine)
    try:
        return rank.follow(program) if peers.rank else program.lead(program.config, rank.lead)
    except BaseException as error:
        if peers.rank or rank.is_in_call:
            _abandon(peers.rank, error)
        raise
    finally:
        if not peers.rank:
            peers.from_leader(None)
        rank.watchdog.finish()


class _Rank:
    def __init__(self, peers: Peers, watchdog: Watchdog, build_engine: BuildEngine) -> None:
        self._peers, self.watchdog, self._build_engine = peers, watchdog, build_engine
        self.is_in_call = False

    def lead(self, setup: Setup) -> Engine:
        """Builds an engine whose calls every rank repeats. The others follow the one that was loaded last."""
        engine: Any = _Followed(self, self._build_engine(setup), setup)
        return engine

    def announce(self, engine: Engine, setup: Setup, name: str, *arguments: Any) -> Any:
        self.is_in_call = True
        self._peers.from_leader((name, (setup.config, setup.task) if name == "load" else arguments))
        result = self._call(engine, name, arguments)
        self.is_in_call = False
        return result

    def follow(self, program: Program) -> None:
        with stopping.handled():
            while call := self._peers.from_leader():
                name, arguments = call
                if name == "load":
                    engine, arguments = self._build_engine(program.fetch_models(*arguments)), ()
                self._call(engine, name, arguments)

    def _call(self, engine: Engine, name: str, arguments: Any) -> Any:
        if name == "load":  # or a slow download would run out the first collective's time to connect
            self._peers.meet()
        with nullcontext() if name in UNTIMED else self.watchdog.timing(name):
            return getattr(engine, name)(*arguments)


class _Followed:
    def __init__(self, leader: _Rank, engine: Engine, setup: Setup) -> None:
        self._leader, self._engine, self._setup = leader, engine, setup

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._engine, name)
        return attribute if name in LOCAL else partial(self._leader.announce, self._engine, self._setup, name)


def _abandon(rank: int, error: BaseException) -> NoReturn:
    """Ends this rank at once. A clean exit would wait for ranks that are inside a collective, and they for this one."""
    if isinstance(error, InputError):
        log.error(f"rank {rank}: {error}")
        exit_now(BAD_INPUT)
    if not isinstance(error, KeyboardInterrupt):
        traceback.print_exception(error)
        log.error(f"rank {rank} stops. A lost connection above means that another rank has died: see its output.")
    exit_now(1)
