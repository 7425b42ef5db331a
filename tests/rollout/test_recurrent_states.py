"""Sampling through delta layers, whose states are kept only at some points of a sequence."""

import math
import re

import numpy as np
import pytest

import jaxrl
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.engine import rollout_sizes
from jaxrl.engine.chunks import Chunk, Chunking
from jaxrl.engine.decoding import Decoded
from jaxrl.engine.delta_decoding import recent_shapes, state_shapes
from jaxrl.engine.memory import Hardware
from jaxrl.engine.mesh import choose_budget
from jaxrl.engine.rollout_sizes import RolloutSizes
from jaxrl.jax_backend import generation
from jaxrl.rollout.engine_sampler import EngineSampler
from jaxrl.rollout.sampler import sample
from jaxrl.rollout.work import burst_of
from jaxrl.trainer.models import find_models
from tests import tiny
from tests.engine.test_gated_delta import NAME, their_logprobs
from tests.models import small
from tests.rollout.test_later_turns import computed_again, first_turns, play
from tests.rollout.test_scheduling import TIGHT, random_requests

pytestmark = pytest.mark.torch

SMALL = TIGHT | {"pages": 36, "slots": 7, "group": 3}
SMALL |= {"states": 11, "states_at_once": 3, "chunking": Chunking(size=4, lanes=3)}


class Bookkeeper:
    """An engine whose state of a sequence is its role and its tokens, and which checks each state that is read."""

    def __init__(self, budget):
        self.budget, self.random = budget, np.random.default_rng(0)

    def start_decoding(self, roles, sizes, _):
        self.roles, self.tables = roles, [[()] * sizes.states for _ in range(self.budget.row_shards)]
        return dict.fromkeys(roles, 0)

    def prefill(self, role, tokens, _):
        self._run(tokens.chunks.table, lambda shard, x: [(role, n) for n in tokens.ids[shard, x.start :][: x.length]])

    def decode(self, burst, _):
        ids = self.random.integers(16, size=burst.uniforms.shape[:3])[..., : burst.most_steps[0]]
        self.burst, self.read = burst, np.concatenate([burst.tokens.ids[..., None], ids], axis=-1)
        return Decoded(ids, np.zeros(ids.shape))

    def end_burst(self, table):
        def read(shard, x):
            return [(self.roles[self.burst.roles[shard, x.start]], n) for n in self.read[shard, x.start, : x.length]]

        self._run(table, read)

    def stop_decoding(self):
        pass

    def check(self, running):
        for states, requests in zip(self.tables, running, strict=True):
            for x in requests:
                assert states[x.row] == tuple((x.request.role, n) for n in x.ids[:-1])

    def _run(self, table, read):
        for shard, states in enumerate(self.tables):
            for step in table[shard]:
                chunks = [Chunk(*x) for x in step if x[0]]
                for chunk, state in [(x, (*states[x.source], *read(shard, x))) for x in chunks]:
                    states[chunk.target] = state


@pytest.fixture
def stand_in(configure, delta_model, monkeypatch):
    def stand_in(*overrides, shards=1):
        setup = find_models(configure(f"model.path={delta_model}", "algorithm.name=xpo", *overrides))
        engine = Bookkeeper(choose_budget(setup, Hardware("jax", "cpu", shards, 2**36), np.float32))
        monkeypatch.setattr("jaxrl.rollout.scheduler.burst_of", lambda *x: engine.check(x[0]) or burst_of(*x))
        return EngineSampler(engine, lambda ids: " ".join("abc"[n % 3] for n in ids))

    return stand_in


@pytest.mark.parametrize("shards", [2, tiny.long(1)])
def test_each_slot_reads_its_own_state_however_few_rows_and_pages_there_are(stand_in, settings, resize, shards):
    resize(**SMALL)
    for overrides in ((), settings):
        sampler = stand_in(*overrides, shards=shards)
        for seed in range(4):
            play(sampler, random_requests(seed, 40), delay=1 + seed, turns=2, reply=seed)
        assert sampler.counts["preemptions"]


def test_a_groups_prompt_is_prefilled_once_and_a_common_start_twice(stand_in):
    sampler = stand_in("rollout.batch_size=3")
    prompts = [np.r_[[5] * 64, [row] * 11] for row in range(6) for _ in range(4)]
    sample(sampler, tiny.requests(prompts, 40))
    assert sampler.counts["prefill_tokens"] == 2 * 64 + 6 * 10


@pytest.mark.parametrize(("slots", "delay", "stop"), [("auto", 1, ()), (3, 9, ("a b",))])
def test_ten_turns_go_on_from_their_states(stand_in, settings, slots, delay, stop):
    sampler = stand_in(*settings, f"rollout.batch_size={slots}", "train.batch_size=6")
    episodes = play(sampler, [x._replace(stop=stop) for x in first_turns(6)], delay)
    assert computed_again(sampler, episodes) == -32 * 2 * 4  # each role computes the system turn for two rows of six


def test_the_states_count_when_a_rollout_is_sized(configure, delta_model, monkeypatch):
    monkeypatch.setattr(rollout_sizes, "state_bytes", lambda *_: 2**26)
    setup = find_models(configure(f"model.path={delta_model}", "train.batch_size=512"))
    budget = choose_budget(setup, Hardware("jax", "gpu", 1, 2**33), np.float32)
    sizes = RolloutSizes.of(budget, network := budget.footprint.specs.roles[POLICY].network)
    assert 64 < sizes.slots < sizes.states
    assert 2**26 * sizes.states < sizes.bytes(budget, network, 0) <= budget.rollout_room(network)


