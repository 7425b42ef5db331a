"""The simulated NPU's graphs. A capture changes no tensor, and a replay repeats its ops on the same memory."""

import os
from contextlib import contextmanager
from functools import partial

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_flatten, tree_leaves

capturing = None  # a Graph
streams = ["default"]  # the last one is selected


@contextmanager
def stream(chosen):
    before, streams[-1] = streams[-1], chosen
    try:
        yield
    finally:
        streams[-1] = before


@contextmanager
def capture(graph, pool=None, stream=None, auto_dispatch_capture=False, capture_error_mode="global"):
    """As in torch-npu, a capture that cannot begin or end leaves its stream selected."""
    global capturing
    assert streams[-1] == "default"
    streams[-1] = "capture"
    graph.count("captures")
    if os.environ.get("TASK_QUEUE_ENABLE") == "2":
        raise RuntimeError("Do not support TASK_QUEUE_ENABLE = 2 during NPU graph capture.\n[ERROR] ERR00007")
    capturing = graph
    try:
        yield
    finally:
        capturing = None
        graph.end()
    streams[-1] = "default"


class Graph:
    def __init__(self, count):
        """`count` is told of each capture and replay, and of each op that a replay runs."""
        self.count, self._steps, self._overwritten, self._problem = count, [], [], None
        self._own = {}  # the tensors that it made, by their memory

    def pool(self):
        return id(self)

    def refuse(self, problem):
        self._problem = RuntimeError(f"{problem}, which a capture does not allow")
        raise self._problem

    def record(self, op, args, kwargs):
        """Runs the op, for the shapes of its results. `end` takes that back."""
        written = [x for x, kind in zip(args, op._schema.arguments, strict=False) if kind.is_write]
        written += [kwargs["out"]] if "out" in kwargs else []
        self._overwritten += [(x, x.clone()) for x in written]
        result, (leaves, structure) = op(*args, **kwargs), tree_flatten((args, kwargs))
        read = {_memory(x) for x in leaves if torch.is_tensor(x)}
        made = [x for x in tree_leaves(result) if _memory(x) not in read]
        self._own |= {_memory(x): x for x in made}
        if made or written:  # and is not a view
            self._steps.append((op, list(map(self._address, leaves)), structure, made))
        return result

    def end(self):
        while self._overwritten:
            tensor, before = self._overwritten.pop()
            tensor.copy_(before)
        for tensor in self._own.values():
            tensor.fill_(torch.nan if tensor.is_floating_point() else 1)
        if self._problem:
            raise self._problem

    def replay(self):
        self.count("replays")
        for op, addresses, structure, made in self._steps:
            self.count(op)
            args, kwargs = structure.unflatten([find() for find in addresses])
            for held, new in zip(made, tree_leaves(op(*args, **kwargs)), strict=False):
                held.copy_(new)

    def _address(self, x):
        """A function that finds an argument again. A graph keeps no memory alive but its own."""
        if not torch.is_tensor(x) or _memory(x) in self._own:
            return lambda: x
        return partial(
            _tensor_at, _memory(x), x.untyped_storage().data_ptr(), x.dtype, x.storage_offset(), x.shape, x.stride()
        )


def _memory(tensor):
    return StorageWeakRef(tensor.untyped_storage())


def _tensor_at(memory, address, dtype, *layout):
    storage = torch.UntypedStorage._new_with_weak_ptr(memory.cdata)
    if storage is None or storage.data_ptr() != address:  # FSDP2 and offloading keep a storage, and resize it
        raise RuntimeError("A graph reads memory that was freed after its capture")
    return torch.empty(0, dtype=dtype).set_(storage, *layout)
