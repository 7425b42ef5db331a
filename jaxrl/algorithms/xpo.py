"""XPO (Xie et al. 2024): DPO on a pair of a policy sample and a reference sample, plus optimism."""

from typing import Literal

import numpy as np
from pydantic import NonNegativeInt

from jaxrl.algorithms.advantages import win_probabilities
from jaxrl.algorithms.base import Experience, register
from jaxrl.algorithms.losses import PREFERENCE_LOSSES
from jaxrl.algorithms.online_dpo import OnlineDpo, OnlinePairConfig
from jaxrl.algorithms.replay import remember, replay
from jaxrl.config.fields import Schedule
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.config.schedules import Clock, scheduled
from jaxrl.engine.arrays import Namespace
from jaxrl.engine.objective import LossAndMetrics, LossVariant, Segments, Targets, TokenOutputs
from jaxrl.engine.randomness import generator
from jaxrl.errors import InputError
from jaxrl.rollout.rollout import Rollout


class XpoConfig(OnlinePairConfig):
    name: Literal["xpo"] = "xpo"
    alpha: Schedule = 1e-5
    """The weight of the optimism term, which drives exploration. It may be a [schedule](xpo.md#schedules)."""
    replay_updates: NonNegativeInt = 0
    """The number of further updates in each step, on pairs drawn from the whole run so far."""

    preference_metric = "preference_loss"

    @property
    def sampled_roles(self) -> tuple[str, ...]:
        return POLICY, REFERENCE

    @property
    def updates_per_step(self) -> int:
        return 1 + self.replay_updates

    def check_job(self, batch_size: int, is_streaming: bool) -> None:
        if is_streaming and self.replay_updates:
            raise ValueError("algorithm.replay_updates goes back to earlier rows, which data.streaming does not keep")


def xpo_loss(kind: str, xp: Namespace, out: TokenOutputs, targets: Targets, segments: Segments) -> LossAndMetrics:
    """The first of each pair is the policy's sample, and the second the reference's."""
    first, second = segments.pairs(segments.sum(out.logprobs - targets["reference_logprobs"]))
    first_wins, _ = segments.pairs(targets["wins"])
    terms = {
        "preference_loss": PREFERENCE_LOSSES[kind](xp, first - second, first_wins, targets["beta"]),
        # Plus, in a minimised loss: it moves probability away from what the reference already says.
        "optimism_loss": targets["alpha"] * segments.pairs(segments.sum(out.logprobs))[1],
        "kl": first,
        "entropy": segments.pairs(segments.sum(out.entropy))[0] / targets["mean_length"],
    }
    means = {name: segments.pair_mean(term) for name, term in terms.items()}
    return means["preference_loss"] + means["optimism_loss"], means


@register(XpoConfig)
class Xpo(OnlineDpo):
    settings: XpoConfig

    def check(self, batch_size: int) -> None:
        if self.settings.replay_updates and self.worker.player and self.worker.encoder.processor:
            raise InputError(
                "algorithm.replay_updates does not keep the images that tools and environments give a vision model. "
                "Set it to 0."
            )

    def learn_from(self, rollout: Rollout, clock: Clock) -> Experience:
        settings, batch, pairs = self.settings, rollout.kept_batch, np.flatnonzero(rollout.kept[:, 0])
        strengths = {"alpha": scheduled(settings.alpha, clock), "beta": scheduled(settings.beta, clock)}
        scalars = strengths | {"mean_length": float(rollout.lengths[pairs, 0].mean())}
        objective, replays = self.labelled(rollout, LossVariant(xpo_loss, settings.loss), scalars), []
        if settings.replay_updates:
            examples = [rollout.completions[2 * pair].example for pair in pairs.tolist()]
            self.state = remember(self.state, examples, objective, are_episodes=bool(rollout.episodes))
            draws = generator(self.seed, "replay", clock.step)
            replays = [replay(self.state, self.data, objective, draws) for _ in range(settings.replay_updates)]
            # Their metrics are not logged. In the fresh update's form, they share its compiled program.
            replays = [self.with_sampler_gap(x, x.per_token["reference_logprobs"]) for x in replays]

        # The gap is taken on the reference's completions, whose log-probs are at hand from both sides. With a
        # server, the update's gap over both completions takes its place.
        gaps = batch.sum(np.abs(objective.per_token["reference_logprobs"] - rollout.kept_logprobs))
        metrics = strengths | {
            "reference_reward": float(np.nanmean(rollout.rewards[:, 1])),
            "sampler_gap": float(gaps[1::2].sum() / rollout.lengths[pairs, 1].sum()),
            "tied_groups": rollout.tied_share,
            "win_rate": float(win_probabilities(rollout.scores, "hard")[pairs, 0].mean()),
        }
        return Experience([self.with_sampler_gap(objective, rollout.kept_logprobs)], metrics, rollout, replays)
