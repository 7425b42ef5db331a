"""PPO (Schulman et al. 2017), with the KL to the reference as a per-token reward (Ziegler et al. 2019)."""

from types import MappingProxyType
from typing import Literal, Self

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from jaxrl.algorithms.advantages import Moments, gae, whiten
from jaxrl.algorithms.base import Experience, register
from jaxrl.algorithms.losses import clipped_value_loss, is_clipped, weighted
from jaxrl.algorithms.minibatches import MinibatchAlgorithm, MinibatchConfig
from jaxrl.algorithms.policy_losses import PolicyLoss, clip_ranges
from jaxrl.config.fields import Fraction, Text
from jaxrl.config.roles import CRITIC, RoleConfig
from jaxrl.config.schedules import Clock
from jaxrl.engine.arrays import Floats, Namespace
from jaxrl.engine.objective import LossAndMetrics, LossVariant, Objective, Segments, Targets, TokenOutputs
from jaxrl.rollout.rollout import Rollout


class PpoConfig(MinibatchConfig):
    name: Literal["ppo"] = "ppo"
    epochs: PositiveInt = 2
    beta: NonNegativeFloat = 0.05
    """The weight of the KL to the reference, which is taken from the reward. 0 turns it off."""
    target_kl: PositiveFloat | None = None
    """The KL per completion, in nats, towards which beta adapts. `null` keeps beta fixed."""
    kl_horizon: PositiveInt = 10_000
    """The number of completions over which beta adapts to `target_kl`."""
    critic: Literal["shared", "separate"] = "shared"
    """Where the value head sits. `shared` puts it on the policy. `separate` gives it an adapter of its own, or without
    LoRA a copy of the model."""
    critic_from: Text | None = None
    """A reward model from which a separate critic starts. With `null` it starts from the policy."""
    gamma: Fraction = 1.0
    """The discount for each token, from 0 to 1."""
    gae_lambda: Fraction = 0.95
    """GAE's lambda, from 0 (trust the critic's next value) to 1 (use the whole return)."""
    value_clip_range: PositiveFloat = 0.2
    """How far a value may move from its old one before it is clipped, in units of the reward."""
    value_weight: NonNegativeFloat = 0.1
    """The weight of the value loss beside the policy loss."""
    normalize_scores: bool = False
    """`true` normalises scores by the mean and standard deviation of all scores so far. In effect that multiplies beta
    by the deviation."""
    whiten_rewards: bool = False
    """`true` scales per-token rewards to unit variance and keeps their mean. That acts as a length bonus or penalty."""

    model_settings = ("critic_from",)
    cheaper_settings = MappingProxyType({"critic": "shared"})

    @property
    def roles(self) -> dict[str, RoleConfig]:
        critic = RoleConfig("value", True, self.critic_from and "critic_from", shares_policy=self.critic == "shared")
        return super().roles | {CRITIC: critic}

    @property
    def expected_kl(self) -> float:
        return self.target_kl or 0

    def check_job(self, batch_size: int, is_streaming: bool) -> None:
        super().check_job(batch_size, is_streaming)
        if self.target_kl and self.kl_horizon < batch_size:
            raise ValueError(f"algorithm.kl_horizon ({self.kl_horizon}) is below train.batch_size ({batch_size})")

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.target_kl and not self.beta:
            raise ValueError("target_kl scales beta, so beta must be above 0")
        if self.critic_from and self.critic != "separate":
            raise ValueError("critic_from needs `critic: separate`")
        return self


def ppo_loss(
    policy_loss: PolicyLoss, xp: Namespace, out: TokenOutputs, targets: Targets, segments: Segments
) -> LossAndMetrics:
    log_ratio = out.logprobs - targets["old_logprobs"]
    value_targets = targets["old_values"], targets["returns"], targets["value_clip_range"]
    terms = {
        "policy_loss": weighted(targets, policy_loss(xp, out, targets, log_ratio)),
        "value_loss": clipped_value_loss(xp, out.values, *value_targets),
        "clip_fraction": is_clipped(xp, log_ratio, *clip_ranges(targets)),
        "update_kl": log_ratio**2 / 2,
    }
    means = {name: segments.token_mean(term) for name, term in terms.items()}
    return means["policy_loss"] + targets["value_weight"] * means["value_loss"], means


@register(PpoConfig)
class Ppo(MinibatchAlgorithm):
    settings: PpoConfig

    def learn_from(self, rollout: Rollout, clock: Clock) -> Experience:
        settings, batch = self.settings, rollout.kept_batch
        beta = float(self.state.get("beta", settings.beta))
        old, reference, metrics = self.old_outputs(rollout)

        logprobs = old.logprobs.astype(np.float64)
        rewards = np.zeros_like(logprobs) if reference is None else -beta * (logprobs - reference)
        rewards += rollout.token_rewards(*self._normalized(rollout.scores[rollout.kept]))
        if settings.whiten_rewards:
            rewards = whiten(rewards, keep_mean=True)
        advantages = gae(rewards, old.values, batch.loss_offsets, settings.gamma, settings.gae_lambda)
        per_token = {
            "old_logprobs": old.logprobs,
            "old_values": old.values,
            "advantages": whiten(advantages),
            "returns": advantages + old.values,
            "counts": np.ones_like(rewards),
        }
        if reference is not None:
            per_token["reference_logprobs"] = reference
        scalars = settings.model_dump(include={"value_clip_range", "value_weight"}) | settings.clip_ranges
        objective = Objective(batch, LossVariant(ppo_loss, self.policy_loss), per_token, scalars=scalars)

        if settings.target_kl:
            error = np.clip(metrics["kl"] / settings.target_kl - 1, -0.2, 0.2)
            self.state["beta"] = np.array(beta * (1 + error * len(batch) / settings.kl_horizon))
        objectives = list(self.minibatches(objective, rollout, clock))
        return Experience(objectives, metrics | {"beta": beta, "value": float(old.values.mean())}, rollout)

    def _normalized(self, scores: Floats) -> tuple[Floats, float]:
        """The scores, normalised if the settings ask for it, and the factor for the turns' rewards among them."""
        if not self.settings.normalize_scores:
            return scores, 1
        moments = Moments(*self.state.get("score_moments", ())).including(scores)
        self.state["score_moments"] = np.array(moments)
        return moments.normalize(scores), moments.scale
