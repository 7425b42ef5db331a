import tracemalloc

import numpy as np
import pytest

from jaxrl.config.roles import POLICY
from jaxrl.engine.balancing import Limits, balance
from jaxrl.engine.memory import Budget, Hardware
from jaxrl.engine.micro_batches import micro_batches
from jaxrl.engine.packing import bucket, pack
from jaxrl.engine.positions import ImageLayout
from jaxrl.engine.sequences import Batch, PromptImages, TokenSequence
from jaxrl.trainer.models import find_models
from tests import tiny


def text(ids, prefix=0):
    return ImageLayout().decoder_input(np.array(ids, np.int32), PromptImages(prefix=prefix))


def batch_with(lengths, prompt=8, coupled=False):
    """Sequences of these [groups, group] lengths, which share their group's prompt and nothing else."""
    random = np.random.default_rng(0)
    prompts = random.integers(1, 10**6, (len(lengths), prompt))
    completions = [[random.integers(1, 10**6, length - prompt) for length in group] for group in lengths]
    return tiny.batch_of(prompts, completions, coupled=coupled)


def dealt(batch, shards, tokens, rows):
    inputs = [text(sequence.ids[:-1]) for sequence in batch]
    return [
        devices for devices, _ in balance(batch, inputs, shards, lambda longest, _: Limits(tokens, rows, longest), 256)
    ]


@pytest.fixture
def budget_on(configure):
    def budget_on(backend, platform, devices):
        setup = find_models(configure("algorithm={name: grpo, group_size: 8}", "rollout.max_new_tokens=4096"))
        return Budget.of(setup, Hardware(backend, platform, devices, 2**36), np.float32)

    return budget_on


def test_a_shared_prefix_is_held_once_and_an_equal_token_elsewhere_is_not():
    texts = [[1, 2, 3, 4], [5, 2, 3], [1, 2, 6], [1, 2], []]
    packed = pack([list(map(text, texts))], rows=5, length=16)
    assert np.count_nonzero(packed.ids) == 4 + 3 + 1
    for ids, places in zip(texts, packed.sequences[0], strict=True):
        assert packed.ids[0, places[: len(ids)]].tolist() == ids
        assert packed.positions[0, places[: len(ids)], 0].tolist() == list(range(len(ids)))


def test_a_prefix_that_sees_itself_is_shared_whole_or_not_at_all():
    texts = {(1, 2, 3, 4): 3, (1, 2, 3, 5): 3, (1, 2, 3, 6): 4, (1, 2, 7): 3}
    packed = pack([[text(ids, prefix) for ids, prefix in texts.items()]], 4, 16)
    assert np.count_nonzero(packed.ids) == 4 + 1 + 4 + 3


def test_buckets_are_few_and_waste_little():
    sizes = range(128, 8193)
    assert len({bucket(size, per_doubling=4) for size in sizes}) == 25
    assert all(size <= bucket(size, per_doubling=4) <= 1.25 * size for size in sizes)


@pytest.mark.parametrize("seed", range(40))
def test_every_sequence_is_dealt_once_within_the_limits_and_a_pair_stays_together(seed):
    random = np.random.default_rng(seed)
    coupled, shards, tokens, rows = bool(seed % 2), *map(int, random.integers([1, 50, 2], [9, 3000, 20]))
    lengths = np.exp(random.uniform(np.log(10), np.log(1500), (random.integers(1, 12), 2 if coupled else 5)))
    batch = batch_with(lengths.astype(int), coupled=coupled)
    loads = [load for devices in dealt(batch, shards, tokens, rows) for load in devices]
    assert len(loads) % shards == 0 and sorted(n for load in loads for n in load) == list(range(len(batch)))
    for load in filter(None, loads):
        real = np.count_nonzero(pack([[text(batch[n].ids[:-1]) for n in load]], rows, 1500).ids)
        assert len(load) <= rows and real <= max(tokens, lengths.sum(-1).max() if coupled else lengths.max())
        assert not coupled or [n + 1 for n in load[::2] if n % 2 == 0] == load[1::2]


@pytest.mark.parametrize(
    ("backend", "platform", "prompt"),
    [("jax", "cpu", 1000), ("jax", "cpu", 2100), ("torch", "cpu", 1200), ("jax", "gpu", 16_000)],
)
def test_a_groups_prompt_is_computed_once_even_above_the_default_budget(budget_on, backend, platform, prompt):
    batch = batch_with(prompt + np.random.default_rng(0).integers(5, 100, (4, 8)), prompt)
    parts = [part for part, _ in micro_batches(POLICY, batch, ImageLayout(), budget_on(backend, platform, 2))]
    assert sum(np.count_nonzero(part.packed.ids) for part in parts) == len(batch.ids) - len(batch) - 4 * 7 * prompt


def test_an_ordinary_job_meets_few_shapes_on_an_accelerator(budget_on):
    budget, random, shapes = budget_on("jax", "gpu", 8), np.random.default_rng(0), set()
    for _ in range(40):
        batch = batch_with(100 + np.minimum(random.lognormal(5.8, 0.7, (16, 8)), 1024).astype(int), prompt=100)
        parts = micro_batches(POLICY, batch, ImageLayout(), budget)
        shapes |= {(part.packed.ids.shape, part.packed.sequences.shape, part.tokens.shape) for part, _ in parts}
    assert len(shapes) <= 10


def test_one_group_is_spread_over_idle_devices():
    (devices,) = dealt(batch_with([[500] * 16]), shards=8, tokens=16_384, rows=64)
    assert list(map(len, devices)) == [2] * 8


def test_a_long_sequence_does_not_set_the_length_of_every_micro_batch():
    batch = batch_with([[length] for length in (100, 2000, 90, 600, 700, 120, 30, 80)])
    assert dealt(batch, shards=1, tokens=2100, rows=8) == [[[1]], [[3, 4]], [[0, 2, 5, 6, 7]]]


@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.parametrize(("backend", "platform"), [("jax", "cpu"), ("jax", "gpu"), ("torch", "cpu"), ("torch", "npu")])
def test_padding_is_under_a_tenth_with_lengths_from_10_to_4000(budget_on, backend, platform, devices):
    budget = budget_on(backend, platform, devices)
    for seed in range(6):
        random = np.random.default_rng(seed)
        lengths = (
            random.uniform(10, 4000, (16, 8)) if seed % 2 else np.exp(random.uniform(*np.log([10, 4000]), (16, 8)))
        )
        lengths[0, :2] = 10, 4000
        parts = micro_batches(POLICY, batch_with(lengths.astype(int)), ImageLayout(), budget)
        ids = np.concatenate([part.packed.ids.ravel() for part, _ in parts])
        assert np.mean(ids == 0) < 0.1


def test_host_arrays_grow_with_the_real_tokens(budget_on):
    """Padded to the longest, one float32 for each token would take 8 MB, and the real tokens' take 0.04."""
    budget = budget_on("jax", "cpu", 1)

    def peak(short):
        tracemalloc.start()
        batch = Batch.of([TokenSequence.of([n], np.full(short if n else 3999, n))] for n in range(512))
        objective = tiny.likelihood(batch)
        for part, _ in micro_batches(POLICY, batch, ImageLayout(), budget):
            part.loss_inputs(objective)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak(9) < 2e6 < peak(3999) / 10
