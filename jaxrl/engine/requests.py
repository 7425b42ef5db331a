"""What a sampler is asked, and what it returns."""

from typing import Literal, NamedTuple

from jaxrl.engine.arrays import Floats, Ints
from jaxrl.engine.randomness import RandomKey
from jaxrl.engine.sequences import PromptImages

StopReason = Literal["stop", "length"]


class Request(NamedTuple):
    """One completion to sample."""

    role: str
    prompt: Ints
    key: RandomKey
    max_tokens: int
    stop_ids: tuple[int, ...] = ()
    prompt_images: PromptImages = PromptImages()
    stop: tuple[str, ...] = ()  # strings. The token that completes one is the last
    temperature: float | None = None  # at which tokens are picked, if not the rollout's


class Sample(NamedTuple):
    """The result of a request."""

    ids: Ints  # the stop token included
    logprobs: Floats  # the engine's are at the rollout's temperature, and a server's are those that it drew from
    stop_reason: StopReason
    versions: Ints | int  # the updates that the role's weights had had, for each token or for all
