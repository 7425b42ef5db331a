import re
import shlex
from pathlib import Path

import pytest

from benchmarks.shapes import write_shape
from jaxrl.cli import main
from jaxrl.engine import footprint
from jaxrl.engine.estimate import Sizes, estimate
from jaxrl.engine.hardware import read_devices
from jaxrl.engine.memory import Hardware
from jaxrl.engine.mesh import choose_budget
from jaxrl.engine.phases import OutOfMemory
from jaxrl.errors import InputError
from jaxrl.formats.tensors import float_type
from jaxrl.trainer.models import find_models
from tests import tiny

RECIPES, BFLOAT16 = Path(__file__).parents[2] / "configs", float_type("bfloat16")
NO_KL = "model.lora=null algorithm.beta=0"


@pytest.fixture
def plan(configure, tmp_path, capsys):
    """On folders that hold a config.json and nothing else."""

    def plan(policy, *arguments, reward=None):
        models = [f"model.path={write_shape(tmp_path, policy)}", "model.dtype=auto", "backend=auto", "train.epochs=2"]
        models += [f"rewards=[{{model: {write_shape(tmp_path, reward, is_reward=True)}}}]"] if reward else []
        status = main(["plan", str(configure.path), *models, *arguments])
        return status, capsys.readouterr().out

    return plan


def test_counts_and_weights_are_those_worked_out_by_hand(plan):
    status, printed = plan("qwen2.5-7b", "model.lora.rank=8", "--devices", "8xa100-80gb", reward="qwen2.5-72b")
    assert status == 0 and "3 steps of 8 rows, out of 12. That is 6 updates" in printed
    # PEFT reports 20,185,088 for this model at rank 8. The critic adds a row and a bias.
    assert f"(data=1, fsdp=8, tensor=1) in bfloat16, training {20_185_088 + 3585:,} values" in printed
    assert re.search(r"rewards\.0 +16\.6\n", printed)  # 71.46 billion values without the token head, over 8 devices


@pytest.mark.parametrize(
    ("policy", "reward", "arguments", "change"),
    [
        (
            "qwen2.5-7b",
            None,
            "train.micro_batch_tokens=32768 train.batch_size=64 train.remat=false --devices h100",
            "train.remat=true",
        ),
        ("qwen2.5-14b", "qwen2.5-72b", "mesh.fsdp=1 --devices 8x910b2", "'mesh={}'"),
        ("qwen2.5-14b", "qwen2.5-72b", "train.offload=[] --devices 2x80GB", "train.offload=auto"),
        ("qwen2.5-14b", "qwen2.5-72b", "--devices 1xa100-80gb", "rewards.0.quantization=int8"),
        tiny.long("qwen2.5-14b", "qwen2.5-72b", "--devices 1x48gb", "rewards.0.quantization=nf4"),
        ("qwen2.5-72b", "qwen2.5-72b", "--devices 4xv6e", "rewards.0.quantization=int8 model.quantization=int8"),
        ("qwen2.5-7b", None, "model.lora=null --devices a100-40gb", "'model.lora={}'"),
        ("qwen2.5-7b", None, f"{NO_KL} train.offload=[] --devices 2x96gb", "algorithm.reference=false"),
    ],
)
def test_a_job_that_does_not_fit_gets_a_change_that_does(plan, policy, reward, arguments, change):
    """The change is applied as it was printed, and each of its parts is needed."""

    def peak_and_capacity(printed):
        return map(float, re.search(r"The peak is ([\d.]+) GiB, of the ([\d.]+) ", printed).groups())

    status, printed = plan(policy, *arguments.split(), reward=reward)
    peak, capacity = peak_and_capacity(printed)
    assert status == 1 and peak > capacity and f"that fits: {change}\n" in printed

    overrides, devices, changes = arguments.split()[:-2], arguments.split()[-2:], shlex.split(change)
    status, printed = plan(policy, *overrides, *changes, *devices, reward=reward)
    assert status == 0 and next(peak_and_capacity(printed)) <= capacity
    for left_out in changes:
        assert plan(policy, *overrides, *(x for x in changes if x != left_out), *devices, reward=reward)[0] == 1


