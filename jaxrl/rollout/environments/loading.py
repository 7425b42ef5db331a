"""Loads the tools and environments that a job names, and hands them out to its episodes."""

import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import Any, cast

from jaxrl.config.rollout import RolloutConfig
from jaxrl.config.user_code.loaded import load_function
from jaxrl.data.examples import Example
from jaxrl.errors import InputError, log
from jaxrl.rewards.deadline import STOPS
from jaxrl.rollout.environments.base import Environment, Environments
from jaxrl.rollout.environments.episode import EpisodeEnvironment, Runtime
from jaxrl.rollout.environments.factories import COLUMN, Factory, Instance
from jaxrl.rollout.environments.results import ResultReader
from jaxrl.rollout.environments.threads import MainThread, Pool
from jaxrl.rollout.environments.tools import Tool, by_name

CLOSING_SECONDS = 5.0  # for which a run that is stopping waits for its environments to close


def load_environments(settings: RolloutConfig, takes_images: bool) -> Environments | None:
    """Imports and checks `rollout.tools` and `rollout.environment`. It gives None if there are neither."""
    return LoadedEnvironments(settings, takes_images) if settings.has_episodes else None


class LoadedEnvironments:
    def __init__(self, settings: RolloutConfig, takes_images: bool) -> None:
        is_serial = settings.tool_concurrency == 1 and threading.current_thread() is threading.main_thread()
        pool = MainThread() if is_serial else Pool(settings.tool_concurrency)
        self._runtime = Runtime(settings, pool, ResultReader(takes_images, settings.max_tool_output))
        self._loaded = [load_function(f"rollout.tools.{index}", tool) for index, tool in enumerate(settings.tools)]
        shared = [Tool(loaded.key, loaded.function) for loaded in self._loaded]

        # Both go by the value of a row's column, which is None unless there are several environments.
        self._factories: dict[str | None, Factory] = {}
        self._tools: dict[str | None, dict[str, Tool]] = {None: by_name(shared)}
        given: Any = settings.environment or {}
        for name, setting in (given if isinstance(given, dict) else {None: given}).items():
            loaded = load_function("rollout.environment" + ("" if name is None else f".{name}"), setting)
            self._loaded.append(loaded)
            factory = self._factories[name] = Factory(loaded, settings.environment_api == "gym", name is not None)
            if not factory.is_gym:  # as in TRL, the first instance shows the tools, and then plays
                self._runtime.make(factory, first := Instance(pool.worker()), Future())
                factory.read_methods(first.value)
                factory.idle.append(first)
            self._tools[name] = by_name([*shared, *factory.methods])

    @property
    def gives_rewards(self) -> bool:
        return any(factory.gives_rewards for factory in self._factories.values())

    @property
    def has_tools(self) -> bool:
        return any(self._tools.values())

    def fingerprints(self) -> dict[str, str]:
        return {loaded.key: loaded.fingerprint for loaded in self._loaded}

    def reads_column(self, name: str) -> bool:
        return any(factory.reads_column(name) for factory in self._factories.values())

    def schemas(self, row: dict[str, Any]) -> list[dict[str, Any]] | None:
        return [tool.schema for tool in self._tools[self._pick(row)].values()] or None

    def open(self, example: Example, seed: int) -> Environment:
        name = self._pick(example.row.content)
        return EpisodeEnvironment(self._runtime, self._factories.get(name), self._tools[name], example, seed)

    def release(self, environments: Sequence[Environment]) -> None:
        episodes, earlier = cast(Sequence[EpisodeEnvironment], environments), sys.exception()
        for episode in episodes:
            episode.give_up()
        if isinstance(earlier, STOPS):
            _close_briefly(episodes)
            return
        closing = [episode.finish(self._runtime.settings.environment_timeout) for episode in episodes]
        if faults := [fault for future in closing if (fault := future.exception())]:
            if not earlier:
                raise faults[0]
            log.warning(str(faults[0]))  # it must not hide the error that ended the rollout

    def _pick(self, row: dict[str, Any]) -> str | None:
        if not self._factories or None in self._factories:
            return None
        if isinstance(name := row.get(COLUMN), str) and name in self._factories:
            return name
        found = f"it has no `{COLUMN}`" if name is None else f"its `{COLUMN}` is {name!r}"
        raise InputError(f"{found}, and rollout.environment has {', '.join(map(str, self._factories))}")


def _close_briefly(episodes: Sequence[EpisodeEnvironment]) -> None:
    """Gives the environments one short time limit together, since a run that is stopping has yet to save."""
    due = time.monotonic() + CLOSING_SECONDS
    closing = [episode.finish(max(due - time.monotonic(), 0.001)) for episode in episodes]
    closed, _ = wait(closing, due - time.monotonic())
    if left := len(closing) - sum(not future.exception() for future in closed):
        log.warning(f"`close` failed or took over {CLOSING_SECONDS:g} s for {left} of the {len(closing)} environments.")
