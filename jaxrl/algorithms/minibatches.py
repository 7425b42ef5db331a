"""What GRPO, RLOO and PPO share: the settings of their policy loss, and their several updates on each rollout."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from jaxrl.algorithms.base import Experience, OnlineAlgorithm
from jaxrl.algorithms.importance import AUTO_IMPORTANCE_CAP, importance_weights, with_importance_weights
from jaxrl.algorithms.own_functions import OwnLoss, Tokens
from jaxrl.algorithms.policy_losses import POLICY_LOSSES, PolicyLoss, PolicyLossSetting, is_built_in, with_entropy_bonus
from jaxrl.config.algorithm import AlgorithmConfig
from jaxrl.config.fields import Auto
from jaxrl.config.roles import POLICY, REFERENCE, RoleConfig
from jaxrl.config.schedules import Clock
from jaxrl.config.user_code import UserFunction
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import NUMPY, Floats, Metrics
from jaxrl.engine.objective import Objective, TokenOutputs
from jaxrl.engine.randomness import generator
from jaxrl.rollout.rollout import Rollout

HAS_HAD_GRADIENT = "has_had_gradient"  # in the state of a run with a user's function


class MinibatchConfig(AlgorithmConfig):
    """The settings of an algorithm that makes several clipped updates on each rollout."""

    epochs: PositiveInt = 1
    """The number of passes over each rollout."""
    minibatches: PositiveInt = 1
    """The number of updates into which each pass over a rollout is split."""
    policy_loss: PolicyLossSetting = "clipped"
    """The policy's loss for each token: PPO's `clipped` one, [`cispo`](own-loss.md#cispo), or
    [your own](own-loss.md#your-own-loss) as `file.py:name`, `package.module:name` or from Python any callable."""
    clip_range: PositiveFloat = 0.2
    """How far the ratio of the new probability to that at the rollout may move from 1 before it is clipped. With
    `cispo` the default is 1, which is no lower bound."""
    clip_range_high: PositiveFloat | None = None
    """How far the probability ratio may rise above 1 before it is clipped. `null` uses `clip_range`. With `cispo` the
    default is 4."""
    importance_cap: Annotated[float, Field(ge=1)] | Auto | None = "auto"
    """The largest [importance weight](ppo.md#importance-weights), at least 1. These weights correct for a sampler that
    is stale or differs from the trainer. `null` turns them off. `auto` is 2 with `rollout.server`, and off without."""
    entropy_bonus: NonNegativeFloat = 0
    """The weight of the mean entropy per token, which is [taken from the loss](own-loss.md#the-entropy-bonus). 0 turns
    it off."""
    beta: NonNegativeFloat = 0
    """The weight of the KL to the reference. 0 turns it off."""
    reference: bool = True
    """`false` [does without the reference](large-models.md#training-without-a-reference), which needs a `beta` of 0.
    That saves its weights and its pass in each step, and the run logs no `kl`."""

    @property
    def roles(self) -> dict[str, RoleConfig]:
        return {role: declared for role, declared in super().roles.items() if self.reference or role != REFERENCE}

    @property
    def needs_old_pass(self) -> bool:
        return True

    @property
    def user_functions(self) -> dict[str, UserFunction]:
        return {} if is_built_in(self.policy_loss) else {"policy_loss": self.policy_loss}

    @property
    def trains_entropy(self) -> bool:
        return self.entropy_bonus > 0 or not is_built_in(self.policy_loss)

    @property
    def clip_ranges(self) -> dict[str, float]:
        return {"clip_range": self.clip_range, "clip_range_high": self.clip_range_high or self.clip_range}

    @property
    def updates_per_epoch(self) -> int:
        return self.minibatches

    @property
    def updates_per_step(self) -> int:
        return self.epochs * self.minibatches

    def check_job(self, batch_size: int, is_streaming: bool) -> None:
        if self.minibatches > batch_size:
            raise ValueError(f"algorithm.minibatches ({self.minibatches}) is above train.batch_size ({batch_size})")

    @classmethod
    def defaults_for(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The defaults that follow from the given settings."""
        return {"clip_range": 1, "clip_range_high": 4} if given.get("policy_loss") == "cispo" else {}

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, given: Any) -> Any:
        return cls.defaults_for(given) | given if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _beta_has_a_reference(self) -> Self:
        if self.beta and not self.reference:
            problem = f"beta is {self.beta:g}, and weighs the KL to the reference"
            raise ValueError(f"{problem}. Set algorithm.beta=0 or algorithm.reference=true")
        return self


class MinibatchAlgorithm(OnlineAlgorithm):
    """Makes several updates on each rollout, with the policy loss that its settings name."""

    settings: MinibatchConfig

    @property
    def policy_loss(self) -> PolicyLoss:
        return self._own_loss or POLICY_LOSSES[str(self.settings.policy_loss)]

    @property
    def importance_cap(self) -> float | None:
        if self.settings.importance_cap == "auto":
            return AUTO_IMPORTANCE_CAP if self.worker.settings.server else None
        return self.settings.importance_cap

    @property
    def _own_loss(self) -> OwnLoss | None:
        return OwnLoss(self.functions["policy_loss"]) if "policy_loss" in self.functions else None

    def check(self, batch_size: int) -> None:
        if self._own_loss:
            self._own_loss.check(self.engine, self.settings.reference, is_on_policy=self.settings.updates_per_step == 1)

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        """Marks each step until the user's functions first give a gradient.

        `grad_norm` cannot tell, since a shared critic, the KL term and the entropy bonus add to it.
        """
        experience = super().collect(examples, clock)
        if not (self.functions and experience.objectives) or HAS_HAD_GRADIENT in self.state:
            return experience
        if any(map(self._has_gradient, experience.objectives[: self.settings.minibatches])):
            self.state[HAS_HAD_GRADIENT] = np.array(1)
            return experience
        return replace(experience, metrics=experience.metrics | {"no_policy_gradient": 1})

    def old_outputs(self, rollout: Rollout) -> tuple[TokenOutputs, Floats | None, Metrics]:
        old, reference, metrics = super().old_outputs(rollout)
        if self.importance_cap and reference is not None:
            # Unweighted, it would be KL(sampler, reference) - KL(sampler, policy), and mislead an adaptive beta.
            weights = importance_weights(NUMPY, old.logprobs, rollout.kept_logprobs, self.importance_cap)
            metrics["kl"] = float(rollout.kept_batch.sum(weights * (old.logprobs - reference)).mean())
        return old, reference, metrics

    def explain_skipped(self, objective: Objective) -> None:
        if self._own_loss:
            self._own_loss.warn_unless_finite(self.engine, self._tokens(objective))

    def _has_gradient(self, objective: Objective) -> bool:
        if self._own_loss:
            return self._own_loss.has_gradient(self.engine, self._tokens(objective))
        return bool(np.any(objective.per_token["advantages"] * objective.per_token["counts"]))

    def _tokens(self, objective: Objective) -> Tokens:
        """What a user's loss would be given if the objective's update came now."""
        batch, out = objective.batch, self.engine.forward(POLICY, objective.batch)
        tokens = {name: batch.broadcast(array) for name, array in objective.per_sequence.items()}
        tokens |= {**objective.per_token, "logprobs": out.logprobs, "entropy": out.entropy}
        if not self.settings.needs_old_pass:
            tokens["old_logprobs"] = out.logprobs
        return {name: x.astype(np.float32) for name, x in tokens.items()}

    def minibatches(self, objective: Objective, rollout: Rollout, clock: Clock) -> Iterator[Objective]:
        """Yields the objective of each update. With fewer groups than minibatches, each group is one."""
        settings, groups = self.settings, len(objective.batch.members)
        if self._own_loss and "entropy" in self._own_loss.parameters:
            objective = replace(objective, trains_entropy=True)
        if self.importance_cap:
            objective = with_importance_weights(objective, rollout.kept_logprobs, self.importance_cap)
        for epoch in range(settings.epochs):
            shuffle = generator(self.seed, "minibatches", clock.step, epoch)
            # A whole batch keeps its order, and so is split and rounded as in the passes before.
            order = shuffle.permutation(groups) if settings.minibatches > 1 else np.arange(groups)
            for chosen in np.array_split(order, min(settings.minibatches, groups)):
                yield with_entropy_bonus(objective.take(chosen), settings.entropy_bonus)
