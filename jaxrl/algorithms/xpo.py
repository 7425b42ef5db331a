"""XPO (Xie et al. 2024): DPO on a pair of a policy sample and a reference sample, plus optimism."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxrl.algorithms.losses import ipo_preference_loss, sigmoid_preference_loss
from jaxrl.algorithms.replay import draw_from, remember
from jaxrl.algorithms.rollout import Experience, Sampler
from jaxrl.config import XpoConfig
from jaxrl.data.examples import Example
from jaxrl.engine import POLICY, REFERENCE, AlgorithmState, Array, Floats, Namespace, Objective, TokenOutputs
from jaxrl.randomness import generator
from jaxrl.schedules import Clock, scheduled

PREFERENCE_LOSSES = {"sigmoid": sigmoid_preference_loss, "ipo": ipo_preference_loss}


class XpoTargets(NamedTuple):
    weight: Array  # [pairs]: 1 / (pairs in the optimiser step)
    reference_logprobs: Array  # [pairs, 2, tokens]
    first_wins: Array  # [pairs]: the probability that the policy's sample is the better one


def xpo_loss(
    preference_loss: Callable[..., Array],
    xp: Namespace,
    out: TokenOutputs,
    targets: XpoTargets,
    scalars: Mapping[str, Array],
) -> tuple[Array, dict[str, Array]]:
    log_ratio = xp.sum(out.logprobs - targets.reference_logprobs, axis=-1)  # [pairs, 2]
    margin = log_ratio[:, 0] - log_ratio[:, 1]
    terms = {
        "preference_loss": preference_loss(xp, margin, targets.first_wins, scalars["beta"]),
        # Plus, in a minimised loss: it moves probability away from what the reference already says.
        "optimism_loss": scalars["alpha"] * xp.sum(out.logprobs[:, 1], axis=-1),
        "kl": log_ratio[:, 0],
        "entropy": xp.sum(out.entropy[:, 0], axis=-1) / scalars["mean_length"],
    }
    means = {name: xp.sum(targets.weight * term) for name, term in terms.items()}
    return means["preference_loss"] + means["optimism_loss"], means


LOSSES = {name: partial(xpo_loss, preference_loss) for name, preference_loss in PREFERENCE_LOSSES.items()}


def first_wins(scores: Floats, labels: str) -> Floats:
    """[pairs, 2] -> [pairs]. A tie is 1/2 under either kind of label, so that it favours neither sampler."""
    gap = scores[:, 0] - scores[:, 1]
    return (1 + (np.sign(gap) if labels == "hard" else np.tanh(gap / 2))) / 2  # (1 + tanh(x/2)) / 2 is sigmoid(x)


class Xpo:
    def __init__(self, settings: XpoConfig, sampler: Sampler) -> None:
        self.settings, self.sampler = settings, sampler
        self.loss = LOSSES[settings.loss]
        self.state: AlgorithmState = {}  # every pair so far, if they are replayed

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        settings, pairs = self.settings, len(examples)
        rollout = self.sampler.sample(examples, [POLICY, REFERENCE], clock)
        batch = rollout.batch
        targets = XpoTargets(
            weight=np.full(pairs, 1 / pairs, np.float32),
            reference_logprobs=self.sampler.engine.forward(REFERENCE, batch).logprobs,
            first_wins=first_wins(rollout.scores, settings.labels).astype(np.float32),
        )
        strengths = {"alpha": scheduled(settings.alpha, clock), "beta": scheduled(settings.beta, clock)}
        scalars = strengths | {"mean_length": float(batch.lengths[:, 0].mean())}

        replays = []
        if settings.replay_updates:
            self.state = remember(self.state, batch, targets)
            draws = generator(self.sampler.config.train.seed, "replay", clock.step)
            for _ in range(settings.replay_updates):
                old_batch, old_targets = draw_from(self.state, pairs, draws, XpoTargets)
                replays.append(Objective(old_batch, self.loss, old_targets, scalars))

        metrics = strengths | {
            "reference_reward": float(rollout.rewards[:, 1].mean()),
            "win_rate": float(first_wins(rollout.scores, "hard").mean()),
        }
        return Experience(rollout, [Objective(batch, self.loss, targets, scalars)], metrics, replays)
