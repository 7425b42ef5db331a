from dataclasses import replace

import jax
import numpy as np
import pytest

from jaxrl.core import engine as engine_module
from jaxrl.core import generation, memory
from jaxrl.core.update import OptimiserSettings, TrainState, apply_gradients
from jaxrl.engine import POLICY, Batch
from jaxrl.randomness import token_uniforms
from tests import tiny

PROMPTS = tiny.random_batch().prompts
UNIFORMS = token_uniforms(0, "test", 1, range(len(PROMPTS)), 8)


@pytest.fixture
def engine(configure):
    return configure.job("algorithm.name=xpo", "rollout.temperature=0.6").engine


def test_sample_frequencies_match_the_logprobs_at_the_temperature(engine):
    draws = 4000
    samples = engine.generate(POLICY, [PROMPTS[0]] * draws, token_uniforms(0, "test", 1, range(draws), 1), [])
    every_token = Batch(PROMPTS[:1], np.arange(16, dtype=np.int32).reshape(1, 16, 1), np.ones((1, 16), np.int32))
    probabilities = np.exp(engine.forward(POLICY, every_token).logprobs.ravel())
    counts = np.bincount(samples.tokens.ravel(), minlength=16)
    assert (np.abs(counts - draws * probabilities) < 4 * np.sqrt(draws * probabilities) + 1).all()


def test_a_row_ends_at_its_first_stop_id_and_the_loop_at_the_last_row(engine, monkeypatch):
    ends = []
    monkeypatch.setattr(engine_module, "decode", lambda *inputs: ends.append(generation.decode(*inputs)) or ends[-1])
    free = engine.generate(POLICY, PROMPTS, UNIFORMS, [])
    assert (free.lengths == 8).all() and not free.stopped.any()

    stop_ids = sorted(set(free.tokens[:, 2].tolist()))
    cut = engine.generate(POLICY, PROMPTS, UNIFORMS, stop_ids)
    np.testing.assert_array_equal(cut.lengths, np.isin(free.tokens, stop_ids).argmax(-1) + 1)
    np.testing.assert_array_equal(cut.tokens, free.tokens * (np.arange(8) < cut.lengths[:, None]))
    assert cut.stopped.all()
    assert [end.steps for end in ends] == [8, cut.lengths.max()]


def test_a_device_with_little_memory_samples_the_same_in_rounds(engine, monkeypatch):
    expected = engine.generate(POLICY, PROMPTS[:5], UNIFORMS[:5], [tiny.EOS])
    monkeypatch.setattr(memory.Budget, "rollout_batch", lambda *_: 2)
    monkeypatch.setattr(memory.Budget, "can_unroll", lambda *_: False)
    found = engine.generate(POLICY, PROMPTS[:5], UNIFORMS[:5], [tiny.EOS])
    np.testing.assert_equal(found[:3], expected[:3])
    np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=1e-5)


def test_logprobs_are_the_same_alone_and_with_any_ids_in_the_padding(engine):
    batch = tiny.random_batch()
    together = engine.forward(POLICY, batch).logprobs
    assert ((together < 0) == batch.mask).all()
    garbage = replace(batch, responses=np.where(batch.mask, batch.responses, 10**6))
    np.testing.assert_array_equal(engine.forward(POLICY, garbage).logprobs, together)
    for row in range(len(batch.prompts)):
        np.testing.assert_allclose(engine.forward(POLICY, batch.take([row])).logprobs[0], together[row], atol=1e-5)


def test_an_update_donates_the_old_state(engine):
    engine.weights()
    old = jax.tree.leaves(engine.state)
    engine.update(tiny.likelihood(tiny.random_batch()), 1e-3)
    assert all(array.is_deleted() for array in old)


def test_adamw_matches_a_hand_calculation_and_clips_each_role_apart():
    weights = {"policy": {"a.weight": np.ones(2), "a.bias": np.ones(1)}, "critic": {"norm.weight": np.ones(1)}}
    gradients = {"policy": {"a.weight": [0.3, -0.4], "a.bias": [0.0]}, "critic": {"norm.weight": [100.0]}}
    gradients = {owner: {name: np.array(x) for name, x in own.items()} for owner, own in gradients.items()}
    weights, gradients = jax.tree.map(np.float32, (weights, gradients))
    zeros = jax.tree.map(np.zeros_like, weights)
    settings = OptimiserSettings(adam_eps=0.1, weight_decay=0.5, max_grad_norm=1.0)
    state, metrics = apply_gradients(TrainState(weights, zeros, zeros, np.int32(0)), gradients, 0.1, settings)

    # Adam's first step is g / (|g| + eps). Only the matrix decays.
    np.testing.assert_allclose(state.weights["policy"]["a.weight"], [0.95 - 0.075, 0.95 + 0.08], rtol=1e-5)
    np.testing.assert_allclose(state.weights["policy"]["a.bias"], [1])
    np.testing.assert_allclose(state.weights["critic"]["norm.weight"], [1 - 0.1 / 1.1], rtol=1e-5)
    assert metrics == pytest.approx({"grad_norm": 0.5, "critic_grad_norm": 100})
