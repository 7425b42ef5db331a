"""The routes of one vLLM server. It knows the protocol, and nothing of when to call what."""

import os
import re
import ssl
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any, NamedTuple

import httpx2
import numpy as np

from jaxrl.engine.arrays import Floats, Ints
from jaxrl.engine.requests import Request
from jaxrl.errors import HIDDEN, InputError, warn_once
from jaxrl.models.vision import Vision
from jaxrl.rollout.vllm.images import ImagePrompts
from jaxrl.rollout.vllm.snapshots import Snapshot

KEY_VARIABLE = "VLLM_API_KEY"  # vLLM's own name for it
QUICK_SECONDS = 10.0  # to connect, and for the routes that compute next to nothing
MOST_STOP_STRINGS = 4  # that vLLM takes. The caller looks for all of them in the reply
QUOTED_CHARACTERS = 300
SEED_REFUSAL = "does not support per-request seed"  # tpu-inference's
SHARED_FOLDER = "It must see rollout.weights_dir, or else the run folder, at the same path as the trainer"
NO_RELOAD = (
    "It cannot reload whole weights without its development mode, nor on Ascend or a TPU, which take adapters. "
    "Its model must have the same architecture"
)
GENERATE = "/inference/v1/generate"  # the route that takes token ids with images
TOKENS_SAMPLED = re.compile(r"^vllm:generation_tokens_total\b.* (\S+)$", re.MULTILINE)


class ServerError(Exception):
    """Its text follows the server's name in a sentence."""

    def __init__(self, problem: str, status: int = 0) -> None:
        super().__init__(problem)
        self.status = status


class Unavailable(ServerError):
    """A failure that may pass, after which nothing is known of the server's weights."""


class Listing(NamedTuple):
    """What a server says that it holds."""

    context_length: int
    adapters: frozenset[str]


class Reply(NamedTuple):
    """The tokens of one request. They are fewer than were asked for if it stopped, or was aborted."""

    ids: Ints
    logprobs: Floats


