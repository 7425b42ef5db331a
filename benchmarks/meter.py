"""Times an engine's passes, and counts the work that they and the rollouts cannot avoid."""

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
from jaxrl.engine.sequences import Batch, common_prefix
from jaxrl.rollout.rollout import Rollout
from jaxrl.rollout.worker import RolloutWorker

ENGINES = {"jax": "jaxrl.jax_backend.engine:JaxEngine", "torch": "npu_backend.engine:TorchEngine"}


class Meter:
    """A phase's `operations` are those of the weights' matmuls, and its `bytes` the weights that decoding reads."""

    def __init__(self, engine: str, step: Callable[[], int]) -> None:
        self.phases: list[dict[str, Counter[str]]] = []  # for each step
        self._step = step
        for name in ("load", "forward", "update"):
            _observe(pkgutil.resolve_name(ENGINES[engine]), name, getattr(self, f"_{name}"))
        _observe(RolloutWorker, "roll_out", self._roll_out)

    def count_rollout(self, prompts: Sequence[Ints], lengths: Sequence[int]) -> None:
        """Counts a rollout's work. Its seconds are in the step's metrics, since rewards run within the same call."""
        network = self._specs.roles[POLICY].network
        (layers, head), tokens = _values(network), sum(lengths)
        operations = 2 * (layers * (_distinct(prompts) + tokens) + head * tokens)
        read = max(lengths) * (layers + head) * network.dtype.itemsize
        self._add("rollout", tokens=tokens, operations=operations, bytes=read)

    def _load(self, _: float, __: None, engine: Any) -> None:
        self._specs = engine.budget.footprint.specs

    def _roll_out(self, _: float, rollout: Rollout, *__: Any) -> None:
        self.count_rollout([x.example.ids for x in rollout.completions], [len(x.ids) for x in rollout.completions])

    def _forward(self, seconds: float, _: Any, __: Any, role: str, batch: Batch) -> None:
        self._add("reward" if role.startswith("rewards") else role, seconds=seconds, **self._pass(role, batch, 1))

    def _update(self, seconds: float, _: Any, __: Any, objective: Any, *___: Any) -> None:
        """Under LoRA, the way back costs as much as the way there."""
        self._add("update", seconds=seconds, **self._pass(POLICY, objective.batch, 2))

    def _pass(self, role: str, batch: Batch, ways: int) -> dict[str, int]:
        operations, tokens = 0, _distinct([sequence.ids[:-1] for sequence in batch])
        for network in (self._specs.roles[name].network for name in self._specs.behind(role)):
            layers, head = _values(network)
            scored = int(batch.loss_mask.sum()) * ("tokens" in network.heads)
            operations += 2 * ways * (layers * tokens + head * scored)
        return {"tokens": tokens, "operations": operations}

    def _add(self, phase: str, **figures: float) -> None:
        self.phases += [defaultdict(Counter) for _ in range(self._step() + 1 - len(self.phases))]
        self.phases[-1][phase].update(figures)


def _observe(owner: type, name: str, note: Callable[..., None]) -> None:
    """Has every call of a method reported to `note`, with its seconds, its result and its arguments."""
    method = getattr(owner, name)

    def observed(*arguments: Any, **options: Any) -> Any:
        started = time.perf_counter()
        result = method(*arguments, **options)
        note(time.perf_counter() - started, result, *arguments)
        return result

    setattr(owner, name, observed)


def _values(network: Any) -> tuple[int, int]:
    """Those that a token meets in the layers' matrices, and in the head."""
    arch = network.arch
    shapes = (shape for kind in arch.kinds for shape in arch.layer_projections(kind).values())
    layers = sum(math.prod(shape[-2:]) * (arch.experts.active if len(shape) == 3 else 1) for shape in shapes)
    return layers, arch.vocabulary * arch.hidden_size


def _distinct(sequences: Sequence[Ints]) -> int:
    """A prefix that several share counts once."""
    ordered = sorted(sequences, key=np.ndarray.tolist)
    return sum(map(len, ordered)) - sum(common_prefix(*pair) for pair in pairwise(ordered))
