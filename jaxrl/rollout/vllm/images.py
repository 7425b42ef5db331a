"""Prompts with images, in the form that vLLM's /inference/v1/generate takes.

The server gets each tile as the trainer sized it, and renders it into its vision encoder's input. That goes back to it
with the trainer's token ids and the places of the tiles among them, so the server never expands a placeholder.
"""

import asyncio
import base64
import io
import json
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from jaxrl.engine.arrays import Indices
from jaxrl.engine.pools import image_pool
from jaxrl.engine.requests import Request
from jaxrl.engine.sequences import SizedImage
from jaxrl.models.vision import Vision

CHUNK_BYTES = 2**18  # of a body that are written at a time
# What keeps the server's processor from sizing a tile again. A listed model's does the sizing, in the trainer too,
# and torchvision would resample differently.
AS_IT_IS: dict[str, Mapping[str, Any]] = {
    "idefics3": {"do_resize": False, "do_image_splitting": False},
    "listed": {"backend": "pil"},
}

Render = Callable[[str, Mapping[str, Any], int], Awaitable[str]]  # as `Client.render`


class RenderedTile(NamedTuple):
    name: str  # by which the server caches its features, and the tokens after it
    tokens: int
    data: bytes  # tensors in vLLM's own encoding, as a JSON string


class ImagePrompts:
    """Writes the requests for one server, and has it render each image once."""

    def __init__(self, vision: Vision, render: Render) -> None:
        self._vision, self._render = vision, render
        # An image's entries go when its step's examples and episodes do.
        self._rendered = WeakKeyDictionary[SizedImage, list[RenderedTile]]()
        self._locks = WeakKeyDictionary[SizedImage, asyncio.Lock]()

    def forget(self) -> None:
        """A server that has been started again may have other flags, and so need other tensors."""
        self._rendered.clear()

    def has_images(self, request: Request) -> bool:
        return bool(request.prompt_images.images) and self._vision.token_ids[0] in request.prompt

    async def body(self, request: Request, fields: Mapping[str, Any]) -> AsyncIterator[bytes]:
        """The JSON of the request's prompt and of the other `fields`."""
        places, tiles = np.flatnonzero(request.prompt == self._vision.token_ids[0]), list[RenderedTile]()
        for image in request.prompt_images.images:
            if sum(tile.tokens for tile in tiles) < len(places):  # a context may read only the first images
                tiles += await self._tiles_of(image)
        ends = np.cumsum([tile.tokens for tile in tiles])
        assert ends[-1] == len(places), "a prompt holds whole images"
        by_tile = np.split(places, ends[:-1])
        # After a reload, vLLM still counts on the features that it has dropped, and their old name crashes it.
        names = [fields.get("cache_salt", "") + tile.name for tile in tiles]
        features = {"mm_hashes": {"image": names}, "mm_placeholders": {"image": list(map(_placeholder, by_tile))}}
        return _with_data({**fields, "token_ids": request.prompt.tolist(), "features": features}, tiles)

    async def _tiles_of(self, image: SizedImage) -> list[RenderedTile]:
        async with self._locks.setdefault(image, asyncio.Lock()):
            if image not in self._rendered:
                urls = await asyncio.wrap_future(image_pool.submit(_as_data_urls, image))
                tiles = zip(urls, image.grids, strict=True)
                self._rendered[image] = [await self._tile(url, rows * columns) for url, (rows, columns) in tiles]
            return self._rendered[image]

    async def _tile(self, url: str, tokens: int) -> RenderedTile:
        data = await self._render(url, AS_IT_IS.get(self._vision.family, {"do_resize": False}), tokens)
        return RenderedTile(uuid.uuid4().hex, tokens, json.dumps(data).encode())


def _as_data_urls(image: SizedImage) -> list[str]:
    urls = []
    for tile in image.rgb_tiles():
        # The pixels alone, or the server would apply the metadata of the file that they came from.
        tile.info.clear()
        tile.save(file := io.BytesIO(), "PNG", compress_level=1)
        urls.append(f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}")
    return urls


def _placeholder(places: Indices) -> dict[str, Any]:
    """Where a tile's features go. Some models have other tokens between them."""
    span = np.arange(places[0], places[-1] + 1)
    is_embed = np.isin(span, places).tolist() if len(span) > len(places) else None
    return {"offset": int(span[0]), "length": len(span), "is_embed": is_embed}


async def _with_data(body: Mapping[str, Any], tiles: Sequence[RenderedTile]) -> AsyncIterator[bytes]:
    """Streams the tiles into the body's last object. They take megabytes, so no request gets a copy of its own."""
    yield json.dumps(body).removesuffix("}}").encode() + b', "kwargs_data": {"image": ['
    for number, tile in enumerate(tiles):
        yield b"," * bool(number)
        for start in range(0, len(tile.data), CHUNK_BYTES):
            yield tile.data[start : start + CHUNK_BYTES]
    yield b"]}}}"
