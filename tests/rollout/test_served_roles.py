"""The files and the command for a vLLM server. A Llama in NumPy reads the files as the server would."""

import json

import numpy as np
import pytest

from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.errors import InputError
from jaxrl.formats.tensors import float_type, open_tensors
from jaxrl.rollout.vllm.command import context_length, dtype_advice, serve_command
from jaxrl.run.folder import RunFolder
from jaxrl.trainer.saver import write_checkpoint
from tests import tiny, warm
from tests.vllm.numpy_llama import Llama
from tests.vllm.served_jobs import WIDE, XPO, ServedJob, edit_config, save_uneven_adapter
from tests.vllm.stand_in import StandIn


@pytest.fixture
def job(configure):
    return lambda *overrides: ServedJob(configure, list(overrides))


def assert_served(job, parent):
    (_, model, flags), batch = job.command, tiny.random_batch()
    start = Llama.read(model)
    if "--hf-overrides" in flags:
        start.config.update(json.loads(flags[flags.index("--hf-overrides") + 1]))
    for role in job.served.roles:
        load = start.reloaded if job.served.are_whole else start.adapted
        served = start if job.served.is_base(role) else load(job.written(role, parent))
        found = [served.logprobs(x.ids[~x.loss_mask], x.ids[x.loss_mask]) for x in batch]
        np.testing.assert_allclose(np.concatenate(found), job.engine.forward(role, batch).logprobs, atol=2e-5)


def test_an_uneven_adapter_is_sent_with_one_rank_and_scale(job, backend, llama, tmp_path):
    job = job(XPO, f"model.adapter={save_uneven_adapter(tmp_path / 'adapter', llama)}")
    assert not job.served.are_whole and not job.served.is_base(REFERENCE)
    assert_served(job, tmp_path)
    for role in (POLICY, REFERENCE):
        config = json.loads((tmp_path / role / "adapter_config.json").read_text())
        assert not config["rank_pattern"] and not config["alpha_pattern"]
        assert len(list((tmp_path / role).iterdir())) == 2


def test_every_weight_is_sent_without_the_critic(job, backend, llama, tmp_path):
    job = job("model.lora=null")
    assert job.served.are_whole and job.served.why_whole is None and job.served.roles == (POLICY,)
    assert_served(job, tmp_path)
    assert open_tensors(*(tmp_path / POLICY).iterdir()).keys() == open_tensors(llama / "model.safetensors").keys()
    assert job.engine.updates() == 1


@pytest.mark.long
@pytest.mark.parametrize(
    "overrides, why",
    [
        ("algorithm.critic=separate", None),
        ("XPO", None),
        ("XPO model.reference={base} model.reference_adapter={adapter}", None),
        ("XPO model.path={untied}", None),
        ("XPO model.lora=null model.path={untied}", None),
        ("XPO model.lora=null model.adapter={adapter}", None),
        ("XPO model.lora=null model.reference={other} train.offload=[optimizer,policy,reference]", None),
        ("XPO model.reference={other}", "another base"),
        ("XPO model.adapter={adapter} model.quantization=int8", "to int8"),
        ("XPO model.quantization=nf4", "to nf4"),
    ],
)
def test_each_kind_of_start_is_served(job, backend, tmp_path, overrides, why):
    base, other, untied = (tiny.save_model(tmp_path / str(seed), seed=seed, **WIDE) for seed in range(3))
    edit_config(untied, tie_word_embeddings=True)
    names = {"base": base, "other": other, "untied": untied, "adapter": save_uneven_adapter(tmp_path / "lora", base)}
    job = job(f"model.path={base}", *(XPO if x == "XPO" else x.format(**names) for x in overrides.split()))
    assert why in job.served.why_whole if why else job.served.why_whole is None
    job.engine.forward(job.served.roles[-1], tiny.random_batch())  # for which an offloaded policy leaves the device
    assert_served(job, tmp_path)


@pytest.mark.long
def test_a_server_for_a_checkpoint_starts_from_that_run_s_model(job, configure, llama, tmp_path):
    earlier, folder = configure.job("model.lora=null"), RunFolder(str(tmp_path / "earlier"))
    earlier.engine.update(tiny.likelihood(tiny.random_batch()), 0.02)
    with folder.claim(earlier.identity, earlier.steps):
        write_checkpoint(earlier, folder, 1).result()
    job = job(XPO, f"model.path={folder.checkpoint(1).folder}")
    assert "checkpoint" in job.served.why_whole and job.command[1] == llama
    assert_served(job, tmp_path)


@pytest.mark.long
def test_sharded_weights_are_written_whole_in_the_trainer_s_dtype(job, use_devices, tmp_path):
    use_devices(4)
    job = job("model.lora=null", "model.dtype=bfloat16", "mesh={fsdp: 2, tensor: 2}")
    written, exact = open_tensors(*job.written(POLICY, tmp_path).iterdir()), job.engine.weights()
    for name, tensor in written.items():
        assert tensor.dtype == float_type("bfloat16")
        np.testing.assert_array_equal(tensor.whole(), exact[f"{POLICY}/{name}"].astype(tensor.dtype))


