"""From prompts to scored completions: the first half of every online algorithm, and of evaluation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product, tee

import numpy as np

from jaxrl.config import RolloutConfig
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.config.schedules import Clock
from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.data.examples import Example
from jaxrl.distributed import stopping
from jaxrl.engine.arrays import Floats, Indices
from jaxrl.engine.randomness import RandomKey, generator
from jaxrl.engine.requests import Request
from jaxrl.engine.sequences import Batch, TokenSequence
from jaxrl.rewards.base import Completion, Reward
from jaxrl.rewards.scoring import Scoring
from jaxrl.rollout.background import in_background
from jaxrl.rollout.episodes import Player, completion_of, single_turn
from jaxrl.rollout.interleaving import Play, interleave
from jaxrl.rollout.rollout import Rollout
from jaxrl.rollout.sampler import Sampler, Session, in_order
from jaxrl.rollout.transcript import Episode

EVALUATION = "evaluation"


def overlong_penalty(settings: RolloutConfig, lengths: Indices) -> Floats:
    """DAPO's soft penalty. It grows in a straight line over the buffer before the length limit."""
    excess = np.maximum(lengths - (settings.max_new_tokens - settings.overlong_buffer), 0)
    return settings.overlong_penalty * excess / max(settings.overlong_buffer, 1)


