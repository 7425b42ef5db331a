"""The roles that a vLLM server samples, as the files that it loads: adapters, or whole models."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.engine.arrays import Ints
from jaxrl.engine.protocol import Engine
from jaxrl.engine.roles import FLOAT32, Network, RoleSpecs, role_specs
from jaxrl.engine.setup import Setup
from jaxrl.errors import InputError
from jaxrl.formats.files import read_json_object
from jaxrl.formats.huggingface import CONFIG_FILE
from jaxrl.formats.names import HEAD, LANGUAGE, component_of, is_expert
from jaxrl.formats.prequantised import equivalent_quantization, method_of
from jaxrl.formats.quantised import expand, quantise
from jaxrl.formats.tensors import Index, Stored
from jaxrl.models.architecture import Shapes
from jaxrl.models.model import Model, ModelFiles
from jaxrl.run.export import Policy

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM takes as --max-lora-rank


@dataclass(frozen=True)
class ServedRoles:
    """A job's sampled roles. Either each is an adapter on the served model, or each is sent as a whole model."""

    models: dict[str, Model]  # by role, with the policy first
    specs: RoleSpecs

    @classmethod
    def of(cls, setup: Setup) -> "ServedRoles":
        """Reads no weights, and refuses a job that one server cannot sample."""
        config = setup.config
        roles = [*config.algorithm.sampled_roles, *(REFERENCE for reward in config.rewards if reward.is_pairwise)]
        models = {role: setup.models.get(role, setup.policy) for role in roles if role in config.algorithm.roles}
        served = cls(models, role_specs(setup, FLOAT32))
        served._require_one_model()
        return served

    @property
    def roles(self) -> tuple[str, ...]:
        return tuple(self.models)

    @property
    def are_whole(self) -> bool:
        return not self._network(POLICY).lora or bool(self.why_whole)

    @property
    def why_whole(self) -> str | None:
        """What keeps a LoRA job from sending adapters, if anything, as a clause."""
        reasons = (reason for role in self.roles for reason in self._against_adapters(role))
        return next(reasons, None) if self._network(POLICY).lora else None

    @property
    def ranks(self) -> dict[str, int]:
        """The LoRA rank of each role that has an adapter."""
        return {role: lora.rank for role in self.roles if (lora := self._network(role).lora)}

    def is_base(self, role: str) -> bool:
        """Whether the role is the served model as it starts, so that nothing has to be sent."""
        return not self.are_whole and role not in self.ranks

    def banned_ids(self, role: str) -> Ints:
        """Those that the server must not draw. An image's placeholder may lie beyond the head, and it refuses that."""
        arch = self._network(role).arch
        return np.array([number for ids in arch.banned_ids for number in ids if number < arch.vocabulary], np.int32)

    def write(self, engine: Engine, role: str, folder: Path) -> None:
        """Makes `folder`, with the role's weights as they are now. It calls the engine."""
        dtype, base = engine.budget.footprint.specs.dtype, self.models[role].base
        policy = self._whole(engine, role, dtype) if self.are_whole else self._adapter(engine, role).as_type(dtype)
        folder.mkdir(parents=True, exist_ok=True)
        policy.write_weights(folder, base)

    def _network(self, role: str) -> Network:
        return self.specs.roles[role].network

    def _against_adapters(self, role: str) -> Iterator[str]:
        model, lora = self.models[role], self._network(role).lora
        base, trained = model.base, self.specs.trained.get(role)
        if base.own_weights:
            yield f"{base} is a checkpoint or has an adapter merged in, so a server cannot load it as a base"
        if base is not self.models[POLICY].base:
            yield f"{model} has another base than the policy"
        if base.quantization and base.quantization != equivalent_quantization(base.config):
            yield f"the trainer rounds {base} to {base.quantization}, and a server would not"
        if not lora:
            return
        if base.why_listed:
            yield f"{base} runs through transformers, and vLLM may not adapt the same modules"
        names = [*(trained.shapes if trained else ()), *(model.adapter.tensors if model.adapter else ())]
        if any(component_of(name) != LANGUAGE for name in names):
            yield f"the {role} changes the vision encoder or the projector, which vLLM's adapters leave alone"
        if any(map(is_expert, lora.targets)):
            yield f"the {role} adapts experts, which vLLM does in only some models"
        if lora.rank > LORA_RANKS[-1]:
            yield f"the {role}'s LoRA rank is above {LORA_RANKS[-1]}, the most that vLLM takes"

    def _require_one_model(self) -> None:
        """A reload replaces the values of the served model's tensors, and nothing else."""
        policy, advice = self.models[POLICY], "`jaxrl convert to-hf {} OUTPUT`, and give OUTPUT as model.path."
        base = policy.base
        if base.vision and base.vision.has_prefix:
            raise InputError(
                f"rollout.server: the tokens of a prompt all see each other in {policy}, and vLLM lets only those of "
                "an image. Remove rollout.server."
            )
        for role, model in self.models.items():
            if _layout(model.base) != _layout(base):
                raise InputError(
                    f"rollout.server: this job samples the {role}, and {model} has another architecture than the "
                    "policy, so one server cannot hold both. Remove rollout.server, or choose another reference."
                )
        if self.are_whole and (method := method_of(base, base.config)):
            raise InputError(
                f"rollout.server: this job sends whole weights, since {self.why_whole}. A server that starts from "
                f"{method.name} cannot load those. Write plain weights with {advice.format(base.name)}"
            )
        if base.own_weights and base.config != read_json_object(base.folder / CONFIG_FILE):
            raise InputError(
                f"rollout.server: {policy} unties the head of its base or resizes its vocabulary, so a server that "
                f"starts from the base cannot load it. Merge it with {advice.format(policy.name)}"
            )

    def _added(self, engine: Engine, role: str) -> dict[str, NDArray[Any]]:
        """What a role with LoRA has on top of its base. Every module has the same rank, by padding with zeros."""
        if trained := self.specs.trained.get(role):
            return engine.policy_weights(list(trained.shapes), FLOAT32)
        part, adapter = self.specs.frozen[f"{role}.added"], self.models[role].adapter
        assert adapter
        return {**adapter.tensors, **{name: part.read(name, ()) for name in part.shapes}}

    def _adapter(self, engine: Engine, role: str) -> Policy:
        """The adapter with one scale for all its modules, since older releases of vLLM ignore `alpha_pattern`."""
        lora, tensors = self._network(role).lora, self._added(engine, role)
        assert lora
        for path, scale in lora.scales:
            name = f"{path}.lora_B.weight"
            tensors[name] = tensors[name] * (scale * lora.rank / lora.alpha)
        if self.models[role].base.config["model_type"] == "glm4":
            tensors = _with_gate_apart(tensors)
        return Policy.held(tensors, replace(lora, scales=()))

    def _whole(self, engine: Engine, role: str, dtype: np.dtype[Any]) -> Policy:
        """The role as one model, whose tensors are fetched or merged only as they are written."""
        network = self._network(role)
        base = _as_quantised(self.models[role].base, network)
        tensors = dict(base.weights)
        if network.lora:
            tensors = dict(Policy.held(self._added(engine, role), network.lora).merged(f"The {role}", base).tensors)
        elif trained := self.specs.trained.get(role):
            tensors |= _computed(trained.shapes, dtype, lambda name: engine.policy_weights([name], dtype)[name])
        if HEAD not in network.shapes:  # a file may hold a copy of a tied embedding, which training leaves behind
            tensors.pop(HEAD, None)
        cast = {name: x for name, x in tensors.items() if name in network.shapes and name not in network.arch.routers}
        return Policy(tensors | dict(Policy(cast).as_type(dtype).tensors))


