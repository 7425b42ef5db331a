"""Losses worked out by hand, on two prompts with two completions each."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from jaxrl.algorithms.advantages import leave_one_out
from jaxrl.algorithms.grpo import Grpo, GrpoConfig
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.config.rollout import RolloutConfig
from jaxrl.config.schedules import Clock
from jaxrl.engine.objective import TokenOutputs
from jaxrl.rollout.rollout import Rollout
from jaxrl.trainer.step import take_step
from tests import tiny

# The first group's scores differ, and the second's tie. The last completion was cut off.
BATCH = tiny.batch_of([[1], [2]], [[[0] * 2, [0]], [[0] * 3, [0] * 4]])
SCORES, STOPPED = np.array([[3.0, 1], [2, 2]]), np.array([[True, True], [True, False]])
RATIOS = np.array([1.5, 0.9, 0.7, *[1] * 7])
A = 1 / (2**0.5 + 1e-4)  # the first completion's advantage, and minus the second's


def loss_of(ratios=RATIOS, stopped=STOPPED, **settings):
    worker, old = SimpleNamespace(settings=RolloutConfig(max_new_tokens=4)), np.full(10, -1.0)
    rollout = Rollout(BATCH, [], [POLICY] * 2, None, stopped, SCORES, SCORES, None)
    grpo = Grpo(GrpoConfig(group_size=2, epochs=2, **settings), None, worker, None, seed=0)
    _, objective = grpo.objectives(rollout, old, old, Clock(1, 1, 0))
    return objective.evaluate(TokenOutputs(old + np.log(ratios)))["loss"]


def test_grpo_averages_each_completion_and_then_the_completions():
    policy = (-A * (1.2 + 0.9) / 2 + A * 0.8) / 4
    plain, corrected = (
        ((k3(1.5) + k3(0.9)) / 2 + k3(0.7)) / 4
        for k3 in (lambda r: 1 / r + np.log(r) - 1, lambda r: 1 + r * np.log(r) - r)
    )
    assert loss_of(beta=0.5, kl_correction=False) == pytest.approx(policy + 0.5 * plain)
    assert loss_of(beta=0.5) == pytest.approx(policy + 0.5 * corrected)


def test_dr_grpo_neither_scales_nor_divides_by_lengths():
    assert loss_of(variant="dr_grpo") == pytest.approx((-1.2 - 0.9 + 0.8) / (4 * 4))


def test_dapo_clips_higher_and_averages_the_tokens_that_count():
    total = A * (-1.28 - 0.9 + 0.8)
    assert loss_of(variant="dapo") == pytest.approx(total / 3)
    assert loss_of(variant="dapo", skip_tied_groups=False) == pytest.approx(total / 6)
    assert loss_of(variant="dapo", stopped=np.array([[False, True], [True, True]])) == pytest.approx(A * 0.8)
    assert loss_of(variant="dapo", stopped=np.zeros((2, 2), bool)) == 0


def test_gspo_clips_the_geometric_mean_of_a_completions_ratios():
    assert loss_of(variant="gspo") == pytest.approx(A * (-1.0004 + 0.9997) / 4, rel=1e-3)
    assert loss_of(1 / RATIOS, variant="gspo") == pytest.approx(A * (-((1.5 * 0.9) ** -0.5) + 1 / 0.7) / 4)


def test_rloo_leaves_each_completion_out_of_its_own_baseline():
    assert leave_one_out(np.array([[6.0, 3, 0]])).tolist() == [[4.5, 0, -4.5]]


def test_a_groups_completions_differ_and_all_count_in_the_metrics(configure, backend):
    job = configure.job("algorithm={name: grpo, group_size: 2, minibatches: 2, epochs: 2}")
    experience = job.algorithm.collect(job.examples(1), job.clock(1))
    rollout = experience.rollout
    completions = tiny.completions_of(rollout.batch)
    assert completions[::2] != completions[1::2]
    assert [x.example for x in rollout.completions] == [example for example in job.examples(1) for _ in range(2)]
    assert rollout.metrics()["length"] == np.mean(list(map(len, completions)))
    assert experience.metrics["sampler_gap"] < 1e-4
    weights = [x.batch.broadcast(x.per_sequence["weight"]).sum() / x.scalars["divisor"] for x in experience.objectives]
    assert weights == pytest.approx([1] * 4)


@pytest.mark.parametrize("settings", ["grpo, beta: 0.5", "grpo, beta: 0.5, ratio: sequence", "rloo, beta: 0"])
def test_an_only_update_needs_no_pass_before_it_and_gives_the_same(configure, backend, settings, monkeypatch):
    job = configure.job(f"algorithm={{name: {settings}, group_size: 2}}")
    take_step(job, 1)
    outcomes, passes, forward = [], [], job.engine.forward
    monkeypatch.setattr(job.engine, "forward", lambda role, batch: passes.append(role) or forward(role, batch))
    for epochs in (1, 2):
        algorithm = replace(job.algorithm, settings=job.algorithm.settings.model_copy(update={"epochs": epochs}))
        experience = algorithm.collect(job.examples(2), job.clock(2))
        objective = experience.objectives[0]
        outcomes.append((job.engine.gradients(objective), experience.metrics | job.engine.update(objective, 0.0)))
    assert passes == [REFERENCE, POLICY, REFERENCE]
    (found, found_metrics), (expected, expected_metrics) = outcomes
    tiny.assert_same_tensors(found, expected, 1e-5)
    assert found_metrics == pytest.approx(expected_metrics, abs=1e-5) and abs(expected_metrics["kl"]) > 1e-3


def test_rloo_judges_each_completions_return_against_the_others(configure):
    job = configure.job("algorithm={name: rloo, group_size: 2, beta: 0.5}")
    job.engine.update(job.algorithm.collect(job.examples(1), job.clock(1)).objectives[0], 0.01)
    experience = job.algorithm.collect(job.examples(2), job.clock(2))
    objective, rollout = experience.objectives[0], experience.rollout
    log_ratio = np.subtract(*(job.engine.forward(role, rollout.batch).logprobs for role in (POLICY, REFERENCE)))
    first, second = (rollout.scores - 0.5 * rollout.batch.sum(log_ratio).reshape(-1, 2)).T
    assert np.abs(rollout.batch.sum(log_ratio)).max() > 0.1
    assert tiny.completions_of(objective.batch) == tiny.completions_of(rollout.batch)
    expected = np.stack([first - second, second - first], axis=1).ravel()
    np.testing.assert_allclose(objective.per_sequence["advantages"], expected, atol=1e-5)
