"""ms-swift's grounding rows, whose `objects` fill the placeholders `<ref-object>` and `<bbox>`."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxrl.data.chat.messages import Dialogue, Message
from jaxrl.data.images.base import Processor
from jaxrl.errors import InputError, as_input_error

PLACEHOLDER = re.compile("<ref-object>|<bbox>")
FORMS = {"<ref-object>": "<|object_ref_start|>{}<|object_ref_end|>", "<bbox>": "<|box_start|>{}<|box_end|>"}
# Whether a family's coordinates are the pixels of the image as it is scaled. If not, they are thousandths of it.
IN_PIXELS = {"qwen2_vl": False, "qwen2_5_vl": True}
IN_PIXELS |= dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), False)


def grounded(turns: Sequence[Message], dialogue: Dialogue, processor: Processor | None, family: str) -> list[Message]:
    """The turns, which begin the dialogue, with its objects written as the model's makers trained it to."""
    if not processor or family not in IN_PIXELS:
        raise InputError("it has `objects` for <ref-object> and <bbox>, which only Qwen's vision models can be given")
    problem = "`objects` should have a `ref` for each <ref-object>, and a `bbox` in one of its images for each <bbox>"
    with as_input_error(problem, StopIteration, LookupError, TypeError, ValueError, OverflowError):
        boxes = _boxes(dialogue, processor, IN_PIXELS[family])
        values = {"<ref-object>": iter(dialogue.objects.get("ref") or ()), "<bbox>": boxes}

        def filled(found: re.Match[str]) -> str:
            return FORMS[found[0]].format(next(values[found[0]]))

        return [turn | {"content": PLACEHOLDER.sub(filled, turn["content"])} for turn in turns]


def _boxes(dialogue: Dialogue, processor: Processor, in_pixels: bool) -> Iterator[Any]:
    objects = dialogue.objects
    owners = iter(objects.get("image_id") or ())
    for box in objects.get("bbox") or ():
        image = dialogue.images[next(owners, 0)]
        given = {"real": image.size, "norm1": (1, 1)}[objects.get("bbox_type") or "real"]
        wanted = processor.scaled_size(image) if in_pixels else (1000, 1000)
        sides = [round(value / given[axis % 2] * wanted[axis % 2]) for axis, value in enumerate(box)]
        yield ",".join(f"({x},{y})" for x, y in zip(sides[::2], sides[1::2], strict=True))
