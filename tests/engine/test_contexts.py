"""A sequence of several contexts is computed as they would be apart, and is one sequence to the loss."""

import numpy as np
import pytest

from jaxrl.config.roles import POLICY
from jaxrl.engine.balancing import balance, balance_padded
from jaxrl.engine.estimate import Sizes, estimate
from jaxrl.engine.memory import Hardware
from jaxrl.engine.mesh import choose_budget
from jaxrl.engine.objective import Objective
from jaxrl.engine.packing import pack
from jaxrl.engine.sequences import Batch, TokenSequence
from jaxrl.trainer.models import find_models
from tests import tiny
from tests.engine.test_packing import dealt, parts_of, text
from tests.models import small


def rewritten(random, prompt, turns):
    """An episode's contexts. Each has the earlier turns without their first token."""
    contexts = []
    for _ in range(turns):
        turn = random.integers(1, 16, random.integers(2, 7))
        contexts.append(TokenSequence.of(prompt, turn))
        prompt = np.r_[prompt, turn[1:], random.integers(1, 16, 3)]
    return contexts


def episodes(seed=0, groups=4):
    random = np.random.default_rng(seed)
    prompts = [np.r_[2, 5, random.integers(1, 16, random.integers(9))] for _ in range(groups)]
    return [[rewritten(random, prompt, random.integers(1, 5)) for _ in range(2)] for prompt in prompts]


def joined(groups, coupled=False):
    return Batch.of((map(TokenSequence.joined, group) for group in groups), coupled)


def weighted(xp, out, targets, segments):
    per_token = out.logprobs if out.values is None else out.logprobs + out.values**2
    return xp.sum(targets["weight"] * segments.sum(per_token)), {}


def assert_as_apart(engine, groups):
    together, each = joined(groups), [contexts for group in groups for contexts in group]
    apart, weights = Batch.of([context] for contexts in each for context in contexts), np.linspace(-1, 2, len(each))
    for found, expected in zip(engine.forward(POLICY, together), engine.forward(POLICY, apart), strict=True):
        if expected is not None:
            np.testing.assert_allclose(found, expected, atol=2e-5)
    expected = engine.gradients(Objective(apart, weighted, {}, {"weight": weights.repeat(list(map(len, each)))}))
    tiny.assert_same_tensors(engine.gradients(Objective(together, weighted, {}, {"weight": weights})), expected, 1e-4)


def test_logprobs_values_and_gradients_are_those_of_the_contexts_apart(configure, backend):
    assert_as_apart(configure.job().engine, episodes())


@pytest.mark.long
def test_contexts_on_a_mesh_and_in_small_micro_batches(configure, use_devices):
    use_devices(8)
    job = configure.job("mesh={data: 2, fsdp: 2, tensor: 2}", "train.micro_batch_tokens=20")
    assert_as_apart(job.engine, episodes(groups=7))


@pytest.mark.long
@pytest.mark.torch
@pytest.mark.parametrize("name", ["GPT-2", "Mamba"])
def test_contexts_in_a_model_that_reads_padded_rows(configure, on, name):
    job = configure.job(*on(name), "backend=torch", "model.lora=null", "train.micro_batch_tokens=200")
    assert not job.engine.budget.packs(POLICY)
    assert_as_apart(job.engine, episodes())


@pytest.mark.long
@pytest.mark.torch
def test_a_context_reads_the_images_that_it_has_placeholders_for(configure, backend, on):
    job = configure.job(*on("Qwen2.5-VL"), "model.vision_tower=lora")
    example = next(x for x in job.train.examples if len(x.prompt_images.images) == 2)
    first = example.prompt_images._replace(images=example.prompt_images.images[:1])
    end = np.flatnonzero(example.ids == small.ID["<|vision_end|>"])[0] + 1
    early = TokenSequence.of(example.ids[:end], [20, 21, 22], first)
    assert_as_apart(job.engine, [[[early, TokenSequence.of(example.ids, [23, 24], example.prompt_images)]]])


def test_the_plan_allows_for_rewritten_turns(configure):
    settings = "rollout={tools: [json:dumps], history: rerender}", "train.batch_size=1"
    budget = choose_budget(find_models(configure(*settings)), Hardware("torch", "cpu", 1, 2**36), np.float32)
    planned = int(estimate(budget, Sizes(100, 3000)).phases[-1].work.split()[0].replace(",", ""))
    contexts = [TokenSequence.of(np.arange(1, 101 + 1000 * n), np.full(1000, 9999)) for n in range(3)]
    ((part, _),) = parts_of(joined([[contexts]]), budget)
    assert 5000 < part.packed.ids.size <= planned


def test_a_batch_keeps_the_contexts_of_the_sequences_that_are_taken_from_it():
    groups = episodes()
    batch, expected = joined(groups), [[x.ids.tolist() for x in contexts] for contexts in groups[2]]
    for part in (batch.only(batch.groups == 2), tiny.likelihood(batch).take([2]).batch):
        assert [[x.ids.tolist() for x in sequence.contexts] for sequence in part] == expected
    assert max(map(len, expected)) > 1


def test_what_contexts_share_counts_once_in_the_budget():
    contexts = [TokenSequence.of(np.arange(1, 501), np.full(20, n)) for n in range(1, 7)]
    (deal,) = dealt(joined([[contexts]]), shards=1, tokens=256, rows=1, compiles=False)
    assert 500 + 6 * 19 <= deal.limits.tokens < 650


@pytest.mark.parametrize("plan", [balance, balance_padded])
@pytest.mark.parametrize("coupled", [False, True])
def test_a_micro_batch_holds_its_contexts_within_the_budget(plan, coupled):
    batch = joined(episodes(groups=30), coupled)
    deals = dealt(batch, shards=3, tokens=400, rows=64, plan=plan)
    assert sorted(n for deal in deals for load in deal.devices for n in load) == list(range(len(batch)))
    for load, size in ((load, deal.size) for deal in deals for load in deal.devices):
        tree = pack([[text(x.ids[:-1]) for n in load for x in batch[n].contexts]], size)[0].tree.take(0)
        assert (tree.unpacked()[0].size if plan is balance_padded else (tree.depths >= 0).sum()) <= 400
