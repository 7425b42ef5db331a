"""The `auto` settings: how much work goes to a device at once. The estimates are rough, and leave wide margins."""

from dataclasses import dataclass

from jaxrl.core.models.network import Network

WEIGHT_SHARE = 0.5  # of a device's memory, before the mesh shards the weights
WORKING_SHARE = 0.5  # of what the weights leave, for activations or the KV cache


@dataclass(frozen=True)
class Budget:
    working_bytes: float  # on each device
    platform: str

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
        return max(int(self.working_bytes // (row + 16 * arch.vocabulary)), 1)

    def can_unroll(self, layer_bytes: float) -> bool:
        """Unrolled decoding is faster, and holds a second copy of the layers."""
        return layer_bytes <= self.working_bytes / 2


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
