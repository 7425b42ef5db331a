"""Steps that a GPU or an NPU captures once and then replays, since Python is slower to launch kernels than they run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

CLASSES = {"cuda": "CUDAGraph", "npu": "NPUGraph"}


class Graph:
    def __init__(self, step: Callable[[], Tensor], inputs: Any, other: "Graph | None") -> None:
        """`step` reads the tensors of `inputs`, and has run before. It shares scratch memory with the `other` graph."""
        kind = tensors_of(inputs)[0].device.type
        api, pool = getattr(torch, kind), other._graph.pool() if other else None
        self._graph: Any = getattr(api, CLASSES[kind])()
        self._inputs = inputs
        # A capture that fails would leave its own stream selected.
        with api.stream(api.current_stream()), api.graph(self._graph, pool, capture_error_mode="thread_local"):
            self._output = step()

    def load(self, inputs: Any) -> Any:
        """Copies new inputs into its own, and returns those."""
        for held, new in zip(tensors_of(self._inputs), tensors_of(inputs), strict=True):
            held.copy_(new)
        return self._inputs

    def replay(self) -> Tensor:
        """The result holds until any graph is replayed again."""
        self._graph.replay()
        return self._output


def tensors_of(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if x is not None]
