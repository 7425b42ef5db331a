"""The vision demo's images and its reward. Each image has one to four equal shapes."""

import random
import re
from collections.abc import Iterator
from typing import Any

from PIL import Image, ImageDraw

COLOURS = {"red": "#e02020", "green": "#20a030", "blue": "#2040e0", "yellow": "#f0d010", "purple": "#9020c0"}
CORNERS = {"circle": 60, "square": 4, "triangle": 3}
PROMPT = "What do you see? Be brief."


def training_rows() -> Iterator[dict[str, Any]]:
    return (_draw(seed) for seed in range(1000, 1128))


def held_out_rows() -> Iterator[dict[str, Any]]:
    return (_draw(seed) for seed in range(48))


def names_what_is_there(completions: list[str], colour: list[str], shape: list[str]) -> list[float]:
    """Half for the colour and half for the shape. Naming a wrong one too earns nothing, so a guess cannot pay."""
    return [
        (_named(text, COLOURS) == {own_colour}) / 2 + (_named(text, CORNERS) == {own_shape}) / 2
        for text, own_colour, own_shape in zip(completions, colour, shape, strict=True)
    ]


def _named(text: str, words: dict[str, Any]) -> set[str]:
    return {word for word in words if re.search(rf"\b{word}s?\b", text.lower())}


def _draw(seed: int) -> dict[str, Any]:
    draws, image = random.Random(seed), Image.new("RGB", (256, 256), "white")
    colour, shape = draws.choice(list(COLOURS)), draws.choice(list(CORNERS))
    for x, y in draws.sample([(64, 64), (192, 64), (64, 192), (192, 192)], draws.randint(1, 4)):
        circle = x + draws.randint(-10, 10), y + draws.randint(-10, 10), draws.randint(30, 50)
        ImageDraw.Draw(image).regular_polygon(circle, CORNERS[shape], fill=COLOURS[colour])
    return {"prompt": PROMPT, "image": image, "colour": colour, "shape": shape}
