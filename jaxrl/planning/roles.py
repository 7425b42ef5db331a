"""Which weights each role is made of: a base, an optional adapter and a head. Under LoRA the roles share one base."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from converters.architecture import EMBEDDING, PROJECTIONS, SCORE_BIAS, Architecture, Lora, is_lora, is_score
from converters.errors import InputError
from converters.tensors import Index, Shape, require_shapes, shapes_of
from jaxrl.config import Config
from jaxrl.config.algorithms import PpoConfig
from jaxrl.engine import CRITIC, POLICY, REFERENCE, Setup
from jaxrl.hub import Model, ModelFiles
from jaxrl.randomness import initial_lora

Shapes = dict[str, Shape]  # by Hugging Face name
FLOAT32 = np.dtype("float32")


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
    base: ModelFiles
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

    dtype: np.dtype[Any]
    roles: dict[str, RolePlan] = field(default_factory=dict)
    frozen: dict[str, Part] = field(default_factory=dict)
    trained: dict[str, Part] = field(default_factory=dict)

    @property
    def width(self) -> int:
        """What divides this divides the width of every model."""
        return math.gcd(*(plan.network.arch.width for plan in self.roles.values()))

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
        count, values = math.prod(mesh.values()), sum(part.size for part in self.trained.values())
        shape = f" ({', '.join(f'{axis}={size}' for axis, size in mesh.items())})" if count > 1 else ""
        trained = (
            f", training {values:,} values{' with LoRA' if self.roles[POLICY].network.lora else ''}" if values else ""
        )
        return f"{engine} on {count} x {device}{shape} in {self.dtype}{trained}."

    def add_frozen(self, role: str, model: Model, head: str) -> None:
        network = self._network(model, head, model.adapter.lora if model.adapter else None)
        keys = [self._body(role, model, network)]
        if added := _added_shapes(network):
            keys.append(f"{role}.added")
            self.frozen[keys[-1]] = Part(network, model.base, added, FLOAT32, partial(_initial, 0, role, model, added))
        self.roles[role] = RolePlan(network, tuple(keys))

    def add_trained(self, role: str, model: Model, head: str, config: Config) -> None:
        network = self._network(model, head, model.adapter.lora if model.adapter else lora_of(config))
        shapes = _added_shapes(network) if network.lora else network.shapes
        read = partial(_initial, config.train.seed, role, model, shapes)
        self.trained[role] = Part(network, model.base, shapes, FLOAT32, read)
        self.roles[role] = RolePlan(network, (self._body(role, model, network),) if network.lora else (), (role,))

    def add_shared_critic(self, model: Model) -> None:
        policy = self.roles[POLICY]
        network = replace(policy.network, heads=("tokens", "value"))
        shapes = {name: shape for name, shape in network.shapes.items() if is_score(name)}
        self.trained[CRITIC] = Part(network, model.base, shapes, FLOAT32, partial(_initial, 0, CRITIC, model, shapes))
        self.roles[POLICY] = RolePlan(network, policy.frozen, (POLICY, CRITIC))

    def _network(self, model: Model, head: str, lora: Lora | None) -> Network:
        network = Network(model.base.architecture, self.dtype, (head,), lora)
        if model.adapter:
            expected = {name: shape for name, shape in network.shapes.items() if is_lora(name)}
            _require_known_targets(model, model.adapter.lora.targets)
            require_shapes(model, shapes_of(model.adapter.tensors), expected)
        require_shapes(
            model, shapes_of(model.head), {name: network.arch.tensor_shapes(("value",))[name] for name in model.head}
        )
        return network

    def _body(self, role: str, model: Model, network: Network) -> str:
        """The key of the frozen base. The roles that write text come first, so one that is shared has their head."""
        for key, part in self.frozen.items():
            if part.base is model.base and EMBEDDING in part.shapes:
                return key
        plain = Network(network.arch, self.dtype, tuple({"tokens"} & set(network.heads)))
        read = partial(_initial, 0, role, model, plain.shapes)
        self.frozen[f"{role}.base"] = Part(plain, model.base, plain.shapes, self.dtype, read)
        return f"{role}.base"


def cast_roles(setup: Setup, dtype: np.dtype[Any]) -> Cast:
    cast, config = Cast(dtype), setup.config
    if setup.task == "generate":
        cast.add_frozen(POLICY, setup.policy, "tokens")
    elif setup.task == "train":
        cast.add_trained(POLICY, setup.policy, "score" if config.algorithm.name == "reward" else "tokens", config)
        if config.algorithm.name not in ("sft", "reward"):
            cast.add_frozen(REFERENCE, setup.policy, "tokens")
        if isinstance(config.algorithm, PpoConfig) and config.algorithm.critic == "shared":
            cast.add_shared_critic(setup.policy)
        elif isinstance(config.algorithm, PpoConfig):
            cast.add_trained(CRITIC, setup.models.get(CRITIC, setup.policy), "value", config)
    for role, model in setup.models.items():
        if role not in (POLICY, CRITIC):
            cast.add_frozen(role, model, "value" if SCORE_BIAS in model.head else "score")
    return cast


def trained_shapes(setup: Setup) -> dict[str, str]:
    """As a run records them."""
    parts = cast_roles(setup, FLOAT32).trained
    return {f"{role}/{name}": "x".join(map(str, x)) for role, part in parts.items() for name, x in part.shapes.items()}


def lora_of(config: Config) -> Lora | None:
    lora = config.model.lora
    if not lora:
        return None
    targets = PROJECTIONS if lora.targets == "all" else lora.targets
    _require_known_targets("model.lora.targets", targets)
    return Lora(lora.rank, lora.alpha, tuple(sorted(set(targets))))


def decays(name: str) -> bool:
    """As in transformers' Trainer, biases and norms do not."""
    return not name.endswith(("bias", "norm.weight"))


def norm_metric(owner: str) -> str:
    return "grad_norm" if owner == POLICY else f"{owner}_grad_norm"


def _require_known_targets(owner: object, targets: Iterable[str]) -> None:
    for target in targets:
        if target not in PROJECTIONS:
            raise InputError(f"{owner}: {target} cannot be adapted. The targets are {', '.join(PROJECTIONS)}, or all.")


def _added_shapes(network: Network) -> Shapes:
    return {name: shape for name, shape in network.shapes.items() if is_lora(name) or is_score(name)}


def _initial(seed: int, owner: str, model: Model, shapes: Shapes, name: str, index: Index) -> NDArray[Any]:
    if name in model.head:
        return model.head[name][index]
    if is_lora(name):
        return (model.adapter.tensors[name] if model.adapter else initial_lora(seed, owner, name, shapes[name]))[index]
    if is_score(name) and name not in model.base.weights:
        return np.zeros(shapes[name], np.float32)[index]  # a random head would add noise to the first advantages
    return model.base.weights[name].read(index)
