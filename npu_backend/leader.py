"""Rank 0 alone runs the loop, and the other ranks follow its engine calls.

So a reward is asked once, about the whole batch, one process writes the logs, and no two ranks can take different
branches.
"""

from collections.abc import Callable
from typing import Any

from jaxrl.engine import Engine, Setup
from jaxrl.models.job_models import check_weights, find_models
from npu_backend.engine import TorchEngine
from npu_backend.ranks import Ranks

LOCAL = ("backend", "describe")


class Leader:
    """Builds engines for rank 0. The other ranks follow the one that was loaded last."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.is_in_call = False

    def build_engine(self, setup: Setup) -> Engine:
        engine: Any = _Followed(self, TorchEngine(setup, self.ranks), setup)
        return engine

    def dismiss(self) -> None:
        self.ranks.from_leader(None)


class _Followed:
    def __init__(self, leader: Leader, engine: TorchEngine, setup: Setup) -> None:
        self._leader, self._engine, self._setup = leader, engine, setup

    def __getattr__(self, name: str) -> Any:
        if name in LOCAL:
            return getattr(self._engine, name)
        method: Callable[..., Any] = getattr(self._engine, name)

        def everywhere(*arguments: Any) -> Any:
            self._leader.is_in_call = True
            to_find = (self._setup.config, self._setup.task)
            self._leader.ranks.from_leader((name, to_find if name == "load" else arguments))
            if name == "load":
                self._leader.ranks.gather("fetched")
            result = method(*arguments)
            self._leader.is_in_call = False
            return result

        return everywhere


def follow(ranks: Ranks) -> None:
    while call := ranks.from_leader():
        name, arguments = call
        if name == "load":
            # From the resolved config, since another host has a cache of its own.
            setup = find_models(*arguments)
            check_weights(setup)
            ranks.gather("fetched")
            engine, arguments = TorchEngine(setup, ranks), ()
        getattr(engine, name)(*arguments)
