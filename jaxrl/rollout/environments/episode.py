"""Runs the user's code for one episode."""

import copy
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from jaxrl.config.rollout import RolloutConfig
from jaxrl.config.user_code import Function
from jaxrl.data.chat.tools import Call
from jaxrl.data.examples import Example
from jaxrl.data.sources.row import Row
from jaxrl.errors import InputError, log, without_secrets
from jaxrl.rewards.deadline import STOPS, Overdue
from jaxrl.rollout.environments.base import EnvironmentFault, Observation, Transition
from jaxrl.rollout.environments.factories import Factory, Instance
from jaxrl.rollout.environments.faults import advice_for, as_fault, bad_result, failure_of
from jaxrl.rollout.environments.results import BadResult, ResultReader
from jaxrl.rollout.environments.threads import MainThread, Pool
from jaxrl.rollout.environments.tools import Tool

T = TypeVar("T")


@dataclass(frozen=True)
class Runtime:
    """What all the episodes of a job share."""

    settings: RolloutConfig
    pool: Pool | MainThread
    reader: ResultReader
    first_failures: dict[tuple[Tool, type], object] = field(default_factory=dict)

    def make(self, factory: Factory, instance: Instance, released: Future[None], row: Row | None = None) -> None:
        """Calls the factory on the instance's worker, and checks what it makes."""
        function, seconds = factory.loaded.function, self.settings.environment_timeout
        with as_fault(f"The environment's constructor {factory.loaded.name}()", function, row, seconds):
            made = instance.worker.call(function, seconds, released)
        try:
            factory.check(type(made), made)
        except InputError as error:
            raise EnvironmentFault(str(error)) from None
        factory.note(made)
        instance.value = made

    def warn_of(self, tool: Tool, error: BaseException, row: Row) -> None:
        """Tells the user of a tool's first failure of each kind, since a model would learn to work around a bug."""
        if self.first_failures.setdefault((tool, type(error)), token := object()) is token:
            failure = failure_of(error, tool.function, f"rollout.tool_timeout of {self.settings.tool_timeout:g} s")
            log.warning(
                f"the tool {tool.name} {failure}, for {row}.{advice_for(error)} The model is shown the error. "
                "Later ones of this kind are only counted, in tool_errors."
            )


class EpisodeEnvironment:
    """An `Environment`. It does one thing at a time, so the next method is called once the last future is done."""

    def __init__(
        self, runtime: Runtime, factory: Factory | None, tools: dict[str, Tool], example: Example, seed: int
    ) -> None:
        self._runtime, self._factory, self._tools = runtime, factory, tools
        self._example, self._row, self._seed = example, example.row, seed
        self._reader, self._instance = runtime.reader, Instance(runtime.pool.worker())
        self._latest: Future[Any] = _done(None)
        self._released: Future[None] = Future()

    @property
    def instance(self) -> object:
        return self._instance.value

    def reset(self) -> Future[Observation]:
        if not self._factory:
            return _done(Observation())
        if self._factory.idle:  # taken here, so that no race decides which episode gets which instance
            self._instance = self._factory.idle.popleft()
        return self._submit(partial(self._reset, self._factory))

    def call(self, calls: Sequence[Call]) -> Future[list[Observation]]:
        return self._submit(lambda: [self._call_tool(call["function"]) for call in calls])

    def step(self, text: str) -> Future[Transition | None]:
        if not self._factory or not self._factory.is_gym:
            return _done(None)
        return self._submit(lambda: self._call_method("step", self._reader.transition, lambda step: step(text)))

    def final_reward(self) -> Future[float | None]:
        if not self._factory or self._factory.is_gym or not self._factory.gives_rewards:
            return _done(None)
        return self._submit(lambda: self._call_method("get_reward", self._reader.reward))

    def give_up(self) -> None:
        """Ends the call under way, and any that is queued."""
        if not self._latest.done() or self._latest.cancelled() or self._latest.exception():
            self._instance.is_reusable = False
        if not self._released.done():
            self._released.set_result(None)

    def finish(self, seconds: float) -> Future[None]:
        """After `give_up`, closes the instance within `seconds`, or keeps it for another episode. It does so once."""
        factory, self._factory = self._factory, None
        if factory and factory.is_gym:
            return self._runtime.pool.submit(partial(self._close, seconds))
        if factory and self._instance.is_reusable and self.instance is not None:
            factory.idle.append(self._instance)
        elif factory:
            self._instance.worker.stop()
        return _done(None)

    def _submit(self, work: Callable[[], T]) -> Future[T]:
        self._latest = Future()  # stays undone if a stop cuts the next line short
        self._latest = self._runtime.pool.submit(work)
        return self._latest

    def _require_unreleased(self) -> None:
        if self._released.done():
            raise EnvironmentFault(f"The episode for {self._row} was given up.")

    def _reset(self, factory: Factory) -> Observation:
        self._require_unreleased()
        if self.instance is None:
            self._runtime.make(factory, self._instance, self._released, self._row)

        def call(reset: Function) -> Any:
            return reset(**factory.reset_arguments(reset, self._example, self._seed))

        return self._call_method("reset", self._reader.observation, call)

    def _call_method(self, name: str, read: Callable[[Any], T], call: Callable[[Function], Any] = operator.call) -> T:
        self._require_unreleased()
        method, seconds = getattr(self.instance, name), self._runtime.settings.environment_timeout
        with as_fault(self._title_of(name), method, self._row, seconds):
            return read(self._instance.worker.call(partial(call, method), seconds, self._released))

    def _close(self, seconds: float) -> None:
        try:
            if self._latest.running():
                wait([self._latest])
            if callable(close := getattr(self.instance, "close", None)):
                with as_fault(self._title_of("close"), close, self._row, seconds):
                    self._instance.worker.call(close, seconds, None)
        finally:
            self._instance.worker.stop()

    def _title_of(self, method: str) -> str:
        return f"The environment's {type(self.instance).__name__}.{method}"

    def _call_tool(self, call: dict[str, Any]) -> Observation:
        self._require_unreleased()
        if not (tool := self._tools.get(call["name"])):
            return self._reader.tool_error(f"Tool {call['name']} not found.")
        if problem := tool.problem_with(arguments := call.get("arguments", {})):
            return self._reader.tool_error(problem)
        try:
            return self._reader.tool_result(self._run_tool(tool, copy.deepcopy(arguments)))
        except STOPS:
            raise
        except BadResult as error:
            raise bad_result(f"The tool {tool.name}", tool.function, self._row, error) from None
        except BaseException as error:
            self._require_unreleased()
            self._runtime.warn_of(tool, error, self._row)
            return self._reader.tool_error(self._error_text(tool, error))

    def _run_tool(self, tool: Tool, arguments: dict[str, Any]) -> Any:
        function: Function = getattr(self.instance, tool.method) if tool.method else tool.function
        # A plain function gets a worker of its own, so that it cannot hang the instance's.
        worker = self._instance.worker if tool.method else self._runtime.pool.worker()
        try:
            return worker.call(partial(function, **arguments), self._runtime.settings.tool_timeout, self._released)
        except Overdue:
            self._instance.is_reusable &= not tool.method
            raise
        finally:
            if not tool.method:
                worker.stop()

    def _error_text(self, tool: Tool, error: BaseException) -> str:
        if isinstance(error, Overdue):
            return f"Tool {tool.name} timed out after {self._runtime.settings.tool_timeout:g} seconds."
        # An HTTP client's error holds its URL, with any key, and transcripts go into the run folder.
        return without_secrets(str(error) if isinstance(error, Exception) else repr(error))


def _done(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future
