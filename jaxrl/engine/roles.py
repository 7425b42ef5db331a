"""Which weights each role is made of: a base, an optional adapter and a head. Under LoRA the roles share one base."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl.config import ModelConfig
from jaxrl.config.roles import CRITIC, POLICY, REFERENCE
from jaxrl.engine.randomness import initial_lora
from jaxrl.engine.setup import Setup
from jaxrl.errors import InputError
from jaxrl.formats.names import (
    CHATGLM_PROJECTIONS,
    LANGUAGE,
    PROJECTOR,
    SCORE_BIAS,
    VISION_ENCODER,
    component_of,
    is_expert,
    is_lora,
    is_score,
    module_of,
    target_of,
)
from jaxrl.formats.peft import Lora
from jaxrl.formats.quantised import Arrays, Piece, pieces_of, quantise
from jaxrl.formats.tensors import Index, require_shapes, shapes_of
from jaxrl.models.architecture import Architecture, Shapes
from jaxrl.models.model import Model, ModelFiles

FLOAT32 = np.dtype("float32")


@dataclass(frozen=True)
class Network:
    arch: Architecture
    dtype: np.dtype[Any]  # of the activations
    heads: tuple[str, ...]
    lora: Lora | None = None
    quantization: str | None = None

    @cached_property
    def shapes(self) -> Shapes:
        return self.arch.tensor_shapes(self.heads, self.lora)

    @property
    def components(self) -> tuple[str, ...]:
        return (LANGUAGE, VISION_ENCODER, PROJECTOR) if self.arch.vision else (LANGUAGE,)

    def pieces(self, name: str) -> dict[str, Piece]:
        """What stands for a quantised weight, and nothing for any other."""
        path = name.removesuffix(".weight")
        is_quantised = component_of(name) == LANGUAGE and path in self.arch.linears
        return pieces_of(self.quantization, self.shapes[name]) if self.quantization and is_quantised else {}

    def bytes_of(self, names: Iterable[str], dtype: np.dtype[Any] | None = None) -> int:
        return sum(
            sum(piece.size for piece in self.pieces(name).values())
            or math.prod(self.shapes[name]) * (dtype or self.dtype).itemsize
            for name in names
        )

    def decoder_bytes(self, with_experts: bool, only_layers: bool = False) -> int:
        """The decoder's bytes, or only those of its layers without their adapters."""
        kinds = self._decoder_bytes.items()
        return sum(
            size for (expert, layer), size in kinds if (with_experts or not expert) and (layer or not only_layers)
        )

    @cached_property
    def _decoder_bytes(self) -> Counter[tuple[bool, bool]]:
        """Summed once, since the search for a mesh asks many times."""
        sizes = Counter[tuple[bool, bool]]()
        for name in (name for name in self.shapes if component_of(name) == LANGUAGE):
            sizes[is_expert(name), name.startswith("model.layers.") and not is_lora(name)] += self.bytes_of([name])
        return sizes


@dataclass(frozen=True)
class Part:
    """Some of a network's weights that are loaded together, and where their values come from."""

    network: Network
    base: ModelFiles
    shapes: Shapes
    dtype: np.dtype[Any]
    read: Callable[[str, Index], NDArray[Any]]
    padding: int = 0  # how many of its values are zeros that fill up an adapter, and never change

    @cached_property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @cached_property
    def bytes(self) -> int:
        return self.network.bytes_of(self.shapes, self.dtype)

    def quantised(self, name: str) -> Arrays:
        """Quantises a tensor. It is read whole, since NF4's scales are quantised around their mean."""
        assert self.network.quantization
        return quantise(self.network.quantization, self.read(name, ()))

    @cached_property
    def components(self) -> set[str]:
        """The components of which it has any weight."""
        return set(map(component_of, self.shapes))

    @cached_property
    def bodies(self) -> set[str]:
        """The components that it has whole."""
        return {component_of(name) for name in self.shapes.keys() - self.network.arch.routers if not _is_added(name)}


