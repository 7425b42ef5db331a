"""Truncated importance weights, and what the pairwise algorithms log in their place."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from jaxrl.api import run_on_backend
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.config.rollout import RolloutConfig
from jaxrl.config.schedules import Clock
from jaxrl.engine.objective import Segments, TokenOutputs
from jaxrl.errors import InputError
from jaxrl.rollout.rollout import Rollout
from jaxrl.trainer.job import prepare
from jaxrl.trainer.step import take_step
from tests import tiny
from tests.algorithms.test_policy_losses import algorithm_of, reinforce

CLOCK = Clock(1, 1, 0)
SERVER = "http://127.0.0.1:8000"  # nothing is sent to it

# One group, with completions of two tokens and of one. The last weight would be 8.
BATCH, SCORES = tiny.batch_of([[1]], [[[0, 1], [2]]]), np.array([[3.0, 1]])
OLD, WEIGHTS = np.full(3, -3.0), np.array([0.5, 1.5, 2])
SAMPLER, GAPS = OLD - np.log([0.5, 1.5, 8]), np.array([0.1, -0.2, 0.3])  # log reference - log policy, at the start


def rollout_of(batch, sampler_logprobs, scores):
    roles = [POLICY] * scores.shape[1]
    return Rollout(batch, [], roles, sampler_logprobs, np.ones(scores.shape, bool), scores, scores, None)


def learner(name, policy=OLD, reference=OLD + GAPS, server=SERVER, **settings):
    """An algorithm whose models give these log-probs to the ids 0, 1 and 2."""

    def forward(role, batch):
        logprobs = {POLICY: policy, REFERENCE: reference}[role][batch.ids[batch.loss_mask]]
        return TokenOutputs(logprobs, np.ones_like(logprobs), np.zeros_like(logprobs))

    worker = SimpleNamespace(settings=RolloutConfig(max_new_tokens=2, server=server))
    return algorithm_of(name, SimpleNamespace(forward=forward), worker, **settings)


def learn(name, **settings):
    return learner(name, **settings).learn_from(rollout_of(BATCH, SAMPLER, SCORES), CLOCK)


def evaluate(objective, logprobs=OLD):
    return objective.evaluate(TokenOutputs(logprobs, np.ones(3), np.zeros(3)))


@pytest.fixture
def gradient(configure, backend):
    """An objective's gradient for each token's log-prob, as the engine takes it."""
    engine = run_on_backend(configure(), prepare).engine

    def gradient(objective, logprobs):
        sequences = np.arange(len(objective.batch))
        inputs = sequences, np.arange(len(logprobs)), objective.batch.broadcast(sequences)
        targets, segments = objective.loss_inputs(*inputs)

        def loss(xp, x):
            outputs = TokenOutputs(x["new"], xp.ones_like(x["new"]), xp.zeros_like(x["new"]))
            given = {name: xp.asarray(array) for name, array in targets.items()} | objective.scalars
            loss, _ = objective.loss(xp, outputs, given, Segments(*map(xp.asarray, segments)))
            return loss / len(logprobs) * xp.ones_like(x["new"])  # the engine sums a value for each token

        return engine.differentiate(loss, {"new": logprobs.astype(np.float32)})[1]["new"]

    return gradient


def test_a_weight_multiplies_the_policy_loss_and_the_kl_term_and_no_other():
    ratios = np.array([1.5, 0.9, 0.7])  # the first and the last are clipped
    new = OLD + np.log(ratios)
    grpo = evaluate(learn("grpo", epochs=2, scale_advantages=False, average="token").objectives[0], new)
    assert grpo["policy_loss"] == pytest.approx((-0.5 * 1.2 - 1.5 * 0.9 + 2 * 0.8) / 3)
    gaps = GAPS - np.log(ratios)
    assert grpo["kl_loss"] == pytest.approx(WEIGHTS @ (ratios * (np.exp(gaps) - gaps - 1)) / 3)
    assert grpo["clip_fraction"] == pytest.approx(0.75)
    assert (grpo["importance_weight"], grpo["importance_truncated"]) == pytest.approx((4 / 3, 1 / 3))

    ppo = evaluate(learn("ppo", beta=0, gae_lambda=1).objectives[0], new)
    assert ppo["policy_loss"] == pytest.approx((-0.5 * 1.2 - 1.5 * 0.9 + 2 * 2 * 0.8) / 2**0.5 / 3)
    assert ppo["value_loss"] == pytest.approx((3**2 + 3**2 + 1**2) / 2 / 3)


def test_each_tokens_gradient_has_its_own_weight_also_under_a_completions_ratio(gradient):
    ratios, signs = np.array([1.1, 0.9, 1.05]), np.array([1, 1, -1])
    whole, mean = np.array([0.99, 0.99, 1.05]), np.array([0.99**0.5, 0.99**0.5, 1.05])
    grpo = {"scale_advantages": False, "average": "token"}
    for name, settings, unweighted in [
        ("grpo", grpo, ratios / 3),
        ("grpo", grpo | {"epochs": 1}, 1 / 3),  # whose weights come from the update's own pass
        ("grpo", grpo | {"ratio": "sequence"}, mean / 3),
        ("grpo", grpo | {"policy_loss": reinforce}, 1 / 3),
        ("rloo", {}, whole),
        ("rloo", {"policy_loss": "cispo"}, whole),
    ]:
        settings = {"epochs": 2, "beta": 0} | settings
        found = gradient(learn(name, **settings).objectives[0], OLD + np.log(ratios) * (settings["epochs"] > 1))
        assert found == pytest.approx(-WEIGHTS * signs * unweighted, rel=1e-5), (name, settings)


@pytest.mark.parametrize("name", ["ppo", "grpo", "rloo"])
def test_under_a_wrong_sampler_the_expected_gradient_is_the_policys_own(gradient, name):
    """A bandit of three arms. The batch has every pair of arms, as often as the sampler draws it."""
    policy, sampler, reference = np.array([[1, 1, 2], [2, 1, 1], [1, 2, 1]]) / 4
    rewards, pairs = np.arange(3.0), np.array(list(product([0, 0, 1, 2], repeat=2)))
    arms, kl = pairs.ravel(), np.log(policy / reference)
    rollout = rollout_of(tiny.batch_of([[1]] * len(pairs), pairs[..., None]), np.log(sampler)[arms], rewards[pairs])
    settings, gains = {
        "ppo": ({"beta": 0}, rewards / rewards[arms].std()),  # the deviation is the same under the policy
        "grpo": ({"beta": 0.5, "scale_advantages": False}, rewards / 2 - 0.5 * kl),  # an arm is half its own baseline
        "rloo": ({"beta": 0.5}, rewards - 0.5 * kl),
    }[name]

    def error(cap):
        algorithm = learner(name, np.log(policy), np.log(reference), importance_cap=cap, **settings)
        found = gradient(algorithm.learn_from(rollout, CLOCK).objectives[0], np.log(policy)[arms])
        return np.abs(found @ (np.eye(3)[arms] - policy) + policy * (gains - policy @ gains)).max()  # for the logits

    assert error(3) < 1e-6 and error(None) > 0.03


def test_the_kl_is_weighted_too_and_so_is_what_beta_adapts_to():
    expected = -WEIGHTS @ GAPS / 2
    assert learn("rloo").metrics["kl"] == pytest.approx(expected)
    assert evaluate(learn("grpo").objectives[0])["kl"] == pytest.approx(expected)
    ppo = learner("ppo", reference=OLD - GAPS, beta=1, target_kl=-expected / 1.1, kl_horizon=2)
    ppo.learn_from(rollout_of(BATCH, SAMPLER, SCORES), CLOCK)
    assert ppo.state["beta"] == pytest.approx(1.1)


@pytest.mark.parametrize(
    ("server", "cap", "mean"), [(SERVER, "auto", 4 / 3), (None, "auto", None), (SERVER, None, None), (None, 4, 2)]
)
def test_the_weights_are_on_by_default_with_a_server_alone(server, cap, mean):
    metrics = evaluate(learn("grpo", server=server, importance_cap=cap).objectives[0])
    assert metrics.get("importance_weight") == pytest.approx(mean)


def test_a_cap_that_would_truncate_a_perfect_sampler_is_refused(configure):
    with pytest.raises(InputError, match=r"algorithm\.importance_cap"):
        configure("algorithm.importance_cap=0.5")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "settings"),
    [
        pytest.param("torch", "grpo, beta: 0.5", marks=pytest.mark.torch),
        pytest.param("torch", "rloo, beta: 0", marks=[pytest.mark.torch, pytest.mark.long]),
        *(tiny.long("jax", x) for x in ("grpo, beta: 0.5", "grpo, variant: gspo", "rloo, beta: 0")),
    ],
)
def test_an_only_update_in_small_micro_batches_gives_the_same_with_no_pass_before_it(
    configure, engine, settings, monkeypatch
):
    settings = [f"backend={engine}", f"algorithm={{name: {settings}, group_size: 2, importance_cap: 2}}"]
    whole, split = configure.job(*settings, "algorithm.epochs=2"), configure.job(*settings, "train.micro_batch_size=3")
    step = take_step(split, 1).metrics
    assert (step["importance_weight"], step["importance_truncated"]) == pytest.approx((1, 0), abs=1e-5)
    take_step(whole, 1, most_updates=1)

    rollout = whole.algorithm.roll_out(whole.examples(2), whole.clock(2))
    noise = np.random.default_rng(0).normal(size=len(rollout.sampler_logprobs))
    rollout = replace(rollout, sampler_logprobs=rollout.sampler_logprobs - noise)
    outcomes, passes, forward = [], [], split.engine.forward
    monkeypatch.setattr(split.engine, "forward", lambda role, batch: passes.append(role) or forward(role, batch))
    for job in (split, whole):
        experience = job.algorithm.learn_from(rollout, job.clock(2))
        objective = experience.objectives[0]
        outcomes.append((job.engine.gradients(objective), experience.metrics | job.engine.update(objective, 0.0)))
    (found, metrics), (expected, expected_metrics) = outcomes
    assert passes == [REFERENCE]
    tiny.assert_same_tensors(found, expected, 1e-4)
    assert metrics == pytest.approx(expected_metrics, abs=1e-4)
    assert metrics["importance_weight"] == pytest.approx(np.minimum(np.exp(noise), 2).mean(), abs=1e-5)
    assert metrics["importance_truncated"] == pytest.approx(np.mean(np.exp(noise) > 2))


def test_with_a_server_a_pairs_gap_compares_each_completion_with_the_role_that_wrote_it():
    example = replace(tiny.completion({"prompt": "a"}, "b").example, place=0)
    rollout = replace(
        rollout_of(replace(BATCH, coupled=True), SAMPLER, SCORES), completions=[SimpleNamespace(example=example)] * 2
    )

    def step(name, server, **settings):
        algorithm = replace(learner(name, server=server, **settings), data=[example])
        experience = algorithm.learn_from(rollout, CLOCK)
        assert all(replay.loss == experience.objectives[0].loss for replay in experience.replays)
        return experience.metrics | evaluate(experience.objectives[0]), algorithm.state.keys()

    for name, settings, gap, gap_without in [
        ("online_dpo", {}, np.log(2 * 1.5 * 8) / 3, None),
        ("xpo", {"replay_updates": 1}, (np.log(2 * 1.5 * 8) + 0.3) / 3, np.log(8) + 0.3),
    ]:
        (metrics, buffer), (without, buffer_without) = (step(name, x, **settings) for x in (SERVER, None))
        assert (metrics.pop("sampler_gap"), without.pop("sampler_gap", None)) == pytest.approx((gap, gap_without))
        assert (metrics, buffer) == (without, buffer_without)
