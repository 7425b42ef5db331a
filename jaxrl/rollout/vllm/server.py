"""Keeps one server at work: it gives it the weights that its requests need, and notices when it fails."""

import asyncio
import heapq
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress

from jaxrl.rollout.vllm.client import Client, ServerError, Unavailable
from jaxrl.rollout.vllm.completion import ServedCompletion
from jaxrl.rollout.vllm.snapshots import Snapshot

WATCH_SECONDS = 5.0  # between two looks at a busy server's progress
ABORT_SECONDS = 0.5  # after which an abort is repeated, for the requests that were still on their way


class Server:
    """Its methods run on the pool's event loop."""

    def __init__(self, client: Client, newest: Mapping[str, Snapshot], slots: int, timeout: float) -> None:
        self.client, self._newest, self._slots, self._timeout = client, newest, slots, timeout
        self.is_up, self.is_checked = True, False
        self.progressed = time.monotonic()  # when it last had nothing to do, or did something
        self.loaded: set[Snapshot] = set()  # its adapters, or its whole weights. One that is being loaded counts
        self.running: dict[ServedCompletion, Snapshot] = {}
        self._waiting: dict[str, list[ServedCompletion]] = defaultdict(list)  # a heap for each role
        self._changed = asyncio.Event()

    def add(self, completion: ServedCompletion) -> None:
        if not self._is_busy:
            self.progressed = time.monotonic()
        heapq.heappush(self._waiting[completion.request.role], completion)
        self._changed.set()

    def wake(self) -> None:
        self._changed.set()

    def take_waiting(self) -> list[ServedCompletion]:
        waiting = [completion for heap in self._waiting.values() for completion in heap]
        self._waiting.clear()
        return waiting

    def take_running(self) -> list[ServedCompletion]:
        """Once `serve` has failed, these are the completions that it was working on."""
        running, self.running = self.running, {}
        return list(running)

    async def serve(self) -> None:
        """Works until the server fails."""
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._watch())
                while True:
                    self._changed.clear()
                    await self._unload_old_adapters()
                    while len(self.running) < self._slots and (role := await self._next_role()):
                        completion = heapq.heappop(self._waiting[role])
                        self.running[completion] = self._newest[role]
                        tasks.create_task(self._sample(completion))
                    await self._await_change()
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def reconnect(self) -> None:
        """Finds out whether the server works again, and which of the weights it still has."""
        listing = await self.client.listing()
        await self.client.ping()
        self.loaded = {snapshot for snapshot in self.loaded if snapshot.name in listing.adapters}
        self.progressed = time.monotonic()

    @property
    def _is_busy(self) -> bool:
        return bool(self.running) or any(self._waiting.values())

    async def _next_role(self) -> str | None:
        """The role of the next request to send, once the server has its newest weights."""
        while roles := sorted((x for x in self._waiting if self._waiting[x]), key=lambda x: self._waiting[x][0]):
            first = self._newest[roles[0]]
            if not first.is_whole:
                if not first.folder or first in self.loaded:
                    return roles[0]
                self.loaded.add(first)
                await self.client.load_adapter(first)
            # The server has one whole model. Its role goes on for as long as it can, since a reload is slow.
            elif ready := [role for role in roles if self._newest[role] in self.loaded]:
                return ready[0]
            elif self.running:
                return None
            else:
                self.loaded = {first}
                await self.client.reload(first)
            self.progressed = time.monotonic()
        return None

    async def _unload_old_adapters(self) -> None:
        if old := {x for x in self.loaded if x.is_adapter}.difference(self._newest.values()):
            for snapshot in old.difference(self.running.values()):
                await self.client.unload_adapter(snapshot)
                self.loaded.remove(snapshot)

    async def _await_change(self) -> None:
        """Meanwhile, it interrupts the requests that keep newer whole weights from being loaded."""
        is_outdated = any(x.is_whole for x in self.loaded.difference(self._newest.values()))
        if not (is_outdated and self.running):
            await self._changed.wait()
            return
        await self.client.abort()
        with suppress(TimeoutError):
            async with asyncio.timeout(ABORT_SECONDS):
                while self.running:
                    self._changed.clear()
                    await self._changed.wait()

    async def _sample(self, completion: ServedCompletion) -> None:
        snapshot = self.running[completion]
        reply = await self.client.complete(completion.rest, snapshot, completion.sampling)
        if len(reply.ids):
            self.progressed = time.monotonic()
        completion.add(reply, snapshot.version)
        if not completion.stop_reason:
            self.add(completion)
        del self.running[completion]
        self._changed.set()

    async def _watch(self) -> None:
        """A long completion is silent until it ends, so the server's count of tokens tells whether it has stalled."""
        counted = None
        while True:
            await asyncio.sleep(min(WATCH_SECONDS, self._timeout / 4))
            if not self._is_busy:
                continue
            with suppress(ServerError):
                before, counted = counted, await self.client.tokens_sampled()
                if before not in (None, counted):
                    self.progressed = time.monotonic()
            if self._is_busy and time.monotonic() - self.progressed > self._timeout:
                raise Unavailable("has stalled")