@dataclass(frozen=True)
class RoleSpec:
    network: Network
    frozen: tuple[str, ...] = ()  # keys of RoleSpecs.frozen
    trains: tuple[str, ...] = ()  # keys of RoleSpecs.trained


@dataclass(frozen=True)
class RoleSpecs:
    """Every role of a job, before any weight is read."""

    dtype: np.dtype[Any]
    unused_ids: frozenset[int] = frozenset()  # that no role may write
    roles: dict[str, RoleSpec] = field(default_factory=dict)
    frozen: dict[str, Part] = field(default_factory=dict)
    trained: dict[str, Part] = field(default_factory=dict)

    @property
    def hidden_size(self) -> int:
        """The greatest divisor of every model's hidden size."""
        return math.gcd(*(spec.network.arch.hidden_size for spec in self.roles.values()))

    def behind(self, role: str) -> list[str]:
        """The roles that give the outputs of `role`. The policy's include the critic's values."""
        return [name for name in ((POLICY, CRITIC) if role == POLICY else (role,)) if name in self.roles]

    def sizing(self, role: str) -> list[Network]:
        """The networks that size the micro-batches of `role`.

        A reference of the policy's architecture splits a batch as the policy does, so that equal weights give equal
        log-probs in bfloat16 too.
        """
        is_alike = role == REFERENCE and self.roles[role].network.arch == self.roles[POLICY].network.arch
        return [self.roles[name].network for name in self.behind(POLICY if is_alike else role)]

    def sized_like(self, role: str) -> list[str]:
        """The roles whose batches are split as this one's are."""
        return [name for name in self.roles if self.sizing(name) == self.sizing(role)]

    def describe(self, engine: str, device: str, mesh: Mapping[str, int]) -> str:
        count, values = math.prod(mesh.values()), sum(part.size - part.padding for part in self.trained.values())
        sizes = (f"{axis}={size}" for axis, size in mesh.items() if axis != "sequence" or size > 1)
        shape = f" ({', '.join(sizes)})" if count > 1 else ""
        trained = (
            f", training {values:,} values{' with LoRA' if self.roles[POLICY].network.lora else ''}" if values else ""
        )
        kinds = sorted({spec.network.quantization or "" for spec in self.roles.values()} - {""})
        return f"{engine} on {count} x {device}{shape} in {' and '.join([str(self.dtype), *kinds])}{trained}."

    def keys(self, role: str, component: str) -> tuple[str, ...]:
        """The keys of the parts that make up that component of a role."""
        spec, parts = self.roles[role], self.frozen | self.trained
        return tuple(key for key in spec.frozen + spec.trains if component in parts[key].components)

    def batched_with(self, role: str) -> list[str]:
        """The roles that can decode in one batch with this one: they share its base, and any adapters are alike."""
        base = self.keys(role, LANGUAGE)[0]
        writers = [name for name, spec in self.roles.items() if "tokens" in spec.network.heads]
        sharing = [name for name in writers if self.keys(name, LANGUAGE)[0] == base]
        return sharing if len({self.roles[name].network.lora for name in sharing} - {None}) <= 1 else [role]

    def trains_vision_encoder(self, role: str) -> bool:
        return any(key in self.trained for key in self.keys(role, VISION_ENCODER))

    def add_frozen(self, role: str, model: Model, head: str) -> None:
        network = self._network(model, head, model.adapter.lora if model.adapter else None)
        keys = [self._body(role, model, network, component) for component in network.components]
        keys += self._routers(role, model, network, keys[0])
        if added := {name: shape for name, shape in network.shapes.items() if _is_added(name)}:
            keys.append(f"{role}.added")
            self.frozen[keys[-1]] = Part(network, model.base, added, FLOAT32, partial(_initial, 0, role, model, added))
        self.roles[role] = RoleSpec(network, tuple(keys))

    def add_trained(self, role: str, model: Model, head: str, settings: ModelConfig, seed: int) -> None:
        if role == POLICY and settings.lora and settings.lora.experts and not model.base.architecture.experts:
            raise InputError(f"model.lora.experts is true, but {model} has no experts that jaxrl can adapt. Remove it.")
        network, modes = self._network(model, head, _lora_of(model, settings)), _vision_modes(settings)
        whole = {component for component, mode in modes.items() if mode == "full"}
        whole |= model.adapter.whole_components if model.adapter else set() if network.lora else {LANGUAGE}
        shapes = {name: x for name, x in network.shapes.items() if _is_added(name) or component_of(name) in whole}
        shapes = {name: shape for name, shape in shapes.items() if name not in network.arch.routers}
        read = partial(_initial, seed, role, model, shapes)
        self.trained[role] = Part(network, model.base, shapes, FLOAT32, read, _padding(model, shapes))
        frozen = [
            self._body(role, model, network, component) for component in network.components if component not in whole
        ]
        frozen += self._routers(role, model, network, role if LANGUAGE in whole else frozen[0])
        self.roles[role] = RoleSpec(network, tuple(frozen), (role,))

    def add_policy_head(self, role: str, model: Model, head: str) -> None:
        policy = self.roles[POLICY]
        network = replace(policy.network, heads=(*policy.network.heads, head))
        shapes = {name: shape for name, shape in network.shapes.items() if is_score(name)}
        self.trained[role] = Part(network, model.base, shapes, FLOAT32, partial(_initial, 0, role, model, shapes))
        self.roles[POLICY] = RoleSpec(network, policy.frozen, (*policy.trains, role))

    def _network(self, model: Model, head: str, lora: Lora | None) -> Network:
        arch = model.base.architecture
        unused_ids = frozenset(number for number in self.unused_ids if number < arch.vocabulary)
        arch = replace(arch, unused_ids=unused_ids) if head == "tokens" and unused_ids else arch
        network = Network(arch, self.dtype, (head,), lora, model.base.quantization)
        if model.adapter:
            adapter = model.adapter
            _require_known_targets(
                model, adapter.lora.targets, [x for component in network.components for x in arch.targets(component)]
            )
            model.base.require_adapter_fit(model, adapter.tensors, adapter.lora)
        require_shapes(
            model, shapes_of(model.head), {name: network.arch.tensor_shapes(("value",))[name] for name in model.head}
        )
        return network

    def _body(self, role: str, model: Model, network: Network, component: str) -> str:
        """The key of a frozen component. The roles that write text come first, so one that is shared has their head."""
        is_replaced = model.adapter and component in model.adapter.whole_components
        key = f"{role}.own_{component}" if is_replaced else f"{role}.{component}"
        for other, part in self.frozen.items():
            if part.base is model.base and other.endswith(f".{component}") and not is_replaced:
                return other
        plain = Network(network.arch, self.dtype, tuple({"tokens"} & set(network.heads)), None, network.quantization)
        shapes = {name: shape for name, shape in plain.shapes.items() if component_of(name) == component}
        shapes = {name: shape for name, shape in shapes.items() if name not in plain.arch.routers}
        self.frozen[key] = Part(plain, model.base, shapes, self.dtype, partial(_initial, 0, role, model, shapes))
        return key

    def _routers(self, role: str, model: Model, network: Network, decoder: str) -> list[str]:
        """The key of the routers, if there are any, that go with the part `decoder`."""
        shapes = {name: shape for name, shape in network.shapes.items() if name in network.arch.routers}
        if not shapes:
            return []
        part = Part(network, model.base, shapes, FLOAT32, partial(_initial, 0, role, model, shapes))
        self.frozen.setdefault(f"{decoder}.routers", part)
        return [f"{decoder}.routers"]


