"""Between Hugging Face tensors on the host and sharded, stacked weights on the devices."""

import math
from collections.abc import Container, Iterator
from functools import partial
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray
from tqdm import tqdm

from jaxrl.engine.roles import Part, RoleSpecs
from jaxrl.errors import log
from jaxrl.formats.names import is_expert
from jaxrl.formats.quantised import Arrays
from jaxrl.formats.stacks import is_stacked
from jaxrl.jax_backend.modules.network import Parameter, Weights, parameters
from jaxrl.jax_backend.sharding import Layout, to_host

TRAINED_BYTES = 16  # for each value: the float32 weight, its gradient and Adam's two moments
# An older XLA widens a whole stack before the scan, which takes more scratch space than narrow weights save.
WIDENS_BY_LAYER = jax.__version_info__ >= (0, 12)


def load_part(part: Part, layout: Layout, is_frozen: bool = False) -> Weights:
    """Loads a part onto the devices, a shard at a time, so that the host never holds all of a sharded weight."""
    weights: Weights = {}
    for names, same in groupby(parameters_of(part), lambda parameter: list(parameter.tensors())):
        if is_expert(names[0]):
            weights |= _load_by_layer(part, names, list(same), layout)
            continue
        pieces = _quantised_stack(part, names) if part.network.pieces(names[0]) else {}
        for parameter in same:
            read = pieces[parameter.piece].__getitem__ if pieces else partial(_read_shard, part, parameter, is_frozen)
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
                    sizes = {name: layout.mesh.shape[name] for name in layout.mesh_axes(axis)}
                    over = " x ".join(f"mesh.{name}={count}" for name, count in sizes.items() if count > 1)
                    split = f"{over} does not divide {size}"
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
    for delta in dict.fromkeys(spec.network.arch.delta for spec in specs.roles.values()):
        if delta and delta.head_shards(tensor) < tensor:
            heads = f"the delta layers' {delta.key_heads} key heads"
            log.warning(f"mesh.tensor={tensor} does not divide {heads}, so each device computes all.")


def _load_by_layer(part: Part, names: list[str], stacks: list[Parameter], layout: Layout) -> Weights:
    """Loads one weight or its pieces, a layer at a time. A stack of experts may be most of a model."""
    weights, pieces = {}, part.network.pieces(names[0])
    for stack in stacks:
        dtype = pieces.get(stack.piece, part).dtype
        weights[stack.name] = jnp.zeros(stack.shape, dtype, device=layout.sharding(stack.shape, stack.axes))
    for layer, name in enumerate(names):
        arrays = part.quantised(name) if pieces else {}
        for stack in stacks:
            read = arrays[stack.piece].__getitem__ if pieces else partial(_read_as_held, part, name)
            shape, axes = stack.shape[1:], stack.axes[1:]
            values = jax.make_array_from_callback(shape, layout.sharding(shape, axes), read)
            # Waiting keeps the host from reading ahead.
            weights[stack.name] = _set_layer(weights[stack.name], layer, values, stack.axes, layout).block_until_ready()
    return weights


@partial(jax.jit, static_argnames=("axes", "layout"), donate_argnames="stack")
def _set_layer(stack: Array, layer: int, values: Array, axes: tuple[str | None, ...], layout: Layout) -> Array:
    return layout.constrain(jax.lax.dynamic_update_index_in_dim(stack, values, layer, axis=0), axes)


def _read_as_held(part: Part, name: str, index: tuple[slice, ...]) -> NDArray[Any]:
    return part.read(name, index).astype(part.dtype, copy=False)


def _quantised_stack(part: Part, names: list[str]) -> Arrays:
    pieces = part.network.pieces(names[0])
    stacks = {key: np.empty((len(names), *piece.shape), piece.dtype) for key, piece in pieces.items()}
    for layer, name in enumerate(names):
        for key, piece in part.quantised(name).items():
            stacks[key][layer] = piece
    return stacks


def _read_shard(part: Part, parameter: Parameter, is_frozen: bool, index: tuple[slice, ...]) -> NDArray[Any]:
    has_layers = is_stacked(parameter.name)
    within = index[1:] if has_layers else index
    tensors = [part.read(name, within) for name in parameter.tensors()]
    if not has_layers:
        return tensors[0].astype(part.dtype)
    # Frozen layers that were saved in bfloat16 stay so, and the scan widens each in its turn. That changes no result.
    is_narrow = WIDENS_BY_LAYER and is_frozen and part.bodies and all(x.dtype == jnp.bfloat16 for x in tensors)
    return np.stack(tensors, dtype=jnp.bfloat16 if is_narrow else part.dtype, casting="unsafe")


def named_tensors(part: Part, weights: Weights) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yields a part's Hugging Face tensors on the host. They are copies: a view would block its buffer's donation."""
    for parameter in parameters_of(part):
        weight = np.array(to_host(weights[parameter.name]))
        yield from zip(parameter.tensors(), weight if is_stacked(parameter.name) else [weight], strict=True)


def chosen_tensors(
    part: Part, weights: Weights, names: Container[str], dtype: np.dtype[Any]
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yields those of a part's tensors that have these names, on the host. No other layer leaves the devices."""
    for parameter in parameters_of(part):
        if chosen := {name: layer for layer, name in enumerate(parameter.tensors()) if name in names}:
            layers = np.array(list(chosen.values())) if is_stacked(parameter.name) else None
            yield from zip(chosen, to_host(_layers_as(weights[parameter.name], layers, dtype)), strict=True)


@partial(jax.jit, static_argnames="dtype")
def _layers_as(weight: Array, layers: NDArray[Any] | None, dtype: np.dtype[Any]) -> Array:
    return (weight[None] if layers is None else weight[layers]).astype(dtype)
