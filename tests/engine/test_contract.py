"""What the Engine protocol promises, asked of each engine."""

from dataclasses import replace

import numpy as np
import pytest

from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.engine import memory
from jaxrl.engine.randomness import token_uniforms
from jaxrl.engine.sequences import Batch
from jaxrl.trainer.step import take_step
from tests import tiny

PROMPTS = tiny.random_batch().prompts
UNIFORMS = token_uniforms(0, "test", 1, range(len(PROMPTS)), 8)


@pytest.fixture
def settings(llama, tmp_path):
    adapter = tiny.save_adapter(tmp_path / "adapter", llama)
    return "algorithm.name=xpo", "rollout.temperature=0.6", f"model.adapter={adapter}"


@pytest.fixture
def engine(configure, backend, settings):
    return configure.job(*settings).engine


def test_sample_frequencies_match_the_logprobs_at_the_temperature(engine):
    draws = 4000
    samples = engine.generate(POLICY, [PROMPTS[0]] * draws, token_uniforms(0, "test", 1, range(draws), 1), [])
    every_token = Batch(PROMPTS[:1], np.arange(16, dtype=np.int32).reshape(1, 16, 1), np.ones((1, 16), np.int32))
    probabilities = np.exp(engine.forward(POLICY, every_token).logprobs.ravel())
    counts = np.bincount(samples.tokens.ravel(), minlength=16)
    assert (np.abs(counts - draws * probabilities) < 4 * np.sqrt(draws * probabilities) + 1).all()


def test_a_row_ends_at_its_first_stop_id(engine):
    free = engine.generate(POLICY, PROMPTS, UNIFORMS, [])
    assert (free.lengths == 8).all() and not free.stopped.any()

    stop_ids = sorted(set(free.tokens[:, 2].tolist()))
    cut = engine.generate(POLICY, PROMPTS, UNIFORMS, stop_ids)
    np.testing.assert_array_equal(cut.lengths, np.isin(free.tokens, stop_ids).argmax(-1) + 1)
    np.testing.assert_array_equal(cut.tokens, free.tokens * (np.arange(8) < cut.lengths[:, None]))
    assert cut.stopped.all()


def test_a_device_with_little_memory_samples_the_same_in_rounds(configure, settings, engine, monkeypatch):
    expected = engine.generate(POLICY, PROMPTS[:5], UNIFORMS[:5], [tiny.EOS])
    monkeypatch.setattr(memory.Budget, "rollout_batch", lambda *_: 2)
    monkeypatch.setattr(memory, "COPY_SHARE", 0)
    found = configure.job(*settings).engine.generate(POLICY, PROMPTS[:5], UNIFORMS[:5], [tiny.EOS])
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


@pytest.mark.parametrize("remat", [False, True])
def test_gradients_do_not_depend_on_micro_batches_or_remat(configure, backend, llama, tmp_path, remat):
    """With a separate critic under LoRA, two adapters take turns on one base before a single backward pass."""
    settings = ["algorithm.critic=separate", f"model.adapter={tiny.save_adapter(tmp_path / 'adapter', llama)}"]
    whole, split = (
        configure.job(*settings),
        configure.job(*settings, "train.micro_batch_size=3", f"train.remat={remat}"),
    )
    take_step(whole, 1)
    whole.engine.save(tmp_path).result()
    split.engine.restore(tmp_path)
    objective = whole.algorithm.collect(whole.examples(2), whole.clock(2)).objectives[0]
    expected = whole.engine.gradients(objective)
    assert all(gradient.any() for gradient in expected.values())
    tiny.assert_same_tensors(split.engine.gradients(objective), expected, 2e-5)


def test_updates_too_small_for_bfloat16_still_add_up(configure, backend):
    engine = configure.job("algorithm.name=xpo", "model.dtype=bfloat16", "model.lora=null").engine
    name, batch = "policy/model.norm.weight", tiny.random_batch()
    before, start = engine.weights()[name], engine.forward(POLICY, batch).logprobs
    np.testing.assert_array_equal(start, engine.forward(REFERENCE, batch).logprobs)
    for _ in range(5):
        engine.update(tiny.likelihood(batch), 1e-4)  # next to 1, bfloat16's steps are 4e-3 and 8e-3
    assert np.median(np.abs(engine.weights()[name] - before)) == pytest.approx(5e-4, rel=0.05)
    assert engine.forward(POLICY, batch).logprobs.sum() > start.sum()


def test_rows_of_very_different_lengths_come_back_in_their_order(configure, backend):
    engine, batch = configure.job("algorithm.name=xpo", "train.micro_batch_size=2").engine, tiny.random_batch(prompts=5)
    expected = engine.forward(POLICY, batch).logprobs
    found = engine.forward(POLICY, replace(batch, prompts=[*batch.prompts[:3], np.arange(300) % 16, batch.prompts[4]]))
    np.testing.assert_allclose(found.logprobs[[0, 1, 2, 4]], expected[[0, 1, 2, 4]], atol=1e-5)
    assert ((found.logprobs < 0) == batch.mask).all()
