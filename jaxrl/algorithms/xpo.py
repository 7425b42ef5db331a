"""XPO (Xie et al. 2024): DPO on a pair of a policy sample and a reference sample, plus optimism."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from jaxrl.algorithms.base import Experience
from jaxrl.algorithms.losses import PREFERENCE_LOSSES
from jaxrl.algorithms.online_dpo import OnlineDpo, PairTargets, first_wins
from jaxrl.algorithms.replay import draw_from, remember
from jaxrl.config.algorithms import XpoConfig
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.config.schedules import Clock, scheduled
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Array, Namespace
from jaxrl.engine.objective import Objective, TokenOutputs
from jaxrl.engine.randomness import generator


def xpo_loss(
    preference_loss: Callable[..., Array],
    xp: Namespace,
    out: TokenOutputs,
    targets: PairTargets,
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


class Xpo(OnlineDpo):
    """Its state is every pair so far, if they are replayed."""

    settings: XpoConfig

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        settings, rollout = self.settings, self.sampler.sample(examples, [POLICY, REFERENCE], clock)
        batch, targets, loss = rollout.batch, self.labelled(rollout), LOSSES[settings.loss]
        strengths = {"alpha": scheduled(settings.alpha, clock), "beta": scheduled(settings.beta, clock)}
        scalars = strengths | {"mean_length": float(batch.lengths[:, 0].mean())}

        replays = []
        if settings.replay_updates:
            self.state = remember(self.state, examples, batch, targets)
            draws = generator(self.sampler.config.train.seed, "replay", clock.step)
            for _ in range(settings.replay_updates):
                old_batch, old_targets = draw_from(self.state, self.data, len(examples), draws, PairTargets)
                replays.append(Objective(old_batch, loss, old_targets, scalars))

        metrics = strengths | {
            "reference_reward": float(rollout.rewards[:, 1].mean()),
            # On the reference's answers, whose log-probs are at hand from both.
            "sampler_gap": float(
                abs(targets.reference_logprobs - rollout.sampler_logprobs)[:, 1][batch.mask[:, 1]].mean()
            ),
            "win_rate": float(first_wins(rollout.scores, "hard").mean()),
        }
        return Experience([Objective(batch, loss, targets, scalars)], metrics, rollout, replays)
