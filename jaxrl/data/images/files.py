"""Reads the image in a row's cell as upright RGB pixels. The content decides the format, and not the name."""

import base64
import hashlib
import io
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from jaxrl.data.locations import Location, is_file, location_of
from jaxrl.errors import InputError, as_input_error, warn_once
from jaxrl.formats.stores import EXTRAS, is_url

MAX_PIXELS = 80_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# Pillow refuses a PNG if one of these is large. None holds pixels.
PNG_EXTRAS = (b"iCCP", b"zTXt", b"iTXt", b"tEXt")
SHOWN_CHARACTERS = 200


@dataclass(frozen=True)
class ImageFile:
    """An image that has been decoded once, and so is known to be whole. Its pixels are not kept."""

    name: str  # for messages
    source: Location | bytes = field(repr=False)
    digest: str
    size: tuple[int, int]  # width and height, upright
    is_animated: bool = False

    def open(self) -> Image.Image:
        content = _content(self.name, self.source)
        if hashlib.sha256(content).hexdigest() != self.digest:
            raise InputError(f"the image {self.name} has changed since the run started")
        return _decode(self.name, content)[0]

    def as_cell(self) -> str:
        """The image as a cell of a JSON row that may be saved anywhere: an absolute path, or a URL."""
        if not isinstance(self.source, bytes):
            return str(self.source.absolute())
        return f"data:image;base64,{base64.b64encode(self.source).decode()}"


def inspect_image(name: str, source: Location | bytes) -> ImageFile:
    content = _content(name, source)
    image, is_animated = _decode(name, content)
    return ImageFile(name, source, hashlib.sha256(content).hexdigest(), image.size, is_animated)


def locate_image(cell: object, folders: Sequence[Location]) -> tuple[str, Location | bytes]:
    """A name for the cell's image, and its file or its bytes. A relative path is looked for in each of `folders`."""
    if isinstance(cell, dict):  # as `datasets` stores an image, or as OpenAI, Anthropic and verl give one
        embedded, path = cell.get("bytes") or cell.get("data"), cell.get("path") or cell.get("url") or cell.get("image")
        if not embedded:
            return locate_image(path, folders)
        return str(path or "in the row"), embedded if isinstance(embedded, bytes) else _from_base64(embedded)
    if isinstance(cell, Image.Image):
        _as_rgb(_upright("in the row", cell)).save(file := io.BytesIO(), "PNG")
        return "in the row", file.getvalue()
    if isinstance(cell, bytes):
        return "in the row", cell
    if not isinstance(cell, str) or not cell:
        raise InputError("an image should be a path, bytes, a data URL, or an object with `bytes` or `path`")
    if cell.startswith("data:") and ";base64," in cell:
        return "in the row", _from_base64(cell.partition(",")[2])
    name = cell[:SHOWN_CHARACTERS]
    if is_url(path := cell.removeprefix("file://")):
        return name, _on_store(path, folders)
    spellings = (path, path.replace("\\", "/"))  # the second, for rows that were written on Windows
    candidates = [folder / spelling for spelling in spellings for folder in folders]
    candidates += [Path(path).expanduser()] if path.startswith("~/") else []
    if found := next(filter(is_file, candidates), None):
        return name, found
    where = f" in {' or '.join(map(str, folders))}. data.image_dir says where to look"
    raise InputError(f"the image {name} is not found{'' if Path(cell).is_absolute() else where}")


def _on_store(url: str, folders: Sequence[Location]) -> Location:
    """Rows may come from anyone, so they reach object stores, and no other server that fsspec has a client for."""
    if url.partition(":")[0] not in {*EXTRAS, *(str(folder).partition(":")[0] for folder in folders)}:
        raise InputError("one of its images is a URL, and those are not fetched. Download it, and give its path")
    return location_of("an image", url)


def _from_base64(text: str) -> bytes:
    with as_input_error("the image in it is not valid base64", ValueError, TypeError):
        return base64.b64decode(text)


def _content(name: str, source: Location | bytes) -> bytes:
    with as_input_error(f"the image {name} cannot be read", OSError):
        return source if isinstance(source, bytes) else source.read_bytes()


def _decode(name: str, content: bytes) -> tuple[Image.Image, bool]:
    """The first frame, and whether there are more."""
    try:
        image = Image.open(io.BytesIO(_without_png_extras(content)), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        image.load()  # verify() passes a JPEG that is cut short
        # A phone's JPEG often holds a depth map as its second frame.
        return _as_rgb(_upright(name, image)), getattr(image, "is_animated", False) and image.format != "MPO"
    except Image.DecompressionBombError:
        raise InputError(f"the image {name} has over {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise InputError(f"the image {name} is empty, damaged, or none of {', '.join(FORMATS)}") from None
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InputError(f"the image {name} is damaged ({error})") from None


def _without_png_extras(content: bytes) -> bytes:
    if not content.startswith(PNG_SIGNATURE):
        return content
    kept, start = [PNG_SIGNATURE], len(PNG_SIGNATURE)
    while start + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, start)
        kept += [] if kind in PNG_EXTRAS else [content[start : start + length + 12]]
        start += length + 12
    return b"".join(kept)


def _upright(name: str, image: Image.Image) -> Image.Image:
    try:
        return ImageOps.exif_transpose(image)
    except (ValueError, TypeError, SyntaxError, struct.error):  # viewers pass over damaged EXIF data too
        warn_once(f"the image {name} has damaged EXIF data, so it is not turned upright.")
        return image


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I") or image.mode == "F":  # convert() would clip at 255
        values = np.nan_to_num(np.asarray(image, np.float32))
        brightest = 1 if image.mode == "F" and values.max() <= 1 else 255 if image.mode == "F" else 65535
        image = Image.fromarray(np.rint(values.clip(0) * (255 / max(brightest, values.max()))).astype(np.uint8))
    if image.has_transparency_data:  # convert() would show what lies under it, which is often black
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    return image.convert("RGB")
