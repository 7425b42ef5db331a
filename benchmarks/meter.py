"""Times an engine's calls apart from compiling, and counts the work that each of them cannot avoid."""

import math
import pkgutil
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from jaxrl.config.roles import POLICY
from jaxrl.engine.arrays import Ints
from jaxrl.engine.requests import Request, Sample
from jaxrl.engine.sequences import Batch, common_prefix

ENGINES = {"jax": "jaxrl.jax_backend.engine:JaxEngine", "torch": "npu_backend.engine:TorchEngine"}


class Meter:
    """A phase's `operations` are those of the weights' matmuls, and its `bytes` the weights that decoding reads."""

    def __init__(self, side: str, step: Callable[[], int]) -> None:
        self.phases: list[dict[str, Counter[str]]] = []  # for each step
        self._step, self._compiling = step, list[tuple[float, float]]()
        engine = pkgutil.resolve_name(ENGINES[side])
        for name in ("decode", "forward", "update"):
            setattr(engine, name, self._timed(getattr(engine, name), getattr(self, f"_{name}")))
        if side == "jax":
            pkgutil.resolve_name("jax.monitoring:register_event_time_span_listener")(self._note)

    def compiling(self, step: int) -> float:
        return sum(phase["compiling"] for phase in self.phases[step].values())

    def _note(self, event: str, start: float, end: float, **_: object) -> None:
        if "/compile/" in event:  # a span ends after those that it holds, and replaces them
            self._compiling = [*(span for span in self._compiling if span[0] < start), (start, end)]

    def _timed(self, method: Any, count: Any) -> Any:
        def timed(engine: Any, *arguments: Any) -> Any:
            self._compiling, started = [], time.perf_counter()
            result = method(engine, *arguments)
            seconds, compiling = time.perf_counter() - started, sum(end - start for start, end in self._compiling)
            name, work = count(engine.budget.footprint.specs, result, *arguments)
            self.phases += [defaultdict(Counter) for _ in range(self._step() + 1 - len(self.phases))]
            self.phases[-1][name].update(work, seconds=seconds - compiling, compiling=compiling)
            return result

        return timed

    def _decode(self, specs: Any, samples: Sequence[Sample], requests: Sequence[Request]) -> Any:
        network, lengths = specs.roles[requests[0].role].network, [len(sample.ids) for sample in samples]
        (layers, head), tokens = _values(network), sum(lengths)
        operations = 2 * (layers * (_distinct([request.prompt for request in requests]) + tokens) + head * tokens)
        read = max(lengths) * (layers + head) * network.dtype.itemsize
        return "rollout", {"tokens": tokens, "operations": operations, "bytes": read}

    def _forward(self, specs: Any, _: Any, role: str, batch: Batch) -> Any:
        return "reward" if role.startswith("rewards") else role, _pass(specs, role, batch, 1)

    def _update(self, specs: Any, _: Any, objective: Any, __: float) -> Any:
        """Under LoRA, the way back costs as much as the way there."""
        return "update", _pass(specs, POLICY, objective.batch, 2)


def _pass(specs: Any, role: str, batch: Batch, ways: int) -> dict[str, int]:
    operations, tokens = 0, _distinct([sequence.ids[:-1] for sequence in batch])
    for network in (specs.roles[name].network for name in specs.behind(role)):
        layers, head = _values(network)
        operations += 2 * ways * (layers * tokens + head * int(batch.loss_mask.sum()) * ("tokens" in network.heads))
    return {"tokens": tokens, "operations": operations}


def _values(network: Any) -> tuple[int, int]:
    """In the layers' matrices, and in the head."""
    arch = network.arch
    return arch.layers * sum(map(math.prod, arch.projections.values())), arch.vocabulary * arch.hidden_size


def _distinct(sequences: Sequence[Ints]) -> int:
    """A prefix that several share counts once."""
    ordered = sorted(sequences, key=np.ndarray.tolist)
    return sum(map(len, ordered)) - sum(common_prefix(*pair) for pair in pairwise(ordered))
