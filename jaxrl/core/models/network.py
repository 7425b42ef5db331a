"""A decoder split once into its structure and a flat dict of weights, which is all that jit, optax and Orbax see."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxrl.core.models.architecture import Architecture
from jaxrl.core.models.decoder import Decoder
from jaxrl.core.models.layers import Lora

# By Hugging Face name. `model.layers.*.mlp.up_proj.weight` holds that weight of every layer, along its first axis.
Weights = dict[str, Array]
STACKED = "model.layers.*."


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """Its names and shapes in a Hugging Face file, in order."""
        if not self.name.startswith(STACKED):
            return {self.name: self.shape}
        return {self.name.replace("*", str(layer)): self.shape[1:] for layer in range(self.shape[0])}


def tensor_shapes(parameters: list[Parameter]) -> dict[str, tuple[int, ...]]:
    return {name: shape for parameter in parameters for name, shape in parameter.tensors().items()}


@dataclass(frozen=True)
class Network:
    arch: Architecture
    dtype: jnp.dtype  # of the activations
    heads: tuple[str, ...]
    lora: Lora | None = None

    @property
    def parameters(self) -> list[Parameter]:
        return [parameter for _, parameter in _split(self)[1]]

    def bind(self, weights: Mapping[str, Array]) -> Decoder:
        structure, paths = _split(self)
        return nnx.merge(structure, nnx.from_flat_state({path: nnx.Param(weights[each.name]) for path, each in paths}))


@cache
def _split(network: Network) -> tuple[nnx.GraphDef[Decoder], list[tuple[Any, Parameter]]]:
    structure, state = nnx.split(Decoder(network.arch, network.lora, network.heads))
    paths = []
    for path, declared in nnx.to_flat_state(state):
        name = ".".join(map(str, path)).replace("model.layers.", STACKED)
        shape, axes = declared.get_value().shape, declared.get_metadata("axes")
        if name.startswith(STACKED):
            shape, axes = (network.arch.layers, *shape), (None, *axes)
        paths.append((path, Parameter(name, shape, axes)))
    return structure, paths
