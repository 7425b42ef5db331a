"""Work on files that every rank does beside its steps, such as checksumming its shards of a checkpoint."""

import json
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from jaxrl.distributed.watchdog import Peers
from jaxrl.engine.pools import writer

POLL_SECONDS = 0.02


def start_task(peers: Peers, key: str, task: Callable[[int, int], Any]) -> Future[list[Any]]:
    """This rank's part of `Engine.on_ranks`. The results travel as JSON under `key`, and only rank 0 gets them.

    They use no collective, since the main threads may be inside another by then.
    """

    def work() -> list[Any]:
        try:
            outcome = {"result": task(peers.rank, peers.size)}
        except Exception as error:
            outcome = {"error": f"rank {peers.rank}: {error}"}
        if peers.rank:
            peers.put(f"tasks/{key}/{peers.rank}", json.dumps(outcome))
            return []
        outcomes = [outcome, *map(await_outcome, range(1, peers.size))]
        if errors := [outcome["error"] for outcome in outcomes if "error" in outcome]:
            raise OSError(errors[0])
        return [outcome["result"] for outcome in outcomes]

    def await_outcome(rank: int) -> Any:
        while (text := peers.get(f"tasks/{key}/{rank}")) is None:  # the watchdog notices a rank that has died
            time.sleep(POLL_SECONDS)
        return json.loads(text)

    return writer.submit(work)