def assert_as_in_transformers(delta_model, episodes):
    theirs = small.load(delta_model, NAME).requires_grad_(False)
    for request, found in episodes:
        expected = their_logprobs(theirs, tiny.batch_of([request.prompt], [[found.ids]]))
        np.testing.assert_allclose(found.logprobs, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("backend", "devices", "mesh", "copy_share"),
    [
        ("torch", 1, "{}", 0.5),
        tiny.long("jax", 1, "{}", 0.5),
        tiny.long("jax", 8, "{data: 2, fsdp: 2, tensor: 2}", 0.5),
        tiny.long("jax", 4, "{fsdp: 4}", 0),
    ],
)
def test_split_prefills_preemption_and_second_turns_match_transformers(
    configure, backend, delta_model, settings, resize, use_devices, monkeypatch, devices, mesh, copy_share
):
    use_devices(devices)
    resize(**SMALL)
    monkeypatch.setattr(rollout_sizes, "COPY_SHARE", copy_share)
    sampler = configure.job(f"model.path={delta_model}", *settings, f"mesh={mesh}").worker.sampler
    assert_as_in_transformers(
        delta_model, play(sampler, random_requests(0, 10 * min(devices, 4)), delay=1, turns=2, reply=2)
    )
    assert sampler.counts["preemptions"]


@pytest.mark.long
@pytest.mark.parametrize("quantization", ["null", "nf4"])
def test_two_roles_share_a_batch(configure, backend, tmp_path, monkeypatch, quantization):
    kind, config = small.FAMILIES[NAME]
    wide = {"hidden_size": 64, "intermediate_size": 64, "linear_value_head_dim": 16}
    monkeypatch.setitem(small.FAMILIES, NAME, (kind, config | wide))
    overrides = f"model.path={small.save(tmp_path / 'wide', NAME)}", f"model.quantization={quantization}"
    job, requests = configure.job(*overrides, "algorithm.name=xpo", "rollout.max_new_tokens=40"), random_requests(1, 8)
    job.engine.update(tiny.likelihood(tiny.random_batch()), 3e-2)
    assert sum("linear_attn" in name for name in job.engine.weights()) == 2 * 5 * 2
    for request, found in zip(requests, sample(job.worker.sampler, requests), strict=True):
        batch = tiny.batch_of([request.prompt], [[found.ids]])
        own, other = (
            job.engine.forward(x, batch).logprobs for x in sorted([POLICY, REFERENCE], key=request.role.__ne__)
        )
        np.testing.assert_allclose(found.logprobs, own, atol=1e-4)
        assert np.abs(own - other).max() > 1e-2


def test_replayed_steps_sample_what_plain_ones_do(configure, delta_model, resize, monkeypatch):
    from npu_backend.graphs import Graph

    engine = configure.job("backend=torch", f"model.path={delta_model}", "algorithm.name=xpo").engine
    requests = [x._replace(max_tokens=2 + n) for n, x in enumerate(tiny.requests(tiny.random_prompts(10)))]
    expected = tiny.sample(engine, requests)
    monkeypatch.setattr(
        Graph, "__init__", lambda graph, step, inputs, _: vars(graph).update(_inputs=inputs, replay=step)
    )
    resize(is_static=True, burst=3, slots=8, smaller_slots=(4,))
    tiny.assert_same_samples(tiny.sample(engine, requests), expected)


@pytest.mark.long
@pytest.mark.parametrize("copy_share", [0.5, 0], ids=["unrolled", "scanned"])
def test_no_program_copies_the_states_or_what_a_burst_notes(configure, delta_model, resize, monkeypatch, copy_share):
    def watched(program):
        return lambda *x: programs.append(program.lower(*x).compile().as_text()) or program(*x)

    programs, engine = [], configure.job(f"model.path={delta_model}", "algorithm.name=xpo").engine
    resize(states=101, slots=37, smaller_slots=())  # primes, by which their arrays are known
    monkeypatch.setattr(rollout_sizes, "COPY_SHARE", copy_share)
    for name in ("prefill", "decode", "end_burst"):
        monkeypatch.setattr(generation, name, watched(getattr(generation, name)))
    tiny.sample(engine, tiny.requests(tiny.random_prompts(2)))
    delta = engine.budget.footprint.specs.roles[POLICY].network.arch.delta
    projected, _, keys, updates = recent_shapes(delta, 16, 37)
    held = set(map(math.prod, (*state_shapes(delta, 2 * 101), projected, keys, updates)))
    copies = [shape.split(",") for text in programs for shape in re.findall(r"= f32\[([\d,]+)\]\S* copy\(", text)]
    assert len(programs) == 3 and copies and not held & {math.prod(map(int, shape)) for shape in copies}


@pytest.mark.long
def test_two_ranks_of_torch_run_as_one_does(configure, on, tmp_path):
    job = [*on("Qwen3.5"), "backend=torch", "algorithm={name: grpo, group_size: 2}", "model.lora=null"]
    job += ["train.learning_rate=1e-4", "train.adam_eps=1e-4", "rollout.max_new_tokens=20"]
    runs = [jaxrl.train(configure(*job, f"mesh.fsdp={n}", f"output_dir={tmp_path / str(n)}")) for n in (2, 1)]
    tiny.assert_same_run(*runs)
