"""The seam between an episode and a user's code. Each call returns a future, so that no episode holds up another."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from jaxrl.data.chat.tools import Call
from jaxrl.data.examples import Example
from jaxrl.data.images.files import ImageFile
from jaxrl.errors import InputError


class EnvironmentFault(InputError):
    """A user's environment failed, through no fault of the model's."""


class Observation(NamedTuple):
    """What the model is shown of a tool's result or of an environment."""

    text: str = ""  # with a mark for each image, and no other
    images: tuple[ImageFile, ...] = ()
    is_error: bool = False  # whether it tells of a call that failed


class Transition(NamedTuple):
    """The result of a gym environment's `step`."""

    observation: Observation
    reward: float | None
    done: bool


class Environment(Protocol):
    """The tools and the environment of one episode. A future's only error is an EnvironmentFault."""

    @property
    def instance(self) -> object:
        """The user's own object, or None where there are only tools."""

    def reset(self) -> Future[Observation]: ...

    def call(self, calls: Sequence[Call]) -> Future[list[Observation]]:
        """Checks and runs one turn's calls. It gives a result or an error for each, in their order."""

    def step(self, text: str) -> Future[Transition | None]:
        """Answers a turn that has no call. It gives None unless the environment has the gym form."""

    def final_reward(self) -> Future[float | None]:
        """What TRL's `get_reward` gives once the episode has ended, or else None."""


class Environments(Protocol):
    """All that a job's `rollout.tools` and `rollout.environment` name."""

    @property
    def gives_rewards(self) -> bool: ...

    @property
    def has_tools(self) -> bool: ...

    def fingerprints(self) -> dict[str, str]:
        """A digest of the user's code, by config key."""

    def reads_column(self, name: str) -> bool: ...

    def schemas(self, row: dict[str, Any]) -> list[dict[str, Any]] | None:
        """The tools to show in a row's prompt. A row that no environment takes raises an InputError."""

    def open(self, example: Example, seed: int) -> Environment:
        """Returns at once. The user's object is made or reused in `reset`."""

    def release(self, environments: Sequence[Environment]) -> None:
        """Ends a rollout's episodes, once they are scored or something has failed. Calls under way are given up."""
