"""All that an engine is built from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

from jaxrl.config import Config
from jaxrl.config.roles import POLICY
from jaxrl.models.model import Model

Task = Literal["train", "evaluate", "generate", "score"]


@dataclass(frozen=True)
class Setup:
    """All that an engine is built from."""

    config: Config
    task: Task
    models: Mapping[str, Model]  # by role: the policy, the roles that do not start from it, and the reward models
    foreign: Mapping[str, Model]  # reward models that the engines cannot compute
    unused_ids: frozenset[int] = frozenset()  # that a role embeds and the tokenizer lacks, in a job that samples
    keeps_tied: bool = False  # as `find_models` was told
    as_first_release: bool = False  # likewise

    @property
    def policy(self) -> Model:
        return self.models[POLICY]

    @property
    def other_starts(self) -> dict[str, Model]:
        """The models of the algorithm's roles that do not start as the policy."""
        return {role: x for role, x in self.models.items() if role in self.config.algorithm.roles and role != POLICY}

    @property
    def samples(self) -> bool:
        return self.task == "generate" or (self.task != "score" and self.config.algorithm.is_online)

    def within_vocabulary(self, token_ids: Iterable[int]) -> Self:
        """Limits what is sampled to a tokenizer's ids. A job that samples nothing keeps transformers' log-probs."""
        frozen = self.config.algorithm.frozen_roles
        writers = [model for role, model in self.models.items() if role == POLICY or role in frozen]
        embedded = range(max(model.base.architecture.vocabulary for model in writers))
        return replace(self, unused_ids=frozenset(embedded).difference(token_ids)) if self.samples else self
