"""An episode's next turn goes on from its own cache."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.engine.decoding import Decoded
from jaxrl.engine.memory import Hardware
from jaxrl.engine.mesh import choose_budget
from jaxrl.engine.rollout_sizes import RolloutSizes
from jaxrl.rollout.engine_sampler import EngineSampler
from jaxrl.trainer.models import find_models
from tests import tiny
from tests.models import small

TURNS = 10


@pytest.fixture
def stand_in(configure, settings):
    """A sampler at its default sizes, on an engine that computes nothing and samples at random."""

    def stand_in(*overrides, shards=1):
        setup, random, starts = find_models(configure(*settings, *overrides)), np.random.default_rng(0), []

        def decode(burst, _):
            ids = random.integers(16, size=burst.uniforms.shape[:3])
            return Decoded(ids, np.zeros(ids.shape))

        engine = SimpleNamespace(
            budget=choose_budget(setup, Hardware("jax", "cpu", shards, 2**36), np.float32),
            start_decoding=lambda roles, *_: starts.append(roles) or dict.fromkeys(roles, 0),
            prefill=lambda *_: None,
            decode=decode,
            stop_decoding=lambda: None,
            starts=starts,
        )
        return EngineSampler(engine, str)

    return stand_in


def first_turns(rows, tokens=20):
    """One for each role and row. The prompts share a system turn of one page."""
    random = np.random.default_rng(0)
    prompts = [np.r_[[5] * 32, row % 16, row // 16, random.integers(16, size=30)] for row in range(rows)]
    return [x for role in (POLICY, REFERENCE) for x in tiny.requests(prompts, tokens, role=role)]


def play(sampler, requests, delay, turns=TURNS, reply=70):
    """Each episode starts, and gets each reply, within `delay` steps. Returns each one's last request and sample."""
    random, last, now = np.random.default_rng(1), {}, 0
    due = [(random.integers(delay), episode, 1, request) for episode, request in enumerate(requests)]
    with sampler.session({request.role for request in requests}) as session:
        sampling = {}
        while due or sampling:
            sampling |= {session.submit(x[-1]): x[1:] for x in due if x[0] <= now}
            due, now = [x for x in due if x[0] > now], now + 1
            for number, sample in session.step():
                episode, turn, request = sampling.pop(number)
                last[episode] = request, sample
                prompt = np.r_[request.prompt, sample.ids, episode % 16, random.integers(16, size=reply)]
                if turn < turns:
                    due.append((now + random.integers(delay), episode, turn + 1, request._replace(prompt=prompt)))
    return list(last.values())


def computed_again(sampler, episodes):
    """The tokens that were computed, beyond one time for each of the episodes' own. Shared ones make it negative."""
    counts = sampler.counts
    return counts["prefill_tokens"] + counts["live"] - sum(len(x.prompt) + len(y.ids) - 1 for x, y in episodes)


@pytest.mark.parametrize(("shards", "slots", "delay"), [(1, "auto", 1), (1, 3, 9), (4, "auto", 60), (4, 1, 2)])
def test_ten_turns_compute_each_token_once(stand_in, shards, slots, delay):
    sampler = stand_in(f"rollout.batch_size={slots}", "train.batch_size=6", shards=shards)
    episodes = play(sampler, first_turns(6), delay)
    # Each role computes the system turn once, on each shard that serves it.
    assert computed_again(sampler, episodes) in [32 * (copies - 12) for copies in range(2, 2 * shards + 1)]
    assert sampler.engine.starts == [[POLICY, REFERENCE]]
    assert sampler.take_metrics()["rollout/prefill_tokens"] > 12 * (TURNS - 1) * 70


def test_episodes_that_start_at_different_times_are_spread_over_the_shards(stand_in):
    sampler, busy = stand_in(shards=4), Counter()
    decode = sampler.engine.decode
    sampler.engine.decode = lambda burst, _: busy.update(np.nonzero(burst.remaining)[0].tolist()) or decode(burst, _)
    play(sampler, first_turns(8, tokens=4), delay=500, turns=2)
    assert busy == dict.fromkeys(range(4), 8)


