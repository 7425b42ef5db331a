"""The seam between rollouts and whatever decodes."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Protocol

from jaxrl.engine.arrays import Metrics
from jaxrl.engine.requests import Request, Sample


class Session(Protocol):
    """Serves any mix of requests as they come. No request changes another's tokens."""

    @property
    def unfinished(self) -> int: ...

    def submit(self, request: Request) -> int:
        """Queues a request. Returns its number, counted from 0."""

    def step(self) -> list[tuple[int, Sample]]:
        """Works for a moment, and returns the number and result of each request that has finished."""


class Sampler(Protocol):
    def session(self, roles: Collection[str] = ()) -> AbstractContextManager[Session]:
        """Starts to serve with the weights as they are now. On the engine, they must not change until the session ends.

        Where requests come at different times, `roles` are those that they will have, so that none waits for its role.
        """

    def take_metrics(self) -> Metrics:
        """Returns the figures of the sessions since the last call."""


def sample(sampler: Sampler, requests: Sequence[Request]) -> list[Sample]:
    """Serves the requests, and returns their results in order."""
    return list(in_order(sampler, requests, len(requests)))


def in_order(sampler: Sampler, requests: Iterable[Request], queue: int) -> Iterator[Sample]:
    """Serves a stream of requests with between `queue` and twice as many under way, and yields the results in order."""
    stream, finished, done = iter(requests), dict[int, Sample](), 0
    with sampler.session() as session:
        while True:
            if session.unfinished < queue and len(finished) < 16 * queue:  # those wait for a slow one before them
                for request in islice(stream, 2 * queue - session.unfinished):
                    session.submit(request)
            if not session.unfinished:
                return
            finished.update(session.step())
            while done in finished:
                yield finished.pop(done)
                done += 1
