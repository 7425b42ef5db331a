"""Whole runs that sample on the real vLLM server."""

import json
import shutil
import uuid

import httpx2
import numpy as np
import psutil
import pytest

import jaxrl
from jaxrl.config.roles import POLICY
from jaxrl.errors import InputError
from jaxrl.rollout.lookahead import Lookahead
from jaxrl.rollout.rollout import Rollout
from jaxrl.rollout.vllm.client import Client
from jaxrl.rollout.vllm.pool import Pool
from jaxrl.run.folder import RunFolder
from tests import tiny
from tests.vllm.server import Server

pytestmark = pytest.mark.vllm

STEPS = 5
GAP = 1e-3
# Every step has all four, and each fills two blocks of the server's prefix cache.
PROMPTS = [" ".join(np.random.default_rng(row).choice(tiny.WORDS, 70)) for row in range(4)]
MODES = {
    "lora_server": ["train.learning_rate=5e-2"],
    "reload_server": ["model.lora=null", "train.learning_rate=1e-2"],
}
GAME = """
import random

class Game:
    def reset(self, seed):
        self.random = random.Random(seed)

    def step(self, text):
        return self.random.choice(["e", "f g"]), text.count("a"), self.random.random() < 0.2
"""


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture
def server(mode, request):
    return request.getfixturevalue(mode)


@pytest.fixture
def served(configure, mode, server, tmp_path):
    """Makes the config of a job on the server, with a learning rate that moves the model far."""
    data = tiny.write_rows(tmp_path / "long.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
    shared = [f"rollout.server={server.url}", f"data.train={data}", "algorithm={name: rloo, group_size: 4}"]
    shared += [f"train.steps={STEPS}", "train.batch_size=4", "rollout.temperature=0.8", *MODES[mode]]
    shared += ["train.save_every=1", f"train.keep_checkpoints={STEPS}"]
    return lambda *overrides: configure(*shared, *overrides)


@pytest.fixture
def rollouts(monkeypatch):
    """Those that the run trains on."""
    seen, metrics = [], Rollout.metrics
    monkeypatch.setattr(Rollout, "metrics", lambda self: seen.append(self) or metrics(self))
    return seen


def train(config):
    """Returns each metric's values, once sure that every step ran once."""
    rows = tiny.read_rows(jaxrl.train(config) / "metrics.jsonl")
    assert [row["step"] for row in rows] == list(range(1, STEPS + 1))
    metrics = {name: np.array([row.get(name, np.nan) for row in rows]) for name in rows[-1]}
    print(*(f"{name}: {metrics[name]}" for name in ("sampler_gap", "kl", "staleness")), sep="\n")
    return metrics


def assert_tokens_are_of_their_versions(config, rollouts):
    """Each token's log-prob is the one that the checkpoint of its version gives. A reference is version 0."""
    job, worst = tiny.loaded_job(config), 0
    assert len(rollouts) == STEPS and config.algorithm.updates_per_step == 1
    for version in np.unique(np.concatenate([rollout.versions for rollout in rollouts])).tolist():
        if version:
            RunFolder(config.output_dir).checkpoint(version).restore(job.engine)
        for rollout in (rollout for rollout in rollouts if version in rollout.versions):
            gaps = np.abs(job.engine.forward(POLICY, rollout.batch).logprobs - rollout.sampler_logprobs)
            worst = max(worst, gaps[rollout.versions == version].max())
    print(f"largest gap of a token: {worst:.1e}")
    assert worst < GAP


def engine_of(server):
    return next(child for child in psutil.Process(server.process.pid).children() if "Engine" in child.name())


def cached_tokens(server):
    lines = httpx2.get(f"{server.url}/metrics", trust_env=False, verify=False).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith("vllm:prefix_cache_hits_total"))


def test_the_server_follows_a_model_that_moves_far(served, server, backend):
    before = cached_tokens(server)
    metrics = train(served())
    assert metrics["sampler_gap"].max() < GAP and not metrics["staleness"].any()
    assert metrics["kl"][-1] > 2
    assert cached_tokens(server) > before  # so the prefix cache is in use


def test_the_gap_is_large_if_nothing_invalidates_the_prefix_cache(served, server, monkeypatch, tmp_path):
    """The weights still arrive, but always with one salt, or as an adapter with one name and one path."""
    ask, name, folder = Client._ask, uuid.uuid4().hex, tmp_path / "adapter"

    async def with_one_name(client, method, route, body=None, *rest, **keywords):
        if route == "/v1/unload_lora_adapter":
            return None
        if route == "/v1/load_lora_adapter":
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(body["lora_path"], folder)
            body = {"lora_name": name, "lora_path": str(folder), "load_inplace": True}
        elif route == "/v1/completions":
            body |= {"cache_salt" if "cache_salt" in body else "model": name}
        return await ask(client, method, route, body, *rest, **keywords)

    monkeypatch.setattr(Client, "_ask", with_one_name)
    gaps = train(served())["sampler_gap"]
    httpx2.post(f"{server.url}/v1/unload_lora_adapter", json={"lora_name": name}, trust_env=False, verify=False)
    assert gaps[0] < GAP and gaps[1:].min() > 20 * GAP


def test_xpo_gets_the_references_completions_from_the_same_server(served, rollouts):
    metrics = train(config := served("algorithm={name: xpo}"))
    assert metrics["sampler_gap"].max() < GAP and metrics["kl"].max() > 1
    assert_tokens_are_of_their_versions(config, rollouts)


