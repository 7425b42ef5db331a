"""The seam between algorithms and engines. NumPy goes in and NumPy comes out.

Weights, optimiser state, caches and logits stay inside the engine. Arrays are laid out [prompts, samples, tokens], so
an engine sees which responses share a prompt. They cover the whole step, whatever the number of devices.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from jaxrl.config import Config
from jaxrl.hub import Model

Ints = NDArray[np.int32]
Floats = NDArray[np.floating[Any]]
Bools = NDArray[np.bool_]
Metrics = dict[str, float]
AlgorithmState = dict[str, NDArray[Any]]  # all that one step passes to the next on the host; a checkpoint holds it

# Code that runs inside an engine is written against the array API, on the arrays of the namespace that it is given.
Namespace = ModuleType
Array = Any

Task = Literal["train", "generate", "score"]

POLICY = "policy"  # the model that is trained, also when that is a reward model
REFERENCE = "reference"  # the policy as the run found it
CRITIC = "critic"


def common_prefix(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


@dataclass(frozen=True)
class Picture:
    """As one model's processor has sized it. Equal ones have equal pixels, so an engine may keep their features."""

    content: str  # a digest of its file
    sizing: str  # and one of the processor's settings
    grids: tuple[tuple[int, int], ...]  # the rows and columns of tokens in each of its tiles
    tiles: Callable[[], Sequence[Floats]] = field(default=list, compare=False)  # normalised, [height, width, 3]

    @property
    def tokens(self) -> int:
        return sum(rows * columns for rows, columns in self.grids)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the process that reads the data has pixels."""
        return Picture, (self.content, self.sizing, self.grids)


class Scene(NamedTuple):
    """What a row's tokens do not say."""

    pictures: tuple[Picture, ...] = ()  # in the order of their placeholders
    prefix: int = 0  # this many tokens at its start all see each other


@dataclass(frozen=True)
class Batch:
    """Responses to prompts. Masks come from `lengths`; what lies past a length is never read."""

    prompts: Sequence[Ints]
    responses: Ints  # [prompts, samples, tokens]
    lengths: Ints  # [prompts, samples], each at least 1, the stop token included
    wanted: Bools | None = None  # like `responses`: the tokens that get outputs, if not all of them
    scenes: Sequence[Scene] = ()  # one for each prompt, or none

    @property
    def mask(self) -> Bools:
        is_real = np.arange(self.responses.shape[-1]) < self.lengths[..., None]
        return is_real if self.wanted is None else is_real & self.wanted

    @property
    def input_lengths(self) -> Ints:
        """Each row's longest. The last token of a response is predicted and never read, so it takes no place."""
        return self.lengths.max(-1) + [len(prompt) - 1 for prompt in self.prompts]

    def take(self, rows: NDArray[np.integer[Any]]) -> "Batch":
        wanted = None if self.wanted is None else self.wanted[rows]
        scenes = [self.scenes[row] for row in rows] if self.scenes else ()
        return Batch([self.prompts[row] for row in rows], self.responses[rows], self.lengths[rows], wanted, scenes)


class Samples(NamedTuple):
    tokens: Ints  # [prompts, tokens]
    lengths: Ints  # [prompts]
    stopped: Bools  # [prompts]: true for a stop token, false for the length limit
    logprobs: Floats  # [prompts, tokens], as the sampler saw them


class TokenOutputs(NamedTuple):
    """float32 [prompts, samples, tokens], zero outside the mask, and None where the role has no such head.

    Each is read at the position before its token. Log-probs are those of the tempered, untruncated distribution.
    """

    logprobs: Array = None
    entropy: Array = None
    values: Array = None
    constant_logprobs: Array = None  # for a loss: the log-probs again, with no gradient


# (namespace, outputs, targets, scalars) -> (loss, metrics). The loss and each metric is a weighted sum over prompts, so
# an engine may split the batch as it likes, and fill it up with prompts whose outputs and targets are all zero.
Loss = Callable[[Namespace, TokenOutputs, Any, Mapping[str, Array]], tuple[Array, dict[str, Array]]]


@dataclass(frozen=True)
class Objective:
    """What one optimiser step minimises."""

    batch: Batch
    loss: Loss  # compiled once, so pass the same object every time
    targets: Any  # a NamedTuple of float32 arrays, each with prompts as its first axis
    scalars: Mapping[str, float]


@dataclass(frozen=True)
class Setup:
    """All that an engine is built from."""

    config: Config
    task: Task
    models: Mapping[str, Model]  # by role: the policy, a critic that does not start from it, and the reward models
    foreign: Mapping[str, Model]  # reward models that the engines cannot compute

    @property
    def policy(self) -> Model:
        return self.models[POLICY]


class Engine(Protocol):
    """Building one checks the devices and the models' configs. Weights wait for `load`."""

    backend: str  # its name in a config, and that of its folder in a checkpoint
    budget: Any  # its jaxrl.planning.memory.Budget

    def load(self) -> None:
        """Puts every role on the devices, as it is before step 1."""

    def describe(self) -> str:
        """A line on the devices and on what is trained."""

    def generate(
        self,
        role: str,
        prompts: Sequence[Ints],
        uniforms: Floats,
        stop_ids: Sequence[int],
        scenes: Sequence[Scene] = (),
    ) -> Samples:
        """One answer per prompt. `uniforms` [prompts, tokens, 2] picks the tokens, and sets the length limit."""

    def forward(self, role: str, batch: Batch) -> TokenOutputs:
        """No gradient. The policy's outputs include the critic's values; a reward model's hold values alone."""

    def update(self, objective: Objective, learning_rate: float) -> Metrics:
        """Accumulates over micro-batches, clips, and steps. Returns the loss, its metrics and the gradient norms.

        If the loss or a norm is not finite, nothing changes.
        """

    def gradients(self, objective: Objective) -> dict[str, Floats]:
        """What `update` would clip and apply, named as in `weights`. For comparing engines and meshes."""

    def weights(self) -> dict[str, Floats]:
        """Every trained tensor, as `<role>/<Hugging Face name>`."""

    def save(self, folder: Path) -> Future[None]:
        """Copies the trained weights and the optimiser's state to the host, and starts to write them into `folder`."""

    def restore(self, folder: Path) -> None:
        """Reads what `save` wrote, on any mesh."""
