"""A user's Python function as a reward, called by keyword as TRL calls it."""

import asyncio
import copy
import hashlib
import inspect
import os
import threading
import time
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from jaxrl.config.user_code import describe, import_function, place_of
from jaxrl.data.chat.layouts import IMAGE_COLUMNS
from jaxrl.data.chat.messages import assistant
from jaxrl.data.images.files import ImageFile
from jaxrl.engine.pools import image_pool
from jaxrl.errors import InputError
from jaxrl.rewards.base import Completion, Feedback, RewardError, rows_of
from jaxrl.rewards.deadline import Overdue, call_within

SUPPLIED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_LOOP_LOCK = threading.Lock()


class RewardFunction:
    def __init__(self, key: str, target: str, columns: Iterable[str], timeout: float, has_images: bool = False) -> None:
        """`target` is `file.py:name` or `module:name`. `columns` are those that any row of the data has."""
        self._function, self.name, module = import_function(key, target)
        self._timeout, self._has_images = timeout, has_images
        self.is_async = inspect.iscoroutinefunction(self._function)
        self.fingerprint = hashlib.sha256(Path(module.__file__ or os.devnull).read_bytes()).hexdigest()

        offered = [*SUPPLIED, *sorted(set(columns) - set(SUPPLIED))]
        parameters = inspect.signature(self._function).parameters
        named = {name: parameter for name, parameter in parameters.items() if parameter.kind not in VARIADIC}
        for name, parameter in named.items():
            if parameter.default is parameter.empty and name not in offered:
                problem = f"{self.name} needs `{name}`, which is not a column of the data"
                raise InputError(f"{key}: {problem}. It can take: {', '.join(offered)}.")
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self._keywords = offered if takes_all else [name for name in named if name in offered]
        self.columns = None if takes_all else frozenset(named) - set(SUPPLIED)

    def __call__(self, completions: Sequence[Completion], feedback: Feedback) -> Any:
        try:
            return self._call(completions, feedback)
        except Overdue as error:
            problem = f"did not return within its timeout of {self._timeout:g} s{place_of(error)}"
            rows = self._culprit(completions, feedback, Overdue)
            failure = RewardError(f"The reward {self.name} {problem}, for {rows}.")
            failure.leaves_threads = True
            raise failure from None
        except (Exception, SystemExit) as error:
            rows = self._culprit(completions, feedback, type(error))
            raise RewardError(f"The reward {self.name} raised {describe(error)}, for {rows}.") from error

    def _call(self, completions: Sequence[Completion], feedback: Feedback) -> Any:
        supplied = _supplied(completions, feedback)
        arguments = {name: supplied.get(name) or self._column(completions, name) for name in self._keywords}
        return call_within(self._timeout, lambda: _awaited(self._function(**arguments)))

    def _culprit(self, completions: Sequence[Completion], feedback: Feedback, failure: type[BaseException]) -> str:
        """Names the first row that fails alone in the same way. After one more timeout, it names all the rows."""
        if all(completion.example.row is completions[0].example.row for completion in completions):
            return rows_of(completions)
        give_up = time.monotonic() + self._timeout
        for _, group in groupby(completions, lambda completion: completion.example.row):
            of_row = list(group)
            try:
                self._call(of_row, Feedback(feedback.clock))
            except (Exception, SystemExit, Overdue) as error:
                if isinstance(error, failure):
                    return rows_of(of_row)
            if time.monotonic() > give_up:
                break
        return rows_of(completions)

    def _column(self, completions: Sequence[Completion], name: str) -> list[Any]:
        """Each completion's cell in a column. Images are Pillow's, which is how TRL hands them over."""
        examples = [completion.example for completion in completions]
        if not (name in IMAGE_COLUMNS and self._has_images):
            # Copies, so that a function which edits its arguments cannot edit the data.
            return [copy.deepcopy(example.row.content.get(name)) for example in examples]
        files = dict.fromkeys(image for example in examples for image in example.dialogue.images)
        opened = dict(zip(files, image_pool.map(ImageFile.open, files), strict=True))
        lists = [[opened[image] for image in example.dialogue.images] for example in examples]
        return [next(iter(images), None) for images in lists] if name == "image" else lists


def _supplied(completions: Sequence[Completion], feedback: Feedback) -> dict[str, Any]:
    def log_metric(name: str, value: float) -> None:
        feedback.metrics.setdefault(name, []).append(float(value))

    def log_extra(column: str, values: Sequence[Any]) -> None:
        if len(values) != len(completions):
            raise ValueError(f"log_extra got {len(values)} values for {len(completions)} completions")
        feedback.columns[column] = list(values)

    clock, prompts = feedback.clock, [copy.deepcopy(completion.example.prompt) for completion in completions]
    pairs = zip(prompts, (completion.text for completion in completions), strict=True)
    return {
        "prompts": prompts,
        "completions": [text if isinstance(prompt, str) else [assistant(text)] for prompt, text in pairs],
        "completion_ids": [list(completion.ids) for completion in completions],
        "trainer_state": SimpleNamespace(global_step=max(clock.step - 1, 0), max_steps=clock.steps, epoch=clock.epoch),
        "log_metric": log_metric,
        "log_extra": log_extra,
    }


def _awaited(scores: Any) -> Any:
    if not inspect.isawaitable(scores):
        return scores
    with _LOOP_LOCK:  # `cache` alone would make a loop for each of the threads that ask first
        loop = _event_loop()
    future = asyncio.run_coroutine_threadsafe(asyncio.wait_for(scores, None), loop)
    try:
        return future.result()
    finally:
        future.cancel()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """The event loop of all async rewards in all steps, since their clients and semaphores bind to it.

    It has a thread to itself, since a notebook already runs a loop in the main one.
    """
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
