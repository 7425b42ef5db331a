"""The sampler that asks vLLM servers, and keeps their weights up with the engine's."""

import asyncio
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import httpx2

from jaxrl.config.roles import POLICY
from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Metrics
from jaxrl.engine.machine import allow_open_files
from jaxrl.engine.phases import phase
from jaxrl.engine.protocol import Engine
from jaxrl.engine.requests import Request, Sample
from jaxrl.engine.setup import Setup
from jaxrl.errors import InputError, log
from jaxrl.models.listed import vision_of
from jaxrl.rollout.vllm.check import sampler_gap
from jaxrl.rollout.vllm.client import Client, ServerError
from jaxrl.rollout.vllm.command import context_length, dtype_advice, serve_command
from jaxrl.rollout.vllm.completion import ServedCompletion
from jaxrl.rollout.vllm.pool import Pool, PoolFailed
from jaxrl.rollout.vllm.served_roles import ServedRoles
from jaxrl.rollout.vllm.server import Server
from jaxrl.rollout.vllm.snapshots import SnapshotWriter
from jaxrl.run.progress import RolloutProgress

PAUSE = 0.01  # seconds for which a session's step waits for a result


class ServerSampler:
    """Building one contacts no server. It samples within `serving`.

    Unlike the engine's, its sessions may overlap each other and the updates. Their requests then get newer weights.
    Sessions are opened and closed on the thread that trains, and any one thread may use each in between.
    """

    def __init__(self, setup: Setup, engine: Engine, encoder: PolicyEncoder) -> None:
        self._setup, self._settings, self._engine = setup, setup.config.rollout, engine
        self._served, self._sessions = ServedRoles.of(setup), count(1)
        self._detokenize = partial(encoder.tokenizer.decode, controls=True)
        self._banned_ids = {role: self._served.banned_ids(role) for role in self._served.roles}

    @contextmanager
    def serving(self, scratch: Path, examples: Sequence[Example]) -> Iterator[None]:
        """Weights go through `scratch` in the run folder, unless the settings name one. The checks read `examples`."""
        parent = Path(self._settings.weights_dir or scratch).expanduser().absolute()
        self._examples, self._writer = examples, SnapshotWriter(self._engine, self._served, parent, scratch.parent)
        self._image_tokens = max(example.prompt_images.tokens for example in examples)  # the most met in a prompt
        with closing(self._writer), ExitStack() as self._resources:
            yield

    def connect(self) -> Pool:
        """Refuses servers that do not answer. It needs no weights, and the first session does it if nobody has."""
        return self._pool

    @contextmanager
    def session(self, roles: Collection[str] = ()) -> Iterator["ServerSession"]:
        self._update_servers()
        with closing(RolloutProgress(" turns" * self._settings.has_episodes)) as progress:
            yield ServerSession(partial(self._submit, next(self._sessions), {}, None), self._raise_failure, progress)
        self._update_servers()  # one that came back meanwhile is checked before its tokens are trained on

    def take_metrics(self) -> Metrics:
        return {}

    @cached_property
    def _pool(self) -> Pool:
        tls, needed = httpx2.create_ssl_context(), context_length(self._setup, self._image_tokens)
        vision = vision_of(self._engine.budget.footprint.specs.roles[POLICY].network.arch)
        clients = [Client(url, tls, vision) for url in self._settings.server]
        for client in clients:
            with self._as_set_up_fault(client.url), ThreadPoolExecutor(1) as thread:  # a notebook has a loop already
                listing = thread.submit(asyncio.run, client.listing()).result()
                if listing.context_length < needed:
                    raise ServerError(f"takes {listing.context_length} tokens, and this job can reach {needed}")
        if self._served.why_whole:
            log.info(f"The servers get whole weights, which is slower than adapters, since {self._served.why_whole}.")
        allow_open_files()  # each request under way has a connection
        return self._resources.enter_context(closing(Pool(clients, self._settings)))

    def _update_servers(self) -> None:
        """Publishes the engine's weights if they have changed, and checks each server that is new or has come back."""
        pool, config = self._pool, self._setup.config
        if snapshots := self._writer.changed():
            pool.publish(snapshots)
        for server in [server for server in pool.servers if server.is_up and not server.is_checked]:
            server.is_checked = True
            with self._as_set_up_fault(server.client.url):
                gap = sampler_gap(
                    partial(self._probe, server), self._engine, config, self._served.roles, self._examples
                )
            log.info(f"The vLLM server at {server.client.url} gives the trainer's log-probs within {gap:.1e} a token.")
        pool.has_started = True

    def _probe(self, server: Server, requests: Sequence[Request], sampling: Mapping[str, Any]) -> list[Sample]:
        session, samples = (
            ServerSession(partial(self._submit, 0, sampling, server), self._raise_failure),
            dict[int, Sample](),
        )
        numbers = list(map(session.submit, requests))
        while session.unfinished:
            samples.update(session.step())
        return [samples[number] for number in numbers]

    def _submit(
        self,
        session: int,
        changes: Mapping[str, Any],
        server: Server | None,
        number: int,
        request: Request,
        deliver: Callable[[Sample], None],
    ) -> None:
        """Earlier sessions go first, since training waits for them first."""
        sampling = self._settings.model_dump(include={"temperature", "top_k", "top_p"}) | dict(changes)
        sampling |= {} if request.temperature is None else {"temperature": request.temperature}
        self._image_tokens = max(self._image_tokens, request.prompt_images.tokens)
        banned, priority = self._banned_ids[request.role], (session, number)
        self._pool.submit(ServedCompletion(request, sampling, banned, self._detokenize, priority, deliver), server)

    def _raise_failure(self) -> None:
        try:
            self._pool.raise_failure()
        except PoolFailed as error:
            raise self._refusal(error.url, str(error)) from None

    @contextmanager
    def _as_set_up_fault(self, url: str) -> Iterator[None]:
        try:
            yield
        except ServerError as error:
            raise self._refusal(url, str(error)) from None

    def _refusal(self, url: str, problem: str) -> InputError:
        dtype = self._engine.budget.footprint.specs.dtype
        advice = f"Start it as follows{dtype_advice(self._setup, dtype)}, and give the same command again:"
        command = serve_command(self._setup, url, dtype, self._image_tokens)
        return InputError(f"The vLLM server at {url} {problem}. {advice}\n  {command}")


class ServerSession:
    def __init__(
        self,
        submit: Callable[[int, Request, Callable[[Sample], None]], None],
        raise_failure: Callable[[], None],
        progress: RolloutProgress | None = None,
    ) -> None:
        self._submit, self._raise_failure, self._progress = submit, raise_failure, progress
        self._finished = SimpleQueue[tuple[int, Sample]]()
        self._submitted = self.unfinished = 0

    def submit(self, request: Request) -> int:
        number = self._submitted
        self._submit(number, request, lambda sample: self._finished.put((number, sample)))
        self._submitted, self.unfinished = number + 1, self.unfinished + 1
        return number

    @phase("rollout")
    def step(self) -> list[tuple[int, Sample]]:
        finished = []
        with suppress(Empty):
            finished.append(self._finished.get(timeout=PAUSE))
            while True:
                finished.append(self._finished.get_nowait())
        if not finished:
            self._raise_failure()
        self.unfinished -= len(finished)
        if self._progress:
            tokens = sum(len(sample.ids) for _, sample in finished)
            self._progress.show(self._submitted - self.unfinished, self._submitted, tokens)
        return finished
