"""Reads what a user's tools and environments return: text, images, rewards and transitions."""

import math
import re
import reprlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from jaxrl.data.chat.messages import MARK
from jaxrl.data.images.files import ImageFile, inspect_image, locate_image
from jaxrl.errors import InputError, as_input_error
from jaxrl.rollout.environments.base import Observation, Transition

SURROGATE = re.compile("[\ud800-\udfff]")  # no tokenizer or file takes one
IMAGE = "\ud800"  # holds an image's place in a text that has been cleared of surrogates
QUOTED_MARK = "<image >"  # a result's own MARK, which a vision model would take for the place of an image
IMAGE_KEYS = ("image", "url", "path", "data")  # of a content block


class BadResult(Exception):
    """The user's code returned what cannot be used. The message follows "returned", and says what is expected."""


@dataclass(frozen=True)
class ResultReader:
    takes_images: bool
    max_tool_output: int

    def tool_result(self, result: object) -> Observation:
        return self._observation(list(_as_parts(result) or [str(result)]), self.max_tool_output)

    def tool_error(self, message: str) -> Observation:
        return self.tool_result({"error": message})._replace(is_error=True)

    def observation(self, result: object) -> Observation:
        """Reads what `reset` returns, or the first of what `step` does."""
        if result is None:
            return Observation()
        if (parts := _as_parts(result)) is None and not (isinstance(result, list) and not result):
            is_pair = isinstance(result, tuple) and len(result) == 2
            raise BadResult(
                f"{_shown(result)} as an observation. Return text, a PIL image or a list of content blocks"
                + (", without Gymnasium's `info`" if is_pair else "")
            )
        return self._observation(parts or [], math.inf)

    def transition(self, result: object) -> Transition:
        expected = "Return (observation, reward, done)"
        if not isinstance(result, tuple | list):
            raise BadResult(f"{_shown(result)}. {expected}")
        if len(result) != 3:
            advice = {4: ", without `info`", 5: ". From Gymnasium's five, `done` is `terminated or truncated`"}
            raise BadResult(f"{len(result)} values. {expected}{advice.get(len(result), '')}")
        observation, reward, done = result
        if not isinstance(done := _as_scalar(done), int) or done not in (0, 1):
            raise BadResult(f"{_shown(done)} as `done`. {expected}, where `done` is True or False")
        if observation is None and not done:
            raise BadResult("None as an observation, and is not done. Return the text that the model reads next")
        return Transition(self.observation(observation), self.reward(reward), bool(done))

    def reward(self, result: Any) -> float | None:
        if result is None:
            return None
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(result):
                return float(result)
        raise BadResult(f"{_shown(result)} as a reward. Return a finite number, or None where there is none")

    def _observation(self, parts: list[Any], limit: float) -> Observation:
        images = [part for part in parts if not isinstance(part, str)]
        if images and not self.takes_images:
            raise BadResult("an image, and the model reads none. Return text, or train a vision model")
        text = "".join(SURROGATE.sub("\ufffd", part) if isinstance(part, str) else IMAGE for part in parts)
        if len(text) - len(images) > limit:
            text = _without_middle(text, int(limit))
        if self.takes_images:
            text = text.replace(MARK, QUOTED_MARK).replace(IMAGE, MARK)
        return Observation(text, tuple(map(_image_file, images)))


def _as_parts(result: object) -> list[Any] | None:
    """The texts and images of a result, or None if it is neither, nor a list of content blocks."""
    if isinstance(result, str | Image.Image):
        return [result if isinstance(result, Image.Image) else str(result)]
    if not isinstance(result, list | tuple) or not any(map(_is_block, result)):
        return None
    return [_part(item) for item in result] if all(isinstance(x, str) or _is_block(x) for x in result) else None


def _is_block(item: object) -> bool:
    if not isinstance(item, dict):
        return isinstance(item, Image.Image)
    if item.get("type") == "text":
        return isinstance(item.get("text"), str)
    return item.get("type") == "image" and any(key in item for key in IMAGE_KEYS)


def _part(item: object) -> object:
    return item["text"] if isinstance(item, dict) and item["type"] == "text" else item


def _image_file(cell: object) -> ImageFile:
    """The image as it is now, since the next call may draw on it or overwrite its file."""
    try:
        with as_input_error("it cannot be read", OSError, ValueError):
            _, source = locate_image(cell, [Path.cwd()])
            content = source if isinstance(source, bytes) else source.read_bytes()
        return inspect_image("of a tool or an environment", content)
    except InputError as error:
        raise BadResult(f"an image that cannot be used: {error}") from None


def _without_middle(text: str, limit: int) -> str:
    """Keeps `limit` characters from the two ends, and every image."""
    head, tail = text[: (limit + 1) // 2], text[len(text) - limit // 2 :]
    images = text.count(IMAGE, len(head), len(text) - len(tail))
    return f"{head}\n[{len(text) - limit - images} characters left out]\n{IMAGE * images}{tail}"


def _as_scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) or getattr(value, "ndim", None) == 0 else value


def _shown(value: object) -> str:
    return "None" if value is None else f"the {type(value).__name__} {reprlib.repr(value)}"
