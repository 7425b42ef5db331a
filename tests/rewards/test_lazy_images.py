import copy
import io
import pickle
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps

from jaxrl.config.rewards import FunctionReward
from jaxrl.config.schedules import Clock
from jaxrl.data.images.files import ImageFile, inspect_image
from jaxrl.rewards.base import Feedback
from jaxrl.rewards.function import RewardFunction
from jaxrl.rewards.lazy_image import LazyImage
from tests import tiny


def image_file(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(3, 5, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(content := io.BytesIO(), "PNG")
    return inspect_image(f"{seed}.png", content.getvalue())


def saved(image):
    image.save(content := io.BytesIO(), "JPEG")
    return content.getvalue()


def pasted(image):
    (canvas := Image.new("RGB", (6, 6))).paste(image)
    return canvas


def drawn_on(image):
    ImageDraw.Draw(image).point((0, 0), "red")
    return image


@pytest.mark.parametrize(
    "use",
    [
        *(saved, pasted, drawn_on, copy.deepcopy, ImageOps.mirror),
        lambda image: image,
        lambda image: (image.size, image.mode, isinstance(image, Image.Image)),
        lambda image: np.asarray(image).tolist(),
        lambda image: image.resize((2, 2)).convert("L"),
        lambda image: image.getchannel("G"),
        lambda image: (image.thumbnail((2, 2)), image),
        lambda image: image.im.getpixel((1, 1)),
        lambda image: pickle.loads(pickle.dumps(image)),
    ],
)
def test_a_lazy_image_serves_as_the_decoded_one(use):
    file = image_file(0)
    assert use(LazyImage(file)) == use(file.open()) and use(file.open()) == use(LazyImage(file))


def test_through_kwargs_only_the_images_whose_pixels_are_read_are_decoded(tmp_path, monkeypatch):
    (path := tmp_path / "reward.py").write_text(
        "def f(**kw):\n"
        " return [row[0].getpixel((0, 0))[0] if n < 2 else row[0].width for n, row in enumerate(kw['images'])]"
    )
    files, plain = [image_file(seed) for seed in (0, 0, 1, 2)], tiny.completion({"prompt": "?"}, "a")
    examples = [replace(plain.example, dialogue=replace(plain.example.dialogue, images=(file,))) for file in files]
    red, decoded, decode = files[0].open().getpixel((0, 0))[0], [], ImageFile.open
    monkeypatch.setattr(ImageFile, "open", lambda file: decoded.append(file.name) or decode(file))
    function = RewardFunction("rewards.0", FunctionReward(function=f"{path}:f"), ["images"], None, has_images=True)
    assert function([replace(plain, example=x) for x in examples], Feedback(Clock(1, 1, 0))) == [red, red, 5, 5]
    assert decoded == ["0.png"]
