import tracemalloc
from functools import cache, partial

import numpy as np
import pytest

from jaxrl.config.roles import POLICY
from jaxrl.engine.balancing import Limits, balance, balance_padded
from jaxrl.engine.estimate import Sizes, estimate
from jaxrl.engine.memory import Hardware
from jaxrl.engine.mesh import choose_budget
from jaxrl.engine.micro_batches import micro_batches
from jaxrl.engine.packing import bucket, pack
from jaxrl.engine.positions import DecoderInput, ImageLayout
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


def parts_of(batch, budget):
    return micro_batches(POLICY, batch, ImageLayout(), budget)


def dealt(batch, shards, tokens, rows, plan=balance, compiles=True):
    def limits(longest, _):
        most = max(tokens, longest)
        return Limits(most, rows, (tokens // 4, tokens, most) * compiles)

    return list(plan(batch, [[text(x.ids[:-1]) for x in sequence.contexts] for sequence in batch], shards, limits))


@pytest.fixture
def budget_on(configure):
    def budget_on(backend, platform, devices):
        setup = find_models(configure("algorithm={name: grpo, group_size: 8}", "rollout.max_new_tokens=4096"))
        return choose_budget(setup, Hardware(backend, platform, devices, 2**36), np.float32)

    return budget_on


def test_a_shared_prefix_is_held_once_and_an_equal_token_elsewhere_is_not():
    texts = [[1, 2, 3, 4], [5, 2, 3], [1, 2, 6], [1, 2], []]
    packed, (paths,) = pack([list(map(text, texts))], 16)
    assert np.count_nonzero(packed.ids) == 4 + 3 + 1
    for ids, path in zip(texts, paths, strict=True):
        assert packed.ids[0, path].tolist() == ids
        assert packed.positions[0, path, 0].tolist() == list(range(len(ids)))
    rows, places = packed.tree.take(0).unpacked()
    assert rows.tolist() == [[0, 1, 2, 3], [0, 1, 4, 0], [5, 6, 7, 0]]
    assert rows.ravel()[places[:8]].tolist() == list(range(8))


def test_a_prefix_that_sees_itself_is_shared_whole_or_not_at_all():
    texts = {(1, 2, 3, 4): 3, (1, 2, 3, 5): 3, (1, 2, 3, 6): 4, (1, 2, 7): 3}
    packed, _ = pack([[text(ids, prefix) for ids, prefix in texts.items()]], 16)
    assert np.count_nonzero(packed.ids) == 4 + 1 + 4 + 3


def test_buckets_are_few_and_waste_little():
    sizes = range(128, 8193)
    assert len({bucket(size, per_doubling=4) for size in sizes}) == 25
    assert all(size <= bucket(size, per_doubling=4) <= 1.25 * size for size in sizes)


@pytest.mark.parametrize("seed", range(40))
def test_every_sequence_is_dealt_once_within_the_limits_and_a_pair_stays_together(seed):
    random = np.random.default_rng(seed)
    coupled, shards, tokens, rows = bool(seed % 2), *map(int, random.integers([1, 50, 1], [9, 3000, 10]) * [1, 1, 2])
    lengths = np.exp(random.uniform(np.log(10), np.log(1500), (random.integers(1, 12), 2 if coupled else 5)))
    batch = batch_with(lengths.astype(int), coupled=coupled)
    for deals in (
        dealt(batch, shards, tokens, rows),
        dealt(batch, shards, tokens, rows, compiles=False),
        dealt(batch, shards, tokens, rows, balance_padded),
    ):
        assert sorted(n for deal in deals for load in deal.devices for n in load) == list(range(len(batch)))
        for devices, size, *_ in deals:
            assert len(devices) == shards and any(devices)
            for load in filter(None, devices):
                real = np.count_nonzero(pack([[text(batch[n].ids[:-1]) for n in load]], size)[0].ids)
                assert len(load) <= rows and real <= max(tokens, (lengths.sum(-1) if coupled else lengths).max())
                assert not coupled or [n + 1 for n in load[::2] if n % 2 == 0] == load[1::2]


def test_equal_completions_are_computed_once_and_each_keeps_its_loss_tokens(budget_on):
    batch = tiny.batch_of([[1, 2, 3]], [[np.arange(4, 304)] * 8])
    parts = [part for part, _ in parts_of(batch, budget_on("jax", "cpu", 1))]
    assert {np.count_nonzero(part.packed.ids) for part in parts} == {302}
    assert sorted(n for part in parts for n in part.tokens[part.tokens >= 0]) == list(range(8 * 300))


@pytest.mark.parametrize(
    ("backend", "platform", "prompt"),
    [("jax", "cpu", 1000), ("jax", "cpu", 2100), ("torch", "cpu", 1200), ("jax", "gpu", 16_300)],
)
def test_a_groups_prompt_is_computed_once_even_above_the_default_budget(budget_on, backend, platform, prompt):
    batch = batch_with(prompt + np.random.default_rng(0).integers(5, 100, (4, 8)), prompt)
    parts = [part for part, _ in parts_of(batch, budget_on(backend, platform, 2))]
    assert sum(np.count_nonzero(part.packed.ids) for part in parts) == len(batch.ids) - len(batch) - 4 * 7 * prompt


@pytest.mark.parametrize(
    ("platform", "devices", "groups", "median", "limit"),
    [("cpu", 1, 4, 150, 512), ("cpu", 1, 2, 20, 256), ("gpu", 2, 4, 1200, 8192)],
)
def test_a_thousand_steps_of_mixed_lengths_add_at_most_two_programs(
    budget_on, platform, devices, groups, median, limit
):
    budget, random, shapes, counts = budget_on("jax", platform, devices), np.random.default_rng(0), set(), []
    limits = cache(partial(budget.limits, POLICY))
    for step in range(1005):
        prompt = random.integers(10, 128)
        lengths = np.clip(random.lognormal(np.log(median), 0.9, (groups, 8)), 1, limit).astype(int)
        batch = batch_with(prompt + lengths, prompt)
        deals = balance(batch, [[DecoderInput(x.ids[:-1], x.ids[:-1])] for x in batch], devices, limits)
        shapes |= {(deal.size, deal.limits.rows, deal.limits.remat) for deal in deals}
        counts.append(2 * len(shapes))  # the reference's pass, and the update
        if step < 5:  # every array's shape follows from those
            found = {(*x.packed.ids.shape, *x.tokens.shape, *x.sequences.shape) for x, _ in parts_of(batch, budget)}
            assert found == {(devices, x.size) * 2 + (devices, min(x.size, x.limits.rows)) for x in deals}
    assert counts[-1] - counts[4] <= 2


@pytest.mark.parametrize("rows", ["auto", 1])
@pytest.mark.parametrize(("prompt", "completion"), [(20, 30), (60, 200), (2100, 50), (100, 3000)])
def test_no_micro_batch_is_larger_than_the_plan_says(configure, rows, prompt, completion):
    settings = "algorithm={name: grpo, group_size: 8}", "train.batch_size=2", f"train.micro_batch_size={rows}"
    budget = choose_budget(find_models(configure(*settings)), Hardware("jax", "cpu", 2, 2**36), np.float32)
    planned = int(estimate(budget, Sizes(prompt, completion)).phases[-1].work.split()[0].replace(",", ""))
    random = np.random.default_rng(0)
    for shortest in (1, completion // 2, completion):
        batch = batch_with(prompt + random.integers(shortest, completion + 1, (2, 8)), prompt)
        assert max(part.packed.ids.shape[1] for part, _ in parts_of(batch, budget)) <= planned


@pytest.mark.parametrize(
    ("rows", "sizes"),
    [(5, [512]), (6, [512, 128]), (12, [768, 512]), (14, [768, 768]), (17, [768, 512, 512]), (27, [2048, 768])],
)
def test_a_pass_takes_the_fastest_mix_of_two_sizes(budget_on, rows, sizes):
    parts = parts_of(batch_with([[101]] * rows), budget_on("jax", "cpu", 1))
    assert [part.packed.ids.size for part, _ in parts] == sizes


def test_a_few_long_rows_get_sizes_close_to_their_own(budget_on):
    parts = parts_of(batch_with([[1100]] * 3), budget_on("jax", "cpu", 1))
    assert [part.packed.ids.size for part, _ in parts] == [1280] * 3


@pytest.mark.parametrize("compiles", [True, False])
def test_one_group_is_spread_over_idle_devices(compiles):
    (deal,) = dealt(batch_with([[500] * 16]), shards=8, tokens=4096, rows=64, compiles=compiles)
    assert list(map(len, deal.devices)) == [2] * 8


def test_a_long_sequence_does_not_set_the_length_of_every_padded_row():
    batch = batch_with([[length] for length in (100, 2000, 90, 600, 700, 120, 30, 80)])
    deals = dealt(batch, shards=1, tokens=2100, rows=8, plan=balance_padded)
    assert [deal.devices for deal in deals] == [[[1]], [[4, 3]], [[5, 0, 2, 7, 6]]]


@pytest.mark.parametrize("devices", [1, 8])
@pytest.mark.parametrize(("backend", "platform"), [("jax", "cpu"), ("jax", "gpu"), ("torch", "cpu"), ("torch", "npu")])
def test_padding_is_small_with_lengths_from_10_to_4000(budget_on, backend, platform, devices):
    """JAX's few sizes cost up to a quarter of its largest, which shows where a device gets only one or two of those."""
    budget, shares = budget_on(backend, platform, devices), []
    for seed in range(6):
        random = np.random.default_rng(seed)
        lengths = (
            random.uniform(10, 4000, (16, 8)) if seed % 2 else np.exp(random.uniform(*np.log([10, 4000]), (16, 8)))
        )
        lengths[0, :2] = 10, 4000
        parts = parts_of(batch_with(lengths.astype(int)), budget)
        ids = np.concatenate([part.packed.ids.ravel() for part, _ in parts])
        shares.append(np.mean(ids == 0))
    assert max(shares) < (0.16 if (backend, platform, devices) == ("jax", "gpu", 8) else 0.1)


def test_host_arrays_grow_with_the_real_tokens(budget_on):
    """Padded to the longest, one float32 for each token would take 8 MB, and the real tokens' take 0.04."""
    budget = budget_on("jax", "cpu", 1)

    def peak(short):
        tracemalloc.start()
        batch = Batch.of([TokenSequence.of([n], np.full(short if n else 3999, n))] for n in range(512))
        objective = tiny.likelihood(batch)
        for part, _ in parts_of(batch, budget):
            part.loss_inputs(objective)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak(9) < 2e6 < peak(3999) / 10
