import re
import shlex

import pytest

from benchmarks.shapes import write_shape
from jaxrl.cli.main import main
from jaxrl.engine import footprint
from jaxrl.engine.estimate import Limits, estimate
from jaxrl.engine.hardware import read_devices
from jaxrl.engine.phases import OutOfMemory
from jaxrl.errors import InputError
from tests import tiny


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
            "train.micro_batch_size=64 train.batch_size=64 train.remat=false --devices h100",
            "train.remat=true",
        ),
        ("qwen2.5-14b", "qwen2.5-72b", "mesh.fsdp=1 --devices 8x910b2", "'mesh={fsdp: 4}'"),
        ("qwen2.5-14b", "qwen2.5-72b", "--devices 2x80GB", "rewards.0.quantization=int8"),
        ("qwen2.5-14b", "qwen2.5-72b", "--devices 1xa100-80gb", "rewards.0.quantization=nf4"),
        ("qwen2.5-72b", "qwen2.5-72b", "--devices 4xv6e", "rewards.0.quantization=nf4 model.quantization=nf4"),
        ("qwen2.5-7b", None, "model.lora=null --devices a100-40gb", "'model.lora={}'"),
    ],
)
def test_a_job_that_does_not_fit_gets_a_change_that_does(plan, policy, reward, arguments, change):
    status, printed = plan(policy, *arguments.split(), reward=reward)
    assert status == 1 and "It does not fit" in printed and f"that fits: {change}\n" in printed
    assert plan(policy, *arguments.split()[:-2], *shlex.split(change), *arguments.split()[-2:], reward=reward)[0] == 0


def test_images_count_at_the_largest_size_that_the_config_allows(plan, tmp_path):
    tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "a", "images": ["unread.png"] * n} for n in (0, 2)])
    printed = plan("qwen2.5-vl-7b", f"data.max_image_pixels={400 * 28 * 28}", "--devices", "h100")[1]
    assert "At most 1,312 tokens a prompt and 8 an answer, with up to 2 images" in printed and "  images " in printed


@pytest.mark.parametrize("text", ["8xb7", "0xh100", "x", "8x0gb", ""])
def test_unknown_devices_are_named(text):
    with pytest.raises(InputError, match="give a count and one of a100"):
        read_devices(text or "?")


def test_auto_takes_the_most_rows_that_the_same_estimate_lets_fit(configure, backend, monkeypatch):
    monkeypatch.setattr(footprint, "PROCESS_BYTES", 0)
    budget = configure.job("train.batch_size=256").engine.budget
    small = type(budget)(budget.config, budget.footprint, 3 * 10**6)
    assert 1 < small.split("policy", 63, 1)[0] < budget.split("policy", 63, 1)[0]
    assert 0.6 * small.capacity < estimate(small, Limits(56, 8)).peak <= small.capacity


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
