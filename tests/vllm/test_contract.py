"""What the client relies on, asked of the real server and of the stand-in. The oracle is a Llama in NumPy."""

import re
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import numpy as np
import pytest

from tests import tiny
from tests.vllm.numpy_llama import Llama, log_softmax
from tests.vllm.stand_in import ABORT, COMPLETIONS, LABEL, LOAD, RPC, UNLOAD, StandIn

PROMPT = [2, *np.random.default_rng(0).integers(4, 16, 70).tolist(), 1, 3]  # vLLM caches whole blocks of 32 tokens
TEMPERATURE = 0.7


class Client:
    def __init__(self, http, folder):
        self.http, self.folder, self.base = http, folder, Llama.read(folder)
        self.card, self.salt = self.models()[0], uuid.uuid4().hex

    def post(self, route, **body):
        return self.http.post(route, json=body)

    def models(self):
        return self.http.get("/v1/models").json()["data"]

    def ask(self, **changes):
        body = {"model": self.card["id"], "prompt": PROMPT, "max_tokens": 8, "temperature": TEMPERATURE, "seed": 1}
        body |= {"ignore_eos": True, "logprobs": 0, "return_token_ids": True, "return_weight_versions": True}
        return self.post(COMPLETIONS, **body | {"cache_salt": self.salt} | changes)

    def sample(self, **changes):
        return self.ask(**changes).raise_for_status().json()["choices"][0]

    def reload(self, folder, label):
        self.post(RPC, method="reload_weights", kwargs={"weights_path": str(folder)}).raise_for_status()
        self.post(LABEL, new_version=label).raise_for_status()

    def metric(self, name):
        return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", self.http.get("/metrics").text, re.MULTILINE)))

    def under_way(self, pool, **changes):
        """Starts a long completion, and returns once /metrics shows its first tokens."""
        before = self.metric("generation_tokens_total")
        reply = pool.submit(self.sample, max_tokens=400, **changes)
        while self.metric("generation_tokens_total") < before + 2 and not reply.done():
            time.sleep(0.01)
        return reply


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.vllm)])
def connect(request, llama):
    """Makes a client of the real server in a fixture, or of a stand-in with the same flags."""

    def connect(fixture, **flags):
        server = (
            request.getfixturevalue(fixture)
            if request.param == "real"
            else enter(StandIn(llama, max_model_len=512, **flags))
        )
        if request.param == "stand-in":
            server.token_seconds = 0.001
        # vLLM closes a connection after a status 500, so none is used twice, as in jaxrl's client.
        options = {"headers": {"Connection": "close"}, "trust_env": False, "verify": False, "timeout": 60}
        return Client(enter(httpx2.Client(base_url=server.url, **options)), llama)

    with ExitStack() as stack:
        enter = stack.enter_context
        yield connect


@pytest.fixture
def client(connect):
    return connect("reload_server", enable_lora=False, lora_updates=False)


def gap(choice, model, prompt=PROMPT):
    expected = model.logprobs(prompt, choice["token_ids"], TEMPERATURE)
    return np.abs(expected - choice["logprobs"]["token_logprobs"]).max()


def test_token_ids_go_both_ways_with_log_probs_at_the_temperature_and_a_seed_repeats_them(client):
    choice = client.sample()
    assert len(choice["token_ids"]) == 8 and choice["finish_reason"] == "length" and gap(choice, client.base) < 1e-4
    assert client.sample()["token_ids"] == choice["token_ids"] != client.sample(seed=2**63 - 1)["token_ids"]
    greedy = client.sample(temperature=0)["token_ids"]
    assert client.base.logits(np.array([PROMPT + greedy]))[0, len(PROMPT) - 1 : -1].argmax(-1).tolist() == greedy


@pytest.mark.parametrize("narrowing", [{"logit_bias": dict.fromkeys(range(4, 14), -100)}, {"top_k": 3}, {"top_p": 0.6}])
def test_log_probs_are_normalised_over_the_ids_that_are_left(client, narrowing):
    ids = (choice := client.sample(**narrowing))["token_ids"]
    logits = client.base.logits(np.array([PROMPT + ids]))[0, len(PROMPT) - 1 : -1] / TEMPERATURE
    is_likelier = logits[:, None, :] > logits[:, :, None]
    is_left = is_likelier.sum(-1) < narrowing.get("top_k", np.inf)
    is_left &= (is_likelier * np.exp(log_softmax(logits))[:, None]).sum(-1) < narrowing.get("top_p", np.inf)
    is_left[:, list(narrowing.get("logit_bias", ()))] = False
    expected = log_softmax(np.where(is_left, logits, -np.inf))[range(8), ids]
    np.testing.assert_allclose(choice["logprobs"]["token_logprobs"], expected, atol=1e-4)


