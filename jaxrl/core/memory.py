"""The `auto` settings: how much work goes to a device at once. The estimates are rough, and leave wide margins."""

import math
from dataclasses import dataclass

from converters.errors import InputError
from jaxrl.core.models.network import STACKED, Network

WEIGHT_SHARE = 0.5  # of a device's memory, before the mesh shards the weights
WORKING_SHARE = 0.5  # of what the weights leave, for activations or the KV cache


@dataclass(frozen=True)
class Budget:
    working_bytes: float  # on each device
    weight_shards: int
    platform: str

    @classmethod
    def after_weights(cls, capacity: int, resident_bytes: int, weight_shards: int, platform: str) -> "Budget":
        held = resident_bytes / weight_shards
        if held >= capacity:
            raise InputError(
                f"The weights and optimiser state need {held / 2**30:.1f} GiB on each device, which has "
                f"{capacity / 2**30:.1f}. Use model.lora, model.dtype=bfloat16, or more devices along mesh.fsdp."
            )
        return cls(WORKING_SHARE * (capacity - held), weight_shards, platform)

    @property
    def sizes_per_doubling(self) -> int:
        """Of the token count. Filler costs a CPU more than compiling does, and an accelerator less."""
        return 4 if self.platform == "cpu" else 2

    @property
    def useful_tokens(self) -> int:
        """A larger micro-batch than this takes more memory and is no faster."""
        return 1536 if self.platform == "cpu" else 16_384

    @property
    def head_chunk(self) -> int:
        """The tokens whose logits exist at one time, on each device."""
        return 256 if self.platform == "cpu" else 512

    def needs_remat(self, networks: list[Network], length: int, samples: int) -> bool:
        tokens = max(self.useful_tokens // 4, length * samples)
        return tokens * _bytes_per_token(networks, length, remat=False) > self.working_bytes

    def micro_batch(self, networks: list[Network], length: int, samples: int, remat: bool) -> int:
        """Prompts per device, each with `samples` sequences of `length` tokens."""
        tokens = min(self.useful_tokens, self.working_bytes / _bytes_per_token(networks, length, remat))
        return max(int(tokens // (length * samples)), 1)

    def rollout_batch(self, network: Network, prompt_length: int, new_tokens: int) -> int:
        """Rows per device. The cache counts twice: the prompt's part is copied into the whole."""
        arch = network.arch
        cache = 2 * arch.layers * arch.kv_heads * arch.head_width * network.dtype.itemsize
        row = 2 * cache * (prompt_length + new_tokens) + prompt_length * _layer_bytes(network, prompt_length)
        free = self.working_bytes - self.can_unroll(network) * self._layers_copy_bytes(network)
        return max(int(free // (row + 16 * arch.vocabulary)), 1)

    def can_unroll(self, network: Network) -> bool:
        """Unrolled decoding is faster, and holds a second copy of the layers."""
        return self._layers_copy_bytes(network) <= 0.7 * self.working_bytes

    def _layers_copy_bytes(self, network: Network) -> float:
        values = sum(math.prod(each.shape) for each in network.parameters if each.name.startswith(STACKED))
        return values * network.dtype.itemsize / self.weight_shards


def _layer_bytes(network: Network, length: int) -> int:
    """Per token, inside the one layer that is being computed."""
    arch = network.arch
    return 8 * (arch.width + arch.mlp_width) * network.dtype.itemsize + 16 * arch.heads * length


def _bytes_per_token(networks: list[Network], length: int, remat: bool) -> int:
    kept = 0
    for network in networks:
        arch = network.arch
        projected = (arch.heads + 2 * arch.kv_heads) * arch.head_width + arch.width + 2 * arch.mlp_width
        kept += arch.layers * (arch.width + (0 if remat else projected)) * network.dtype.itemsize
    return kept + max(_layer_bytes(network, length) for network in networks)