def role_specs(setup: Setup, dtype: np.dtype[Any]) -> RoleSpecs:
    specs, config = RoleSpecs(dtype, setup.unused_ids), setup.config
    if setup.task == "generate":
        specs.add_frozen(POLICY, setup.policy, "tokens")
    elif setup.task == "evaluate":
        for role, declared in config.algorithm.roles.items():
            if role == POLICY or not declared.is_trained:  # a critic serves only the updates
                specs.add_frozen(role, setup.models.get(role, setup.policy), declared.head)
    elif setup.task == "train":
        for role, declared in config.algorithm.roles.items():
            model = setup.models.get(role, setup.policy)
            if declared.shares_policy:
                specs.add_policy_head(role, model, declared.head)
            elif declared.is_trained:
                specs.add_trained(role, model, declared.head, config.model, config.train.seed)
            else:
                specs.add_frozen(role, model, declared.head)
    for role, model in setup.models.items():
        if role not in config.algorithm.roles:
            specs.add_frozen(role, model, "value" if SCORE_BIAS in model.head else "score")
    return specs


def trained_shapes(setup: Setup) -> dict[str, str]:
    """The shapes of the trained tensors, as a run records them."""
    parts = role_specs(setup, FLOAT32).trained
    return {f"{role}/{name}": "x".join(map(str, x)) for role, part in parts.items() for name, x in part.shapes.items()}


