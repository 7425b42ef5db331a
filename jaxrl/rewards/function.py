"""A user's Python function as a reward, called by keyword as TRL calls it."""

import asyncio
import copy
import hashlib
import inspect
import os
import threading
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from jaxrl.config.user_code import describe, import_code, place_of
from jaxrl.data.chat.image_marks import IMAGE_COLUMNS
from jaxrl.data.images.files import ImageFile
from jaxrl.engine.pools import image_pool
from jaxrl.errors import InputError
from jaxrl.rewards.base import Completion, Feedback, RewardError, rows_of
from jaxrl.rewards.deadline import Overdue, call_within

SUPPLIED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


class RewardFunction:
    def __init__(
        self, key: str, reference: str, columns: Iterable[str], timeout: float, has_images: bool = False
    ) -> None:
        """`reference` is `file.py:name` or `module:name`. `columns` are those that any row of the data has."""
        source, _, self.name = reference.rpartition(":")
        module = import_code(key, source)
        function = getattr(module, self.name, None)
        if not callable(function):
            raise InputError(f"{key}: {source} has no function {self.name}.")
        self._function: Callable[..., Any] = function
        self._timeout, self._has_images = timeout, has_images
        self.key, self.fingerprint = key, hashlib.sha256(Path(module.__file__ or os.devnull).read_bytes()).hexdigest()

        offered = [*SUPPLIED, *sorted(set(columns) - set(SUPPLIED))]
        parameters = inspect.signature(function).parameters.values()
        named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        for parameter in named:
            if parameter.default is parameter.empty and parameter.name not in offered:
                raise InputError(
                    f"{key}: {self.name} needs `{parameter.name}`, which is not a column of the data. "
                    f"It can take: {', '.join(offered)}."
                )
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self._keywords = offered if takes_all else [each.name for each in named if each.name in offered]

    def __call__(self, answers: Sequence[Completion], feedback: Feedback) -> Any:
        try:
            return self._call(answers, feedback, self._timeout)
        except Overdue as error:
            failure = RewardError(
                f"The reward {self.name} did not return within its timeout of {self._timeout:g} s{place_of(error)}, "
                f"for {self._culprit(answers, feedback, Overdue)}."
            )
            failure.leaves_threads = True
            raise failure from None
        except (Exception, SystemExit) as error:
            rows = self._culprit(answers, feedback, type(error))
            raise RewardError(f"The reward {self.name} raised {describe(error)}, for {rows}.") from error

    def _call(self, answers: Sequence[Completion], feedback: Feedback, timeout: float) -> Any:
        supplied = _supplied(answers, feedback)
        arguments = {
            keyword: supplied[keyword] if keyword in supplied else _column(answers, keyword, self._has_images)
            for keyword in self._keywords
        }

        def call() -> Any:
            scores = self._function(**arguments)
            return _wait_for(scores) if inspect.isawaitable(scores) else scores

        return call_within(timeout, call)

    def _culprit(self, answers: Sequence[Completion], feedback: Feedback, failure: type[BaseException]) -> str:
        """The first row that fails alone in the same way. The search gives up after one more timeout."""
        give_up = time.monotonic() + self._timeout
        for _, group in groupby(answers, lambda answer: answer.example.row):
            own = list(group)
            try:
                self._call(own, Feedback(feedback.clock), self._timeout)
            except (Exception, SystemExit, Overdue) as error:
                if isinstance(error, failure):
                    return rows_of(own)
            if time.monotonic() > give_up:
                break
        return rows_of(answers)


def _column(answers: Sequence[Completion], name: str, has_images: bool) -> list[Any]:
    if name in IMAGE_COLUMNS and has_images:
        return _images(answers, is_one=name == "image")
    # Copies, so that a function which edits its arguments cannot edit the data.
    return [copy.deepcopy(answer.example.row.content.get(name)) for answer in answers]


def _images(answers: Sequence[Completion], is_one: bool) -> list[Any]:
    """As Pillow's images, which is how TRL hands them over."""
    files = dict.fromkeys(image for answer in answers for image in answer.example.dialogue.images)
    opened = dict(zip(files, image_pool().map(ImageFile.open, files), strict=True))
    lists = [[opened[image] for image in answer.example.dialogue.images] for answer in answers]
    return [next(iter(images), None) for images in lists] if is_one else lists


def _supplied(answers: Sequence[Completion], feedback: Feedback) -> dict[str, Any]:
    def log_metric(name: str, value: float) -> None:
        feedback.metrics.setdefault(name, []).append(float(value))

    def log_extra(column: str, values: Sequence[Any]) -> None:
        if len(values) != len(answers):
            raise ValueError(f"log_extra got {len(values)} values for {len(answers)} completions")
        feedback.columns[column] = list(values)

    clock = feedback.clock
    return {
        "prompts": [copy.deepcopy(answer.example.prompt) for answer in answers],
        "completions": [
            answer.text if isinstance(answer.example.prompt, str) else [{"role": "assistant", "content": answer.text}]
            for answer in answers
        ],
        "completion_ids": [list(answer.ids) for answer in answers],
        "trainer_state": SimpleNamespace(global_step=max(clock.step - 1, 0), max_steps=clock.steps, epoch=clock.epoch),
        "log_metric": log_metric,
        "log_extra": log_extra,
    }


def _wait_for(scores: Awaitable[Any]) -> Any:
    async def result() -> Any:
        return await scores

    future = asyncio.run_coroutine_threadsafe(result(), _event_loop())
    try:
        return future.result()
    finally:
        future.cancel()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all steps, since clients and semaphores bind to it. In a thread, since a notebook runs its own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
