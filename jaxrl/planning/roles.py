"""Which weights each role is made of: a base, an optional adapter and a head. Under LoRA the roles share one base."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from converters.architecture import PROJECTIONS, Architecture, Lora, is_lora, is_score
from converters.errors import InputError
from converters.tensors import Index, Shape, require_shapes, shapes_of
from jaxrl.config import Config, PpoConfig
from jaxrl.engine import CRITIC, POLICY, REFERENCE, Setup
from jaxrl.hub import ModelFiles
from jaxrl.randomness import initial_lora

Shapes = dict[str, Shape]  # by Hugging Face name


@dataclass(frozen=True)
class Network:
    arch: Architecture
    dtype: np.dtype[Any]  # of the activations
    heads: tuple[str, ...]
    lora: Lora | None = None

    @cached_property
    def shapes(self) -> Shapes:
        return self.arch.tensor_shapes(self.heads, self.lora)

    def bytes_of(self, prefix: str = "") -> int:
        """Of the weights whose names start with `prefix`, as they are computed with."""
        values = sum(math.prod(shape) for name, shape in self.shapes.items() if name.startswith(prefix))
        return values * self.dtype.itemsize


@dataclass(frozen=True)
class Part:
    """Some of a network's weights that are loaded together, and where their values come from."""

    network: Network
    shapes: Shapes
    dtype: np.dtype[Any]
    read: Callable[[str, Index], NDArray[Any]]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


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

    def resident_bytes(self, per_trained_value: int) -> int:
        frozen = sum(part.size * part.dtype.itemsize for part in self.frozen.values())
        return frozen + per_trained_value * sum(part.size for part in self.trained.values())

    def behind(self, role: str) -> list[str]:
        """The roles that give the outputs of `role`. The policy's include the critic's values."""
        return [name for name in ((POLICY, CRITIC) if role == POLICY else (role,)) if name in self.roles]

    def sizing(self, role: str) -> list[Network]:
        """The networks that size the micro-batches of `role`.

        The reference splits a batch as the policy does, so that equal weights give equal log-probs in bfloat16 too.
        """
        return [self.roles[name].network for name in self.behind(POLICY if role == REFERENCE else role)]

    def describe(self, engine: str, device: str, mesh: Mapping[str, int]) -> str:
        count, policy = math.prod(mesh.values()), self.roles[POLICY].network
        shape = f" ({', '.join(f'{axis}={size}' for axis, size in mesh.items())})" if count > 1 else ""
        trained = f"{sum(part.size for part in self.trained.values()):,} values{' with LoRA' if policy.lora else ''}"
        return f"{engine} on {count} x {device}{shape} in {policy.dtype}, training {trained}."


def cast_roles(setup: Setup, dtype: np.dtype[Any]) -> Cast:
    base = Network(setup.policy.architecture, dtype, ("tokens",))
    policy = replace(base, lora=lora_of(setup.config))
    critic = replace(policy, heads=("value",))
    shared_base = ("base",) if policy.lora else ()
    networks = {POLICY: policy, CRITIC: critic}

    cast = Cast(
        roles={POLICY: RolePlan(policy, shared_base, (POLICY,)), REFERENCE: RolePlan(base, ("base",))},
        frozen={"base": _from_files(base, setup.policy)},
        trained={
            owner: Part(networks[owner], shapes, np.dtype("float32"), partial(_initial, setup, owner, shapes))
            for owner, shapes in trained_shapes(base.arch, setup.config).items()
        },
    )
    if setup.adapter:
        owner = f"model.adapter ({setup.config.model.adapter})"
        require_shapes(owner, shapes_of(setup.adapter.tensors), cast.trained[POLICY].shapes)
        cast.frozen["adapter"] = cast.trained[POLICY]
        cast.roles[REFERENCE] = RolePlan(policy, ("base", "adapter"))
    if _critic(setup.config) == "separate":
        cast.roles[CRITIC] = RolePlan(critic, shared_base, (CRITIC,))
    elif _critic(setup.config) == "shared":
        cast.roles[POLICY] = RolePlan(replace(policy, heads=("tokens", "value")), shared_base, (POLICY, CRITIC))
    for role, model in setup.reward_models.items():
        cast.frozen[role] = _from_files(Network(model.architecture, dtype, ("score",)), model)
        cast.roles[role] = RolePlan(cast.frozen[role].network, (role,))
    return cast


def trained_shapes(arch: Architecture, config: Config) -> dict[str, Shapes]:
    """What a job trains, by the role that owns it."""
    lora, critic = lora_of(config), _critic(config)

    def trained(head: str) -> Shapes:
        shapes = arch.tensor_shapes((head,), lora)
        return {name: shape for name, shape in shapes.items() if not lora or is_lora(name) or is_score(name)}

    owners = {POLICY: trained("tokens")}
    if critic:
        owners[CRITIC] = {name: x for name, x in trained("value").items() if critic == "separate" or is_score(name)}
    return owners


def lora_of(config: Config) -> Lora | None:
    lora = config.model.lora
    if not lora:
        return None
    targets = PROJECTIONS if lora.targets == "all" else lora.targets
    for target in targets:
        if target not in PROJECTIONS:
            key = "model.adapter" if config.model.adapter else "model.lora.targets"
            raise InputError(f"{key}: {target} cannot be adapted. The targets are {', '.join(PROJECTIONS)}, or all.")
    return Lora(lora.rank, lora.alpha, tuple(sorted(set(targets))))


def decays(name: str) -> bool:
    """As in transformers' Trainer, biases and norms do not."""
    return not name.endswith(("bias", "norm.weight"))


def norm_metric(owner: str) -> str:
    return "grad_norm" if owner == POLICY else f"{owner}_grad_norm"


def _critic(config: Config) -> str | None:
    return config.algorithm.critic if isinstance(config.algorithm, PpoConfig) else None


def _from_files(network: Network, model: ModelFiles) -> Part:
    return Part(network, network.shapes, network.dtype, lambda name, index: model.weights[name].read(index))


def _initial(setup: Setup, owner: str, shapes: Shapes, name: str, index: Index) -> NDArray[Any]:
    if is_score(name):
        return np.zeros(shapes[name], np.float32)[index]  # a random critic would add noise to the first advantages
    if not is_lora(name):
        return setup.policy.weights[name].read(index)
    if setup.adapter:
        return setup.adapter.tensors[name][index]
    return initial_lora(setup.config.train.seed, owner, name, shapes[name])[index]
