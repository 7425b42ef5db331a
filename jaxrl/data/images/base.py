"""What every image processor does: it resizes an image, cuts it into tiles, and says which tokens stand for it."""

import hashlib
import json
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image

from jaxrl.data.images.files import ImageFile
from jaxrl.engine.arrays import Floats
from jaxrl.engine.sequences import SizedImage
from jaxrl.formats.huggingface import IMAGE_FILE
from jaxrl.formats.names import HfConfig
from jaxrl.models.vision import Vision

Size = tuple[int, int]  # width and height, as in Pillow
FIRST_LIMIT = "image_max_pixels"  # LLaMA-Factory's name for it
HUGE = ImageFile("", b"", "", (2**14, 2**14))


class Cut(NamedTuple):
    """How one image is resized and split into tiles."""

    sizes: tuple[Size, ...]  # the image is resized to each in turn
    split: Size = (0, 0)  # the columns and rows of tiles that come before the whole image, if any do
    first: Size | None = None  # a size before those, reached with Pillow's default filter


class Processor:
    """Turns images into tiles and tokens. This base class is PaliGemma's, which makes every image one square."""

    defaults: HfConfig = {"image_mean": 0.5, "image_std": 0.5, "resample": Image.Resampling.BICUBIC}  # noqa: RUF012
    mark = "<image>"  # what a chat template writes for an image
    framed_mark = mark  # the text that is tokenised for it, with one placeholder
    usual_limit: int | None = None  # the pixels that data.max_image_pixels=auto stands for. None keeps the model's

    def __init__(self, vision: Vision, settings: HfConfig) -> None:
        self.vision, self._has_settings = vision, bool(settings)
        self.settings = self.defaults | {key: value for key, value in settings.items() if value is not None}
        self._sizing = hashlib.sha256(json.dumps(self.settings, sort_keys=True).encode()).hexdigest()

    @property
    def refusal(self) -> str | None:
        """Why the model cannot be given images, if so. It still reads text."""
        return None if self._has_settings else f"has no {IMAGE_FILE}. Save its processor there with transformers"

    def within(self, pixels: int) -> HfConfig:
        """The changes to the settings that keep the vision encoder's input for an image within `pixels`."""
        return {}

    def cut(self, size: Size) -> Cut:
        return Cut(((self.vision.tile,) * 2,))

    def largest(self) -> SizedImage:
        """An image with the most tokens that any can have."""
        return self.image(HUGE)

    def ids(self, image: ImageFile, encode: Callable[[str], list[int]]) -> list[int]:
        """The ids that replace the image's one placeholder."""
        return [self.vision.token_ids[0]] * self.image(image).tokens

    def image(self, image: ImageFile) -> SizedImage:
        cut, unit = self._whole_cut(image.size), self.vision.patch * self.vision.merge
        sides = [(self.vision.tile,) * 2] * (math.prod(cut.split) + 1) if self.vision.tile else cut.sizes[-1:]
        grids = tuple((height // unit, width // unit) for width, height in sides)
        rgb_tiles = partial(self._rgb_tiles, image, cut)
        return SizedImage(image.digest, self._sizing, grids, partial(self._tiles, rgb_tiles), rgb_tiles)

    def scaled_size(self, image: ImageFile) -> Size:
        """The size at which the vision encoder gets the image."""
        return self._whole_cut(image.size).sizes[-1]

    def scales_down(self, image: ImageFile) -> bool:
        """Whether a side loses more than its rounding to whole tokens takes."""
        sides = zip(image.size, self.scaled_size(image), strict=True)
        return any(given - scaled > self.vision.patch * self.vision.merge / 2 for given, scaled in sides)

    def scaling_notice(self) -> str:
        pixels = math.prod(self.scaled_size(HUGE))
        return (
            f"some images are scaled down, to at most about {pixels:,} pixels, and coordinates in a row's text are not "
            "scaled with them. data.max_image_pixels sets that limit, within the model's own."
        )

    def _whole_cut(self, size: Size) -> Cut:
        """The family's cut, after the scaling by which LLaMA-Factory first brings an image's area into a range."""
        area, most = math.prod(size), self.settings.get(FIRST_LIMIT)
        factor = math.sqrt(max(min(area, most), 32 * 32) / area) if most else 1
        first = max(int(size[0] * factor), 1), max(int(size[1] * factor), 1)
        return self.cut(first)._replace(first=first)

    def _rgb_tiles(self, file: ImageFile, cut: Cut) -> list[Image.Image]:
        image, side, resample = file.open(), self.vision.tile, self.settings["resample"]
        image = image.resize(cut.first or image.size)
        for size in cut.sizes:
            image = image.resize(size, resample)
        corners = [(x * side, y * side) for y in range(cut.split[1]) for x in range(cut.split[0])]
        tiles = [image.crop((x, y, x + side, y + side)) for x, y in corners]
        return [*tiles, image.resize((side, side), resample) if tiles else image]

    def _tiles(self, rgb_tiles: Callable[[], list[Image.Image]]) -> list[Floats]:
        return list(map(self._normalised, rgb_tiles()))

    def _normalised(self, tile: Image.Image) -> Floats:
        settings, pixels = self.settings, np.asarray(tile, np.float32)
        if settings.get("do_rescale", True):
            pixels *= settings.get("rescale_factor", 1 / 255)
        if settings.get("do_normalize", True):
            pixels = (pixels - np.float32(settings["image_mean"])) / np.float32(settings["image_std"])
        return pixels
