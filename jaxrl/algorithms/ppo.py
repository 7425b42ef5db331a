"""PPO (Schulman et al. 2017), with the KL to the reference as a per-token reward (Ziegler et al. 2019)."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxrl.algorithms.advantages import Moments, gae, whiten
from jaxrl.algorithms.losses import clipped_policy_loss, clipped_value_loss
from jaxrl.algorithms.rollout import Experience, Sampler
from jaxrl.config import PpoConfig
from jaxrl.data.examples import Example
from jaxrl.engine import POLICY, REFERENCE, Array, Batch, Floats, Namespace, Objective, TokenOutputs
from jaxrl.randomness import generator
from jaxrl.schedules import Clock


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
    log_ratio = out.logprobs - targets.old_logprobs
    policy = clipped_policy_loss(xp, log_ratio, targets.advantages, scalars["clip_range"])
    value = clipped_value_loss(xp, out.values, targets.old_values, targets.returns, scalars["value_clip_range"])
    terms = {
        "policy_loss": policy,
        "value_loss": value,
        "clip_fraction": xp.astype(xp.abs(xp.expm1(log_ratio)) > scalars["clip_range"], policy.dtype),
        "update_kl": log_ratio**2 / 2,
    }
    means = {name: xp.sum(targets.weight * term) for name, term in terms.items()}
    return means["policy_loss"] + scalars["value_weight"] * means["value_loss"], means


class Ppo:
    def __init__(self, settings: PpoConfig, sampler: Sampler) -> None:
        self.settings, self.sampler = settings, sampler
        self.state = {"beta": np.array(settings.beta), "score_moments": np.array(Moments())}

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        settings, engine = self.settings, self.sampler.engine
        rollout = self.sampler.sample(examples, [POLICY], clock)
        batch, mask = rollout.batch, rollout.batch.mask
        # Not the sampler's log-probs: in bfloat16 they differ enough to start the ratio away from 1.
        old = engine.forward(POLICY, batch)
        log_ratio = old.logprobs.astype(np.float64) - engine.forward(REFERENCE, batch).logprobs
        beta, kl = float(self.state["beta"]), float(log_ratio.sum(-1).mean())

        is_last = np.arange(mask.shape[-1]) == batch.lengths[..., None] - 1
        rewards = -beta * log_ratio + is_last * self._scaled(rollout.scores)[..., None]
        if settings.whiten_rewards:
            rewards = whiten(rewards, mask, keep_mean=True)
        advantages = gae(rewards, old.values, mask, settings.gamma, settings.gae_lambda)
        targets = PpoTargets(mask, old.logprobs, old.values, whiten(advantages, mask), advantages + old.values)

        if settings.target_kl:
            error = np.clip(kl / settings.target_kl - 1, -0.2, 0.2)
            self.state["beta"] = np.array(beta * (1 + error * len(examples) / settings.kl_horizon))
        metrics = {
            "kl": kl,
            "beta": beta,
            "entropy": float(old.entropy[mask].mean()),
            "value": float(old.values[mask].mean()),
            "sampler_gap": float(np.abs(old.logprobs - rollout.sampler_logprobs)[mask].mean()),
        }
        return Experience(rollout, list(self._minibatches(batch, targets, clock)), metrics)

    def _scaled(self, scores: Floats) -> Floats:
        if not self.settings.normalize_scores:
            return scores
        moments = Moments(*self.state["score_moments"]).including(scores)
        self.state["score_moments"] = np.array(moments)
        return moments.normalize(scores)

    def _minibatches(self, batch: Batch, targets: PpoTargets, clock: Clock) -> Iterator[Objective]:
        scalars = self.settings.model_dump(include={"clip_range", "value_clip_range", "value_weight"})
        for epoch in range(self.settings.epochs):
            shuffle = generator(self.sampler.config.train.seed, "minibatches", clock.step, epoch)
            for rows in np.array_split(shuffle.permutation(len(batch.prompts)), self.settings.minibatches):
                part = PpoTargets(*(array[rows].astype(np.float32) for array in targets))
                part = part._replace(weight=part.weight / part.weight.sum())
                yield Objective(batch.take(rows), ppo_loss, part, scalars)
