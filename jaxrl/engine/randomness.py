"""Every random number of a run, as a function of the seed and of what the number is for.

Nothing here has state, so a resume needs none, and neither the engine nor the number of devices changes a draw.
"""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


def generator(seed: int, purpose: str, *indices: int) -> np.random.Generator:
    key = (zlib.crc32(purpose.encode()), *indices)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


class RandomKey(NamedTuple):
    """Names the random numbers of one completion."""

    seed: int
    purpose: str
    step: int
    row: int


@dataclass(frozen=True)
class Uniforms:
    """The two numbers in [0, 1) that pick each token of a burst: [shards, slots, steps, 2].

    They are drawn when NumPy reads this as an array, so only their keys travel to other ranks.
    """

    slots: Sequence[Sequence[tuple[RandomKey, int, int]]]  # each one's key, its tokens so far, and those it may add
    shape: tuple[int, ...]
    ndim = 4

    def __getitem__(self, shards: Iterable[int]) -> Self:
        slots = [self.slots[shard] for shard in shards]
        return replace(self, slots=slots, shape=(len(slots), *self.shape[1:]))

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[np.float32]:
        uniforms, bits = np.zeros(self.shape, np.float32), np.random.PCG64(0)
        draw = np.random.Generator(bits).random
        for shard, slots in enumerate(self.slots):
            for slot, (key, start, remaining) in enumerate(slots):
                bits.state = _first_state(key)
                bits.advance(start)  # a token's two numbers are the halves of one draw
                draw(dtype=np.float32, out=uniforms[shard, slot, :remaining])
        return uniforms


@lru_cache(2**14)
def _first_state(key: RandomKey) -> Any:
    """Seeding takes far longer than a burst's draws."""
    return generator(*key).bit_generator.state


def initial_lora(seed: int, role: str, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """PEFT's rule: A is uniform within 1 / sqrt(inputs) and B is zero, so that a new adapter changes nothing."""
    if name.endswith("lora_B.weight"):
        return np.zeros(shape, np.float32)
    bound = shape[-1] ** -0.5
    return generator(seed, f"{role}/{name}").uniform(-bound, bound, shape).astype(np.float32)
