"""Between Hugging Face tensors on the host and sharded, stacked weights on the devices."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from jaxrl.engine.roles import Part, RoleSpecs
from jaxrl.errors import log
from jaxrl.formats.quantised import Arrays
from jaxrl.formats.stacks import is_stacked
from jaxrl.jax_backend.modules.network import Parameter, Weights, parameters
from jaxrl.jax_backend.sharding import Layout, to_host

TRAINED_BYTES = 16  # for each value: the float32 weight, its gradient and Adam's two moments


def load_part(part: Part, layout: Layout) -> Weights:
    """Loads a part onto the devices, a shard at a time, so that the host never holds all of a sharded weight."""
    weights: Weights = {}
    for names, same in groupby(parameters_of(part), lambda parameter: list(parameter.tensors())):
        pieces = _quantised_stack(part, names) if part.network.pieces(names[0]) else {}
        for parameter in same:
            read = pieces[parameter.piece].__getitem__ if pieces else partial(_read_shard, part, parameter)
            sharding = layout.sharding(parameter.shape, parameter.axes)
            weights[parameter.name] = jax.make_array_from_callback(parameter.shape, sharding, read)
    return weights


def parameters_of(part: Part) -> list[Parameter]:
    return [parameter for parameter in parameters(part.network) if parameter.tensors().keys() <= part.shapes.keys()]


def log_unsplit(specs: RoleSpecs, layout: Layout) -> None:
    """Warns of what stays whole on each device because the mesh does not divide it, and of what that costs."""
    names: dict[str, list[str]] = {}  # by the axis that stays whole
    extra_bytes = 0.0
    for key, part in (specs.frozen | specs.trained).items():
        for parameter in parameters_of(part):
            for size, axis in zip(parameter.shape, parameter.axes, strict=True):
                if size % layout.shards(axis):
                    split = f"mesh.{layout.mesh_axes(axis)[0]}={layout.shards(axis)} does not divide {size}"
                    names.setdefault(split, []).append(parameter.name)
            held = math.prod(layout.sharding(parameter.shape, parameter.axes).shard_shape(parameter.shape))
            share = math.prod(parameter.shape) / math.prod(map(layout.shards, parameter.axes))
            stored = part.network.pieces(next(iter(parameter.tensors()))).get(parameter.piece, part)
            extra_bytes += (held - share) * (TRAINED_BYTES if key in specs.trained else stored.dtype.itemsize)
    if names:
        listed = "".join(f"\n  {split}: {', '.join(dict.fromkeys(weights))}" for split, weights in names.items())
        cost = tqdm.format_sizeof(extra_bytes, "B")
        log.warning(f"these weights stay whole along an axis, which costs each device {cost} more:{listed}")
    tensor = layout.shards("heads")
    for kv_heads in sorted({spec.network.arch.kv_heads for spec in specs.roles.values()}):
        if kv_heads % tensor:
            log.warning(f"mesh.tensor={tensor} does not divide {kv_heads} key-value heads, so each device holds all.")


def _quantised_stack(part: Part, names: list[str]) -> Arrays:
    pieces = part.network.pieces(names[0])
    stacks = {key: np.empty((len(names), *piece.shape), piece.dtype) for key, piece in pieces.items()}
    for layer, name in enumerate(names):
        for key, piece in part.quantised(name).items():
            stacks[key][layer] = piece
    return stacks


def _read_shard(part: Part, parameter: Parameter, index: tuple[slice, ...]) -> NDArray[Any]:
    has_layers = is_stacked(parameter.name)
    within = index[1:] if has_layers else index
    tensors = [part.read(name, within) for name in parameter.tensors()]
    return np.stack(tensors, dtype=part.dtype, casting="unsafe") if has_layers else tensors[0].astype(part.dtype)


def named_tensors(part: Part, weights: Weights) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yields a part's Hugging Face tensors on the host. They are copies: a view would block its buffer's donation."""
    for parameter in parameters_of(part):
        weight = np.array(to_host(weights[parameter.name]))
        yield from zip(parameter.tensors(), weight if is_stacked(parameter.name) else [weight], strict=True)
