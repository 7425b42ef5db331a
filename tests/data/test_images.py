"""Images as people have them give the pixels that a viewer shows, or an error that names them."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageFile, PngImagePlugin

from jaxrl.data.images.files import inspect_image, locate_image
from jaxrl.errors import InputError

PIXELS = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)


def encoded(image, kind="PNG", **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def pixels_of(content):
    image = inspect_image("x", content)
    assert image.size == image.open().size
    return np.asarray(image.open())


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def test_a_png_with_a_huge_profile_or_text_is_read():
    info = PngImagePlugin.PngInfo()
    info.add_text("Comment", "x" * 20 * 2**20, zip=True)
    trailing = encoded(PIXELS)[:-12] + chunk(b"zTXt", b"a\0\0" + zlib.compress(bytes(2**21))) + chunk(b"IEND", b"")
    for content in (encoded(PIXELS, icc_profile=bytes(2**21)), encoded(PIXELS, pnginfo=info), trailing):
        with pytest.raises(ValueError, match="too large"):
            Image.open(io.BytesIO(content)).load()
        np.testing.assert_array_equal(pixels_of(content), PIXELS)


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_a_photo_is_turned_upright(kind, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    np.testing.assert_array_equal(pixels_of(encoded(np.rot90(PIXELS, turns), kind, exif=exif, lossless=True)), PIXELS)


def test_a_photo_with_damaged_exif_data_is_read_as_stored_with_one_warning(capsys):
    np.testing.assert_array_equal(pixels_of(encoded(PIXELS, exif=b"Exif\0\0damaged data")), PIXELS)
    assert capsys.readouterr().err.count("the image x has damaged EXIF data") == 1


def test_other_colour_modes_look_as_in_a_viewer():
    np.testing.assert_array_equal(pixels_of(encoded(RAMP.astype(np.uint16) * 257))[..., 0], RAMP)
    np.testing.assert_array_equal(pixels_of(encoded(RAMP.astype(np.float32) / 255, "TIFF"))[..., 0], RAMP)
    np.testing.assert_allclose(
        pixels_of(encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG"))[0, 0], [255, 0, 0], atol=2
    )
    black_on_nothing = np.dstack([np.zeros((16, 16, 3), np.uint8), RAMP])
    np.testing.assert_array_equal(pixels_of(encoded(black_on_nothing))[..., 0], 255 - RAMP)
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([0, 0, 0, 0, 0, 200])
    assert pixels_of(encoded(palette, transparency=0)).tolist() == [[[255, 255, 255], [0, 0, 200]]]
    assert inspect_image(
        "x", encoded(PIXELS, "GIF", save_all=True, append_images=[Image.fromarray(255 - PIXELS)])
    ).is_animated


def test_a_cell_is_a_path_bytes_or_an_object_and_its_name_is_not_trusted(tmp_path):
    content, name = encoded(PIXELS), "x.webp?imginfo=w3904,h2928"
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).write_bytes(content)
    text = base64.b64encode(content).decode()
    cells = [f"in/{name}", f"in\\{name}", f"file://{tmp_path}/in/{name}", {"bytes": None, "path": f"in/{name}"}]
    cells += [
        content,
        {"bytes": content, "path": "gone.jpg"},
        {"bytes": text},
        {"url": f"data:image/jpeg;base64,{text}"},
    ]
    for cell in [*cells, Image.fromarray(PIXELS)]:
        np.testing.assert_array_equal(inspect_image(*locate_image(cell, [tmp_path / "other", tmp_path])).open(), PIXELS)


@pytest.mark.parametrize(
    ("cell", "problem"),
    [
        ("gone.png", "gone.png is not found"),
        ("x" * 5000, "is not found"),
        ("https://example.invalid/x.png?key=1", "is a URL, and those are not fetched"),
        (7, "should be a path"),
        ("data:image/png;base64,A", "not valid base64"),
        (b"", "is empty, damaged"),
        (b"<html>Not found</html>", "is empty, damaged"),
        (encoded(np.tile(PIXELS, (20, 20, 1)), "JPEG")[:-500], "is damaged"),
        (encoded(PIXELS)[:-60], "is damaged"),
    ],
    ids=range(9),
)
def test_a_bad_image_says_why(tmp_path, cell, problem):
    with pytest.raises(InputError, match=problem):
        inspect_image(*locate_image(cell, [tmp_path]))


@pytest.mark.parametrize("side", [9000, 100_000])
def test_too_many_pixels_are_refused_before_they_are_decoded(monkeypatch, side):
    content = encoded(PIXELS)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(InputError, match="over 80,000,000 pixels"):
        inspect_image("x", content[:8] + header + content[33:])
