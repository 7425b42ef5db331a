"""Between Hugging Face tensors on the host and sharded, stacked weights on the devices."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from jaxrl.engine.roles import Part
from jaxrl.formats.names import is_stacked
from jaxrl.formats.quantised import Arrays
from jaxrl.jax_backend.modules.network import Parameter, Weights, parameters
from jaxrl.jax_backend.sharding import Layout, to_host


def load_part(part: Part, layout: Layout) -> Weights:
    """Each device's shard is read by itself, so that the host never holds a whole sharded weight at full width."""
    weights: Weights = {}
    for names, same in groupby(parameters_of(part), lambda each: list(each.tensors())):
        pieces = _quantised_stack(part, names) if part.network.pieces(names[0]) else {}
        for each in same:
            read = pieces[each.piece].__getitem__ if pieces else partial(_read_shard, part, each)
            weights[each.name] = jax.make_array_from_callback(each.shape, layout.sharding(each.shape, each.axes), read)
    return weights


def parameters_of(part: Part) -> list[Parameter]:
    return [each for each in parameters(part.network) if each.tensors().keys() <= part.shapes.keys()]


def _quantised_stack(part: Part, names: list[str]) -> Arrays:
    stacks = {key: np.empty((len(names), *x.shape), x.dtype) for key, x in part.network.pieces(names[0]).items()}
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
    """The way back, one weight at a time. Copies, because a view would keep the buffer from being donated."""
    for parameter in parameters_of(part):
        weight = np.array(to_host(weights[parameter.name]))
        yield from zip(parameter.tensors(), weight if is_stacked(parameter.name) else [weight], strict=True)
