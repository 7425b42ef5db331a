"""The bytes on one device: what a job holds all along, and what each phase adds.

The factors count the arrays that are alive at once. benchmarks/tpu_compile.py and benchmarks/peak_memory.py hold them
against a compiler's figures and measured ones.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxrl.engine.layer_footprint import LayerFootprint, Needs
from jaxrl.engine.offloading import OPTIMIZER, offloaded_parts, parts_in_use
from jaxrl.engine.roles import Network, Part, RoleSpecs
from jaxrl.formats.names import LANGUAGE, is_expert
from jaxrl.formats.training_state import TORCH
from jaxrl.models.architecture import Architecture
from jaxrl.models.listed import ListedArchitecture

PROCESS_BYTES = 1.5 * 2**30
GRADIENT_BYTES = 4  # for each trained value


def attention_block(platform: str) -> int:
    """The queries that attention takes at a time. A smaller block wastes less where sequences meet, and runs slower."""
    return 64 if platform == "cpu" else 512


def has_fused_kernel(arch: Architecture, dtype: np.dtype[Any], platform: str, largest_head: int = 256) -> bool:
    """Whether the JAX engine has a fused attention kernel for this model. `largest_head` is cuDNN's limit."""
    suits_cudnn = arch.head_dim <= largest_head and arch.head_dim % 8 == 0 and not arch.score_cap
    return dtype.name == "bfloat16" and (platform == "tpu" or (platform == "gpu" and suits_cudnn))


