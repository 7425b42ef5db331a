"""The bytes that one decoder layer needs on one device, for each kind of layer."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from jaxrl.engine.chunks import STATES_PER_CHUNK, chunking
from jaxrl.engine.roles import Network
from jaxrl.engine.sequence_sharding import HeadSplit
from jaxrl.formats.names import is_expert, target_of
from jaxrl.formats.training_state import TORCH
from jaxrl.models.architecture import LayerKind
from jaxrl.models.experts import Experts
from jaxrl.models.gated_delta import GatedDelta
from jaxrl.models.listed import ListedArchitecture

# Up to this many copies for each token, torch on a CPU keeps its blocks' keys and masks for the backward pass.
KEPT_KEYS = 3


class Needs(NamedTuple):
    """The bytes of a layer, or of a part of one."""

    live: float = 0  # for each of the device's tokens, while the layer is being computed
    kept: float = 0  # for each token until the backward pass, where there is no remat
    fixed: float = 0  # whatever the tokens: the weights that are whole and at full width while they are in use


@dataclass(frozen=True)
class LayerFootprint:
    network: Network
    backend: str
    platform: str
    mesh: Mapping[str, int]
    block: int  # the queries that attention takes at a time
    is_fused: bool  # whether JAX's attention is

    def of(self, kind: LayerKind) -> Needs:
        arch = self.network.arch
        hidden = arch.hidden_size * self._size
        weights = sum(math.prod(x) for path, x in arch.layer_projections(kind).items() if not is_expert(path))
        experts = arch.experts if kind.has_experts else None
        parts = (
            # Autograd keeps the inputs of norms, gates and adapters too.
            Needs(4 * hidden, (4 if self._is_torch else 1) * hidden, weights * self._size / self.mesh["tensor"]),
            self._delta(arch.delta) if arch.delta and kind.has_delta else self._attention(),
            self._mlp(experts.shared_size if experts else arch.intermediate_size),
            self._experts(experts) if experts else Needs(),
            self._adapters(kind),
        )
        return Needs(*map(sum, zip(*parts, strict=True)))

    def _adapters(self, kind: LayerKind) -> Needs:
        """Each keeps its low-rank activations."""
        if not (lora := self.network.lora):
            return Needs()
        paths = self.network.arch.layer_projections(kind)
        return Needs(kept=lora.rank * self._size * sum(target_of(x) in lora.targets for x in paths if not is_expert(x)))

    def _mlp(self, intermediate_size: int) -> Needs:
        projected = 2 * intermediate_size * self._size / self.mesh["tensor"]
        return Needs(projected, projected * (2 if self._is_torch else 1))

    def _attention(self) -> Needs:
        """A token is alive as a key of one block of queries, which at worst sees every token of the shard."""
        arch, tensor, sequence = self.network.arch, self.mesh["tensor"], self.mesh["sequence"]
        heads, kv_heads = self._dealt(arch.heads, arch.kv_heads, tensor)
        head, block = arch.head_dim * self._size, self.block * sequence
        gate = arch.attention_gate * arch.heads * head / tensor
        kept = 2 * (heads + kv_heads) * head + gate
        exchanged = 2 * (heads + kv_heads) * head * (sequence > 1)
        if self._is_torch:  # the mask or the capped scores, and the key and value repeated for every head
            scores = 8 * heads / sequence if arch.score_cap or isinstance(arch, ListedArchitecture) else 4
            copies = KEPT_KEYS * (2 * kv_heads * head + 4 * block) * (self.platform == "cpu")
            return Needs(block * scores + 2 * heads * head + gate + exchanged, 2 * kept + copies)
        return Needs(4 * block * self.is_fused + 4 * kv_heads * arch.head_dim + gate + exchanged, kept)

    def _delta(self, delta: GatedDelta) -> Needs:
        """Beside its projections, a token has a float32 output and its share of the states between chunks."""
        heads, key_heads = self._dealt(delta.value_heads, delta.key_heads, delta.head_shards(self.mesh["tensor"]))
        values = heads * delta.value_dim
        projected = (2 * key_heads * delta.key_dim + 3 * values) * self._size
        exchanged = (projected + 4 * values) * (self.mesh["sequence"] > 1)
        states = STATES_PER_CHUNK * 4 * values * delta.key_dim / chunking(self.platform, self.backend).size
        return Needs(projected + states + 4 * values + exchanged, projected + (states + 12 * values) * self._is_torch)

    def _dealt(self, heads: int, key_heads: int, tensor: int) -> tuple[float, float]:
        """The heads and key heads that a device holds for each of its tokens, with the padding and the copies."""
        if (sequence := self.mesh["sequence"]) == 1:
            return heads / tensor, key_heads / tensor
        own = heads // tensor if heads % tensor == 0 else heads
        split = HeadSplit(own, own if key_heads % tensor else key_heads // tensor, sequence)
        return split.key_heads * split.padded_group, split.key_heads * split.copies

    def _experts(self, experts: Experts) -> Needs:
        """torch has a row for each choice. JAX gathers a replica's tokens, takes them in blocks, and keeps nothing."""
        hidden, fsdp, size = self.network.arch.hidden_size, self.mesh["fsdp"] * self.mesh["sequence"], self._size
        routing, expert = 12 * experts.count, 3 * experts.size * hidden * size
        row = (3 * hidden + 4 * experts.size) * size
        if self._is_torch:
            is_whole = fsdp > 1 or (self.network.quantization and self.platform != "cpu")
            kept = routing + experts.active * (hidden + 5 * experts.size) * size
            return Needs(routing + experts.active * row, kept, expert * (experts.count if is_whole else 1))
        live = routing + fsdp * hidden * (4 + 2 * size)
        if self.platform == "tpu":  # a block spans all of the device's experts, and holds twice their mean load
            rows = experts.active * min(2 / self.mesh["tensor"], fsdp)
            return Needs(live + rows * row, 0, expert * math.ceil(experts.count / (fsdp * self.mesh["tensor"])))
        blocks, rows = (16, 1024) if self.platform == "gpu" else (1, 128)
        return Needs(live, 0, blocks * (expert + rows * row))

    @property
    def _size(self) -> int:
        return self.network.dtype.itemsize

    @property
    def _is_torch(self) -> bool:
        return self.backend == TORCH
