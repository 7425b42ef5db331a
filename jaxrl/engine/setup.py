"""All that an engine is built from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from jaxrl.config import Config
from jaxrl.config.roles import POLICY
from jaxrl.models.model import Model

Task = Literal["train", "generate", "score"]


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