def test_episodes_that_have_begun_go_first_once_the_cache_is_full(stand_in):
    sampler = stand_in("train.batch_size=2", "rollout.batch_size=2")
    assert computed_again(sampler, play(sampler, first_turns(12), delay=1, turns=6)) == -32 * 22


def test_a_quick_tool_does_not_lose_its_cache_to_another_base(stand_in, monkeypatch):
    monkeypatch.setattr("jaxrl.rollout.engine_sampler.time", clock := SimpleNamespace(now=1.0))
    clock.monotonic, clock.sleep = lambda: clock.now, lambda seconds: setattr(clock, "now", clock.now + seconds)
    sampler = stand_in("model.lora=null")
    assert computed_again(sampler, play(sampler, first_turns(1), delay=8)) == 0 and len(sampler.engine.starts) == 2


def test_max_turns_sizes_the_cache_of_episodes_alone(configure):
    def sizes(turns):
        config = configure()
        config = config.model_copy(update={"rollout": config.rollout.model_copy(update={"max_turns": turns})})
        budget = choose_budget(find_models(config), Hardware("jax", "cpu", 1, 2**36), np.float32)
        return RolloutSizes.of(budget, budget.footprint.specs.roles[POLICY].network)

    assert sizes(1) == sizes(50)


def assert_as_without_a_cache(engine, episodes):
    for request, sample in episodes:
        batch = tiny.batch_of([request.prompt], [[sample.ids]], [request.prompt_images])
        np.testing.assert_allclose(sample.logprobs, engine.forward(request.role, batch).logprobs, atol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize(
    ("backend", "shards"), [("jax", 1), ("jax", 4), pytest.param("torch", 1, marks=pytest.mark.torch)]
)
def test_staggered_turns_are_right_and_compile_little(configure, backend, settings, use_devices, caplog, shards):
    use_devices(shards)
    job = configure.job(*settings, "train.batch_size=8")
    job.engine.update(tiny.likelihood(tiny.random_batch()), 3e-2)
    with jax.log_compiles():
        episodes = play(job.worker.sampler, first_turns(8, tokens=4), delay=4, reply=10)
    assert computed_again(job.worker.sampler, episodes) <= 0
    assert caplog.text.count("Compiling jit(prefill)") <= 2 and caplog.text.count("Compiling jit(decode)") <= 3
    assert_as_without_a_cache(job.engine, episodes[:4])


@pytest.mark.long
@pytest.mark.torch
@pytest.mark.parametrize("name", ["Qwen2.5-VL", "Idefics3"])
def test_a_later_image_keeps_the_pages_before_it_and_shares_none_after(configure, backend, settings, on, name):
    job, encoded = configure.job(*on(name), *settings), Counter()
    engine, sampler, encode = job.engine, job.worker.sampler, job.engine.encode_tiles
    engine.encode_tiles = lambda role, x: encoded.update(n.tobytes() for n in x.patches if n.any()) or encode(role, x)
    two, _, square, tall = job.train.examples
    (image,) = tall.prompt_images.images
    inverted = replace(image, content="other", tiles=lambda: [-tile for tile in image.tiles()])
    (first,) = tiny.requests([square.ids], images=[square.prompt_images])

    with sampler.session() as session:

        def turn(request):
            session.submit(request)
            before, ((_, sample),) = sampler.counts["prefill_tokens"], session.step()
            return request, sample, sampler.counts["prefill_tokens"] - before

        def answered(request, sample, _, reply, *images):
            images = request.prompt_images._replace(images=request.prompt_images.images + images)
            return turn(request._replace(prompt=np.r_[request.prompt, sample.ids, reply], prompt_images=images))

        start = turn(first)
        turn(*tiny.requests([two.ids], images=[two.prompt_images]))
        twins = [answered(*start, tall.ids, shown) for shown in (image, inverted)]
        thirds = [answered(*twin, [small.ID["a"]] * 3) for twin in twins]

    assert [prefilled for *_, prefilled in twins + thirds] == [len(tall.ids)] * 2 + [3] * 2
    assert set(encoded.values()) == {1}
    assert_as_without_a_cache(engine, [x[:2] for x in twins + thirds])
