"""What `ServedRoles` writes loads in the real server, which then gives the trainer's log-probs."""

import httpx2
import numpy as np
import pytest

from jaxrl.config.roles import POLICY
from tests import tiny
from tests.vllm.served_jobs import WIDE, XPO, ServedJob, edit_config, save_uneven_adapter
from tests.vllm.server import Server

pytestmark = pytest.mark.vllm
RELOADS = {"VLLM_SERVER_DEV_MODE": "1"}
# The others have experts or kernels that the CPU plugin does not stand in for.
FAMILIES = ["Llama 3", "Qwen3", "Gemma", "GLM", "GLM-4", "Qwen2.5-VL", "Qwen3-VL", "Idefics3", "Cohere"]


def client_of(server):
    return httpx2.Client(base_url=server.url, trust_env=False, timeout=300)


def post(client, path, **body):
    reply = client.post(path, json=body)
    assert reply.is_success, reply.text
    return reply


def reload(client, folder):
    post(client, "/collective_rpc", method="reload_weights", kwargs={"weights_path": str(folder)})


def gap(client, name, job, role):
    """How far the log-probs of what the server samples are from the trainer's."""
    prompts, banned = tiny.random_prompts(vocabulary=4), dict.fromkeys(job.served.banned_ids(role).tolist(), -100)
    settings = {"max_tokens": 6, "seed": 0, "logprobs": 0, "return_token_ids": True, "ignore_eos": True}
    settings |= {"logit_bias": banned, "cache_salt": np.random.default_rng().bytes(8).hex()}
    reply = post(client, "/v1/completions", model=name, prompt=[x.tolist() for x in prompts], **settings)
    choices = reply.json()["choices"]
    batch = tiny.batch_of(prompts, [[np.array(choice["token_ids"])] for choice in choices])
    theirs = np.concatenate([choice["logprobs"]["token_logprobs"] for choice in choices])
    return np.abs(job.engine.forward(role, batch).logprobs - theirs).max()


def assert_served(client, job, parent):
    base = client.get("/v1/models").json()["data"][0]["id"]
    assert gap(client, base, job, POLICY) > 0.1
    for role in job.served.roles:
        name = base
        if job.served.are_whole:
            reload(client, job.written(role, parent))
        elif not job.served.is_base(role):
            name = str(job.written(role, parent))
            post(client, "/v1/load_lora_adapter", lora_name=name, lora_path=name)
        found = gap(client, name, job, role)
        print(f"{role}, {'whole' if job.served.are_whole else 'adapter'}: {found:.1e}")
        assert found < 1e-4


def assert_one_server_serves(jobs, parent):
    """It has the first job's command, and dev mode too, so that it takes adapters and whole weights."""
    variables, model, flags = jobs[0].command
    with Server(model, *flags, variables=variables | RELOADS) as server, client_of(server) as client:
        for number, job in enumerate(jobs):
            assert_served(client, job, parent / str(number))


def test_an_adapter_and_its_frozen_start_load(configure, llama, lora_server, tmp_path):
    job = ServedJob(configure, [XPO, f"model.adapter={save_uneven_adapter(tmp_path / 'adapter', llama)}"])
    with client_of(lora_server) as client:
        assert_served(client, job, tmp_path)


def test_a_merged_policy_and_another_reference_load(configure, reload_server, tmp_path):
    job = ServedJob(configure, [XPO, f"model.reference={tiny.save_model(tmp_path / 'other', seed=1)}"])
    with client_of(reload_server) as client:
        assert_served(client, job, tmp_path)


@pytest.mark.long
def test_a_head_of_its_own_is_served_though_the_config_says_tied(configure, tmp_path):
    base = edit_config(tiny.save_model(tmp_path / "base"), tie_word_embeddings=True)
    jobs = [ServedJob(configure, [f"model.path={base}", *mode]) for mode in ([], ["model.lora=null"])]
    assert_one_server_serves(jobs, tmp_path)


@pytest.mark.long
def test_a_tied_model_is_served_from_each_kind_of_start(configure, tmp_path):
    base = tiny.save_model(tmp_path / "base", tie_word_embeddings=True, **WIDE)
    other = tiny.save_model(tmp_path / "other", tie_word_embeddings=True, seed=1, **WIDE)
    adapter = save_uneven_adapter(tmp_path / "adapter", base)
    starts = [[f"model.adapter={adapter}"], ["model.lora=null", f"model.reference={other}"], ["model.quantization=nf4"]]
    jobs = [ServedJob(configure, [XPO, f"model.path={base}", *start]) for start in starts]
    assert_one_server_serves(jobs, tmp_path)


@pytest.mark.long
@pytest.mark.torch
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_is_served_as_an_adapter_and_whole(configure, family, tmp_path, name):
    overrides = ["backend=torch", f"model.path={family(name)}", "data.max_prompt_tokens=32"]
    jobs = [ServedJob(configure, [*overrides, *mode]) for mode in ([], ["model.lora=null"])]
    assert_one_server_serves(jobs, tmp_path)
