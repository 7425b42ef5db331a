"""A user's Python function as a reward: its import, its time limit, and the report of its failures."""

import copy
import inspect
import time
from collections.abc import Collection, Sequence
from itertools import groupby
from typing import Any

from jaxrl.config.fields import require_whole_urls
from jaxrl.config.rewards import FunctionReward
from jaxrl.config.user_code.loaded import load_function
from jaxrl.config.user_code.locations import describe, place_of
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.errors import InputError
from jaxrl.rewards.base import Completion, Feedback, RewardError, rows_of
from jaxrl.rewards.conventions import Signature, convention_of
from jaxrl.rewards.deadline import STOPS, Overdue, call_within
from jaxrl.rewards.event_loop import awaited
from jaxrl.rewards.tool_caller import ToolCaller, log_extras
from jaxrl.rewards.trl_caller import SUPPLIED, TrlCaller

ASYNC_CALLS = 64  # of an async function, at one time


class RewardFunction:
    def __init__(
        self,
        key: str,
        settings: FunctionReward,
        columns: Collection[str],
        tokenizer: Tokenizer,
        has_images: bool = False,
    ) -> None:
        """`columns` are those that any row of the data has."""
        loaded = load_function(f"{key}.function", settings.function)
        self._function, self.name, self.fingerprint = loaded.function, loaded.name, loaded.fingerprint
        require_whole_urls(f"{key}.args", settings.args)
        self._timeout, self._args = settings.timeout, settings.args
        self.is_async = any(map(inspect.iscoroutinefunction, (self._function, type(self._function).__call__)))
        self.log_prefix = ""  # of the names under which the other keys of a dict result are logged

        try:
            inspect.signature(self._function).bind_partial(**self._args)
        except TypeError as error:
            raise InputError(f"{key}.args: {self.name} {error}.") from None
        except ValueError:
            raise InputError(f"{key}: {self.name} has no signature. Wrap it in a function of `completions`.") from None
        signature = Signature.of(self._function, self.name, loaded.module, self._args)
        self.caller: ToolCaller | TrlCaller
        if convention := convention_of(signature, {*SUPPLIED, *columns}):
            self.caller = ToolCaller(f"{key}.function", signature, convention, columns, settings.column, tokenizer)
        elif settings.column:
            raise InputError(f"{key}.column: {self.name} gets the columns that it names, as in TRL. Remove `column`.")
        else:
            self.caller = TrlCaller(f"{key}.function", signature, columns, has_images)

    def __call__(self, completions: Sequence[Completion], feedback: Feedback) -> Any:
        size = len(completions) if self.caller.is_batched else ASYNC_CALLS if self.is_async else 1
        parts = (completions[start : start + size] for start in range(0, len(completions), size))
        returned = [result for part in parts for result in self._reported_call(part, feedback)]
        scores, extras = self.caller.read(completions, returned)
        log_extras(extras, self.log_prefix, feedback)
        return scores

    def _reported_call(self, completions: Sequence[Completion], feedback: Feedback) -> list[Any]:
        try:
            return self._call(completions, feedback)
        except Overdue as error:
            problem = f"did not return within its timeout of {self._timeout:g} s{place_of(error)}"
            rows = self._culprit(completions, feedback, Overdue)
            failure = RewardError(f"The reward {self.name} {problem}, for {rows}.")
            failure.leaves_threads = True
            raise failure from None
        except STOPS:
            raise
        except BaseException as error:
            rows = self._culprit(completions, feedback, type(error))
            raise RewardError(f"The reward {self.name} raised {describe(error)}, for {rows}.") from error

    def _call(self, completions: Sequence[Completion], feedback: Feedback) -> list[Any]:
        """What each of the calls for these completions returns. They run side by side, so one time limit serves all."""
        calls, args = self.caller.calls(completions, feedback), copy.deepcopy(self._args)
        return call_within(self._timeout, lambda: awaited([self._function(*x, **(named | args)) for x, named in calls]))

    def _culprit(self, completions: Sequence[Completion], feedback: Feedback, failure: type[BaseException]) -> str:
        """Names the first row that fails alone in the same way. After one more timeout, it names all the rows."""
        if all(completion.example.row is completions[0].example.row for completion in completions):
            return rows_of(completions)
        give_up = time.monotonic() + self._timeout
        for _, group in groupby(completions, lambda completion: completion.example.row):
            of_row = list(group)
            try:
                self._call(of_row, Feedback(feedback.clock))
            except STOPS:
                raise
            except BaseException as error:
                if isinstance(error, failure):
                    return rows_of(of_row)
            if time.monotonic() > give_up:
                break
        return rows_of(completions)
