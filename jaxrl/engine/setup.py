"""All that an engine is built from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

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
    unused_ids: frozenset[int] = frozenset()  # that the policy embeds and its tokenizer lacks, in a job that samples

    @property
    def policy(self) -> Model:
        return self.models[POLICY]

    @property
    def samples(self) -> bool:
        return self.task == "generate" or (self.task == "train" and self.config.algorithm.is_online)

    def within_vocabulary(self, token_ids: Iterable[int]) -> Self:
        """Limits what is sampled to a tokenizer's ids. A job that samples nothing keeps transformers' log-probs."""
        embedded = range(self.policy.base.architecture.vocabulary)
        return replace(self, unused_ids=frozenset(embedded).difference(token_ids)) if self.samples else self