class Client:
    def __init__(self, url: str, tls: ssl.SSLContext, vision: Vision | None = None) -> None:
        self.url, self._tls, self._model = url, tls, ""
        self._label = ""  # of the whole weights that it was last sent
        self._takes_seeds = True
        self._images = ImagePrompts(vision, self.render) if vision else None
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} is not one line of ASCII.")

    async def listing(self) -> Listing:
        """Starts afresh with the server, and learns the name under which it takes requests for its own weights."""
        response = await self._ask("GET", "/v1/models", timeout=QUICK_SECONDS)
        if self._images:
            self._images.forget()
        with _read_as_vllm():
            base, *others = response.json()["data"]
            self._model, self._label = base["id"], ""
            return Listing(int(base["max_model_len"]), frozenset(card["id"] for card in others))

    async def ping(self) -> None:
        """Asks for a token, since /health answers while the engine hangs."""
        body = {"model": self._model, "prompt": [0], "max_tokens": 1}
        await self._ask("POST", "/v1/completions", body, QUICK_SECONDS)

    async def tokens_sampled(self) -> float:
        """A count that grows while the server works. It stays at 0 on one that keeps no statistics."""
        response = await self._ask("GET", "/metrics", timeout=QUICK_SECONDS)
        return sum(map(float, TOKENS_SAMPLED.findall(response.text)))

    async def complete(self, request: Request, snapshot: Snapshot, sampling: Mapping[str, Any]) -> Reply:
        """Samples with the weights of `snapshot`, which the server must have. `sampling` is in vLLM's words."""
        if self._takes_seeds:
            try:
                return await self._complete(request, snapshot, sampling)
            except ServerError as error:
                if SEED_REFUSAL not in str(error):
                    raise
            warn_once(f"the vLLM server at {self.url} takes no seeds, so its samples cannot be repeated.")
            self._takes_seeds = False
        return await self._complete(request, snapshot, {**sampling, "seed": None})

    async def _complete(self, request: Request, snapshot: Snapshot, sampling: Mapping[str, Any]) -> Reply:
        parameters = {
            **sampling,
            "max_tokens": request.max_tokens,
            "logprobs": 0,
            "ignore_eos": True,  # the trainer's stop ids count, and not the server's
            "stop_token_ids": list(request.stop_ids),
            "stop": list(request.stop[:MOST_STOP_STRINGS]),
            "skip_special_tokens": False,
        }
        fields: dict[str, Any] = {"model": snapshot.name if snapshot.is_adapter else self._model}
        if snapshot.is_whole:  # a reload leaves the prefix cache as it was. An adapter's name is part of its keys
            fields["cache_salt"] = self._label
        body: Any
        if self._images and self._images.has_images(request):
            route, body = GENERATE, await self._images.body(request, fields | {"sampling_params": parameters})
        else:
            returned = {"return_token_ids": True, "return_weight_versions": snapshot.is_whole}
            route, body = "/v1/completions", fields | parameters | returned | {"prompt": request.prompt.tolist()}
        with _as_loss_of_weights():
            response = await self._ask("POST", route, body)
        with _read_as_vllm():
            (choice,) = response.json()["choices"]
            ids = np.array(choice["token_ids"] or (), np.int32)
            logprobs = np.array(_logprobs(route, choice["logprobs"]) if len(ids) else (), np.float32).reshape(ids.shape)
            versions = {span["version"] for span in choice["weight_versions"]} if snapshot.is_whole and len(ids) else ()
        if any(version != self._label for version in versions):
            raise Unavailable("has lost the run's weights")
        return Reply(ids, logprobs)

    async def render(self, url: str, sizing: Mapping[str, Any], tokens: int) -> str:
        """The vision encoder's input for the image in a data URL, for which the trainer has that many `tokens`."""
        turn = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
        body = {"model": self._model, "messages": [turn], "max_tokens": 1, "mm_processor_kwargs": sizing}
        response = await self._ask("POST", "/v1/chat/completions/render", body)
        with _read_as_vllm():
            features = response.json()["features"]
            (placeholder,), (data,) = features["mm_placeholders"]["image"], features["kwargs_data"]["image"]
            found = sum(placeholder["is_embed"] or [placeholder["length"]])
        if found != tokens:
            raise ServerError(f"makes {found} tokens of an image for which the trainer has {tokens}")
        return data

    async def load_adapter(self, snapshot: Snapshot) -> None:
        adapter = {"lora_name": snapshot.name, "lora_path": str(snapshot.folder)}
        with _advising(lambda error: SHARED_FOLDER if adapter["lora_name"] in str(error) else ""):
            await self._ask("POST", "/v1/load_lora_adapter", adapter)

    async def unload_adapter(self, snapshot: Snapshot) -> None:
        with _as_loss_of_weights():
            await self._ask("POST", "/v1/unload_lora_adapter", {"lora_name": snapshot.name})

    async def reload(self, snapshot: Snapshot) -> None:
        """Replaces the server's own weights. No request may be under way.

        Each reload has a new label. A server that was started again may have cached its base's keys under the last.
        """
        previous, self._label = self._label, ""
        if previous and (await self._ask("GET", "/weight_info")).json()["weight_version"] != previous:
            raise Unavailable("has lost the run's weights")
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(snapshot.folder)}}
        with _advising(lambda error: f"{NO_RELOAD}. {SHARED_FOLDER}" if error.status else ""):
            await self._ask("POST", "/collective_rpc", call)
            await self._ask("POST", "/update_weight_version", {"new_version": (label := f"jaxrl-{uuid.uuid4().hex}")})
        self._label = label

    async def abort(self) -> None:
        """Makes every request under way return with the tokens that it has."""
        await self._ask("POST", "/abort_requests", {})

    async def _ask(self, method: str, route: str, body: Any = None, timeout: float | None = None) -> httpx2.Response:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        content: dict[str, Any] = {"json": body}
        if isinstance(body, AsyncIterator):
            content = {"content": body, "headers": {"Content-Type": "application/json"}}
        limits = httpx2.Timeout(timeout, connect=QUICK_SECONDS)
        try:
            # A client each, since a pool scans all its connections for every request. A proxy would cut long ones off.
            async with httpx2.AsyncClient(headers=headers, timeout=limits, verify=self._tls, trust_env=False) as client:
                response = await client.request(method, self.url + route, **content)
        except httpx2.HTTPError as error:
            raise Unavailable(f"does not answer ({type(error).__name__})") from None
        if response.is_success:
            return response
        problem = f"answered {route} with status {(status := response.status_code)}"
        if status == HTTPStatus.UNAUTHORIZED:
            raise ServerError(f"{problem}, so {KEY_VARIABLE} must hold its key", status)
        may_pass = response.is_server_error or status == HTTPStatus.TOO_MANY_REQUESTS
        raise (Unavailable if may_pass else ServerError)(problem + self._explanation(response), status)

    def _explanation(self, response: httpx2.Response) -> str:
        with suppress(ValueError):
            match response.json():
                case {"error": {"message": str(message)}}:
                    return f" ({(message.replace(self._key, HIDDEN) if self._key else message)[:QUOTED_CHARACTERS]!r})"
        return ""


def _logprobs(route: str, logprobs: Any) -> list[float]:
    return [token["logprob"] for token in logprobs["content"]] if route == GENERATE else logprobs["token_logprobs"]


@contextmanager
def _read_as_vllm() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError) as error:
        raise ServerError(f"does not reply as vLLM 0.35 does ({type(error).__name__}: {error})") from None


@contextmanager
def _advising(advice: Callable[[ServerError], str]) -> Iterator[None]:
    try:
        yield
    except ServerError as error:
        error.args = (". ".join(filter(None, (str(error), advice(error)))),)
        raise


@contextmanager
def _as_loss_of_weights() -> Iterator[None]:
    """A server that does not know an adapter's name has been started again."""
    try:
        yield
    except ServerError as error:
        raise Unavailable("has lost the run's weights") if error.status == HTTPStatus.NOT_FOUND else error from None
