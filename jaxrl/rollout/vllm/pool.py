"""A job's servers, on a thread of their own. The requests of one that fails go to the others, or wait for it."""

import asyncio
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from jaxrl.config import RolloutConfig
from jaxrl.errors import log
from jaxrl.rewards.deadline import settle
from jaxrl.rollout.vllm.client import QUICK_SECONDS, Client, ServerError, Unavailable
from jaxrl.rollout.vllm.completion import ServedCompletion
from jaxrl.rollout.vllm.server import Server
from jaxrl.rollout.vllm.snapshots import Snapshot

SLOTS = 512  # of a server, where rollout.batch_size is auto
MOST_FAILURES = 5  # that a completion meets without gaining a token. It may be what crashes the server
RETRY_SECONDS = 1.0


class PoolFailed(Exception):
    """The servers cannot go on. Its text follows the name of the one at `url` in a sentence."""

    def __init__(self, url: str, problem: str) -> None:
        super().__init__(problem)
        self.url = url


class Pool:
    """Any thread may call its public methods."""

    def __init__(self, clients: Sequence[Client], settings: RolloutConfig) -> None:
        self._newest, self._replaced = dict[str, Snapshot](), set[Snapshot]()
        slots, self._timeout = SLOTS if settings.batch_size == "auto" else settings.batch_size, settings.server_timeout
        self.servers = [Server(client, self._newest, slots, self._timeout) for client in clients]
        self.has_started = False  # until then a failure is a fault of the set-up, which no waiting will mend
        self._loop, self._closing, self._ended = asyncio.new_event_loop(), asyncio.Event(), Future[None]()
        run = partial(self._loop.run_until_complete, self._run())
        self._thread = threading.Thread(target=settle, args=(self._ended, run), name="jaxrl-servers", daemon=True)
        self._thread.start()

    def publish(self, snapshots: Mapping[str, Snapshot]) -> None:
        """No request that is submitted from now on gets older weights than these."""
        self._loop.call_soon_threadsafe(self._publish, snapshots)

    def submit(self, completion: ServedCompletion, server: Server | None = None) -> None:
        self._loop.call_soon_threadsafe(self._route, completion, server)

    def raise_failure(self) -> None:
        if self._ended.done():
            self._ended.result()

    def close(self) -> None:
        """Drops the requests under way, which ends them on the servers too."""
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()
        self._loop.close()

    async def _run(self) -> None:
        tasks = [asyncio.create_task(x) for x in (self._closing.wait(), *map(self._keep_serving, self.servers))]
        ended, others = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in others:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(_unload_adapters(server) for server in self.servers if server.is_up))
        for task in ended:
            task.result()

    def _publish(self, snapshots: Mapping[str, Snapshot]) -> None:
        self._replaced |= {self._newest[role] for role in snapshots if role in self._newest}
        self._newest.update(snapshots)
        # A server may read an adapter's files again for as long as it has its name.
        unused = self._replaced.difference(*(server.loaded for server in self.servers))
        self._replaced -= unused
        for snapshot in unused:
            self._loop.run_in_executor(None, snapshot.remove)
        for server in self.servers:
            server.wake()

    def _route(self, completion: ServedCompletion, server: Server | None = None) -> None:
        """A group, and every turn of its episodes, goes to one server, which has the prompt in its cache."""
        up, key = [one for one in self.servers if one.is_up] or self.servers, completion.request.key
        (server if server and server.is_up else up[(key.step + key.row) % len(up)]).add(completion)

    def _route_again(self, interrupted: Sequence[ServedCompletion] = ()) -> None:
        for completion in [*interrupted, *(x for server in self.servers for x in server.take_waiting())]:
            self._route(completion)

    async def _keep_serving(self, server: Server) -> None:
        url = server.client.url
        while True:
            try:
                await server.serve()
            except ServerError as error:
                problem, since = str(error), server.progressed
                server.is_up = server.is_checked = False
                if not (isinstance(error, Unavailable) and self.has_started):
                    raise PoolFailed(url, problem) from None
            running, waiting = server.take_running(), server.take_waiting()
            unfinished = running + waiting
            for completion in running or waiting:  # those that waited are to blame only if their weights failed
                completion.failures += 1
                if completion.failures == MOST_FAILURES:
                    raise PoolFailed(url, f"{problem}, and has failed {MOST_FAILURES} times on the same requests")
            self._route_again(unfinished)
            await self._await_return(server, problem, since if unfinished else time.monotonic())
            log.info(f"The vLLM server at {url} answers again, and gets the run's weights.")
            server.is_up = True
            self._route_again()

    async def _await_return(self, server: Server, problem: str, since: float) -> None:
        url, has_warned = server.client.url, False
        while True:
            if has_others := any(one.is_up for one in self.servers):
                since = time.monotonic()
            if (left := since + self._timeout - time.monotonic()) <= 0:
                raise PoolFailed(url, f"{problem}, and rollout.server_timeout ({self._timeout:g} s) has passed")
            if not has_warned:
                outcome = "The others go on" if has_others else f"The run waits for it, for up to {left:.0f} s"
                log.warning(f"the vLLM server at {url} {problem}. {outcome}.")
                has_warned = True
            await asyncio.sleep(min(RETRY_SECONDS, self._timeout / 4))
            with suppress(ServerError):
                return await server.reconnect()


async def _unload_adapters(server: Server) -> None:
    with suppress(ServerError, TimeoutError):
        async with asyncio.timeout(QUICK_SECONDS):
            for snapshot in filter(lambda snapshot: snapshot.is_adapter, server.loaded):
                await server.client.unload_adapter(snapshot)
