"""The JAX engine on devices that are not there. Its own methods run, but each program is compiled and not executed."""

import math
import re
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import jax
import numpy as np

from jaxrl.engine.memory import Budget, Hardware
from jaxrl.engine.setup import Setup
from jaxrl.jax_backend import decode_weights, devices, engine, generation, offloading, update
from jaxrl.jax_backend.sharding import Layout
from jaxrl.jax_backend.weights import parameters_of

GATHER = re.compile(r"= \(?(.+?)\)? all-gather(?:-start|-done)?\(")


@dataclass
class Programs:
    """By the label that was current, and the program's name."""

    platform: str | None  # only lower for this one, in place of compiling
    label: str = ""
    held: list[Any] = field(default_factory=list)
    peaks: dict[str, int] = field(default_factory=dict)  # on one device, with all that the engine holds meanwhile
    texts: dict[str, str] = field(default_factory=dict)
    _outputs: dict[Any, Any] = field(default_factory=dict)

    @property
    def largest_gather(self) -> int:
        """In values."""
        results = [result for text in self.texts.values() for result in GATHER.findall(text)]
        sizes = [dims for result in results for dims in re.findall(r"\[([\d,]+)\]", result)]
        return max((math.prod(map(int, dims.split(","))) for dims in sizes), default=0)

    def platform_of(self, found: list[Any]) -> str:
        """The platform that sizes the work: that of the lowering, or else the devices' own."""
        return {"cuda": "gpu", None: found[0].platform}.get(self.platform, self.platform)

    def call(self, program: Any, *arguments: Any) -> Any:
        name = f"{self.label}: {program.__name__}"
        leaves, structure = jax.tree.flatten(arguments)
        key = name, structure, *(getattr(x, "shape", None) for x in leaves)  # a pass has several sizes
        if key not in self._outputs:
            self._outputs[key] = self._compile(name, program.trace(*arguments))
        outputs = jax.tree.map(lambda x: shaped(x.shape, x.dtype, x.sharding), self._outputs[key])
        if program.__name__ == "_layer":  # the copy lives until the rollout ends
            self.held += jax.tree.leaves(outputs)
        return outputs

    def _compile(self, name: str, traced: Any) -> Any:
        if self.platform:
            lowered = traced.lower(lowering_platforms=(self.platform,))
            self.texts[name] = lowered.as_text()
            return lowered.out_info
        started, compiled = time.perf_counter(), traced.lower().compile()
        memory, self.texts[name] = compiled.memory_analysis(), compiled.as_text()
        # The compiler counts the program's own arguments. Those that it has dropped have no sharding.
        leaves = partial(jax.tree.leaves, is_leaf=lambda x: x is None)
        inputs = zip(leaves(traced.args_info), leaves(compiled.input_shardings), strict=True)
        others = [(x.shape, x.dtype, size_of(x)) for x in self.held]
        for x in (shaped(x.shape, x.dtype, sharding) for x, sharding in inputs if sharding):
            if (x.shape, x.dtype, size_of(x)) in others:
                others.remove((x.shape, x.dtype, size_of(x)))
        buffers = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        peak = buffers + memory.temp_size_in_bytes + sum(size for *_, size in others)
        self.peaks[name] = max(peak, self.peaks.get(name, 0))
        print(
            f"  compiled {name:32}{peak / 2**30:6.2f} GiB, in {time.perf_counter() - started:.0f} s",
            file=sys.stderr,
        )
        outputs, shardings = compiled.out_info, compiled.output_shardings
        return jax.tree.map(lambda x, sharding: shaped(x.shape, x.dtype, sharding), outputs, shardings)


def shaped(shape: Any, dtype: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def size_of(x: Any) -> int:
    return math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize


@contextmanager
def engine_on(found: list[Any], capacity: int, setup: Setup, programs: Programs) -> Iterator[engine.JaxEngine]:
    def load_part(part: Any, layout: Layout, **_: bool) -> Any:
        weights = {}
        for parameter in parameters_of(part):
            piece = part.network.pieces(next(iter(parameter.tensors()))).get(parameter.piece)
            sharding = layout.sharding(parameter.shape, parameter.axes)
            weights[parameter.name] = shaped(parameter.shape, (piece or part).dtype, sharding)
        programs.held += weights.values()
        return weights

    def zeros_like(tree: Any, memory: str = offloading.DEVICE) -> Any:
        return copied_to(memory, tree)

    def copied_to(memory: str, tree: Any) -> Any:
        copies = jax.tree.map(lambda x: shaped(x.shape, x.dtype, x.sharding.with_memory_kind(memory)), tree)
        programs.held += jax.tree.leaves(copies) * (memory == offloading.DEVICE)
        return copies

    def free(tree: Any) -> None:
        programs.held[:] = (x for x in programs.held if all(x is not freed for freed in jax.tree.leaves(tree)))

    def allocate(empty: Any, *arguments: Any) -> Any:
        with mock.patch.object(jax.numpy, "zeros", lambda shape, dtype, device: shaped(shape, dtype, device)):
            return zeros_like(empty(*arguments))

    zeros_on_host = partial(jax.tree.map, lambda x: np.zeros(x.shape, x.dtype))
    replacements = {
        (devices, "find_devices"): lambda _: found,
        (devices, "memory_per_device"): lambda _: capacity,
        (devices, "use_compile_cache"): lambda: None,
        (Layout, "put"): lambda layout, x, axes=(): shaped(x.shape, x.dtype, layout.sharding(x.shape, axes)),
        (engine, "Hardware"): lambda backend, _, *sizes: Hardware(backend, programs.platform_of(found), *sizes),
        (engine, "to_host"): zeros_on_host,
        (engine, "check_fused_attention"): lambda *_: True,
        (engine, "load_part"): load_part,
        (engine, "zeros_like"): zeros_like,
        (offloading, "copied_to"): copied_to,
        (offloading, "free"): free,
        (update, "copied_to"): copied_to,
        (update, "compiled_adamw"): lambda *x, build=update.compiled_adamw: partial(programs.call, build(*x)),
        (Budget, "require_room_on_host"): lambda *_: None,
        (generation, "to_host"): zeros_on_host,
        (generation, "empty_pages"): partial(allocate, generation.empty_pages),
        (generation, "empty_states"): partial(allocate, generation.empty_states),
        (decode_weights, "_placed"): lambda x, axes, dtype, layout: shaped(
            x.shape, dtype, layout.sharding(x.shape, axes)
        ),
    }
    compiled = {
        engine: ("forward", "encode"),
        generation: ("prefill", "decode", "end_burst"),
        decode_weights: ("_layer",),
        update: ("gradient_norms",),
    }
    for module, names in compiled.items():
        replacements |= {(module, name): partial(programs.call, getattr(module, name)) for name in names}
    with ExitStack() as stack:
        for (owner, name), replacement in replacements.items():
            stack.enter_context(mock.patch.object(owner, name, replacement))
        built = engine.JaxEngine(setup)
        built.load()
        for name in ("_add_gradients", "_add_encoder_gradients"):
            setattr(built, name, partial(programs.call, getattr(built, name)))
        yield built
