"""A decoder split once into its structure and a flat dict of weights, which is all that jit, optax and Orbax see."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import jax
from flax import nnx
from jax import Array

from jaxrl.engine.roles import Network
from jaxrl.formats.names import VISION_ENCODER, component_of, is_stacked
from jaxrl.jax_backend.modules.decoder import Decoder

# By Hugging Face name. `model.layers.*.mlp.up_proj.weight` holds that weight of every layer, along its first axis.
Weights = dict[str, Array]
Trained = dict[str, Weights]  # float32, by the role that owns them


class Parameter(NamedTuple):
    name: str
    shape: tuple[int, ...]
    axes: tuple[str | None, ...]

    @property
    def piece(self) -> str:
        """Which piece of a quantised weight it is, if any."""
        return self.name.partition(".weight.")[2]

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """Its names and shapes in a Hugging Face file, in order."""
        if not is_stacked(self.name):
            return {self.name: self.shape}
        name = self.name.removesuffix(f".{self.piece}")
        return {name.replace("*", str(layer)): self.shape[1:] for layer in range(self.shape[0])}


def parameters(network: Network) -> list[Parameter]:
    return [parameter for _, parameter in _split(network)[1]]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Role:
    frozen: Weights
    network: Network = field(metadata={"static": True})
    trains: tuple[str, ...] = field(metadata={"static": True})  # the owners of its trained weights
    trains_vision_encoder: bool = field(default=False, metadata={"static": True})

    def weights(self, trained: Trained) -> Weights:
        return self.frozen | {name: weight for owner in self.trains for name, weight in trained[owner].items()}

    def bind(self, trained: Trained) -> Decoder:
        return bind(self.network, self.weights(trained))


def sharing_once(first: Role, *others: Role) -> list[Role]:
    """Leaves out the weights that they have in common with the first: a compiler counts each argument's memory."""
    own: Any = [
        {name: None if x is first.frozen.get(name) else x for name, x in role.frozen.items()} for role in others
    ]
    return [first, *(replace(role, frozen=frozen) for role, frozen in zip(others, own, strict=True))]


def made_whole(role: Role, first: Role) -> Role:
    return replace(role, frozen={name: first.frozen[name] if x is None else x for name, x in role.frozen.items()})


def bind(network: Network, weights: Weights) -> Decoder:
    structure, paths = _split(network)
    return nnx.merge(structure, nnx.from_flat_state({path: nnx.Param(weights[each.name]) for path, each in paths}))


@cache
def _split(network: Network) -> tuple[nnx.GraphDef[Decoder], list[tuple[Any, Parameter]]]:
    structure, state = nnx.split(Decoder(network.arch, network.lora, network.heads, network.quantization))
    paths = []
    for path, declared in nnx.to_flat_state(state):
        name = ".".join(map(str, path)).replace(".layers.", ".layers.*.")
        shape, axes = declared.get_value().shape, declared.get_metadata("axes")
        if is_stacked(name):
            stack = network.arch.vision if component_of(name) == VISION_ENCODER else network.arch
            assert stack
            shape, axes = (stack.layers, *shape), (None, *axes)
        paths.append((path, Parameter(name, shape, axes)))
    return structure, paths