def decays(name: str) -> bool:
    """Whether weight decay applies. As in transformers' Trainer, biases and norms are exempt."""
    return not re.search(r"(bias|(norm\d*|\bln_\w+)\.weight)$", name)


def norm_metric(owner: str) -> str:
    return "grad_norm" if owner == POLICY else f"{owner}_grad_norm"


def _vision_modes(settings: ModelConfig) -> dict[str, str]:
    return {VISION_ENCODER: settings.vision_tower, PROJECTOR: settings.projector}


def _lora_of(model: Model, settings: ModelConfig) -> Lora | None:
    """The adapter's LoRA settings or else the config's, widened to the vision components that are to be adapted."""
    arch = model.base.architecture
    if model.adapter:
        lora = model.adapter.lora
    elif settings.lora:
        aliases = {target_of(theirs): target_of(ours) for ours, theirs in CHATGLM_PROJECTIONS.items() if arch.fused_qkv}
        every = [target for target in arch.targets() if not is_expert(target)]
        named = every if settings.lora.targets == "all" else [aliases.get(x, x) for x in settings.lora.targets]
        _require_known_targets("model.lora.targets", named, arch.targets())
        experts = [target for target in arch.targets() if is_expert(target) and settings.lora.experts]
        lora = Lora(settings.lora.rank, settings.lora.alpha, (*named, *experts))
    else:
        return None
    adapted = {component for component, mode in _vision_modes(settings).items() if mode == "lora"}
    added = [
        target for component in adapted - set(map(component_of, lora.targets)) for target in arch.targets(component)
    ]
    return replace(lora, targets=tuple(sorted({*lora.targets, *added})))


def _require_known_targets(owner: object, targets: Iterable[str], known: Sequence[str]) -> None:
    for target in targets:
        if target not in known:
            advice = " model.lora.experts=true adapts the experts." * any(map(is_expert, known))
            raise InputError(
                f"{owner}: {target} cannot be adapted. The targets are {', '.join(known)}, or all.{advice}"
            )


def _is_added(name: str) -> bool:
    return is_lora(name) or is_score(name)


def _padding(model: Model, shapes: Shapes) -> int:
    if not model.adapter:
        return 0
    targets, own = model.adapter.lora.targets, model.adapter.tensors
    padded = (math.prod(x) for name, x in shapes.items() if is_lora(name) and target_of(module_of(name)) in targets)
    return sum(padded) - sum(tensor.size for name, tensor in own.items() if is_lora(name))


def _initial(seed: int, owner: str, model: Model, shapes: Shapes, name: str, index: Index) -> NDArray[Any]:
    if name in model.head:
        return model.head[name][index]
    if model.adapter and is_lora(name) and target_of(module_of(name)) in model.adapter.lora.targets:
        own = model.adapter.tensors.get(name, np.zeros([0] * len(shapes[name]), np.float32))
        return np.pad(own, [(0, whole - size) for whole, size in zip(shapes[name], own.shape, strict=True)])[index]
    if model.adapter and name in model.adapter.tensors:
        return model.adapter.tensors[name][index]
    if is_lora(name):
        return initial_lora(seed, owner, name, shapes[name])[index]
    if is_score(name) and name not in model.base.weights:
        return np.zeros(shapes[name], np.float32)[index]  # a random head would add noise to the first advantages
    return model.base.weights[name].read(index)