def test_a_stop_id_or_string_ends_a_completion_and_is_kept_but_the_prompt_is_not_searched(client):
    def forced(token, **stops):
        choice = client.sample(logit_bias={token: 100}, max_tokens=4, **stops)
        assert len(choice["logprobs"]["token_logprobs"]) == len(choice["token_ids"])
        return len(choice["token_ids"]), choice["finish_reason"], choice["stop_reason"]

    assert forced(tiny.EOS) == (4, "length", None) and forced(tiny.EOS, ignore_eos=False) == (1, "stop", None)
    assert forced(4, stop_token_ids=[4]) == (1, "stop", 4)
    assert forced(4, stop=["a a"]) == forced(4, stop=["a a"], prompt=[2, 4]) == (2, "stop", "a a")
    assert forced(2, stop=["<user>"]) == (4, "length", None)
    assert forced(2, stop=["<user>"], skip_special_tokens=False) == (1, "stop", "<user>")


def test_a_completion_is_cut_short_at_the_length_that_the_server_lists(client):
    choice = client.sample(prompt=[4] * (client.card["max_model_len"] - 2))
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (2, "length")


def test_a_bad_request_gets_a_status_and_a_message(client):
    too_long = {"prompt": [4] * client.card["max_model_len"]}
    for changes in (too_long, {"max_tokens": 0}, {"temperature": 2.1}, {"seed": 2**63}, {"logit_bias": {16: -100}}):
        reply = client.ask(**changes)
        assert reply.status_code == 400 and reply.json()["error"]["message"], changes
    assert (reply := client.ask(model="other")).status_code == 404 and "other" in reply.json()["error"]["message"]
    assert (reply := client.post(LOAD)).status_code == 404 and "error" not in reply.json()
    assert client.post(RPC, method="other").status_code == 500
    assert client.http.get("/health").status_code == 200


def test_an_adapter_is_served_under_its_name_from_its_loading_to_its_unloading(connect, tmp_path):
    client = connect("lora_server", dev_mode=False)
    assert [client.post(route).status_code for route in (ABORT, RPC, LABEL)] == [404] * 3
    adapter, name = tiny.save_adapter(tmp_path / "adapter", client.folder), client.salt
    assert client.post(LOAD, lora_name=name, lora_path=str(tmp_path / "none")).status_code == 404
    wide = client.post(LOAD, lora_name=name, lora_path=str(tiny.save_adapter(tmp_path / "wide", client.folder, 600)))
    assert wide.status_code == 500 and "max_lora_rank" in wide.json()["error"]["message"]
    assert [client.post(LOAD, lora_name=name, lora_path=str(adapter)).status_code for _ in range(2)] == [200, 400]
    assert (name, client.card["id"]) in [(card["id"], card["parent"]) for card in client.models()]
    assert gap(client.sample(), client.base) < 1e-4
    assert gap(choice := client.sample(model=name), client.base.adapted(adapter)) < 1e-4 < gap(choice, client.base)
    assert [client.post(UNLOAD, lora_name=name).status_code for _ in range(2)] == [200, 404]
    assert client.ask(model=name).status_code == 404


def test_a_reload_leaves_the_prefix_cache_stale_until_the_salt_changes(client, tmp_path):
    other = tiny.save_model(tmp_path / "other", seed=5, **client.base.config)
    client.sample()
    client.reload(other, "second")
    stale, fresh = client.sample(), client.sample(cache_salt=f"{client.salt} second")
    assert gap(fresh, Llama.read(other)) < 1e-4 and gap(stale, Llama.read(other)) > 0.1
    assert stale["weight_versions"] == fresh["weight_versions"] == [{"version": "second", "start": 0, "end": 8}]


def test_an_abort_returns_the_tokens_so_far_and_a_request_can_go_on_from_them(client):
    with ThreadPoolExecutor() as pool:
        reply = client.under_way(pool)
        assert client.metric("num_requests_running") == 1 and client.post(ABORT).json()["aborted"] == 1
    ids = (part := reply.result())["token_ids"]
    assert part["finish_reason"] == "abort" and 2 <= len(ids) < 400 and gap(part, client.base) < 1e-4
    assert [(span["start"], span["end"]) for span in part["weight_versions"]] == [(0, len(ids))]
    assert ids + client.sample(prompt=PROMPT + ids)["token_ids"] == client.sample(max_tokens=len(ids) + 8)["token_ids"]
