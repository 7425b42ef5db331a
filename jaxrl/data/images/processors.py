"""How each family resizes an image and cuts it into tiles, and which tokens stand for it.

The pixels are those of transformers' Pillow processors. Those import torch where it is installed, and give the number
of an image's tokens only after all the work.
"""

import math
from collections.abc import Callable
from typing import Any

from PIL import Image

from jaxrl.data.images.base import FIRST_LIMIT, Cut, Processor, Size
from jaxrl.data.images.files import ImageFile
from jaxrl.engine.sequences import SizedImage
from jaxrl.formats.names import HfConfig
from jaxrl.models.model import Model
from jaxrl.models.vision import Vision


class QwenProcessor(Processor):
    """Keeps the shape, in whole tokens, with the area between two limits."""

    defaults = Processor.defaults | {
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
    }
    mark = framed_mark = "<|vision_start|><|image_pad|><|vision_end|>"

    def __init__(self, vision: Vision, settings: HfConfig) -> None:
        super().__init__(vision, settings)
        given = self.settings.get("size", {}) | self.settings
        fewest = given.get("min_pixels") or given.get("shortest_edge") or 56 * 56
        self._limits = fewest, given.get("max_pixels") or given.get("longest_edge") or 28 * 28 * 1280
        # Qwen allows 16,384 tokens an image. LLaMA-Factory's adapters were trained at 768 x 768.
        self.usual_limit = 768 * 768 if self._limits[1] >= 16_384 * 28 * 28 else None

    def within(self, pixels: int) -> HfConfig:
        fewest, most = (min(limit, pixels) for limit in self._limits)
        return {"min_pixels": fewest, "max_pixels": most, "size": {"shortest_edge": fewest, "longest_edge": most}}

    def largest(self) -> SizedImage:
        # Each side is rounded after the first limit, and may grow by half a token.
        pixels = int(min(self._limits[1], 1.1 * self.settings.get(FIRST_LIMIT, math.inf)))
        tokens = pixels // (self.vision.patch * self.vision.merge) ** 2
        return SizedImage("", "", ((math.isqrt(tokens), math.ceil(tokens / math.isqrt(tokens))),))

    def cut(self, size: Size) -> Cut:
        unit, (fewest, most), area = self.vision.patch * self.vision.merge, self._limits, math.prod(size)
        sides = [round(side / unit) for side in size]
        if math.prod(sides) * unit**2 > most:
            sides = [max(math.floor(side / math.sqrt(area / most) / unit), 1) for side in size]
        elif math.prod(sides) * unit**2 < fewest:
            sides = [math.ceil(side * math.sqrt(fewest / area) / unit) for side in size]
        if min(sides) == 1:  # a thin strip cannot get thinner, so it gets shorter. transformers refuses it
            sides = [min(side, max(most // unit**2, 1)) for side in sides]
        return Cut(((sides[0] * unit, sides[1] * unit),))


class IdeficsProcessor(Processor):
    """Scales the longer side to a set length, cuts square tiles, and adds the whole image as one more."""

    defaults = Processor.defaults | {"resample": Image.Resampling.LANCZOS, "size": {"longest_edge": 4 * 364}}
    LONGEST_SIDE = 4096

    def within(self, pixels: int) -> HfConfig:
        side = math.isqrt(max(pixels // self.vision.tile**2 - 1, 1)) * self.vision.tile
        if side >= self.settings["size"]["longest_edge"]:
            return {}
        return {"size": {"longest_edge": side}} | ({"do_image_splitting": False} if side == self.vision.tile else {})

    def cut(self, size: Size) -> Cut:
        tile, sizes = self.vision.tile, []
        if self.settings.get("do_resize", True):
            size = _with_longer_side(size, self.settings["size"]["longest_edge"], lambda side: side + side % 2)
            if max(size) > self.LONGEST_SIDE:
                size = _with_longer_side(size, self.LONGEST_SIDE, int)
            sizes.append(size)
        if not self.settings.get("do_image_splitting", True):
            return Cut((*sizes, (tile, tile)))

        def whole_tiles(side: int) -> int:
            return max(math.ceil(side / tile), 1) * tile

        size = _with_longer_side(size, whole_tiles(max(size)), whole_tiles)
        return Cut((*sizes, size), (size[0] // tile, size[1] // tile) if max(size) > tile else (0, 0))

    def ids(self, image: ImageFile, encode: Callable[[str], list[int]]) -> list[int]:
        (columns, rows), edge = self._whole_cut(image.size).split, "<fake_token_around_image>"
        tile = self.mark * math.prod(self.image(image).grids[0])
        lines = ["".join(f"{edge}<row_{y + 1}_col_{x + 1}>{tile}" for x in range(columns)) + "\n" for y in range(rows)]
        return encode("".join(lines) + "\n" * bool(lines) + f"{edge}<global-img>{tile}{edge}")


class Gemma3Processor(Processor):
    """Makes every image one square. The line breaks around it join those beside them, in one token."""

    defaults = Processor.defaults | {"resample": Image.Resampling.BILINEAR}
    mark = "<start_of_image>"
    framed_mark = "\n\n<start_of_image><image_soft_token><end_of_image>\n\n"

    @property
    def refusal(self) -> str | None:
        if self.settings.get("do_pan_and_scan"):
            return "sets do_pan_and_scan in its processor's settings, which is not supported. Set that to false"
        return super().refusal


PROCESSORS = {"qwen": QwenProcessor, "paligemma": Processor, "idefics3": IdeficsProcessor, "gemma3": Gemma3Processor}


def open_processor(model: Model) -> Processor | None:
    vision = model.base.vision
    if vision and vision.family == "listed":
        from jaxrl.data.images.any_processor import AnyProcessor  # here, since it imports torch

        return AnyProcessor(model)
    return PROCESSORS[vision.family](vision, model.image_settings) if vision else None


def within_pixels(model: Model, pixels: int | str, as_llama_factory: bool = False) -> dict[str, Any]:
    """The model's image settings, changed to obey `pixels`, a value of data.max_image_pixels."""
    if not (processor := open_processor(model)) or processor.refusal:
        return model.image_settings
    if as_llama_factory or FIRST_LIMIT in model.image_settings:
        limit = pixels if isinstance(pixels, int) else model.image_settings.get(FIRST_LIMIT, 768 * 768)
        return model.image_settings | {FIRST_LIMIT: limit}
    limit = pixels if isinstance(pixels, int) else processor.usual_limit
    return model.image_settings | (processor.within(limit) if limit else {})


def _with_longer_side(size: Size, length: int, rounded: Callable[[int], int]) -> Size:
    ratio = size[0] / size[1]
    if ratio >= 1:
        return length, max(rounded(int(length / ratio)), 1)
    return max(rounded(int(length * ratio)), 1), length
