"""The bytes on one device: what a job holds all along, and what each phase adds.

The factors count the arrays that are alive at once. benchmarks/tpu_compile.py and benchmarks/peak_memory.py hold them
against a compiler's figures and measured ones.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jaxrl.engine.roles import Network, RoleSpecs
from jaxrl.formats.names import LANGUAGE, component_of
from jaxrl.formats.training_state import TORCH
from jaxrl.models.architecture import Architecture
from jaxrl.models.listed import ListedArchitecture

PROCESS_BYTES = 1.5 * 2**30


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
    each: float  # for a completion of a rollout, or a token of a pass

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

    @property
    def shards(self) -> int:
        return self.mesh["fsdp"] * self.mesh["tensor"]

    @property
    def head_chunk(self) -> int:
        """The tokens whose logits exist at one time."""
        return 128 if self.platform == "cpu" else 512

    @cached_property
    def held_by_role(self) -> dict[str, float]:
        """The bytes of each role's weights and optimiser state. A shared base counts for its first role."""
        # The float32 weight, gradient and two moments. In torch, the model's own weight as well.
        per_value = 16 + self.specs.dtype.itemsize * (self.backend == TORCH)
        held = dict.fromkeys(self.specs.roles, 0.0)
        for key, part in self.specs.frozen.items():
            held[next(role for role, spec in self.specs.roles.items() if key in spec.frozen)] += (
                part.bytes / self.shards
            )
        for role, part in self.specs.trained.items():
            held[role] = held.get(role, 0) + per_value * part.size / self.shards
        return held

    @property
    def process_bytes(self) -> float:
        """The bytes that a CPU loses to the libraries, and to the holes that freed arrays leave in the heap."""
        return PROCESS_BYTES * (self.platform == "cpu")

    @cached_property
    def held(self) -> float:
        return sum(self.held_by_role.values()) + self.process_bytes

    def decoding_copy(self, network: Network) -> float:
        """The bytes of the weights in a form that decodes faster, or 0 where no such copy helps."""
        if self.mesh["fsdp"] > 1:  # torch gathers them whole, and JAX splits them another way
            whole = network.bytes_of(name for name in network.shapes if component_of(name) == LANGUAGE)
            return whole if self.backend == TORCH else whole / self.shards
        if network.quantization:
            return 0
        if self.backend == TORCH and self.platform == "cpu":  # oneDNN has a layout of its own, for the head too
            return network.layer_bytes + network.arch.vocabulary * network.arch.hidden_size * network.dtype.itemsize
        return network.layer_bytes / self.shards if network.lora or self.backend != TORCH else 0

    def cache_bytes(self, network: Network) -> float:
        """A token's bytes in the KV cache."""
        arch, tensor = network.arch, self.mesh["tensor"]
        heads = arch.kv_heads / (tensor if arch.kv_heads % tensor == 0 else 1)
        return 2 * arch.layers * heads * arch.head_dim * network.dtype.itemsize

    def rollout(self, network: Network, prefill: int, fetched: int, longest: int, copy: float) -> Cost:
        """What decoding needs beside the KV cache, of which attention holds a copy of `fetched` tokens."""
        arch, token = network.arch, self._within_layer(network)
        if isinstance(arch, ListedArchitecture):  # it reads all its sequences at once
            return Cost(copy + 2 * self._gathered(network), longest * token + 24 * arch.vocabulary)
        attention = fetched * (self.cache_bytes(network) / arch.layers + 192 * arch.heads / self.mesh["tensor"])
        return Cost(copy + 2 * self._gathered(network) + prefill * token + attention, token + 24 * arch.vocabulary)

    def forward(self, networks: Sequence[Network]) -> Cost:
        fixed = max(self._weights_and_logits(network, chunks=2) for network in networks)
        return Cost(fixed, max(map(self._in_pass, networks)))

    def update(self, networks: Sequence[Network], remat: bool) -> Cost:
        trained, tensor = self.specs.trained.values(), self.mesh["tensor"]
        fixed = max(self._weights_and_logits(network, chunks=4 + 2 * self.trains_entropy) for network in networks)
        fixed += (4 + self.specs.dtype.itemsize) * sum(part.size for part in trained) / self.shards  # one micro-batch's
        if any(LANGUAGE in part.bodies for part in trained):  # the head's and the embedding's, before they are split
            fixed += 4 * max(network.arch.vocabulary * network.arch.hidden_size for network in networks) / tensor
        kept = sum(self._kept(network, remat) for network in networks)
        return Cost(fixed, kept + 2.5 * self.forward(networks).each)

    def vision_encoder(self, network: Network, patches: int, tile_patches: int, is_trained: bool) -> float:
        vision, size = network.arch.vision, network.dtype.itemsize
        assert vision
        each = size * (8 * vision.hidden_size + 3 * vision.intermediate_size) + 8 * vision.heads * min(
            tile_patches, 1024
        )
        return patches * (2.5 * each + vision.layers * vision.hidden_size * size if is_trained else each)

    def _within_layer(self, network: Network) -> float:
        """A token's bytes in the one layer that is being computed."""
        arch = network.arch
        values = 4 * arch.hidden_size + 2 * arch.intermediate_size / self.mesh["tensor"]
        return values * network.dtype.itemsize + self._attention(network)

    def _in_pass(self, network: Network) -> float:
        """That, and the token's logits where the model does not make them in chunks."""
        return self._within_layer(network) + 6 * network.arch.vocabulary * isinstance(network.arch, ListedArchitecture)

    def _attention(self, network: Network) -> float:
        """A token's bytes as a key of one block of queries, which at worst sees every token."""
        arch, block = network.arch, attention_block(self.platform)
        if self.backend == TORCH:  # the mask or the capped scores, and the key and value repeated for every head
            scores = 8 * arch.heads if arch.score_cap or isinstance(arch, ListedArchitecture) else 4
            return block * scores + 2 * arch.heads * arch.head_dim * network.dtype.itemsize
        is_fused = self.fused_attention and has_fused_kernel(arch, network.dtype, self.platform)
        return 4 * block * is_fused + 4 * arch.kv_heads * arch.head_dim / self.mesh["tensor"]

    def _projected(self, network: Network) -> float:
        """The values in a token's query, key and value, and in what attention makes of them."""
        return 2 * (network.arch.heads + network.arch.kv_heads) * network.arch.head_dim / self.mesh["tensor"]

    def _kept(self, network: Network, remat: bool) -> float:
        """A token's bytes that the forward pass keeps for the backward pass."""
        arch = network.arch
        within = self._projected(network) + 2 * arch.intermediate_size / self.mesh["tensor"]
        if self.backend == TORCH:  # autograd keeps the inputs of norms, gates and adapters too, and attention's copies
            within += 2 * arch.intermediate_size + 3 * arch.hidden_size + self._projected(network)
        return arch.layers * (arch.hidden_size + (0 if remat else arch.hidden_size + within)) * network.dtype.itemsize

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
        layer = sum(map(math.prod, arch.projections.values())) * size
        if self.mesh["fsdp"] == 1:
            return layer
        tables = arch.vocabulary * arch.hidden_size * size
        return 2 * layer + 2 * tables if self.backend == TORCH else max(layer, tables)