@pytest.mark.parametrize("engine", ["jax", "torch"])
def test_a_7b_model_trains_on_groups_of_16_by_8k_tokens_on_8_h100s(plan, engine):
    """It does not if a device must take a whole group at once."""
    job = [
        "algorithm={name: grpo, group_size: 16}",
        "model.lora=null",
        "rollout.max_new_tokens=8192",
        f"backend={engine}",
    ]
    status, printed = plan("qwen2.5-7b", *job, "--devices", "8xh100")
    assert status == 0 and "training 7,615,616,512 values" in printed
    status, printed = plan("qwen2.5-7b", *job, f"train.micro_batch_tokens={16 * 8703}", "--devices", "8xh100")
    # With remat, each of 28 layers keeps 3,584 bfloat16 values for each token.
    assert status == 1 and float(re.search(r"update .* ([\d.]+)\n", printed)[1]) > 16 * 8703 * 28 * 3584 * 2 / 2**30


def test_the_mesh_counts_activations(plan):
    """By its weights alone, this job would take fsdp=4, and its longest sequences would not fit there."""
    job = ["qwen2.5-7b", "algorithm={name: grpo, beta: 0.01}", "model.lora=null", "rollout.max_new_tokens=57344"]
    status, printed = plan(*job, "--devices", "8xh100")
    assert status == 0 and "(data=1, fsdp=8, tensor=1)" in printed
    assert plan(*job, "mesh={fsdp: 4, sequence: 1}", "train.offload=[]", "--devices", "8xh100")[0] == 1


@pytest.mark.parametrize("engine", ["jax", "torch"])
@pytest.mark.parametrize("algorithm", ["sft", "grpo", "dpo"])
def test_256k_tokens_of_a_7b_model_fit_8_h100s_by_sharding_the_sequence(plan, configure, engine, algorithm):
    lengths = ["data.max_prompt_tokens=253952", "rollout.max_new_tokens=8192"]
    job = [*configure.using(algorithm), *(lengths if algorithm == "grpo" else ["data.max_tokens=262144"])]
    job += ["model.lora={}", f"backend={engine}", "--devices", "8xh100"]
    status, printed = plan("qwen2.5-7b", *job)
    assert status == 0 and f"sequence={8 if algorithm == 'dpo' else 4}," in printed  # a pair is never parted
    status, printed = plan("qwen2.5-7b", "mesh.sequence=1", *job)
    assert status == 1 and "The smallest change that fits: 'mesh={}'" in printed


def test_short_rows_are_not_sharded_for_a_sliver_of_memory(plan, configure):
    """With all offloaded, eight shards of a sequence would save 0.1 GiB, and just reach the margin."""
    job = [*configure.using("xpo"), "model.lora={}", "model.quantization=nf4", "train.batch_size=16"]
    job += ["data.max_prompt_tokens=512", "rollout.max_new_tokens=64", "--devices", "8x24gb"]
    status, printed = plan("qwen2.5-14b", *job, reward="qwen2.5-72b")
    assert status == 0 and "(data=1, fsdp=8, tensor=1)" in printed and "Offloading rewards (" in printed


def figures(printed):
    """The plan's lines as (name, GiB), in order."""
    return [(name, float(size)) for name, size in re.findall(r"(?m)^  (\S+) .* ([\d.]+)$", printed)]


REASONING = ["algorithm={name: grpo, beta: 0.04}", "model.lora=null", "train.batch_size=128"]
REASONING += ["data.max_prompt_tokens=1024", "rollout.max_new_tokens=8192"]


