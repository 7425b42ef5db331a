"""Which weights each role is made of: a base, an optional adapter and a head. Under LoRA the roles share one base."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from converters.errors import InputError
from converters.tensors import require_shapes
from jaxrl.core.models.architecture import PROJECTIONS, read_architecture
from jaxrl.core.models.decoder import Decoder
from jaxrl.core.models.layers import Lora
from jaxrl.core.models.network import Network, Parameter, Weights, tensor_shapes
from jaxrl.engine import CRITIC, POLICY, REFERENCE, Setup
from jaxrl.hub import ModelFiles
from jaxrl.randomness import initial_lora

Trained = dict[str, Weights]  # float32, by the role that owns them


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Role:
    frozen: Weights
    network: Network = field(metadata={"static": True})
    trains: tuple[str, ...] = field(metadata={"static": True})  # the owners of its trained weights

    def bind(self, trained: Trained) -> Decoder:
        own = {name: weight for owner in self.trains for name, weight in trained[owner].items()}
        return self.network.bind(self.frozen | own)


@dataclass(frozen=True)
class Part:
    """Weights that are loaded together, and where their values come from."""

    parameters: list[Parameter]
    dtype: jnp.dtype
    read: Callable[[str, tuple[int, ...], tuple[slice, ...]], NDArray[Any]]  # (name, shape, slice) of one tensor

    @property
    def size(self) -> int:
        return sum(math.prod(parameter.shape) for parameter in self.parameters)


@dataclass(frozen=True)
class RolePlan:
    network: Network
    frozen: tuple[str, ...] = ()  # keys of Cast.frozen
    trains: tuple[str, ...] = ()  # keys of Cast.trained


@dataclass(frozen=True)
class Cast:
    """Every role of a job, before any weight is read."""

    roles: dict[str, RolePlan]
    frozen: dict[str, Part]
    trained: dict[str, Part]
    files: list[tuple[ModelFiles, Network]]  # each model, and the network that its tensors must fit

    @property
    def resident_bytes(self) -> int:
        """A trained weight also has a gradient and two Adam moments."""
        frozen = sum(part.size * part.dtype.itemsize for part in self.frozen.values())
        return frozen + sum(16 * part.size for part in self.trained.values())


def cast_roles(setup: Setup, dtype: jnp.dtype) -> Cast:
    exact = jnp.dtype("float32")
    base = Network(read_architecture(setup.policy), dtype, ("tokens",))
    policy = replace(base, lora=_lora(setup))
    critic = replace(policy, heads=("value",))
    shared_base = ("base",) if policy.lora else ()

    def trainable(network: Network) -> list[Parameter]:
        return [each for each in network.parameters if not policy.lora or _is_lora(each.name) or _is_head(each.name)]

    cast = Cast(
        roles={POLICY: RolePlan(policy, shared_base, (POLICY,)), REFERENCE: RolePlan(base, ("base",))},
        frozen={"base": Part(base.parameters, dtype, partial(_from_files, setup.policy))},
        trained={POLICY: Part(trainable(policy), exact, partial(_initial, setup, POLICY))},
        files=[(setup.policy, base)],
    )
    if setup.adapter:
        _require_fit(setup, trainable(policy))
        cast.frozen["adapter"] = cast.trained[POLICY]
        cast.roles[REFERENCE] = RolePlan(policy, ("base", "adapter"))
    if setup.critic == "separate":
        cast.trained[CRITIC] = Part(trainable(critic), exact, partial(_initial, setup, CRITIC))
        cast.roles[CRITIC] = RolePlan(critic, shared_base, (CRITIC,))
    elif setup.critic == "shared":
        head = [each for each in critic.parameters if _is_head(each.name)]
        cast.trained[CRITIC] = Part(head, exact, partial(_initial, setup, CRITIC))
        cast.roles[POLICY] = RolePlan(replace(policy, heads=("tokens", "value")), shared_base, (POLICY, CRITIC))
    for role, model in setup.reward_models.items():
        network = Network(read_architecture(model), dtype, ("score",))
        cast.frozen[role] = Part(network.parameters, dtype, partial(_from_files, model))
        cast.roles[role] = RolePlan(network, (role,))
        cast.files.append((model, network))
    return cast


def _is_lora(name: str) -> bool:
    return ".lora_" in name


def _is_head(name: str) -> bool:
    return name.startswith("score.")


def _from_files(model: ModelFiles, name: str, _: tuple[int, ...], index: tuple[slice, ...]) -> NDArray[Any]:
    return model.weights.read(name, index)


def _initial(setup: Setup, owner: str, name: str, shape: tuple[int, ...], index: tuple[slice, ...]) -> NDArray[Any]:
    if _is_head(name):
        return np.zeros(shape, np.float32)[index]  # a random critic would add noise to the first advantages
    if not _is_lora(name):
        return setup.policy.weights.read(name, index)
    if setup.adapter:
        return setup.adapter.tensors[name][index]
    return initial_lora(setup.config.train.seed, owner, name, shape)[index]


def _lora(setup: Setup) -> Lora | None:
    lora = setup.config.model.lora
    if not lora:
        return None
    targets = PROJECTIONS if lora.targets == "all" else lora.targets
    for target in targets:
        if target not in PROJECTIONS:
            key = "model.adapter" if setup.adapter else "model.lora.targets"
            raise InputError(f"{key}: {target} cannot be adapted. The targets are {', '.join(PROJECTIONS)}, or all.")
    return Lora(lora.rank, lora.alpha, tuple(sorted(set(targets))))


def _require_fit(setup: Setup, parameters: list[Parameter]) -> None:
    assert setup.adapter
    found = {name: tensor.shape for name, tensor in setup.adapter.tensors.items()}
    require_shapes(f"model.adapter ({setup.config.model.adapter})", found, tensor_shapes(parameters))
