"""Requests."""

from typing import NamedTuple

from jaxrl.engine.arrays import Bools, Floats, Ints


class Samples(NamedTuple):
    tokens: Ints  # [prompts, tokens]
    lengths: Ints  # [prompts]
    stopped: Bools  # [prompts]: true for a stop token, false for the length limit
    logprobs: Floats  # [prompts, tokens], as the sampler saw them
