"""What the Engine protocol promises, asked of each engine."""

import numpy as np
import pytest

from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.engine.micro_batches import micro_batches
from jaxrl.engine.objective import Objective
from jaxrl.engine.positions import ImageLayout
from jaxrl.engine.sequences import Batch, TokenSequence
from jaxrl.trainer.step import take_step
from tests import tiny

PROMPTS = tiny.random_prompts()


@pytest.fixture
def settings(llama, tmp_path):
    adapter = tiny.save_adapter(tmp_path / "adapter", llama)
    return "algorithm.name=xpo", "rollout.temperature=0.6", f"model.adapter={adapter}"


@pytest.fixture
def engine(configure, backend, settings):
    return configure.job(*settings).engine


def test_sample_frequencies_match_the_logprobs_at_the_temperature(engine):
    draws = 4000
    samples = tiny.sample(engine, tiny.requests([PROMPTS[0]] * draws, max_tokens=1))
    every_token = tiny.batch_of(PROMPTS[:1], [np.arange(16)[:, None]])
    probabilities = np.exp(engine.forward(POLICY, every_token).logprobs)
    counts = np.bincount([sample.ids.item() for sample in samples], minlength=16)
    assert (np.abs(counts - draws * probabilities) < 4 * np.sqrt(draws * probabilities) + 1).all()


def test_a_row_ends_at_its_first_stop_id(engine):
    free = tiny.sample(engine, tiny.requests(PROMPTS))
    assert {(len(sample.ids), sample.stop_reason) for sample in free} == {(8, "length")}

    stop_ids = sorted({int(sample.ids[2]) for sample in free})
    for cut, whole in zip(tiny.sample(engine, tiny.requests(PROMPTS, stop_ids=stop_ids)), free, strict=True):
        np.testing.assert_array_equal(cut.ids, whole.ids[: np.isin(whole.ids, stop_ids).argmax() + 1])
        assert cut.stop_reason == "stop"


def test_the_sampler_serves_any_mix_of_requests_and_gives_the_weights_version(engine):
    engine.update(tiny.likelihood(tiny.random_batch()), 1e-2)
    kinds = [tiny.requests(PROMPTS[:2]), tiny.requests(PROMPTS[2:4], role=REFERENCE), tiny.requests(PROMPTS[:2], 3)]
    mixed = tiny.sample(engine, [requests[row] for row in range(2) for requests in kinds])
    for index, requests in enumerate(kinds):
        tiny.assert_same_samples(mixed[index::3], tiny.sample(engine, requests))
    assert [sample.versions for sample in mixed] == [1, 0, 1] * 2


def test_logprobs_are_the_same_alone_as_in_a_batch(engine):
    batch = tiny.random_batch()
    together = engine.forward(POLICY, batch).logprobs
    assert len(together) == batch.loss_mask.sum() and (together < 0).all()
    for sequence, expected in zip(batch, tiny.by_sequence(batch, together), strict=True):
        np.testing.assert_allclose(engine.forward(POLICY, Batch.of([[sequence]])).logprobs, expected, atol=1e-5)


def test_a_hole_in_the_loss_mask_is_read_but_gives_no_output_and_no_gradient(engine):
    ids, whole, holed = np.arange(2, 12, dtype=np.int32), np.arange(10) > 1, np.isin(np.arange(10), [2, 3, 7, 8])
    batches = [Batch.of([[TokenSequence(ids, mask)]]) for mask in (whole, holed)]
    every, some = (engine.forward(POLICY, batch).logprobs for batch in batches)
    np.testing.assert_allclose(some, every[holed[whole]], atol=1e-6)

    def weighted(xp, out, targets, segments):
        return -xp.sum(targets["weight"] * out.logprobs), {}

    expected = engine.gradients(Objective(batches[0], weighted, {"weight": holed[whole]}))
    tiny.assert_same_tensors(engine.gradients(tiny.likelihood(batches[1])), expected, 1e-5)


@pytest.mark.parametrize("ratio", ["token", "sequence"])
def test_one_group_over_several_micro_batches_gives_the_same_update(configure, backend, use_devices, ratio):
    """In JAX it spans four devices too. tests/distributed has torch's ranks."""
    algorithm = f"algorithm={{name: grpo, group_size: 16, epochs: 2, ratio: {ratio}}}"
    settings = algorithm, "train.batch_size=1", "train.adam_eps=1e-3", "model.lora=null"
    whole = configure.job(*settings)
    use_devices(4)
    split = configure.job(*settings, "train.micro_batch_tokens=20")
    objective = whole.algorithm.collect(whole.examples(1), whole.clock(1)).objectives[0]
    parts = [
        [part.sequences for part, _ in micro_batches(POLICY, objective.batch, ImageLayout(), job.engine.budget)]
        for job in (whole, split)
    ]
    assert len(parts[0]) == 1 < len(parts[1]) and (parts[1][0][:, 0] >= 0).sum() == (4 if backend == "jax" else 1)

    start = whole.engine.weights()
    for _ in range(2):  # the second has a ratio away from 1
        expected, found = (job.engine.update(objective, 1e-2) for job in (whole, split))
        assert found == pytest.approx(expected, rel=1e-4, abs=1e-6)
    assert expected["update_kl"] > 1e-3
    moves = [{name: weight - start[name] for name, weight in job.engine.weights().items()} for job in (split, whole)]
    tiny.assert_same_tensors(*moves, 1e-4)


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
    expected, sequences = engine.forward(POLICY, batch).logprobs, list(batch)
    longer = Batch.of([x] for x in (*sequences[:3], TokenSequence.of(np.arange(300) % 16, [4, 5]), *sequences[3:]))
    found = tiny.by_sequence(longer, engine.forward(POLICY, longer).logprobs)
    assert (found.pop(3) < 0).all()
    np.testing.assert_allclose(np.concatenate(found), expected, atol=1e-5)
