"""PPO (Schulman et al. 2017), with the KL to the reference as a per-token reward (Ziegler et al. 2019)."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl.algorithms.advantages import Moments, gae, whiten
from jaxrl.algorithms.base import Algorithm, Experience, rows_of
from jaxrl.algorithms.losses import clipped_policy_loss, clipped_value_loss, is_clipped
from jaxrl.config.algorithms import PpoConfig
from jaxrl.config.roles import POLICY
from jaxrl.config.schedules import Clock
from jaxrl.data.datasets import NO_DATA, Dataset
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Array, Floats, Namespace
from jaxrl.engine.objective import Objective, TokenOutputs
from jaxrl.engine.sequences import Batch
from jaxrl.rollout.rollout import Sampler


class PpoTargets(NamedTuple):
    """Each is [prompts, 1, tokens]."""

    weight: Array  # 1 / (real tokens in the optimiser step), and 0 on padding
    old_logprobs: Array
    old_values: Array
    advantages: Array
    returns: Array


def ppo_loss(
    xp: Namespace, out: TokenOutputs, targets: PpoTargets, scalars: Mapping[str, Array]
) -> tuple[Array, dict[str, Array]]:
    log_ratio, clip = out.logprobs - targets.old_logprobs, scalars["clip_range"]
    policy = clipped_policy_loss(xp, log_ratio, targets.advantages, clip, clip)
    value = clipped_value_loss(xp, out.values, targets.old_values, targets.returns, scalars["value_clip_range"])
    terms = {
        "policy_loss": policy,
        "value_loss": value,
        "clip_fraction": is_clipped(xp, log_ratio, clip, clip),
        "update_kl": log_ratio**2 / 2,
    }
    means = {name: xp.sum(targets.weight * term) for name, term in terms.items()}
    return means["policy_loss"] + scalars["value_weight"] * means["value_loss"], means


class Ppo(Algorithm):
    settings: PpoConfig

    def __init__(self, settings: PpoConfig, sampler: Sampler, data: Dataset = NO_DATA) -> None:
        super().__init__(settings, sampler, data)
        self.state = {"beta": np.array(settings.beta), "score_moments": np.array(Moments())}

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        settings, rollout = self.settings, self.sampler.sample(examples, [POLICY], clock)
        batch, mask, beta = rollout.batch, rollout.batch.mask, float(self.state["beta"])
        old, reference, metrics = self.before_updates(rollout)
        log_ratio = old.logprobs.astype(np.float64) - reference

        is_last = np.arange(mask.shape[-1]) == batch.lengths[..., None] - 1
        rewards = -beta * log_ratio + is_last * self._scaled(rollout.scores)[..., None]
        if settings.whiten_rewards:
            rewards = whiten(rewards, mask, keep_mean=True)
        advantages = gae(rewards, old.values, mask, settings.gamma, settings.gae_lambda)
        targets = PpoTargets(mask, old.logprobs, old.values, whiten(advantages, mask), advantages + old.values)

        if settings.target_kl:
            error = np.clip(metrics["kl"] / settings.target_kl - 1, -0.2, 0.2)
            self.state["beta"] = np.array(beta * (1 + error * len(examples) / settings.kl_horizon))
        metrics |= {"beta": beta, "value": float(old.values[mask].mean())}
        return Experience(list(self._objectives(batch, targets, clock)), metrics, rollout)

    def _scaled(self, scores: Floats) -> Floats:
        if not self.settings.normalize_scores:
            return scores
        moments = Moments(*self.state["score_moments"]).including(scores)
        self.state["score_moments"] = np.array(moments)
        return moments.normalize(scores)

    def _objectives(self, batch: Batch, targets: PpoTargets, clock: Clock) -> Iterator[Objective]:
        scalars = self.settings.model_dump(include={"clip_range", "value_clip_range", "value_weight"})
        for rows in self.minibatches(len(batch.prompts), clock):
            part = rows_of(targets, rows)
            yield Objective(batch.take(rows), ppo_loss, part._replace(weight=part.weight / part.weight.sum()), scalars)
