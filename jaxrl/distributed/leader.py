"""Rank 0 alone runs the loop, and the other ranks follow its engine calls.

So a reward is asked once, about the whole batch, one process writes the logs, and no two ranks can take different
branches. A call that holds a batch stays on rank 0, whose engine sends each rank a call with its own share.
"""

import math
import time
import traceback
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self

from pydantic import BaseModel

from jaxrl.config import Config
from jaxrl.config.user_code import as_text
from jaxrl.distributed import stopping
from jaxrl.distributed.tasks import start_task
from jaxrl.distributed.watchdog import Peers, Watchdog
from jaxrl.engine.machine import exit_now
from jaxrl.engine.protocol import Engine
from jaxrl.engine.setup import Setup, Task
from jaxrl.errors import BAD_INPUT, InputError, log

LOCAL = ("backend", "budget", "close", "describe", "differentiate", "optimiser_steps")
IN_SHARES = ("decode", "encode_images", "end_burst", "forward", "gradients", "prefill", "update")
UNTIMED = ("load", "restore")  # they take as long as the disk does

BuildEngine = Callable[[Setup], Engine]
FetchModels = Callable[[Config, Task, bool, bool], Setup]


class Program(NamedTuple):
    """What the ranks run."""

    config: Config
    lead: Callable[[Config, BuildEngine], Any]  # the task, on rank 0
    # On the other ranks, since another host has a cache of its own. It must be picklable, for a launcher's processes.
    fetch_models: FetchModels


class SetupArguments(NamedTuple):
    """What another process needs to make a Setup of its own."""

    config: Config
    task: Task
    keeps_tied: bool
    as_first_release: bool
    unused_ids: frozenset[int]

    @classmethod
    def of(cls, setup: Setup) -> Self:
        return cls(
            without_objects(setup.config), setup.task, setup.keeps_tied, setup.as_first_release, setup.unused_ids
        )

    def build(self, fetch_models: FetchModels) -> Setup:
        setup = fetch_models(self.config, self.task, self.keeps_tied, self.as_first_release)
        return replace(setup, unused_ids=self.unused_ids)


def without_objects(settings: Any) -> Any:
    """A config for other ranks, which need neither its rows nor its callables. Those may hold a lock or a client."""
    if isinstance(settings, BaseModel):
        fields = type(settings).model_fields
        return settings.model_copy(update={x: None if fields[x].exclude else without_objects(y) for x, y in settings})
    if isinstance(settings, list):
        return list(map(without_objects, settings))
    if isinstance(settings, dict):
        return {key: without_objects(value) for key, value in settings.items()}
    return as_text(settings) if callable(settings) else settings


def refuse_after_failure(failed: str, name: str) -> None:
    """Refuses an engine call while ranks may be stuck in one that failed. A rollout's clean-up is only skipped."""
    if name != "stop_decoding":
        raise RuntimeError(f"the other ranks may still be in `{failed}`")


def run_as_rank(
    program: Program,
    peers: Peers,
    build_engine: BuildEngine,
    should_abandon: Callable[[], bool] = stopping.should_abandon,
) -> Any:
    """Runs this rank's part of `program`. Returns the task's result on rank 0, and None on the others."""
    watchdog = Watchdog(peers, program.config.cluster.timeout)

    def call(engine: Engine, setup: Setup, name: str, *arguments: Any) -> Any:
        if watchdog.call:
            return refuse_after_failure(watchdog.call[0], name)
        watchdog.call = name, math.inf  # the wait for the other ranks is not timed
        if not peers.rank and name not in IN_SHARES:
            peers.from_leader((name, SetupArguments.of(setup) if name == "load" else arguments))
        if name == "load":  # or a slow download would run out the first collective's time to connect
            peers.meet()
        watchdog.call = name, math.inf if name in UNTIMED else time.monotonic()
        try:
            result = start_task(peers, *arguments) if name == "on_ranks" else getattr(engine, name)(*arguments)
        except stopping.Abandoned:  # by every rank, at the same place
            watchdog.call = None
            raise
        watchdog.call = None
        return result

    def check_together() -> None:
        if peers.from_leader(not peers.rank and should_abandon()):
            raise stopping.Abandoned

    def build_followed(setup: Setup) -> Any:
        engine = build_engine(setup)
        engine.between_micro_batches = check_together
        return _Followed(engine, setup, call)

    try:
        if not peers.rank:
            return program.lead(program.config, build_followed)
        with stopping.handled():
            while announced := peers.from_leader():
                name, arguments = announced
                if name == "on_ranks":  # which needs no engine, and may come before `load`
                    start_task(peers, *arguments)
                    continue
                if name == "load":
                    engine, arguments = build_followed(arguments.build(program.fetch_models)), ()
                with suppress(stopping.Abandoned):
                    getattr(engine, name)(*arguments)
    except BaseException as error:
        if peers.rank or watchdog.call:
            _abandon(peers.rank, error)
        raise
    finally:
        if not peers.rank:
            peers.from_leader(None)
        watchdog.finish()


@dataclass
class _Followed:
    """An engine whose calls every rank takes part in. The ranks follow the one that was loaded last."""

    engine: Engine
    setup: Setup
    call: Callable[..., Any]

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self.engine, name)
        return attribute if name in LOCAL else partial(self.call, self.engine, self.setup, name)

    def on_ranks(self, task: Callable[[int, int], Any]) -> Any:
        return self.call(self.engine, self.setup, "on_ranks", uuid.uuid4().hex, task)


def _abandon(rank: int, error: BaseException) -> NoReturn:
    """Ends this rank at once. A clean exit would wait for ranks that are inside a collective, and they for this one."""
    if isinstance(error, InputError):
        log.error(f"rank {rank}: {error}")
        exit_now(BAD_INPUT)
    if not isinstance(error, KeyboardInterrupt):
        traceback.print_exception(error)
        log.error(f"rank {rank} stops. A lost connection above means that another rank has died: see its output.")
    exit_now(1)
