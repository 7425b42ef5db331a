import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms.policy_losses import clipped
from jaxrl.algorithms.ppo import ppo_loss
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.engine.objective import LossVariant, Objective, TokenOutputs
from jaxrl.trainer.step import take_step
from tests import tiny

SCALARS = {"clip_range": 0.2, "clip_range_high": 0.2, "value_clip_range": 0.1, "value_weight": 0.5}


def one_token(outputs, **targets):
    per_token = {
        name: np.array([targets.get(name, 0)]) for name in ("old_logprobs", "old_values", "advantages", "returns")
    }
    loss = LossVariant(ppo_loss, clipped)
    return Objective(tiny.batch_of([[1]], [[[2]]]), loss, per_token, scalars=SCALARS).evaluate(outputs)


@pytest.mark.parametrize(
    ("ratio", "advantage", "expected"), [(1.5, 2, -2.4), (1.5, -2, 3), (0.5, 2, -1), (0.5, -2, 1.6), (1.1, 2, -2.2)]
)
def test_the_policy_clip_only_ever_removes_a_gain(ratio, advantage, expected):
    out = TokenOutputs(logprobs=np.log([ratio]) - 1, values=np.zeros(1))
    metrics = one_token(out, old_logprobs=-1, advantages=advantage)
    assert metrics["loss"] == pytest.approx(expected)
    assert metrics["clip_fraction"] == (ratio != 1.1)


@pytest.mark.parametrize(("value", "error"), [(0.5, 0.9), (-0.5, 1.5), (0.05, 0.95)])
def test_the_value_clip_takes_the_larger_error(value, error):
    loss = one_token(TokenOutputs(np.zeros(1), values=np.array([value])), returns=1)["loss"]
    assert loss == pytest.approx(0.5 * error**2 / 2)


def collect(job, step=1):
    """The experience, and the per-token targets of its first update."""
    experience = job.algorithm.collect(job.examples(step), job.clock(step))
    return experience, experience.objectives[0].per_token


def test_each_return_is_the_score_less_the_penalty_where_no_stop_was_sampled(configure):
    # Every prompt holds the EOS id, which is also the pad id.
    penalty = ["rollout.missing_eos_penalty=3", "rollout.stop_ids=[15]", "rollout.max_new_tokens=2"]
    job = configure.job("algorithm.gae_lambda=1", *penalty)
    experience, targets = collect(job)
    rollout = experience.rollout
    last_ids = np.array([completion.ids[-1] for completion in rollout.completions])
    assert {tiny.EOS, 15} < set(last_ids)
    scores = [completion.text.split().count("a") for completion in rollout.completions] - 3 * ~np.isin(
        last_ids, [tiny.EOS, 15]
    )
    np.testing.assert_allclose(targets["returns"], rollout.batch.broadcast(scores), atol=1e-6)
    advantages = targets["advantages"]
    assert (advantages.mean(), advantages.std()) == pytest.approx((0, 1), abs=1e-5)


@pytest.mark.parametrize("whiten_rewards", [False, True])
def test_rewards_are_normalised_scores_and_a_kl_penalty_on_each_token(configure, whiten_rewards):
    settings = ["algorithm.beta=0.5", "algorithm.gae_lambda=1", "algorithm.normalize_scores=true"]
    job = configure.job(*settings, f"algorithm.whiten_rewards={whiten_rewards}", "train.batch_size=6")
    first = take_step(job, 1).metrics
    earlier = first["reward"] + first["reward_std"] * np.resize([1, -1], 6)  # with the moments of its six scores
    experience, targets = collect(job, step=2)
    batch, scores = experience.rollout.batch, experience.rollout.scores[:, 0]

    log_ratio = job.engine.forward(POLICY, batch).logprobs - job.engine.forward(REFERENCE, batch).logprobs
    assert np.abs(log_ratio).max() > 0.1
    rewards, seen = -0.5 * log_ratio, np.r_[earlier, scores]
    rewards[np.cumsum(batch.loss_lengths) - 1] += (scores - seen.mean()) / seen.std()
    if whiten_rewards:
        rewards = (rewards - rewards.mean()) / rewards.std() + rewards.mean()
    to_go = [np.cumsum(row[::-1])[::-1] for row in tiny.by_sequence(batch, rewards)]
    np.testing.assert_allclose(targets["returns"], np.concatenate(to_go), atol=1e-5)
    assert experience.metrics["kl"] == pytest.approx(log_ratio.sum() / 6, abs=1e-5)


def test_adaptive_beta_falls_below_the_target_and_rises_above_it(configure):
    # So that the KL stands clear of its sampling noise.
    large = ["train.learning_rate=0.05", "train.batch_size=128", "train.steps=9"]
    job = configure.job("algorithm.beta=0.2", "algorithm.target_kl=0.01", "algorithm.kl_horizon=256", *large)
    steps = [take_step(job, step)[0] for step in (1, 2, 3)]
    assert steps[0]["kl"] == 0 and steps[1]["kl"] > 0.02
    assert [step["beta"] for step in steps] == pytest.approx([0.2, 0.2 * 0.9, 0.2 * 0.9 * 1.1])


def test_every_pass_covers_every_row_once_in_a_new_order(configure):
    job = configure.job("algorithm.epochs=2", "algorithm.minibatches=3")
    objectives = job.algorithm.collect(job.examples(1), job.clock(1)).objectives
    rows = [ids[~mask].tolist() for objective in objectives for ids, mask, *_ in objective.batch]
    assert len(objectives) == 6 and rows[:8] != rows[8:]
    assert sorted(rows[:8]) == sorted(rows[8:]) == sorted(example.ids.tolist() for example in job.examples(1))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_continued_adapter_starts_with_no_kl_and_a_ratio_of_one(configure, backend, llama, tmp_path, dtype):
    adapter = tiny.save_adapter(tmp_path / "adapter", llama)
    sampling = ["rollout.temperature=0.6", "rollout.top_p=0.9"]
    job = configure.job(f"model.adapter={adapter}", f"model.dtype={dtype}", "algorithm.epochs=1", *sampling)
    metrics = take_step(job, 1).metrics
    assert metrics["kl"] == 0
    assert metrics["update_kl"] < 1e-10
    assert metrics["sampler_gap"] < (1e-5 if dtype == "float32" else 0.05)
    assert {tensor.dtype for tensor in job.engine.weights().values()} == {np.dtype("float32")}


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_turns_reward_is_scaled_as_the_scores_are_unless_they_have_no_spread(configure, is_tied):
    class Toll:
        """Each of its two turns costs the same. The first row has no reward at all."""

        def reset(self, prompt):
            self.turns, self.reward = 0, None if prompt == "a" else -1 if is_tied else -len(prompt)

        def step(self, text):
            self.turns += 1
            return "b", self.reward, self.turns == 2

    settings = {"rewards": [], "algorithm": {"beta": 0, "gae_lambda": 1, "normalize_scores": True}}
    settings["rollout"] = {"environment": Toll, "environment_api": "gym", "max_turn_tokens": 1}
    job = tiny.loaded_job(jaxrl.load_config(configure(), settings))
    returns = job.algorithm.collect(job.train.examples[:4], job.clock(1)).objectives[0].per_token["returns"]
    each = -np.array([len(prompt) for prompt in tiny.PROMPTS[1:4]])
    expected = (np.c_[2 * each, each] - 2 * each.mean()) / (2 * each.std())
    np.testing.assert_allclose(returns, 0 if is_tied else expected.ravel(), atol=1e-5)