@pytest.mark.parametrize(("engine", "optimiser"), [("jax", 8), ("torch", 12)])
def test_offloading_moves_bytes_to_the_host_and_gives_their_room_to_the_cache(plan, engine, optimiser):
    job = ["qwen2.5-7b", *REASONING, f"backend={engine}", "--devices", "8xh100"]
    plain = plan(*job, reward="qwen2.5-72b")[1]
    offloaded = plan("qwen2.5-7b", "train.offload=[optimizer, reference, rewards]", *job[1:], reward="qwen2.5-72b")[1]
    assert "Offloading" not in plain and "Offloading optimizer, reference, rewards." in offloaded

    values, (held, host) = 7_615_616_512 / 8 / 2**30, offloaded.split("Held on the host")
    expected = {"optimizer": optimiser * values, "reference": 2 * values, "rewards.0": 16.6}
    assert dict(figures(host)) == pytest.approx(expected | {"in": 8 * sum(expected.values())}, rel=0.02)
    weights = values * (4 if engine == "jax" else 2)
    assert figures(held)[:3] == [("policy", round(weights, 1)), ("reference", 0), ("rewards.0", 0)]
    assert dict(figures(held)[3:])["rewards.0"] > 16.6, "the phase that fetches it"
    before, after = (int(re.search(r"([\d,]+) tokens cached", x)[1].replace(",", "")) for x in (plain, offloaded))
    assert after > 1.8 * before


@pytest.mark.parametrize(("devices", "least"), [("8xv6e", "optimizer, rewards"), ("8x44gb", "reference, rewards")])
def test_auto_offloads_the_least_that_makes_a_job_fit(plan, devices, least):
    status, printed = plan("qwen2.5-7b", *REASONING, "--devices", devices, reward="qwen2.5-72b")
    assert status == 0 and printed.count(f"Offloading {least} (train.offload is auto") == 1


def test_a_job_without_a_reference_holds_no_copy_and_plans_only_the_passes_that_it_makes(plan):
    job = ["qwen2.5-7b", "algorithm={name: grpo, beta: 0}", "model.lora=null", "mesh.fsdp=2", "--devices", "2x256gb"]
    variants = ([], ["algorithm.reference=false"], ["algorithm.reference=false", "algorithm.epochs=2"])
    printed = [plan(*job, *changes)[1] for changes in variants]
    assert [("\n  reference " in x, "\n  forward " in x) for x in printed] == [
        (True, True),
        (False, False),
        (False, True),
    ]
    peaks = [float(re.search(r"The peak is ([\d.]+)", x)[1]) for x in printed]
    assert peaks[0] - peaks[1] == pytest.approx(7_615_616_512 / 2**30, abs=0.1)  # bfloat16, over 2 devices


@pytest.mark.parametrize(
    ("recipe", "shape", "devices", "facts"),
    [
        # 48 layers x 4 heads x 128 values x 2 bytes, for a key and a value.
        ("qwen3-moe", "qwen3-30b-a3b", "8xh100", ["30,532,122,624 parameters, of which 3,353,032,704", "96.0 KiB"]),
        # 8 layers x 4 x 256 x 2 x 2 bytes, and 24 layers x (32 x 128 x 128 + 3 x 8,192) x 4 bytes.
        ("qwen3.5", "qwen3.5-9b", "4xh100", ["9,409,813,744 parameters.", "32.0 KiB of KV cache, and a sequence 50.2"]),
        ("qwen3-vl", "qwen3-vl-8b", "4xh100", ["8,767,123,696 parameters.", "144.0 KiB of KV cache."]),
    ],
)
def test_each_full_size_recipe_fits_its_hardware(tmp_path, capsys, recipe, shape, devices, facts):
    """The parameters are those of transformers' models of these shapes."""
    rows = tiny.write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "a", "images": ["unread.png"] * ("vl" in recipe)}] * 400
    )
    job = [str(RECIPES / f"{recipe}.yaml"), f"model.path={write_shape(tmp_path, shape)}", f"data.train={rows}"]
    assert main(["plan", *job, "--devices", devices]) == 0
    printed = capsys.readouterr().out
    assert all(fact in printed for fact in facts), printed


def test_jax_neither_gathers_nor_copies_experts_and_torch_does_both(configure, tmp_path):
    def budget(backend):
        config = configure(f"model.path={write_shape(tmp_path, 'qwen3-30b-a3b')}", "model.dtype=auto", "mesh.fsdp=8")
        return choose_budget(find_models(config, meta=True), Hardware(backend, "gpu", 8, 72 * 2**30), BFLOAT16)

    one_layer = 128 * 3 * 768 * 2048 * 2
    ours, torchs = (budget(backend).footprint for backend in ("jax", "torch"))
    network = ours.specs.roles["policy"].network
    assert ours.decoding_copy(network) < one_layer < 48 * one_layer < torchs.decoding_copy(network)
    assert torchs.forward([network]).fixed - ours.forward([network]).fixed > 2 * one_layer


