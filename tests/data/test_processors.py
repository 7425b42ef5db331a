"""Our sizes, pixels and tokens are those of transformers' processors."""

import math
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from jaxrl.data.images.files import inspect_image, locate_image
from jaxrl.data.images.processors import PROCESSORS
from jaxrl.engine.tiles import lay_out, tile_batches
from jaxrl.models.configs import read_architecture
from tests.models import small

SHAPES = [(1, 1), (3, 40), (40, 3), (8, 8), (17, 16), (30, 47), (100, 61), (2, 300)]


def processor_of(name, settings):
    kind, config = small.FAMILIES[name]
    vision = read_architecture(name, config | {"model_type": kind}).vision
    return PROCESSORS[vision.family](vision, settings)


def noise(shape):
    pixels = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    return inspect_image(*locate_image(Image.fromarray(pixels), []))


@pytest.mark.torch
@pytest.mark.parametrize("limit", [None, 64])
@pytest.mark.parametrize("name", ["Qwen2-VL", "PaliGemma", "Idefics3"])
def test_the_pixels_are_transformers(name, limit):
    theirs = small.image_processor(small.FAMILIES[name][0])
    settings = theirs.to_dict()
    settings |= processor_of(name, settings).within(limit) if limit else {}
    ours, theirs = processor_of(name, settings), type(theirs).from_dict(settings)
    # transformers lets a strip go over the limit.
    for image in (noise(shape) for shape in SHAPES if name != "Qwen2-VL" or max(shape) < 3 * min(shape)):
        expected, tiles = np.array(theirs(image.open())["pixel_values"]), ours.image(image).tiles()
        if name == "Qwen2-VL":
            found, expected = (
                lay_out(ours.vision, tiles, (1, len(expected))).patches[0],
                expected.reshape(-1, 3, 2, 4)[:, :, 0],
            )
        else:
            found = np.stack(tiles).transpose(0, 3, 1, 2)
        np.testing.assert_allclose(found.ravel(), expected.ravel(), atol=1e-6)
        assert sum(tile[..., 0].size for tile in tiles) <= (limit or math.inf)


@pytest.mark.parametrize("shape", [(1, 4000), (4000, 1), (30, 9000)])
@pytest.mark.parametrize("name", small.ARCHITECTURES)
def test_an_extreme_shape_stays_within_the_limit(name, shape):
    processor = processor_of(name, {"max_pixels": 256, "size": {"longest_edge": 16}})
    image, unit = processor.image(noise(shape)), processor.vision.patch * processor.vision.merge
    assert 0 < image.tokens * unit**2 == sum(tile[..., 0].size for tile in image.tiles()) <= 320


def test_images_of_any_size_make_few_shapes():
    vision = replace(processor_of("Qwen2.5-VL", {}).vision, window=4)
    grids = [(rows, columns) for rows in range(1, 65) for columns in range(1, 65)]
    batches = list(tile_batches(vision, grids, shards=4, patches_at_once=8192))
    assert sorted(index for indices, _ in batches for index in indices) == list(range(len(grids)))
    assert len({shape for _, shape in batches}) <= 12