@pytest.mark.parametrize("mode", ["lora_server", tiny.long("reload_server")])
def test_episodes_go_turn_by_turn(served, rollouts, tmp_path):
    (code := tmp_path / "game.py").write_text(GAME)
    settings = {"environment": f"{code}:Game", "environment_api": "gym", "max_turns": 3, "max_turn_tokens": 4}
    settings |= {"max_new_tokens": 40, "stop": "b c"}
    metrics = train(config := served(*(f"rollout.{key}={json.dumps(value)}" for key, value in settings.items())))
    assert metrics["sampler_gap"].max() < GAP and metrics["turns"].min() > 1
    assert_tokens_are_of_their_versions(config, rollouts)


def test_sampling_runs_ahead_and_each_token_has_its_version(served, mode, server, rollouts, monkeypatch):
    """The server stands still while a step trains. So however long that takes, new weights meet requests under way."""
    take, publish, engine = Lookahead.take, Pool.publish, engine_of(server)

    def take_and_suspend(*arguments):
        engine.resume()  # the last steps start no rollout, and so send no weights
        rollout = take(*arguments)
        if len(rollouts) < STEPS - 1:
            engine.suspend()
        return rollout

    monkeypatch.setattr(Lookahead, "take", take_and_suspend)
    monkeypatch.setattr(Pool, "publish", lambda *arguments: engine.resume() or publish(*arguments))
    config = served("rollout.max_staleness=2", "rollout.max_new_tokens=24", "rollout.batch_size=4")
    try:
        metrics = train(config)
    finally:
        engine.resume()
    assert 1 <= metrics["staleness_max"].max() <= 2
    assert_tokens_are_of_their_versions(config, rollouts)
    changes = [np.diff(versions) for x in rollouts for versions in tiny.by_sequence(x.batch, x.versions)]
    print(f"{sum(map(np.any, changes))} of {len(changes)} completions have several versions")
    assert np.concatenate(changes).min() >= 0
    assert any(map(np.any, changes)) == (mode == "reload_server")


def terminate(server):
    server.process.terminate()
    server.process.wait(120)


def kill_engine(server):
    engine_of(server).kill()
    server.process.wait(120)


@pytest.mark.parametrize(
    ("mode", "staleness", "end"),
    [
        ("lora_server", 0, Server.kill),
        ("reload_server", 2, Server.kill),
        tiny.long("lora_server", 2, Server.kill),
        tiny.long("reload_server", 0, Server.kill),
        tiny.long("lora_server", 1, kill_engine),
        tiny.long("reload_server", 1, terminate),
    ],
)
def test_a_server_that_ends_in_mid_rollout_costs_no_step(served, server, rollouts, staleness, end, monkeypatch, capsys):
    complete, under_way, lost = Client.complete, [], []

    async def complete_and_end(client, request, snapshot, sampling):
        under_way.append(None)
        try:
            reply = await complete(client, request, snapshot, sampling)
        finally:
            under_way.pop()
        if snapshot.version >= 2 and under_way and not lost:
            lost.append(len(under_way))
            end(server)
            server.start()
        return reply

    monkeypatch.setattr(Client, "complete", complete_and_end)
    # With fewer slots than requests, some have finished, some are under way and some wait.
    config = served(f"rollout.max_staleness={staleness}", "rollout.max_new_tokens=24", "rollout.batch_size=6")
    metrics, printed = train(config), capsys.readouterr().err
    assert lost and "The run waits for it" in printed and "answers again" in printed
    assert metrics["staleness_max"].max() <= staleness and metrics["kl"][-1] > 1
    assert_tokens_are_of_their_versions(config, rollouts)


@pytest.mark.long
def test_a_server_that_stalls_stops_the_run_with_its_steps_saved(served, server, rollouts):
    """Its engine hangs, and its HTTP process goes on answering."""
    config = served("rollout.server_timeout=15")
    try:
        with pytest.raises(InputError, match="has stalled"):
            jaxrl.train(config, callbacks=[lambda row: row["step"] == 2 and engine_of(server).suspend()])
    finally:
        engine_of(server).resume()
    assert train(config)["sampler_gap"].max() < GAP
    assert_tokens_are_of_their_versions(config, rollouts)


def test_a_server_of_another_model_is_refused(configure, lora_server, tmp_path):
    other = tiny.save_model(tmp_path / "other", seed=1)
    with pytest.raises(InputError, match=rf"(?s)has another model than the trainer.*vllm serve {other} "):
        jaxrl.train(configure(f"rollout.server={lora_server.url}", f"model.path={other}"))


def test_a_server_that_cannot_take_the_jobs_weights_is_refused(configure, lora_server, reload_server):
    with pytest.raises(InputError, match=r"VLLM_SERVER_DEV_MODE=1 vllm serve"):
        jaxrl.train(configure(f"rollout.server={lora_server.url}", "model.lora=null"))
    with pytest.raises(InputError, match=r"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve"):
        jaxrl.train(configure(f"rollout.server={reload_server.url}"))


@pytest.mark.long
def test_a_server_with_raw_log_probs_or_other_shapes_is_refused(configure, llama, tmp_path):
    with Server(llama, variables={"VLLM_SERVER_DEV_MODE": "1"}) as server:
        job = [f"rollout.server={server.url}", "model.lora=null", "data.max_prompt_tokens=32"]
        with pytest.raises(InputError, match=r"(?s)ignore the temperature.*--logprobs-mode processed_logprobs"):
            jaxrl.train(configure(*job, "rollout.temperature=0.95"))
        for name, changes in {"deeper": {"num_hidden_layers": 3}, "wider": {"hidden_size": 48}}.items():
            other = tiny.save_model(tmp_path / name, **changes)
            with pytest.raises(InputError, match=f"(?s)same architecture.*vllm serve {other} "):
                jaxrl.train(configure(*job, f"model.path={other}", f"output_dir={tmp_path / name / 'run'}"))
