"""Every random number of a run, as a function of the seed and of what the number is for.

Nothing here has state, so a resume needs none, and neither the engine nor the number of devices changes a draw.
"""

import zlib
from typing import NamedTuple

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

    def uniforms(self, tokens: int) -> NDArray[np.float32]:
        """The two numbers in [0, 1) that pick each token: [tokens, 2]."""
        return generator(*self).random((tokens, 2), np.float32)


def initial_lora(seed: int, role: str, name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """PEFT's rule: A is uniform within 1 / sqrt(inputs) and B is zero, so that a new adapter changes nothing."""
    if name.endswith("lora_B.weight"):
        return np.zeros(shape, np.float32)
    bound = shape[-1] ** -0.5
    return generator(seed, f"{role}/{name}").uniform(-bound, bound, shape).astype(np.float32)
