"""Plays episodes side by side on one thread, so that one which waits for a tool holds up no other."""

from collections.abc import Callable, Collection, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeVar

from jaxrl.distributed import stopping
from jaxrl.engine.phases import phase
from jaxrl.engine.requests import Request
from jaxrl.rewards.deadline import POLL_SECONDS
from jaxrl.rollout.sampler import Session

QUICK_SECONDS = 0.005  # for which the sampler waits for new calls, so that their episodes do not miss a whole burst

Result = TypeVar("Result")
# It yields what it waits for, and is sent the request's Sample or the future's result.
Play = Generator[Request | Future[Any], Any, Result]


def interleave(
    session: Session, plays: Sequence[Play[Result]], check: Callable[[], None] = stopping.check
) -> Generator[tuple[int, Result], None, None]:
    """Yields each play's index and result when it ends. `check` is called often, and raises to give them up."""
    ready: list[tuple[int, Any]] = [(index, None) for index in range(len(plays))]
    sampling, calling = dict[int, int](), dict[Future[Any], int]()  # the index that waits for each
    while ready or sampling or calling:
        new_calls = []
        for index, result in ready:
            try:
                awaited = plays[index].send(result)
            except StopIteration as end:
                yield index, end.value
                continue
            if isinstance(awaited, Request):
                sampling[session.submit(awaited)] = index
            else:
                calling[awaited] = index
                new_calls.append(awaited)
        if calling:
            _wait_briefly(new_calls, others=() if sampling else calling)
        check()
        ready = [(calling.pop(call), call.result()) for call in list(calling) if call.done()]
        if sampling and not ready:
            ready = [(sampling.pop(number), sample) for number, sample in session.step()]


@phase("tools")
def _wait_briefly(new_calls: Collection[Future[Any]], others: Collection[Future[Any]]) -> None:
    wait(new_calls, QUICK_SECONDS)
    wait(others, POLL_SECONDS, FIRST_COMPLETED)
