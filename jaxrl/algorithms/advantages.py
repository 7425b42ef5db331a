"""From rewards to advantages, in NumPy. Tokens are the last axis, and whatever the mask leaves out comes back zero."""

from typing import NamedTuple

import numpy as np

from jaxrl.engine.arrays import Bools, Floats

EPSILON = 1e-8
GROUP_EPSILON = 1e-4


def gae(rewards: Floats, values: Floats, mask: Bools, gamma: float, gae_lambda: float) -> Floats:
    """Generalised advantage estimates. A response ends at its last token, also where the length limit cut it."""
    rewards, values = np.where(mask, rewards, 0), np.where(mask, values, 0)
    advantages = np.zeros(rewards.shape)
    next_value, next_advantage = np.zeros((2, *rewards.shape[:-1]))
    for t in reversed(range(rewards.shape[-1])):
        delta = rewards[..., t] + gamma * next_value - values[..., t]
        advantages[..., t] = delta + gamma * gae_lambda * next_advantage
        next_value, next_advantage = values[..., t], advantages[..., t]
    return advantages


def whiten(x: Floats, mask: Bools, keep_mean: bool = False) -> Floats:
    mean, variance = x[mask].mean(), x[mask].var()
    return np.where(mask, (x - mean) / np.sqrt(variance + EPSILON) + (mean if keep_mean else 0), 0)


def group_advantages(scores: Floats, scale: bool) -> Floats:
    """[prompts, group]: each score less its group's mean, and with `scale` over the group's deviation."""
    centred = scores - scores.mean(-1, keepdims=True)
    return centred / (scores.std(-1, ddof=1, keepdims=True) + GROUP_EPSILON) if scale else centred


def leave_one_out(returns: Floats) -> Floats:
    """[prompts, group]: each return less the mean of the others in its group."""
    return returns - (returns.sum(-1, keepdims=True) - returns) / (returns.shape[-1] - 1)


class Moments(NamedTuple):
    """The mean and variance of every score so far."""

    seen: float = 0.0
    mean: float = 0.0
    variance: float = 0.0

    def including(self, scores: Floats) -> "Moments":
        seen = self.seen + scores.size
        share, shift = scores.size / seen, scores.mean() - self.mean
        variance = (1 - share) * self.variance + share * scores.var() + share * (1 - share) * shift**2
        return Moments(seen, float(self.mean + share * shift), float(variance))

    def normalize(self, scores: Floats) -> Floats:
        return (scores - self.mean) / np.sqrt(self.variance + EPSILON)