class Cost(NamedTuple):
    """The bytes that a phase adds."""

    fixed: float
    each: float  # for a completion of a rollout, or a token of a pass's shard

    def of(self, count: int) -> float:
        return self.fixed + count * self.each

    def most_within(self, room: float) -> int:
        return max(int((room - self.fixed) // self.each), 1)


@dataclass(frozen=True)
class Footprint:
    specs: RoleSpecs
    backend: str
    platform: str  # cpu, gpu, tpu or npu
    mesh: Mapping[str, int]
    fused_attention: bool = True
    trains_entropy: bool = False
    offload: tuple[str, ...] = ()  # the values of `train.offload` that apply

    @property
    def sequence(self) -> int:
        return self.mesh["sequence"]

    @property
    def fsdp(self) -> int:
        """The devices from which a layer is gathered. Those that share a sequence shard the weights too."""
        return self.mesh["fsdp"] * self.sequence

    @property
    def shards(self) -> int:
        return self.fsdp * self.mesh["tensor"]

    @property
    def head_chunk(self) -> int:
        """The tokens whose logits exist at one time."""
        return 128 if self.platform == "cpu" else 512

    @cached_property
    def offloaded(self) -> dict[str, str]:
        """The keys of the parts that wait on the host, each with the role that it counts for."""
        return offloaded_parts(self.specs, self.offload)

    @property
    def offloads_optimiser(self) -> bool:
        return OPTIMIZER in self.offload

    @cached_property
    def held_by_role(self) -> dict[str, float]:
        """The bytes of weights and optimiser state that never leave. A shared base counts for its first role."""
        held = dict.fromkeys((*self.specs.roles, *self.specs.trained), 0.0)
        for key, size in self._weights.items():
            users = (role for role, spec in self.specs.roles.items() if key in spec.frozen)
            held[next(users, key)] += size * (key not in self.offloaded)
        for role, values in () if self.offloads_optimiser else self._trained_values.items():
            held[role] += (GRADIENT_BYTES + self._optimiser_bytes) * values
        return held

    @cached_property
    def on_host(self) -> dict[str, float]:
        """The bytes that the host keeps for one device: the optimiser's, and each role's."""
        kept: dict[str, float] = defaultdict(float)
        if self.offloads_optimiser:
            kept[OPTIMIZER] = self._optimiser_bytes * sum(self._trained_values.values())
        for key, role in self.offloaded.items():
            kept[role] += self._weights[key]
        return dict(kept)

    def fetched_for(self, roles: Iterable[str], is_update: bool = False) -> float:
        """The offloaded bytes that are on the device while these roles compute.

        An offloaded optimiser has gradients only in an update. Its state comes a tensor at a time, into the room that
        a micro-batch's gradients have left.
        """
        keys = parts_in_use(self.specs, roles) & self.offloaded.keys() if self.offloaded else ()
        gradients = GRADIENT_BYTES * sum(self._trained_values.values()) * (is_update and self.offloads_optimiser)
        return sum(self._weights[key] for key in sorted(keys)) + gradients

    @property
    def process_bytes(self) -> float:
        """The bytes that a CPU loses to the libraries, and to the holes that freed arrays leave in the heap."""
        return PROCESS_BYTES * (self.platform == "cpu")

    @cached_property
    def held(self) -> float:
        on_same_memory = sum(self.on_host.values()) * (self.platform == "cpu")
        return sum(self.held_by_role.values()) + self.process_bytes + on_same_memory

    def decoding_copy(self, network: Network) -> float:
        """The bytes of the weights in a form that decodes faster, or 0 where no such copy helps."""
        has_experts = self.backend == TORCH and (self.fsdp > 1 or self.platform == "cpu")  # else they stay put
        if self.fsdp > 1:  # torch gathers them whole, and JAX splits them another way
            whole = network.decoder_bytes(has_experts)
            return whole if self.backend == TORCH else whole / self.shards
        if network.quantization:
            return 0
        layers = network.decoder_bytes(has_experts, only_layers=True)
        if self.backend == TORCH and self.platform == "cpu":  # oneDNN has a layout of its own, for the head too
            return layers + network.arch.vocabulary * network.arch.hidden_size * network.dtype.itemsize
        return layers / self.shards if network.lora or self.backend != TORCH else 0

    def cache_bytes(self, network: Network) -> float:
        """A token's bytes in the KV cache."""
        return network.arch.attention_layers * self._key_and_value(network)

    def rollout(self, network: Network, prefill: int, fetched: int, longest: int, copy: float) -> Cost:
        """What decoding needs beside the KV cache, of which attention holds a copy of `fetched` tokens."""
        whole = replace(self, mesh={**self.mesh, "fsdp": self.fsdp, "sequence": 1})  # decoding shards no sequence
        arch, token = network.arch, whole._within_layer(network)
        if isinstance(arch, ListedArchitecture):  # it reads all its sequences at once
            return Cost(copy + 2 * self._gathered(network), longest * token + 24 * arch.vocabulary)
        if arch.experts and self.backend == TORCH and self.platform != "cpu":  # every expert may get a row for it
            token += arch.experts.count * (arch.hidden_size + 4 * arch.experts.size) * network.dtype.itemsize
        token += self._image_inputs(network)
        attention = fetched * (self._key_and_value(network) + 192 * arch.heads / self.mesh["tensor"])
        return Cost(copy + 2 * self._gathered(network) + prefill * token + attention, token + 24 * arch.vocabulary)

    def forward(self, networks: Sequence[Network]) -> Cost:
        fixed = max(self._weights_and_logits(network, chunks=2) for network in networks)
        return Cost(fixed, max(self._in_pass(x) + self._image_inputs(x) for x in networks) / self.sequence)

    def update(self, networks: Sequence[Network], remat: bool) -> Cost:
        trained, tensor = self.specs.trained.values(), self.mesh["tensor"]
        fixed = max(self._weights_and_logits(network, chunks=4 + 2 * self.trains_entropy) for network in networks)
        fixed += (4 + self.specs.dtype.itemsize) * sum(self._trained_values.values())  # one micro-batch's gradients
        if any(LANGUAGE in part.bodies for part in trained):  # the head's and the embedding's, before they are split
            fixed += 4 * max(network.arch.vocabulary * network.arch.hidden_size for network in networks) / tensor
        kept = sum(self._kept(network, remat) for network in networks)
        live = max(2.5 * self._in_pass(x) + self._recomputed_early(x) for x in networks)
        return Cost(fixed, (kept + live) / self.sequence)

    def vision_encoder(self, network: Network, patches: int, tile_patches: int, is_trained: bool) -> float:
        vision, size = network.arch.vision, network.dtype.itemsize
        assert vision
        values = (8 + 2 * len(vision.deepstack)) * vision.hidden_size + 3 * vision.intermediate_size
        each = size * values + 8 * vision.heads * min(tile_patches, 1024)
        return patches * (2.5 * each + vision.layers * vision.hidden_size * size if is_trained else each)

    @cached_property
    def _weights(self) -> dict[str, float]:
        """Each part's bytes as the model reads them. A trained one is float32 in JAX, and of `dtype` in torch."""
        size = self.specs.dtype.itemsize
        weights = {key: part.bytes * self._share(part) for key, part in self.specs.frozen.items()}
        weights |= {key: (size if self.backend == TORCH else 4) * n for key, n in self._trained_values.items()}
        for key, part in (self.specs.frozen | self.specs.trained).items():
            if isinstance(arch := part.network.arch, ListedArchitecture) and LANGUAGE in part.bodies:
                values = sum(math.prod(shape) for _, shape in arch.frozen)  # its routers and encoders are in no part
                weights[key] += values * size * self._share(part)
        return weights

    @cached_property
    def _trained_values(self) -> dict[str, float]:
        return {key: part.size * self._share(part) for key, part in self.specs.trained.items()}

    @property
    def _optimiser_bytes(self) -> int:
        """For each trained value: two moments, and in torch a float32 copy of the weight."""
        return 12 if self.backend == TORCH else 8

    def _share(self, part: Part) -> float:
        """The share of a part that one device holds. JAX splits experts only if each device gets equally many."""
        experts = part.network.arch.experts
        if not experts or self.backend == TORCH or experts.count % self.shards == 0:
            return 1 / self.shards
        whole = part.network.bytes_of(filter(is_expert, part.shapes), part.dtype) / part.bytes
        return whole + (1 - whole) / self.shards

    def _key_and_value(self, network: Network) -> float:
        """A token's bytes in one layer's cache."""
        arch, tensor = network.arch, self.mesh["tensor"]
        heads = arch.kv_heads / (tensor if arch.kv_heads % tensor == 0 else 1)
        return 2 * heads * arch.head_dim * network.dtype.itemsize

    def _layers(self, network: Network) -> list[Needs]:
        is_fused = self.fused_attention and has_fused_kernel(network.arch, network.dtype, self.platform)
        layer = LayerFootprint(
            network, self.backend, self.platform, self.mesh, attention_block(self.platform), is_fused
        )
        by_kind = {kind: layer.of(kind) for kind in set(network.arch.kinds)}
        return [by_kind[kind] for kind in network.arch.kinds]

    def _together(self, network: Network) -> list[list[Needs]]:
        """The layers that may be under way at once. A step of JAX's scan has one from each stack of a stage."""
        layers = self._layers(network)
        if self.backend == TORCH:
            return [[layer] for layer in set(layers)]
        return [[layers[stack.start] for stack in stage] for stage in network.arch.stages]

    def _recomputed_early(self, network: Network) -> float:
        """A token's bytes in the other layers of a step, which the compiler may recompute before it needs them."""
        return max(sum(layer.live for layer in step) for step in self._together(network)) - self._within_layer(network)

    def _within_layer(self, network: Network) -> float:
        """A token's bytes in the one layer that is being computed."""
        return max(layer.live for layer in self._layers(network))

    def _in_pass(self, network: Network) -> float:
        """That, and the token's logits where the model does not make them in chunks."""
        return self._within_layer(network) + 6 * network.arch.vocabulary * isinstance(network.arch, ListedArchitecture)

    def _image_inputs(self, network: Network) -> float:
        """A token's bytes of vision features and of DeepStack's embeddings. Text tokens have room for them too."""
        if not (vision := network.arch.vision):
            return 0
        return (vision.feature_size + len(vision.deepstack) * vision.text_hidden_size) * network.dtype.itemsize

    def _kept(self, network: Network, remat: bool) -> float:
        """A token's bytes that the forward pass keeps for the backward pass."""
        inputs = network.arch.layers * network.arch.hidden_size * network.dtype.itemsize + self._image_inputs(network)
        return inputs if remat else inputs + sum(layer.kept for layer in self._layers(network))

    def _weights_and_logits(self, network: Network, chunks: int) -> float:
        """The bytes of gathered weights and logits. A layer may still be gathered beside the head's first chunk."""
        if "tokens" not in network.heads:
            return self._gathered(network)
        gathered, chunk = self._gathered(network), 4 * self.head_chunk * network.arch.vocabulary / self.mesh["tensor"]
        alive = chunks / 2 if self.platform == "tpu" else chunks  # its compiler fuses the softmax with its readers
        return max(2 * gathered + chunk, gathered + alive * chunk)

    def _gathered(self, network: Network) -> float:
        """The weights that are whole and at full width while they are in use."""
        arch, size = network.arch, network.dtype.itemsize / self.mesh["tensor"]
        layer = max(sum(layer.fixed for layer in step) for step in self._together(network))
        if self.fsdp == 1:
            return layer
        tables = arch.vocabulary * arch.hidden_size * size
        return 2 * layer + 2 * tables if self.backend == TORCH else max(layer, tables)
