"""From rewards to advantages and preferences, in NumPy."""

from typing import NamedTuple

import numpy as np

from jaxrl.engine.arrays import Floats, Indices

EPSILON = 1e-8
GROUP_EPSILON = 1e-4


def gae(rewards: Floats, values: Floats, offsets: Indices, gamma: float, gae_lambda: float) -> Floats:
    """Generalised advantage estimates for the loss tokens of sequences that start at `offsets`.

    A hole in the loss mask has no entries, so the token before it looks ahead to the token after it. A sequence ends
    at its last loss token, also where the length limit cut it.
    """
    ends, lengths = offsets[1:], np.diff(offsets)
    advantages = rewards.astype(np.float64) - values
    for back in range(2, lengths.max() + 1):
        now = ends[lengths >= back] - back
        advantages[now] += gamma * (values[now + 1] + gae_lambda * advantages[now + 1])
    return advantages


def whiten(x: Floats, keep_mean: bool = False) -> Floats:
    return (x - x.mean()) / np.sqrt(x.var() + EPSILON) + (x.mean() if keep_mean else 0)


def group_advantages(scores: Floats, scale: bool) -> Floats:
    """Each of [prompts, group] scores less its group's mean, and with `scale` over the group's standard deviation.

    NaN is a missing score. It takes no part, and stays NaN. A group's only score has an advantage of 0.
    """
    centred, count = _centred(scores)
    deviation = np.sqrt(np.nansum(centred**2, -1, keepdims=True) / np.maximum(count - 1, 1))
    return centred / (deviation + GROUP_EPSILON) if scale else centred


def leave_one_out(returns: Floats) -> Floats:
    """Each of [prompts, group] returns less the mean of the others in its group. NaN is as in `group_advantages`."""
    centred, count = _centred(returns)
    return centred * count / np.maximum(count - 1, 1)


def _centred(scores: Floats) -> tuple[Floats, Indices]:
    """The scores less their group's mean, and the number of scores in each group."""
    count = np.sum(~np.isnan(scores), -1, keepdims=True)
    return scores - np.nansum(scores, -1, keepdims=True) / np.maximum(count, 1), count


def win_probabilities(scores: Floats, labels: str, are_probabilities: bool = False) -> Floats:
    """The probability that each of [pairs, 2] completions is the better one. A tie is 1/2 under either label."""
    gaps = scores - scores[:, ::-1]
    if are_probabilities and labels != "hard":  # a sigmoid would turn a judge's certain win into 0.73
        return (1 + np.clip(gaps, -1, 1)) / 2  # penalties and other rewards may widen the gap
    return (1 + (np.sign(gaps) if labels == "hard" else np.tanh(gaps / 2))) / 2  # (1 + tanh(x/2)) / 2 is sigmoid(x)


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

    @property
    def scale(self) -> float:
        """The factor that normalises a part of a score. Equal scores all become 0, and so do their parts."""
        return float(1 / np.sqrt(self.variance + EPSILON)) if self.variance > EPSILON else 0

    def normalize(self, scores: Floats) -> Floats:
        return (scores - self.mean) / np.sqrt(self.variance + EPSILON)
