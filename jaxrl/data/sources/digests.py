"""Digests by which a resume knows its rows again. None depends on the process that computes it."""

import json
import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from jaxrl.data.locations import Location, StorePath

ADDRESS = re.compile(r" at 0x[0-9A-Fa-f]+")
PIECE, PIECES = 2**20, 256  # of a larger file, only so many pieces are read


def row_digest(content: Any) -> int:
    """A CRC-32 of a row's content that is never 0, which stands for no digest."""
    return zlib.crc32(stable_text(content).encode()) or 1


def stable_text(value: Any) -> str:
    """The value as JSON. An image goes by its pixels, and any other object by its repr without its address."""
    try:
        return json.dumps(value, sort_keys=True, default=stable_repr)
    except TypeError:  # its keys cannot be sorted, or are not JSON's
        return ADDRESS.sub("", ascii(value))


def stable_repr(value: Any) -> str:
    if isinstance(value, Image.Image):
        try:
            return f"{value.mode} {value.size} {zlib.crc32(value.tobytes())}"
        except Exception:  # Pillow's decoders raise many kinds, and the row will be found to be bad
            return "a damaged image"
    if isinstance(value, set | frozenset):  # whose order differs in each process
        return "{" + ", ".join(sorted(map(stable_repr, value))) + "}" if value else repr(value)
    return repr(value) if isinstance(value, bytes) else ADDRESS.sub("", repr(value))


def files_digest(files: Sequence[Location]) -> int:
    """A CRC-32 of the files' sizes and content. Of more than 256 MB in all, it reads pieces that are spread evenly.

    Objects on a store go by their sizes and versions, so that none is downloaded for this.
    """
    sizes = [(file, file.stat().st_size) for file in files if isinstance(file, Path) and os.path.isfile(file)]  # noqa: PTH113
    stride, start = max(sum(size for _, size in sizes) // PIECES, PIECE), 0
    digest = zlib.crc32("".join(file.version() for file in files if isinstance(file, StorePath)).encode())
    for file, size in sizes:
        digest = zlib.crc32(b"%d" % size, digest)
        with file.open("rb") as content:
            while start < size:
                content.seek(start)
                digest, start = zlib.crc32(content.read(PIECE), digest), start + stride
        start = max(start - size, 0) if stride > PIECE else 0
    return digest
