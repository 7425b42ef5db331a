"""The `auto` settings: how much work goes to a device at once. The estimates are rough, and leave wide margins."""

from dataclasses import dataclass

from converters.architecture import ListedArchitecture
from converters.errors import InputError
from jaxrl.config import TrainConfig
from jaxrl.planning.roles import Network

WEIGHT_SHARE = 0.5  # of a device's memory, before the mesh shards the weights
WORKING_SHARE = 0.5  # of what the weights leave, for activations or the KV cache


@dataclass(frozen=True)
class Budget:
    working_bytes: float  # on each device
    platform: str
    kept_per_projection: int  # how many values a pass without remat keeps for each output of a matmul

    @classmethod
    def after_weights(cls, capacity: int, held: float, platform: str, kept_per_projection: int = 1) -> "Budget":
        """Of a device's `capacity` in bytes, the weights and the optimiser's state take `held`."""
        if held >= capacity:
            raise InputError(
                f"The weights and optimiser state need {held / 2**30:.1f} GiB on each device, which has "
                f"{capacity / 2**30:.1f}. Use model.lora, model.dtype=bfloat16, or more devices along mesh.fsdp."
            )
        return cls(WORKING_SHARE * (capacity - held), platform, kept_per_projection)

    @property
    def sizes_per_doubling(self) -> int:
        """Of the token count. Filler costs a CPU more than compiling does, and an accelerator less."""
        return 8 if self.platform == "cpu" else 2

    @property
    def useful_tokens(self) -> int:
        """A larger micro-batch than this gains too little speed for the memory that it takes."""
        return 16_384 if self.platform != "cpu" else 2560 if self.kept_per_projection == 1 else 1536

    @property
    def head_chunk(self) -> int:
        """The tokens whose logits exist at one time, on each device."""
        return 128 if self.platform == "cpu" else 1024

    @property
    def patches_at_once(self) -> int:
        """For a vision tower, on each device. A larger tile goes alone."""
        return 1024 if self.platform == "cpu" else 8192

    @property
    def tile_sizes(self) -> int:
        """For each doubling of a tile's area."""
        return min(self.sizes_per_doubling, 2)

    def split(self, train: TrainConfig, networks: list[Network], length: int, samples: int) -> tuple[int, bool]:
        """The prompts per device in a pass, each with `samples` sequences of `length` tokens, and whether to remat."""
        remat, size = train.remat, train.micro_batch_size
        if remat == "auto":
            tokens = max(self.useful_tokens // 4, length * samples)
            remat = tokens * self._bytes_per_token(networks, length, remat=False) > self.working_bytes
        if size == "auto":
            fitting = self.working_bytes / self._bytes_per_token(networks, length, remat)
            size = max(int(min(self.useful_tokens, fitting) // (length * samples)), 1)
        return size, remat

    def rollout_batch(self, network: Network, prompt_length: int, new_tokens: int, reserved_bytes: float) -> int:
        """Rows per device. The cache counts twice: the prompt's part is copied into the whole."""
        arch = network.arch
        cache = 2 * arch.layers * arch.kv_heads * arch.head_width * network.dtype.itemsize
        row = 2 * cache * (prompt_length + new_tokens) + prompt_length * _layer_bytes(network, prompt_length)
        return max(int((self.working_bytes - reserved_bytes) // (row + 16 * arch.vocabulary)), 1)

    def can_spare(self, copy_bytes: float) -> bool:
        """Whether a rollout has room for a copy of the weights that decodes faster."""
        return copy_bytes <= 0.7 * self.working_bytes

    def _bytes_per_token(self, networks: list[Network], length: int, remat: bool) -> int:
        kept = 0
        for network in networks:
            arch = network.arch
            projected = (arch.heads + 2 * arch.kv_heads) * arch.head_width + 2 * (arch.width + arch.mlp_width)
            within = 0 if remat else self.kept_per_projection * projected
            kept += arch.layers * (arch.width + within) * network.dtype.itemsize
        # Such a model's logits are not made in chunks.
        kept += sum(12 * each.arch.vocabulary for each in networks if isinstance(each.arch, ListedArchitecture))
        return kept + max(_layer_bytes(network, length) for network in networks)


def _layer_bytes(network: Network, length: int) -> int:
    """Per token, inside the one layer that is being computed."""
    arch = network.arch
    return 8 * (arch.width + arch.mlp_width) * network.dtype.itemsize + 16 * arch.heads * length
