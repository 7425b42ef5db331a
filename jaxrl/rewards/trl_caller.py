"""Calls a reward function as TRL does: once for the batch, by keyword, with a list for each column."""

import copy
from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

from jaxrl.data.chat.layouts import IMAGE_COLUMNS
from jaxrl.data.chat.messages import MARK, Message, as_parts, assistant
from jaxrl.data.episode_rows import has_prompt
from jaxrl.data.images.files import ImageFile
from jaxrl.engine.pools import image_pool
from jaxrl.errors import InputError
from jaxrl.rewards.base import Completion, Feedback
from jaxrl.rewards.conventions import Signature
from jaxrl.rewards.lazy_image import LazyImage

SUPPLIED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
ENVIRONMENTS = "environments"  # which counts among the columns of a job that has rollout.environment


class TrlCaller:
    is_batched = True

    def __init__(self, key: str, function: Signature, columns: Collection[str], has_images: bool) -> None:
        self._named, self._has_images = function.parameters, has_images
        offered = [*SUPPLIED, *sorted(set(columns) - set(SUPPLIED))]
        if missing := [name for name in function.required if name not in offered]:
            problem = f"{function.name} needs `{missing[0]}`, which is not a column of the data or in its `args`"
            if missing[0] == ENVIRONMENTS:
                problem = f"{function.name} needs `{ENVIRONMENTS}`, and the job has no rollout.environment"
            raise InputError(f"{key}: {problem}. It can take: {', '.join(offered)}.")
        self._keywords = offered if function.takes_all else [name for name in self._named if name in offered]
        self.columns = None if function.takes_all else frozenset(self._named) - set(SUPPLIED)

    def calls(self, completions: Sequence[Completion], feedback: Feedback) -> list[tuple[list[Any], dict[str, Any]]]:
        supplied = _supplied(completions, feedback)
        return [([], {name: supplied.get(name) or self._column(completions, name) for name in self._keywords})]

    def read(self, completions: Sequence[Completion], returned: list[Any]) -> tuple[Any, dict[str, list[Any]]]:
        return returned[0], {}

    def _column(self, completions: Sequence[Completion], name: str) -> list[Any]:
        """Each completion's cell in a column. Images are Pillow's, which is how TRL hands them over."""
        examples = [completion.example for completion in completions]
        if name == ENVIRONMENTS and completions[0].environment is not None:
            return [completion.environment for completion in completions]
        if not (name in IMAGE_COLUMNS and self._has_images):
            # Copies, so that a function which edits its arguments cannot edit the data.
            return [copy.deepcopy(example.columns.get(name)) for example in examples]
        files = dict.fromkeys(image for example in examples for image in example.dialogue.images)
        # A function that gets them through **kwargs seldom looks at them.
        images = image_pool.map(ImageFile.open, files) if name in self._named else map(LazyImage, files)
        opened = dict(zip(files, images, strict=True))
        lists = [[opened[image] for image in example.dialogue.images] for example in examples]
        return [next(iter(of_row), None) for of_row in lists] if name == "image" else lists


def _supplied(completions: Sequence[Completion], feedback: Feedback) -> dict[str, Any]:
    def log_metric(name: str, value: float) -> None:
        feedback.metrics.setdefault(name, []).append(float(value))

    def log_extra(column: str, values: Sequence[Any]) -> None:
        if len(values) != len(completions):
            raise ValueError(f"log_extra got {len(values)} values for {len(completions)} completions")
        feedback.columns[column] = list(values)

    clock, prompts = feedback.clock, [copy.deepcopy(_prompt(completion)) for completion in completions]
    pairs = zip(prompts, completions, strict=True)
    return {
        "prompts": prompts,
        "completions": [x.text if isinstance(prompt, str) else _messages(x) for prompt, x in pairs],
        "completion_ids": [list(completion.ids) for completion in completions],
        "trainer_state": SimpleNamespace(global_step=max(clock.step - 1, 0), max_steps=clock.steps, epoch=clock.epoch),
        "log_metric": log_metric,
        "log_extra": log_extra,
    }


def _prompt(completion: Completion) -> str | list[Message]:
    """As in TRL, a prompt that comes from an environment alone is a conversation."""
    example = completion.example
    is_environments = completion.environment is not None and not has_prompt(example.row)
    return example.dialogue.prompt if is_environments else example.prompt


def _messages(completion: Completion) -> list[Message]:
    """A copy of all that follows the prompt. A message with images has content blocks, as in TRL."""
    messages, images = copy.deepcopy(list(completion.messages)), iter(completion.images)
    for message in messages:
        if completion.images and message["role"] != "assistant" and MARK in message["content"]:
            blocks = as_parts([message], len(completion.images))[0]["content"]
            message["content"] = [x | {"image": LazyImage(next(images))} if x["type"] == "image" else x for x in blocks]
    return messages or [assistant(completion.text)]