def _layout(base: ModelFiles) -> tuple[object, ...]:
    return base.config.get("model_type"), base.architecture


def _with_gate_apart(adapter: dict[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """vLLM's GLM-4 takes an adapter of `gate_up_proj` only as one of `gate_proj` and one of `up_proj`."""
    apart = {name: tensor for name, tensor in adapter.items() if ".gate_up_proj." not in name}
    for name in adapter.keys() - apart.keys():
        halves = np.split(adapter[name], 2) if ".lora_B." in name else [adapter[name]] * 2
        apart |= {name.replace("gate_up", part): x for part, x in zip(("gate", "up"), halves, strict=True)}
    return apart


def _computed(shapes: Shapes, dtype: np.dtype[Any], compute: Callable[[str], NDArray[Any]]) -> dict[str, Stored]:
    """Tensors that are computed whole when they are read. The last is kept, since experts may be read one by one."""
    latest = lru_cache(1)(compute)

    def read(name: str, index: Index) -> NDArray[Any]:
        return latest(name)[index]

    return {name: Stored(shape, dtype, partial(read, name)) for name, shape in shapes.items()}


def _as_quantised(base: ModelFiles, network: Network) -> ModelFiles:
    """The base with the values that the trainer computes with."""
    if not (kind := network.quantization):
        return base
    weights = dict(base.weights)
    shapes = {name: shape for name, shape in network.shapes.items() if network.pieces(name)}
    rounded = _computed(shapes, FLOAT32, lambda x: expand(np, quantise(kind, weights[x].whole()), np.take, FLOAT32))
    return replace(base, own_weights=weights | rounded)
