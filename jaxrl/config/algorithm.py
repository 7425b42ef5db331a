"""The `algorithm` section, through which an algorithm declares itself to the rest of jaxrl.

Each algorithm's file holds its subclass. No other code branches on an algorithm's name or class: it asks these.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, SerializeAsAny
from pydantic_core import PydanticCustomError

from jaxrl.config.fields import Section
from jaxrl.config.roles import POLICY, REFERENCE, RoleConfig
from jaxrl.config.user_code import UserFunction


class AlgorithmConfig(Section):
    name: str

    # What a row of the data must hold: a prompt to sample from, a completion to learn, a chosen and a rejected one, or
    # a completion that is labelled as desirable or not.
    rows: ClassVar[Literal["prompts", "demonstrations", "pairs", "labelled"]] = "prompts"
    # Whether its loss reads a group's sequences together, as a pair's does. Other groups may span micro-batches.
    couples_groups: ClassVar[bool] = False
    # The metric that stays at `loss_at_chance` for as long as the model prefers no completion.
    preference_metric: ClassVar[str] = "loss"
    # Its own held-out metrics, which `eval.metric` may name. If it samples nothing, its loss reports them.
    eval_metrics: ClassVar[tuple[str, ...]] = ()
    # The held-out metric that stands in for the reward, in a job that has none.
    headline: ClassVar[str] = "loss"
    # Its settings that name a model. Their paths are resolved, and may move between runs, as the policy's.
    model_settings: ClassVar[tuple[str, ...]] = ()
    # Values of its settings that save memory, for `jaxrl plan` to suggest.
    cheaper_settings: ClassVar[Mapping[str, Any]] = {}

    @property
    def roles(self) -> dict[str, RoleConfig]:
        """The models that it needs, with the policy first."""
        return {POLICY: RoleConfig(is_trained=True), REFERENCE: RoleConfig()}

    @property
    def sampled_roles(self) -> tuple[str, ...]:
        """The role that writes each completion of a prompt, with the policy's first."""
        return (POLICY,) if self.is_online else ()

    @property
    def updates_per_epoch(self) -> int:
        """The optimiser steps over which a step's rows are spread."""
        return 1

    @property
    def updates_per_step(self) -> int:
        return 1

    @property
    def needs_old_pass(self) -> bool:
        """Whether it runs the policy over a rollout before the updates."""
        return False

    @property
    def user_functions(self) -> dict[str, UserFunction]:
        """Those of its settings that name or hold a user's function."""
        return {}

    @property
    def needs_rewards(self) -> bool:
        """Whether it has nothing else to learn from."""
        return self.is_online

    @property
    def trains_entropy(self) -> bool:
        """Whether its loss may need the entropy's gradient, for which memory is then planned."""
        return False

    @property
    def trains_prompts(self) -> bool:
        """Whether its loss reads a row's prompt too, beside the tokens of the row's loss mask."""
        return False

    @property
    def loss_at_chance(self) -> float | None:
        return math.log(2) if self.couples_groups else None

    @property
    def may_learn_from_ties(self) -> bool:
        """Whether the rewards of a group whose scores are all the same may still give a gradient."""
        return False

    @property
    def expected_kl(self) -> float:
        """The KL per completion that it aims for, or 0."""
        return 0

    def check_job(self, batch_size: int, is_streaming: bool) -> None:
        """Raises a ValueError if its settings do not suit the rest of the job."""

    @property
    def is_online(self) -> bool:
        return self.rows == "prompts"

    @property
    def frozen_roles(self) -> list[str]:
        return [role for role, declared in self.roles.items() if not declared.is_trained]

    @property
    def trains_reward_model(self) -> bool:
        return self.roles[POLICY].head == "score"

    @property
    def sequences_per_row(self) -> int:
        return len(self.sampled_roles) or (2 if self.rows == "pairs" else 1)

    @property
    def coupled_sequences(self) -> int:
        """The fewest that a micro-batch can hold."""
        return self.sequences_per_row if self.couples_groups else 1


ALGORITHM_CONFIGS: dict[str, type[AlgorithmConfig]] = {}  # filled as jaxrl.algorithms is imported
DEFAULT_ALGORITHM = "ppo"


def _as_named_class(section: Any) -> Any:
    if not isinstance(section, dict):
        return section
    name = str(section.get("name", DEFAULT_ALGORITHM))
    if name not in ALGORITHM_CONFIGS:
        names = ", ".join(map(repr, sorted(ALGORITHM_CONFIGS)))
        raise PydanticCustomError("algorithm_name", f"should be one of {names}, not {{name}}", {"name": repr(name)})
    settings = ALGORITHM_CONFIGS[name]
    if "reference" in section.keys() - settings.model_fields.keys() and REFERENCE in settings.model_construct().roles:
        raise ValueError(f"{name} always needs the reference, which is part of its loss. Remove algorithm.reference")
    return settings.model_validate(section)


AnyAlgorithm = Annotated[
    SerializeAsAny[AlgorithmConfig], BeforeValidator(_as_named_class), Field(default={}, validate_default=True)
]