@pytest.mark.long
@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize(
    "engine, ranks, settings",
    [
        ("jax", 2, "mesh.fsdp=2 model.lora=null"),
        ("torch", 3, "mesh.fsdp=3 model.lora=null train.offload=[optimizer,policy]"),  # uneven shards
        ("torch", 1, "mesh.data=2 mesh.fsdp=1"),  # it starts the ranks, and calls them through a channel
    ],
)
def test_the_weights_of_several_ranks_follow_each_update(configure, llama, tmp_path, engine, ranks, settings):
    with StandIn(llama) as server:
        job = ["train", configure.path, f"backend={engine}", f"rollout.server={server.url}", "train.steps=3"]
        job += settings.split()
        processes = warm.start_ranks(engine, ranks, *job) if ranks > 1 else [warm.start(*job)]
        assert warm.statuses(*processes, seconds=900) == [0] * ranks
    rows = [row for row in tiny.metrics_of(tmp_path / "run") if "sampler_gap" in row]
    assert len(rows) == 3 and max(row["sampler_gap"] for row in rows) < 1e-4 and abs(rows[-1]["kl"]) > 1e-3


def test_the_reference_is_served_only_where_it_is_sampled(job, tmp_path):
    wider = f"model.reference={tiny.save_model(tmp_path / 'wider', **WIDE)}"
    assert job(wider).served.roles == (POLICY,) and not job(wider).served.are_whole
    pairwise = "rewards=[{function: 'rewards.py:count_a', pairwise: true}]", "algorithm={name: online_dpo}"
    assert job(*pairwise).served.roles == (POLICY, REFERENCE) and job(*pairwise).served.is_base(REFERENCE)
    with pytest.raises(InputError, match=r"samples the reference, and .* has another architecture"):
        job(XPO, wider).served  # noqa: B018


@pytest.mark.long
@pytest.mark.torch
@pytest.mark.parametrize(
    "name, setting, why",
    [
        ("Qwen2.5-VL", "model.vision_tower=lora", "vision encoder"),
        ("Qwen2.5-VL", "model.projector=full", "vision encoder"),
        ("Qwen3-MoE", "model.lora.experts=true", "experts"),
        ("Qwen3-MoE", "model.lora.rank=513", "rank is above 512"),
        ("Cohere", "backend=torch", "through transformers"),
    ],
)
def test_what_vllm_would_not_adapt_is_merged(job, family, tmp_path, name, setting, why):
    job = job(f"model.path={family(name)}", setting)
    assert job.served.are_whole and why in job.served.why_whole
    written = open_tensors(*job.written(POLICY, tmp_path).glob("*.safetensors"))
    assert written.keys() == open_tensors(*family(name).glob("*.safetensors")).keys()


def test_a_server_that_starts_from_quantised_files_takes_only_adapters(job, tmp_path):
    base = edit_config(tiny.save_model(tmp_path / "fp8", **WIDE), quantization_config={"quant_method": "fp8"})
    assert not job(f"model.path={base}").served.are_whole
    with pytest.raises(InputError, match=r"rounds .* to nf4.* starts from FP8 cannot load those"):
        job(f"model.path={base}", "model.quantization=nf4").served  # noqa: B018


def test_the_command_fits_the_job(job, llama, tmp_path):
    lengths = "data.max_prompt_tokens=100", "eval.max_new_tokens=20"
    adapters = job(*lengths, "model.lora.rank=9", "rollout.max_staleness=2").setup
    common = "--max-model-len 120 --generation-config vllm --logprobs-mode processed_logprobs"
    assert serve_command(adapters, "http://127.0.0.1:8001") == (
        f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve {llama} --host 127.0.0.1 --port 8001 --dtype float32 {common} "
        "--max-lora-rank 16 --max-loras 4 --enable-lora"
    )
    spaced = tiny.save_model(tmp_path / "my model")
    whole = job(*lengths, "model.lora=null", f"model.path={spaced}").setup
    assert serve_command(whole, "http://[::1]", float_type("bfloat16")) == (
        f"VLLM_SERVER_DEV_MODE=1 vllm serve '{spaced}' --host ::1 --port 80 --dtype bfloat16 {common} "
        "--no-enable-extensible-kv-cache"
    )
    assert "on a GPU with --dtype bfloat16" in dtype_advice(adapters, np.float32)
    assert dtype_advice(adapters, float_type("bfloat16")) == dtype_advice(whole, np.float32) == ""


@pytest.mark.parametrize("rope, length", [(None, 64), ({"rope_type": "linear", "factor": 2.0}, 128)])
def test_the_context_stays_within_the_model_s(job, tmp_path, rope, length):
    model = tiny.save_model(tmp_path / "short", max_position_embeddings=64, rope_scaling=rope)
    assert context_length(job(f"model.path={model}").setup) == length


def test_the_context_has_room_for_the_images_that_were_met(job):
    setup = job("data.max_prompt_tokens=auto", "rollout.max_new_tokens=8").setup
    assert (context_length(setup), context_length(setup, image_tokens=100)) == (520, 620)


def test_a_row_that_could_outgrow_the_model_on_a_server_is_refused_at_the_start(configure, tmp_path):
    model = tiny.save_model(tmp_path / "short", max_position_embeddings=64)
    with pytest.raises(InputError, match=r"the model has 64\. Lower .*rollout\.max_new_tokens"):
        configure.job(f"model.path={model}", "rollout.max_new_tokens=64", "rollout.server=http://127.0.0.1:1")
