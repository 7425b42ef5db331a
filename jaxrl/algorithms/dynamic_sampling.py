"""DAPO's dynamic sampling (Yu et al. 2025): new prompts take the place of groups whose rewards are all the same."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from jaxrl.algorithms.base import Experience, OnlineAlgorithm
from jaxrl.config.schedules import Clock
from jaxrl.data.datasets import EXTRA_ROWS, rows_drawn
from jaxrl.data.examples import Example, await_images, prefetch_images
from jaxrl.engine.arrays import Bools, Metrics
from jaxrl.errors import log
from jaxrl.rollout.rollout import Rollout
from jaxrl.rollout.worker import RolloutWorker

MARGIN = 1.5  # on the prompts that a round is expected to need, since each further round waits for its longest


class DynamicSampling(OnlineAlgorithm):
    """An algorithm with the settings `dynamic_sampling` and `max_sampling_rounds`."""

    _has_run_short = False

    def for_dry_run(self, worker: RolloutWorker) -> Self:
        settings = self.settings.model_copy(update={"dynamic_sampling": False})
        return replace(super().for_dry_run(worker), settings=settings)

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience:
        if not self.settings.dynamic_sampling:
            return super().collect(examples, clock)
        start = rows_drawn(clock.step - 1, len(examples), self.state)
        rounds = self._sample_until_full(examples, start, clock)
        rollout = Rollout.joined(rounds)
        is_useful, is_scored = differs(rollout), rollout.kept.any(-1)
        # Useful groups first, then tied ones, then those without a score, each in the order of the data.
        chosen = np.lexsort([~is_scored, ~is_useful])[: len(examples)]
        is_full = is_useful[chosen].all()
        # The rows after the last one of a full batch were not needed, so they are the next step's first.
        rows_used = chosen.max() + 1 if is_full else len(is_useful)
        self.state[EXTRA_ROWS] = np.array(start + rows_used - clock.step * len(examples))
        if self.lookahead:  # the further rounds took its rows, and the servers would idle during the updates
            self.lookahead.run_ahead(int(rows_used))

        metrics: Metrics = {"sampled_prompts": len(is_useful), "sampling_rounds": len(rounds)}
        if not self.has_scores(rollout, clock):
            return Experience([], metrics, rollout)
        if not (is_full or self._has_run_short):
            log.warning(
                f"at step {clock.step}, only {is_useful.sum()} of {len(is_useful)} prompts got rewards that differ, "
                f"within algorithm.max_sampling_rounds ({len(rounds)}). Tied groups fill the rest of such a batch."
            )
            self._has_run_short = True
        metrics["tied_groups"] = float(1 - is_useful[is_scored].mean())
        experience = self.learn_from(replace(rollout, surplus=np.setdiff1d(range(len(is_useful)), chosen)), clock)
        return replace(experience, metrics=experience.metrics | metrics)

    def _sample_until_full(self, examples: Sequence[Example], start: int, clock: Clock) -> list[Rollout]:
        """Samples for the examples, which the run drew from `start` on, and then for the rows that follow them.

        No round is larger than the batch.
        """
        rounds, size = [self.roll_out(examples, clock)], len(examples)
        sampled, useful = size, differs(rounds[0]).sum()
        while useful < size and len(rounds) < self.settings.max_sampling_rounds:
            count = min(math.ceil(MARGIN * (size - useful) * sampled / max(useful, 1)), size)
            rounds.append(self._sample_more(start, sampled, count, clock))
            sampled, useful = sampled + count, useful + differs(rounds[-1]).sum()
        return rounds

    def _sample_more(self, start: int, first_row: int, count: int, clock: Clock) -> Rollout:
        if self.lookahead:
            return self.lookahead.take(first_row, count)
        places = self.data.places(self.seed, start + first_row, count)
        examples = await_images(prefetch_images([self.data[place] for place in places]))
        return self.worker.roll_out(examples, self.settings.sampled_roles, clock, first_row)


def differs(rollout: Rollout) -> Bools:
    """The groups whose rewards differ. The length penalties play no part, or they would break most ties."""
    return np.fmax.reduce(rollout.rewards, axis=-1) > np.fmin.reduce(rollout.rewards, axis=-1)
