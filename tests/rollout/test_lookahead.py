"""Which rollouts a run starts ahead of its training, and when. The worker is scripted, and nothing is sampled."""

from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from jaxrl.algorithms.base import Experience
from jaxrl.config.roles import POLICY
from jaxrl.config.schedules import Clock
from jaxrl.data.datasets import BlankDataset, rows_drawn
from jaxrl.rewards.base import Feedback
from jaxrl.rollout import lookahead
from jaxrl.rollout.rollout import Rollout
from tests import tiny
from tests.algorithms.test_policy_losses import algorithm_of

SIZE, STEPS = 4, 6


class Rows(BlankDataset):
    def places(self, seed, start, count):
        return list(range(start, start + count))


class Worker:
    """Only every `useful`th row gets rewards that differ. A token's version is the step that started its rollout."""

    seed = step = 0

    def __init__(self, staleness, useful):
        self.settings, self.useful, self.rows = SimpleNamespace(max_staleness=staleness), useful, []

    @contextmanager
    def started(self, examples, roles, clock, first_row, is_ahead):
        places, count = [example.place for example in examples], 2 * len(examples)
        assert first_row >= 0 and places[0] == (clock.step - 1) * SIZE + first_row  # so no two share random numbers
        self.rows += places
        scores = np.array([[0.0, place % self.useful == 0] for place in places])
        batch = tiny.batch_of([[1]] * len(places), [[[0], [0]]] * len(places))
        fields = np.repeat(places, 2).tolist(), roles, np.zeros(count), scores > -1, scores, scores, Feedback(clock)
        rollout = Rollout(batch, *fields, versions=np.full(count, self.step))
        yield lambda: rollout


def collect_steps(worker):
    """Yields each step's rollout at the time of its updates, and the position of the next step's rows."""
    data, grpo = Rows([tiny.completion({"prompt": "a"}, "b").example], []), {"group_size": 2, "dynamic_sampling": True}
    ahead = lookahead.Lookahead(worker, [POLICY] * 2, data, SIZE, lambda step: Clock(step, STEPS, 0))
    algorithm = replace(algorithm_of("grpo", None, worker, **grpo), lookahead=ahead)
    algorithm.learn_from = lambda rollout, _: Experience([], rollout=rollout)
    for worker.step in range(1, STEPS + 1):
        examples = ahead.advance(worker.step, rows_drawn(worker.step - 1, SIZE, algorithm.state))
        rollout = algorithm.collect(examples, ahead.clock(worker.step)).rollout
        yield rollout, rows_drawn(worker.step, SIZE, algorithm.state)


@pytest.mark.parametrize("useful", [1, 2, 5])
@pytest.mark.parametrize("staleness", [1, 3])
def test_the_next_steps_are_under_way_during_the_updates_however_many_rows_a_step_takes(staleness, useful):
    worker, trained = Worker(staleness, useful), []
    for rollout, position in collect_steps(worker):
        assert len(worker.rows) >= position + min(staleness, STEPS - worker.step) * SIZE
        assert worker.step - rollout.versions.min() <= staleness
        trained += np.compress(rollout.kept.ravel(), rollout.completions)[::2].tolist()
    assert worker.rows == list(range(len(worker.rows))) and trained == list(range(0, STEPS * SIZE * useful, useful))


def test_images_are_decoded_once_and_a_step_before_their_rollout_starts(monkeypatch):
    decoding, worker = [], Worker(staleness=1, useful=1)
    monkeypatch.setattr(lookahead, "prefetch_images", lambda rows: decoding.extend(x.place for x in rows) or rows)
    for _ in collect_steps(worker):
        assert decoding == list(range(min(len(worker.rows) + SIZE, STEPS * SIZE)))