@dataclass(frozen=True)
class RolloutWorker:
    settings: RolloutConfig
    seed: int
    sampler: Sampler
    encoder: PolicyEncoder
    rewards: Sequence[Reward] = ()
    player: Player | None = None  # where the job has tools or an environment
    has_reward: bool = True  # false where the algorithm needs none, and any rewards are only watched
    scores_all: bool = False  # counts a missing score as 0, so that a dry run tries the update on every completion

    @property
    def pairwise_rewards(self) -> list[Reward]:
        return [reward for reward in self.rewards if reward.is_pairwise]

    def roll_out(self, examples: Sequence[Example], roles: Sequence[str], clock: Clock, first_row: int = 0) -> Rollout:
        """Samples and scores a group for each example, with a completion from each of `roles`.

        `first_row` counts the examples that the step has sampled for already, so that no two share random numbers.
        """
        with self.started(examples, roles, clock, first_row) as finish:
            return finish()

    def started(
        self, examples: Sequence[Example], roles: Sequence[str], clock: Clock, first_row: int, is_ahead: bool = False
    ) -> AbstractContextManager[Callable[[], Rollout]]:
        """Yields the function that finishes a rollout. One that `is_ahead` is played on another thread meanwhile."""
        worker = replace(self, rewards=[reward for reward in self.rewards if not reward.is_held_out_only])
        rows = range(first_row, first_row + len(examples))
        keys = [RandomKey(self.seed, f"sample {n}", clock.step, row) for row in rows for n in range(len(roles))]
        seeds = [self.environment_seed(clock.step, row) for row in rows]
        return worker._started(examples, roles, clock, keys, seeds, is_ahead)

    def roll_out_held_out(self, examples: Sequence[Example], first_row: int, samples: int, clock: Clock) -> Rollout:
        """Samples with the same random numbers at every step, so that two evaluations differ by the policy alone.

        Each of an example's `samples` is a group of its own, in which a pairwise reward also gets the reference's.
        """
        repeated = [example for example in examples for _ in range(samples)]
        roles = [POLICY, REFERENCE] if self.pairwise_rewards else [POLICY]
        draws = list(product(range(first_row, first_row + len(examples)), range(samples)))
        keys = [RandomKey(self.seed, EVALUATION, sample, row) for row, sample in draws for _ in roles]
        with self._started(repeated, roles, clock, keys, [self.environment_seed(0, row) for row, _ in draws]) as finish:
            return finish()

    def complete(self, examples: Iterable[Example], queue: int) -> Iterator[tuple[Completion, bool]]:
        """Yields each example's completion as an evaluation would sample it, and whether it stopped by itself."""
        asked, answered = tee(examples)
        requests = (self._request(x, POLICY, RandomKey(self.seed, EVALUATION, 0, row)) for row, x in enumerate(asked))
        for sample, example in zip(in_order(self.sampler, requests, queue), answered, strict=True):
            yield completion_of(self.encoder, example, sample), sample.stop_reason == "stop"

    @contextmanager
    def _started(
        self,
        examples: Sequence[Example],
        roles: Sequence[str],
        clock: Clock,
        keys: Sequence[RandomKey],
        seeds: Sequence[int],
        is_ahead: bool = False,
    ) -> Iterator[Callable[[], Rollout]]:
        """`keys` has one for each completion, and `seeds` one for the environments of each group."""
        members = zip(product(zip(examples, seeds, strict=True), roles), keys, strict=True)
        starts = [(example, self._request(example, role, key), seed) for ((example, seed), role), key in members]
        with (
            self._plays(starts) as plays,
            closing(Scoring(self.rewards, len(examples), len(roles), clock)) as scoring,
            ExitStack() as sampling,
        ):
            play = partial(_play, sampling.enter_context(self.sampler.session(roles)), plays, scoring)
            played = sampling.enter_context(in_background(play)) if is_ahead else partial(play, stopping.check)

            def finish() -> Rollout:
                episodes = played()
                sampling.close()  # a reward model may need the cache's memory
                return self._scored(episodes, scoring, roles)

            yield finish

    def _scored(self, episodes: Sequence[Episode], scoring: Scoring, roles: Sequence[str]) -> Rollout:
        shape, (total, feedback) = (-1, len(roles)), scoring.total()
        sequences = [TokenSequence.joined(episode.trajectory.contexts) for episode in episodes]
        rewards = (np.nan_to_num(total) if self.scores_all or not self.has_reward else total).reshape(shape)
        stopped = np.reshape([episode.stopped for episode in episodes], shape)
        lengths = np.reshape([len(episode.completion.ids) for episode in episodes], shape)  # as the limit counts them
        return Rollout(
            Batch.of(sequences[start : start + len(roles)] for start in range(0, len(sequences), len(roles))),
            scoring.completions,
            roles,
            sampler_logprobs=np.concatenate([episode.trajectory.logprobs for episode in episodes]),
            versions=np.concatenate([episode.trajectory.versions for episode in episodes]),
            stopped=stopped,
            rewards=rewards,
            scores=rewards - self.settings.missing_eos_penalty * ~stopped - overlong_penalty(self.settings, lengths),
            feedback=feedback,
            is_pairwise=any(reward.weight for reward in self.pairwise_rewards),
            episodes=episodes if self.player else (),
            has_reward=self.has_reward,
        )

    @contextmanager
    def _plays(self, starts: Sequence[tuple[Example, Request, int]]) -> Iterator[list[Play[Episode]]]:
        """The environments stay open for the whole block, since a reward may look at them."""
        if not (player := self.player):
            yield [single_turn(self.encoder, example, request) for example, request, _ in starts]
            return
        opened = [player.environments.open(example, seed) for example, _, seed in starts]
        try:
            yield [player.play(self.settings, *start[:2], x) for start, x in zip(starts, opened, strict=True)]
        finally:
            player.environments.release(opened)

    def environment_seed(self, step: int, row: int) -> int:
        """Held-out rows have those of step 0. The numbers are unrelated, since some tasks overlap for nearby seeds."""
        return int(generator(self.seed, "environment", step, row).integers(2**31))

    def _request(self, example: Example, role: str, key: RandomKey) -> Request:
        settings, images = self.settings, example.prompt_images
        limits = settings.max_new_tokens, tuple(self.encoder.stop_ids)
        return Request(role, example.ids, key, *limits, images, tuple(settings.stop), settings.temperature)


def _play(
    session: Session, plays: Sequence[Play[Episode]], scoring: Scoring, check: Callable[[], None]
) -> list[Episode]:
    finished: dict[int, Episode] = {}
    for index, episode in interleave(session, plays, check):
        finished[index] = episode
        scoring.add(index, episode.completion)
    return [finished[index] for index in range(len(plays))]
