"""A decoder split once into its structure and a flat dict of weights, which is all that jit, optax and Orbax see."""

from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from numpy.typing import NDArray

from jaxrl.engine.roles import Network
from jaxrl.formats.names import VISION_ENCODER, component_of, is_expert, module_of
from jaxrl.formats.stacks import is_stacked, unstacked
from jaxrl.jax_backend.modules.decoder import Decoder
from jaxrl.jax_backend.modules.experts import in_stack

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
        """The names and shapes of its tensors in a Hugging Face file, in order."""
        if not is_stacked(self.name):
            return {self.name: self.shape}
        name = self.name.removesuffix(f".{self.piece}")
        return dict.fromkeys(unstacked(name, self.shape[0]), self.shape[1:])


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
        weights = self.frozen | {name: weight for owner in self.trains for name, weight in trained[owner].items()}
        return weights | {name: weights[name] * factor for name, factor in _lora_factors(self.network).items()}

    def bind(self, trained: Trained) -> Decoder:
        weights = self.weights(trained)
        return bind(self.network, weights | experts_in_stacks({name: weights[name] for name in self.frozen}))


def experts_in_stacks(weights: Weights, layer: int | None = None) -> Weights:
    """The experts among weights that need no gradient, to be read where they lie. They are one layer's, or all."""
    experts = {name: stack for name, stack in weights.items() if is_expert(name)}
    return {name: in_stack(x, jnp.arange(len(x)) if layer is None else layer) for name, x in experts.items()}


def sharing_once(first: Role, *others: Role) -> list[Role]:
    """The roles with None for each weight that the first has too, since a compiler counts each argument's memory."""
    roles = [first]
    for role in others:
        shared: Any = {name: None for name, weight in role.frozen.items() if weight is first.frozen.get(name)}
        roles.append(replace(role, frozen=role.frozen | shared))
    return roles


def made_whole(role: Role, first: Role) -> Role:
    """Undoes `sharing_once` for one role."""
    shared = {name: first.frozen[name] for name, weight in role.frozen.items() if weight is None}
    return replace(role, frozen=role.frozen | shared)


def bind(network: Network, weights: Weights) -> Decoder:
    """The network's decoder, with these values for its weights."""
    structure, paths = _split(network)
    state = {path: nnx.Param(weights[parameter.name]) for path, parameter in paths}
    return nnx.merge(structure, nnx.from_flat_state(state))


@cache
def _lora_factors(network: Network) -> dict[str, NDArray[np.float32]]:
    """The factors on B that give a module its own scale, since the layers of a stack are computed with one."""
    if not (lora := network.lora):
        return {}
    scaled = {f"{path}.lora_B.weight" for path, _ in lora.scales}
    factors = {}
    for parameter in (parameter for parameter in parameters(network) if scaled & parameter.tensors().keys()):
        scales = np.array([lora.scale(module_of(name)) for name in parameter.tensors()], np.float32)
        factors[parameter.name] = scales.reshape(-1, *[1] * (len(parameter.shape) - 1)) / (lora.alpha / lora.rank)
    return factors


@cache
def _split(network: Network) -> tuple[nnx.GraphDef[Decoder], list[tuple[Any, Parameter]]]:
    structure, state = nnx.split(Decoder(network.arch, network.lora, network.heads, network.quantization))
    paths, stacks = [], network.arch.stacks
    for path, declared in nnx.to_flat_state(state):
        name = ".".join(map(str, path)).replace("tower.layers.", "tower.layers.*.")
        shape, axes = declared.get_value().shape, declared.get_metadata("axes")
        if is_stacked(name):
            vision = network.arch.vision if component_of(name) == VISION_ENCODER else None
            shape, axes = (vision.layers if vision else len(stacks[name.split(".")[2]]), *shape), (None, *axes)
        paths.append((path, Parameter(name, shape, axes)))
    return structure, paths
