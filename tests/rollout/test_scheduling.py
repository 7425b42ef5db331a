"""Scheduling changes no token, and keeps the slots busy."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from tokenizers import decoders

from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.engine import rollout_sizes
from jaxrl.engine.randomness import RandomKey
from jaxrl.engine.requests import Request
from jaxrl.rollout.request_state import RequestState
from jaxrl.rollout.sampler import in_order, sample
from jaxrl.trainer.step import take_step
from tests import tiny

# What `jaxrl generate` printed at commit cdb3377, for each of three ways to sample. Never regenerate it.
RELEASED = json.loads((Path(__file__).parents[1] / "fixtures" / "first-release-samples.json").read_text())
TIGHT = {"page_size": 4, "pages": 26, "burst": 3, "prefill": 16, "prefill_block": 4, "chunk": 4, "smaller_slots": ()}


@pytest.fixture
def start(configure, llama, tmp_path):
    """Makes a job whose policy and reference have different adapters on one base."""
    adapter = tiny.save_adapter(tmp_path / "adapter", llama)

    def start(*settings):
        job = configure.job("algorithm.name=xpo", f"model.adapter={adapter}", "rollout.max_new_tokens=40", *settings)
        job.engine.update(tiny.likelihood(tiny.random_batch()), 3e-2)
        return job

    return start


def random_requests(seed, count=20):
    """Groups and lone requests of both roles. Some prompts begin alike, and one is a single token."""
    random = np.random.default_rng(seed)
    common = random.integers(16, size=9)
    prompts = [np.r_[common[: random.integers(10)], random.integers(16, size=random.integers(1, 25))] for _ in range(5)]
    prompts = [ids.astype(np.int32) for ids in (*prompts, common[:1])]
    return [
        Request(
            role=str(random.choice([POLICY, REFERENCE])),
            prompt=prompts[index],
            key=RandomKey(seed, "test", 0, row),
            max_tokens=int(random.integers(1, 41)),
            stop_ids=(tiny.EOS,) * int(random.integers(2)),
            stop=("a b", "c c") * int(random.integers(2)),
        )
        for row, index in enumerate(np.sort(random.integers(len(prompts), size=count)))
    ]


def one_by_one(job, requests):
    return [sample(job.worker.sampler, [request])[0] for request in requests]


def test_slots_pages_and_preemption_change_no_token(start, backend, resize):
    job, preemptions = start(), 0
    for seed in range(3):
        requests = random_requests(seed)
        resize(slots=1, group=1)
        alone = one_by_one(job, requests)
        for sizes in ({}, TIGHT | {"slots": 7, "group": 3}):
            resize(**sizes)
            tiny.assert_same_samples(sample(job.worker.sampler, requests), alone)
        preemptions += job.worker.sampler.take_metrics()["rollout/preemptions"]
        for request, found in zip(requests, alone, strict=True):  # the pass has neither a cache nor pages
            expected = job.engine.forward(request.role, tiny.batch_of([request.prompt], [[found.ids]])).logprobs
            np.testing.assert_allclose(found.logprobs, expected, atol=1e-5)
    assert preemptions > 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "setting", "copy_share"),
    [
        (1, "mesh={}", 0),
        (8, "mesh={data: 2, fsdp: 2, tensor: 2}", 0.5),
        tiny.long(4, "mesh={fsdp: 4}", 0),
        tiny.long(4, "mesh={tensor: 4}", 0.5),
        pytest.param(1, "backend=torch", 0.5, marks=pytest.mark.torch),
    ],
)
def test_the_mesh_and_the_engine_change_no_token(start, use_devices, resize, monkeypatch, count, setting, copy_share):
    requests = random_requests(3, count=30)
    expected = sample(start().worker.sampler, requests)
    use_devices(count)
    resize(**TIGHT, slots=3, group=3)
    monkeypatch.setattr(rollout_sizes, "COPY_SHARE", copy_share)
    tiny.assert_same_samples(sample(start(setting).worker.sampler, requests), expected)


@pytest.mark.torch
@pytest.mark.parametrize("roles", [{POLICY}, {POLICY, REFERENCE}], ids=["merged", "side by side"])
def test_prepacked_weights_change_no_token_and_follow_each_update(start, monkeypatch, roles):
    job, requests = start("backend=torch"), [x for x in random_requests(3) if x.role in roles]
    with monkeypatch.context() as patch:
        patch.setattr("npu_backend.onednn.SMALLEST", 0)
        before = sample(job.worker.sampler, requests)
        job.engine.update(tiny.likelihood(tiny.random_batch()), 3e-2)
        after = sample(job.worker.sampler, requests)
    monkeypatch.setattr(rollout_sizes, "COPY_SHARE", 0)
    tiny.assert_same_samples(after, sample(job.worker.sampler, requests))
    assert [x.ids.tolist() for x in after] != [x.ids.tolist() for x in before]


@pytest.mark.torch
@pytest.mark.parametrize("name", ["Qwen2", "Gemma 2", "PaliGemma 2"])
def test_block_tables_change_no_token(configure, on, resize, monkeypatch, name):
    """With a window, a cap on the scores and a two-way prefix, and with too many pages to gather at once."""
    from npu_backend import block_tables, generation

    job, found = configure.job(*on(name), "backend=torch", "algorithm.name=grpo", "rollout.max_new_tokens=20"), []
    requests = [job.worker._request(x, POLICY, RandomKey(0, "", 0, n)) for n, x in enumerate([*job.examples(1)] * 2)]
    resize(page_size=4, pages=200, burst=3, chunk=24, slots=6, group=2)
    monkeypatch.setattr(block_tables, "TOLERATED_READS", 100)
    monkeypatch.setattr(generation, "block_tables", lambda *x: found.append(block_tables.block_tables(*x)) or found[-1])
    by_table = sample(job.worker.sampler, requests)
    monkeypatch.setattr(generation, "block_tables", lambda *_: None)
    tiny.assert_same_samples(by_table, sample(job.worker.sampler, requests))
    assert all(found) and max(tables.pages.size for tables in found) > 24


def test_more_groups_than_there_are_blocks_for_change_no_token(start, backend, resize):
    job, requests = start(), tiny.requests([ids for ids in tiny.random_prompts(4) for _ in range(2)])
    expected = sample(job.worker.sampler, requests)
    resize(slots=8, group=8)
    tiny.assert_same_samples(sample(job.worker.sampler, requests), expected)


@pytest.mark.parametrize("settings", RELEASED["completions"])
def test_the_tokens_are_those_of_the_first_release(configure, backend, tmp_path, settings):
    model = tiny.save_model(tmp_path / "wordy", words=(*tiny.WORDS, *(f"w{n}" for n in range(600))))
    job = configure.job(f"model.path={model}", "algorithm.name=xpo", "rollout.batch_size=5", *settings.split())
    found = [completion.text for completion, _ in job.worker.complete(job.train.examples, queue=4)]
    assert found == RELEASED["completions"][settings]


def test_while_requests_wait_nine_slots_in_ten_are_live(configure, backend):
    sampler = configure.job("algorithm.name=xpo", "rollout.batch_size=16", "rollout.max_new_tokens=200").worker.sampler
    lengths = np.random.default_rng(0).lognormal(2.5, 1, 120).clip(1, 200).astype(int).tolist()
    requests = [x._replace(max_tokens=n) for x, n in zip(tiny.requests(tiny.random_prompts(120)), lengths, strict=True)]
    assert [len(x.ids) for x in sample(sampler, requests)] == lengths
    metrics = sampler.take_metrics()
    assert metrics["rollout/live_share"] < metrics["rollout/live_share_while_waiting"] >= 0.9
    assert not sampler.take_metrics()


@pytest.fixture
def spied(configure, monkeypatch):
    """A sampler, and what its engine was given."""
    job, calls = configure.job("algorithm={name: grpo, group_size: 4}"), {"prefill": [], "decode": []}
    for name, seen in calls.items():
        method = getattr(job.engine, name)
        monkeypatch.setattr(job.engine, name, lambda *x, seen=seen, method=method: seen.append(x[-2]) or method(*x))
    return job.worker.sampler, calls


def test_a_groups_prompt_is_prefilled_once_and_read_once(spied):
    (sampler, calls), prompt = spied, np.arange(101, dtype=np.int32) % 16
    sample(sampler, tiny.requests([prompt] * 4))
    assert sum(tokens.ids.size for tokens in calls["prefill"]) == 100
    pages = np.concatenate([reads.table[0, :, 1] for reads in calls["decode"][0].tokens.reads])
    assert len(pages) == len(set(pages)) == 4 + 4  # the prompt's, and one for each completion


def test_a_request_that_comes_later_goes_on_from_the_cache(spied):
    (sampler, calls), (first,) = spied, tiny.requests([np.arange(70, dtype=np.int32) % 16])
    with sampler.session() as session:
        session.submit(first)
        ((_, turn),) = session.step()
        second = first._replace(prompt=np.r_[first.prompt, turn.ids, 5, 6, 7].astype(np.int32))
        session.submit(second)
        ((number, found),) = session.step()
    assert number == 1 and [tokens.ids.size for tokens in calls["prefill"]] == [69, 3]
    tiny.assert_same_samples([found], sample(sampler, [second]))


def test_a_stream_is_read_only_a_little_ahead(spied):
    requests = iter(tiny.requests(tiny.random_prompts(40)))
    results = in_order(spied[0], requests, queue=3)
    next(results)
    assert len(list(requests)) == 34 and len(list(results)) == 5


def test_a_stop_string_ends_a_completion_with_the_token_that_completes_it(configure, backend):
    def roll_out(*settings):
        job = configure.job("algorithm.name=xpo", "rollout.max_new_tokens=40", *settings)
        rollout = job.worker.roll_out(job.examples(1), [POLICY] * 4, job.clock(1))
        return [x.ids for x in rollout.completions], [x.text for x in rollout.completions], rollout.stopped.ravel()

    (free, _, _), (cut, texts, stopped), found = roll_out(), roll_out("rollout.stop=[a b, 'l', c c]"), 0
    for whole, ids, text, has_stopped in zip(free, cut, texts, stopped, strict=True):
        words = [(tiny.CONTROLS + tiny.WORDS)[n] for n in whole]
        ends = [n + 1 for n in range(len(words)) if words[n] == "l" or words[n - 1 : n + 1] in (["a", "b"], ["c", "c"])]
        assert ids == whole[: min(ends, default=None)]
        if ends:
            assert has_stopped and text.endswith(("a b", "l", "c c"))
            found += 1
    assert 5 < found < len(free)


def test_a_step_logs_its_live_share_and_speeds_and_a_long_rollout_its_progress(configure, monkeypatch, capsys):
    monkeypatch.setattr("jaxrl.run.progress.SECONDS_BETWEEN_LINES", 0)
    metrics = take_step(configure.job("rollout.batch_size=2"), 1).metrics
    assert 0 < metrics["rollout/live_share"] <= metrics["rollout/live_share_while_waiting"] == 1
    for phase in ("rollout", "forward", "update"):
        assert metrics[f"tokens_per_second/{phase}"] == metrics["tokens"] / metrics[f"seconds/{phase}"]
    done = list(map(int, re.findall(r"sampled (\d)/8", capsys.readouterr().err)))
    assert len(set(done)) > 3 and done == sorted(done) and done[-1] == 8


@pytest.mark.torch
@pytest.mark.parametrize("name", [tiny.long("Qwen2.5-VL"), "PaliGemma"])
def test_images_are_served_across_pages_and_preemption(configure, backend, on, resize, name):
    job = configure.job(*on(name), "algorithm.name=xpo", "model.projector=lora", "rollout.max_new_tokens=24")
    job.engine.update(job.algorithm.collect(job.examples(1), job.clock(1)).objectives[0], 1e-2)
    prompts = [(example.ids, example.prompt_images) for example in job.examples(1)]
    if name != "PaliGemma":  # a prompt that ends with an image
        ids, images = next(prompt for prompt in prompts if prompt[1].images)
        placeholder = job.engine.budget.footprint.specs.roles[POLICY].network.arch.vision.token_ids[0]
        prompts.append((ids[: np.flatnonzero(ids == placeholder)[-1] + 1], images))
    ids, images = zip(*prompts, strict=True)
    requests = [x for role in (POLICY, REFERENCE) for x in tiny.requests(ids, 24, role=role, images=images)]
    resize(**TIGHT | {"pages": max(map(len, ids)) // 4 + 14})
    job.worker.sampler.take_metrics()
    for request, found in zip(requests, sample(job.worker.sampler, requests), strict=True):
        batch = tiny.batch_of([request.prompt], [[found.ids]], [request.prompt_images])
        np.testing.assert_allclose(found.logprobs, job.engine.forward(request.role, batch).logprobs, atol=1e-4)
    assert job.worker.sampler.take_metrics()["rollout/preemptions"]


@pytest.mark.parametrize("burst", [1, 3, 7, 8])
@pytest.mark.parametrize(
    ("text", "stop", "end"), [("ab😀😀\n😀😀", "\n", 11), ("abcd\n\n😀😀", "\n\n", 6), ("a😀😀é😀", "é", 11)]
)
def test_a_stop_string_is_found_among_byte_tokens_wherever_a_burst_ends(burst, text, stop, end):
    def detokenize(ids):  # as Llama 2's and Mistral's tokenizers do
        return decoders.ByteFallback().decode([f"<0x{byte:02X}>" for byte in ids])

    ids, (request,) = np.array(list(text.encode())), tiny.requests([np.zeros(1, np.int32)], 100)
    state = RequestState(0, request._replace(stop=(stop,)), arch=None)
    for start in range(0, len(ids), burst):
        if not state.stop_reason:
            state.extend(ids[start : start + burst], np.zeros(burst), detokenize)
    assert (state.stop_reason, len(state.ids) - 1) == ("stop", end)


def test_a_common_system_prompt_does_not_draw_every_request_to_one_device(configure, use_devices, monkeypatch):
    use_devices(4)
    engine, bursts = configure.job("train.batch_size=64").engine, []
    monkeypatch.setattr(engine, "prefill", lambda *_: None)
    monkeypatch.setattr(engine, "decode", lambda burst, _: bursts.append(burst) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tiny.sample(engine, tiny.requests([np.r_[[5] * 80, n, n].astype(np.int32) for n in range(16)]))
    assert (bursts[0].remaining > 0).sum(axis=1).tolist() == [4] * 4
