"""The sampler that asks vLLM servers, without a training loop, against the stand-in."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest

from jaxrl.config.roles import POLICY
from jaxrl.errors import InputError
from jaxrl.rollout.sampler import sample
from jaxrl.rollout.vllm.client import Reply, ServerError
from jaxrl.rollout.vllm.completion import MOST_BIASED, MOST_REDRAWS, ServedCompletion
from jaxrl.rollout.vllm.served_roles import ServedRoles
from jaxrl.rollout.vllm.snapshots import SnapshotWriter
from jaxrl.trainer.models import find_models
from tests import tiny
from tests.served import ADAPTERS, MODES, WHOLE, on, wait_until
from tests.vllm.stand_in import ASCEND, COMPLETIONS, LOAD, RPC, TOKEN, TPU

REQUESTS = tiny.requests(tiny.random_prompts())


@pytest.fixture
def start(configure, serve, tmp_path):
    """Loads a job, and lets its sampler serve. The first session checks the servers."""

    def start(*overrides):
        job = configure.job(*overrides)
        resources.enter_context(job.worker.sampler.serving(tmp_path / "weights", job.train.examples))
        sample(job.worker.sampler, [])
        return job

    with ExitStack() as resources:
        yield start


def update(job):
    """Moves the policy far, and has the servers follow."""
    job.engine.update(tiny.likelihood(tiny.random_batch()), 0.02)
    sample(job.worker.sampler, [])


def assert_right(audit, requests, samples):
    for request, x in zip(requests, samples, strict=True):
        ids = np.r_[request.prompt, x.ids]
        assert audit.gap(ids, np.arange(len(ids)) >= len(request.prompt), x.logprobs, x.versions) < 1e-4


def across_an_update(job, server, requests, tokens):
    """Samples, with an update once the server has sampled that many tokens."""
    samples, before = {}, len(server.requests)
    server.when(TOKEN, lambda: setattr(server, "is_stalled", True), tokens)
    with job.worker.sampler.session() as session:
        numbers = [session.submit(request) for request in requests]
        wait_until(lambda: server.is_stalled and len(server.running) == len(requests))
        update(job)
        wait_until(lambda: job.config.model.lora or RPC in dict(server.requests[before:]))
        server.is_stalled = False
        while session.unfinished:
            samples.update(session.step())
    return [samples[number] for number in numbers]


@pytest.mark.parametrize("mode", MODES)
def test_an_update_interrupts_completions_only_for_whole_weights_and_each_token_has_its_version(
    start, serve, audit, mode
):
    job = start(on(server := serve()), mode)
    samples = across_an_update(job, server, REQUESTS, tokens=3)
    assert set(np.concatenate([x.versions for x in samples])) == ({0, 1} if mode == WHOLE else {0})
    assert all(len(x.ids) == 8 and x.stop_reason == "length" for x in samples)
    again = sample(job.worker.sampler, REQUESTS)  # whose prompts are in the prefix cache
    assert set(np.concatenate([x.versions for x in again])) == {1}
    assert_right(audit, REQUESTS * 2, samples + again)


def test_a_stop_string_ends_a_completion_even_across_an_interruption(start, serve):
    job, names = start(on(server := serve()), WHOLE), tiny.CONTROLS + tiny.WORDS
    (request,) = tiny.requests([REQUESTS[0].prompt])
    first = names[sample(job.worker.sampler, [request])[0].ids[0]]
    # More strings than vLLM takes. One begins with the last token before the update, whatever follows that.
    (cut,) = across_an_update(job, server, [request._replace(stop=tuple(f"{first} {x}" for x in names))], tokens=1)
    assert (cut.stop_reason, cut.versions.tolist(), len(cut.logprobs)) == ("stop", [0, 1], 2)

    whole = sample(job.worker.sampler, requests := tiny.requests(tiny.random_prompts(), 30))
    for stops in ({"stop": ("<user>",)}, {"stop_ids": (2,)}, {"stop": (*"wxyz", "<user>")}):
        found = sample(job.worker.sampler, [x._replace(**stops) for x in requests])
        ends = [ids.index(2) + 1 if 2 in (ids := x.ids.tolist()) else 30 for x in whole]
        assert [x.ids.tolist() for x in found] == [x.ids[:end].tolist() for x, end in zip(whole, ends, strict=True)]
        assert [x.stop_reason == "stop" for x in found] == [2 in x.ids for x in whole] and min(ends) < 30


def test_ids_that_the_tokenizer_lacks_are_never_sampled_and_take_no_probability(start, serve, tmp_path):
    model = tiny.save_model(tmp_path / "wide", vocab_size=32)
    job = start(on(serve(model)), f"model.path={model}")
    samples = sample(job.worker.sampler, REQUESTS)
    batch = tiny.batch_of([x.prompt for x in REQUESTS], [[x.ids] for x in samples])
    assert max(x.ids.max() for x in samples) < 16
    expected = job.engine.forward(POLICY, batch).logprobs
    np.testing.assert_allclose(np.concatenate([x.logprobs for x in samples]), expected, atol=1e-4)


def test_a_ruled_out_id_beyond_those_that_vllm_can_bias_is_drawn_again_with_another_seed():
    completion = ServedCompletion(REQUESTS[0], {}, np.arange(16, 2000), str, (0, 0), print)
    first = completion.sampling
    completion.add(Reply(np.array([5, 1999, 6], np.int32), np.zeros(3, np.float32)), 0)
    assert completion.rest.prompt.tolist() == [*REQUESTS[0].prompt, 5] and completion.rest.max_tokens == 7
    assert len(first["logit_bias"]) == MOST_BIASED and completion.sampling["seed"] != first["seed"]
    with pytest.raises(ServerError, match="keeps drawing id 1999"):  # as at a temperature of 0
        for _ in range(MOST_REDRAWS):
            completion.add(Reply(np.array([1999], np.int32), np.zeros(1, np.float32)), 0)


@pytest.mark.parametrize("mode", MODES)
def test_two_servers_share_the_work_and_one_that_was_lost_is_checked_and_used_again(start, serve, audit, mode, capsys):
    job = start(on(one := serve(), other := serve()), mode, "rollout.batch_size=2")
    update(job)

    def tokens_of_each():
        before = np.array([one.tokens, other.tokens])
        assert_right(audit, REQUESTS, samples := sample(job.worker.sampler, REQUESTS))
        return [x.ids.tolist() for x in samples], (np.array([one.tokens, other.tokens]) - before).tolist()

    expected, shares = tokens_of_each()
    assert shares == [24, 24]
    other.when(TOKEN, other.kill, 3)
    assert tokens_of_each()[0] == expected and "The others go on" in capsys.readouterr().err
    update(job)
    other.restart()
    wait_until(lambda: job.worker.sampler.connect().servers[1].is_up)
    sample(job.worker.sampler, [])
    assert f"{other.url} gives the trainer's log-probs" in capsys.readouterr().err and tokens_of_each()[1] == [24, 24]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("moment", ["between requests", "in a completion", "while loading"])
def test_a_server_that_starts_again_gets_the_weights_and_writes_no_token_without_them(
    start, serve, audit, mode, moment
):
    job = start(on(server := serve()), mode)
    update(job)
    if moment != "while loading":
        sample(job.worker.sampler, REQUESTS)
    if moment == "between requests":  # no connection breaks, and its base weights fill the cache for these prompts
        server.restart()
    else:
        server.when(TOKEN if moment == "in a completion" else RPC if mode == WHOLE else LOAD, server.restart)
    assert_right(audit, REQUESTS, sample(job.worker.sampler, REQUESTS))
    assert server.tokens < sum(body["max_tokens"] for body in server.bodies(COMPLETIONS))


def test_a_server_that_starts_again_with_other_flags_is_refused_before_its_tokens_are_returned(start, serve):
    job = start(on(server := serve()), "rollout.temperature=0.8")
    server.restart(raw_logprobs=True)
    with pytest.raises(InputError, match="ignore the temperature"):
        sample(job.worker.sampler, REQUESTS)


@pytest.mark.long
def test_a_slow_completion_is_no_stall_while_the_server_counts_tokens(start, serve, capsys):
    job = start(on(server := serve()), "rollout.server_timeout=1")
    server.token_seconds = 0.05
    assert len(sample(job.worker.sampler, tiny.requests([REQUESTS[0].prompt], 30))[0].ids) == 30
    assert "stalled" not in capsys.readouterr().err


def test_a_request_that_keeps_crashing_the_server_is_given_up(start, serve):
    job = start(on(server := serve()))

    def crash():
        server.when(TOKEN, crash, 2)
        server.restart()

    crash()
    with pytest.raises(InputError, match="failed 5 times on the same requests"):
        sample(job.worker.sampler, REQUESTS[:1])


def test_a_request_that_only_waited_is_not_blamed_for_a_server_s_failures(start, serve):
    job = start(on(server := serve()), "rollout.batch_size=1")
    for earlier in range(5):  # once during each request
        server.when(COMPLETIONS, server.restart, 1 + 3 * earlier)
    assert len(sample(job.worker.sampler, REQUESTS)) == len(REQUESTS)


def test_another_user_s_server_can_read_the_weights_and_a_resume_removes_only_its_own_leftovers(configure, tmp_path):
    job, shared = configure.job(ADAPTERS), tmp_path / "shared"
    writer = partial(SnapshotWriter, job.engine, ServedRoles.of(find_models(job.config)), shared)
    killed, other = (writer(run).changed()[POLICY] for run in (tmp_path, shared))
    (usual := tmp_path / "usual").touch()
    assert {file.stat().st_mode for file in killed.folder.iterdir()} == {usual.stat().st_mode}
    assert writer(tmp_path).changed()[POLICY].name != killed.name
    assert not killed.folder.exists() and other.folder.exists()
    with pytest.raises(InputError, match=r"weights_dir.*a folder on a file system"):
        configure("rollout.weights_dir=gs://bucket/weights")


REFUSALS = {
    "raw log-probs": (
        {"raw_logprobs": True},
        "rollout.temperature=0.99",
        "ignore the temperature",
        "processed_logprobs",
    ),
    "short": ({"max_model_len": 12}, ADAPTERS, "takes 12 tokens", "--max-model-len"),
    "no LoRA": ({"enable_lora": False}, ADAPTERS, "LoRA is not enabled", "--enable-lora"),
    "low rank": ({"max_lora_rank": 1}, ADAPTERS, "greater than max_lora_rank", "--max-lora-rank 8"),
    "fixed LoRA": ({"lora_updates": False}, ADAPTERS, "status 404", "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm"),
    "no dev mode": ({"dev_mode": False}, WHOLE, "development mode", "VLLM_SERVER_DEV_MODE=1 vllm"),
    "Ascend": (ASCEND, WHOLE, "nor on Ascend or a TPU, which take adapters", "vllm serve"),
    "key": ({"api_key": "made-up"}, ADAPTERS, "VLLM_API_KEY must hold its key", "vllm serve"),
}


@pytest.mark.parametrize("flags, setting, problem, remedy", REFUSALS.values(), ids=REFUSALS)
def test_a_server_with_the_wrong_flags_is_refused_with_the_right_command(
    start, serve, llama, flags, setting, problem, remedy
):
    with pytest.raises(InputError, match=problem) as refusal:
        start(on(server := serve(**flags)), setting)
    command = str(refusal.value).splitlines()[-1]
    assert remedy in command and f"vllm serve {llama} --host 127.0.0.1 --port {server.url.split(':')[-1]}" in command


def test_a_server_that_is_down_or_has_another_model_is_refused(start, serve, tmp_path):
    def refused(problem):
        with pytest.raises(InputError, match=rf"(?s){server.url} .*{problem}.*\n.*vllm serve"):
            start(on(serve(), server))

    server = serve(tiny.save_model(tmp_path / "other", seed=1))
    refused("has another model")
    server.kill()
    refused("does not answer")


def test_a_server_that_stalls_at_the_start_is_refused(start, serve):
    (server := serve()).is_stalled = True
    with pytest.raises(InputError, match="has stalled"):
        start(on(server), "rollout.server_timeout=0.2")


def test_adapters_need_no_dev_mode_or_seed_and_the_key_is_sent(start, serve, audit, monkeypatch, capsys):
    monkeypatch.setenv("VLLM_API_KEY", "made-up")
    job = start(on(serve(**TPU, dev_mode=False, api_key="made-up", name="some/name")))
    update(job)
    assert_right(audit, REQUESTS, sample(job.worker.sampler, REQUESTS))
    assert (said := capsys.readouterr().err).count("takes no seeds") == 1 and "made-up" not in said