def test_images_count_at_the_largest_size_that_the_config_allows(plan, tmp_path):
    tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "a", "images": ["unread.png"] * n} for n in (0, 2)])
    # The encoder takes 8,192 patches at once. It pads 100 tokens to 12 windows of 64 patches, and 400 to 32.
    for tokens, prompt, tiles in ((100, "712", 10), (400, "1,312", 4)):
        printed = plan("qwen2.5-vl-7b", f"data.max_image_pixels={tokens * 28 * 28}", "--devices", "h100")[1]
        assert f"At most {prompt} tokens a prompt and 8 a completion, with up to 2 images" in printed
        assert float(re.search(rf"  images +{tiles} tiles at once +([\d.]+)\n", printed)[1]) > 0


@pytest.mark.parametrize(
    ("text", "platform", "number", "gib"),
    [
        ("8xA100", "gpu", 8, 72),
        ("tpu-v5e", "tpu", 1, 15.36),
        ("4 x ascend-910b4", "npu", 4, 0.9 * 29.5),
        ("8x910b", "npu", 8, 0.9 * 60.96),
        ("16xA3", "npu", 16, 0.9 * 61.27),
        ("8xH20", "gpu", 8, 85.5),
        ("8xH800", "gpu", 8, 72),
        ("8xB200", "gpu", 8, 160.2),
        ("v6e-16", "tpu", 16, 30.72),
        ("v5litepod-8", "tpu", 8, 15.36),
        ("v4-32", "tpu", 16, 30.72),
        ("2 x v5p-128", "tpu", 128, 91.2),
        ("2x48gb", "gpu", 2, 43.2),
    ],
)
def test_devices_are_read_as_people_write_them(text, platform, number, gib):
    devices = read_devices(text)
    assert (devices.platform, devices.number, devices.capacity / 2**30) == (platform, number, pytest.approx(gib))


@pytest.mark.parametrize("text", ["8xb7", "0xh100", "x", "8x0gb", "8x", "v9-8", "v6e-0"])
def test_unknown_devices_are_named(text):
    with pytest.raises(InputError, match="give a count and one of a100"):
        read_devices(text)


def test_half_a_chip_is_refused():
    with pytest.raises(InputError, match="counts cores, two to a chip"):
        read_devices("v5p-7")


def test_auto_takes_the_most_tokens_that_the_same_estimate_lets_fit(configure, backend, monkeypatch):
    monkeypatch.setattr(footprint, "PROCESS_BYTES", 0)
    budget = configure.job("train.batch_size=256").engine.budget
    small = type(budget)(budget.config, budget.footprint, 3 * 10**6)
    assert 63 < small.limits("policy", 63).tokens < budget.limits("policy", 63).tokens
    assert 0.6 * small.capacity < estimate(small, Sizes(56, 8)).peak <= small.capacity


def test_running_out_of_memory_names_the_phase_and_the_setting(configure, backend, monkeypatch):
    def allocate(*_, **__):
        if backend == "jax":
            import jax.numpy as jnp

            return jnp.zeros((2**23, 2**23)).block_until_ready()
        import torch

        return torch.zeros(2**23, 2**23)

    job = configure.job()
    monkeypatch.setattr(job.engine, "_accumulate", allocate)
    with pytest.raises(OutOfMemory, match=r"in the update phase .*train\.micro_batch_size"):
        job.engine.update(tiny.likelihood(tiny.random_batch()), 0.0)


def test_with_a_server_no_cache_is_counted_and_the_command_is_printed(plan):
    _, printed = plan("qwen2.5-7b", "rollout.server=http://127.0.0.1:8000", "--devices", "8xa100-80gb")
    assert "KV cache" not in printed and "\n  rollout " not in printed
    assert re.search(r"=1 vllm serve \S+ --host 127.0.0.1 --port 8000 --dtype bfloat16 .* --enable-lora\n", printed)
