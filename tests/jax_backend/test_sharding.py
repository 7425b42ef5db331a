"""The mesh and the micro-batch size may change the speed, and nothing else."""

import math
import re

import jax
import numpy as np
import pytest

from jaxrl.config.roles import POLICY
from jaxrl.engine.rollout_sizes import decoding_copy
from jaxrl.jax_backend import devices, generation
from jaxrl.trainer.step import take_step
from tests import tiny

ROUNDING = 2e-5  # of each gradient's largest value
FSDP = "mesh={data: 1, fsdp: 8, tensor: 1}"
MIXED = "mesh={data: 2, fsdp: 2, tensor: 2}"
LAYOUTS = {
    "micro-batches of 1, with remat": (1, "train.micro_batch_size=1", "train.remat=true"),
    "micro-batches of 4": (1, "train.micro_batch_size=4"),
    "the default mesh": (8, "train.micro_batch_size=1"),
    "fsdp 8": (8, FSDP),
    "data 2, fsdp 2, tensor 2": (8, MIXED),
    "tensor 4, above the key-value heads": (8, "mesh={tensor: 4}"),
    "sequence 8, above the heads": (8, "mesh={sequence: 8}", "train.micro_batch_tokens=8"),
}
JOBS = {
    "PPO, LoRA, separate critic": ("algorithm.critic=separate", "model.adapter={adapter}"),
    "PPO, every weight, shared critic": ("model.lora=null",),
    "XPO, LoRA, reward model": ("algorithm.name=xpo", "model.adapter={adapter}", "rewards=[{{model: {reward}}}]"),
}
QUICK_LAYOUTS = {
    "PPO, LoRA, separate critic": ["micro-batches of 1, with remat"],
    "PPO, every weight, shared critic": ["sequence 8, above the heads", "tensor 4, above the key-value heads"],
    "XPO, LoRA, reward model": ["data 2, fsdp 2, tensor 2"],
}


@pytest.fixture(scope="module")
def on_one_device():
    """By job: a checkpoint after one step, from which critics have gradients too, and step 2 as one device takes it."""
    return {}


def second_step(job):
    experience = job.algorithm.collect(job.examples(2), job.clock(2))
    return experience.rollout, job.engine.gradients(experience.objectives[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        (name, layout) if layout in QUICK_LAYOUTS[name] else tiny.long(name, layout)
        for name in JOBS
        for layout in LAYOUTS
    ],
)
def test_samples_and_gradients_are_those_of_one_device(
    configure, llama, reward_model, tmp_path, use_devices, on_one_device, name, layout
):
    adapter = tiny.save_adapter(tmp_path / "adapter", llama, rank=8)
    settings = ["train.batch_size=11", *(line.format(adapter=adapter, reward=reward_model) for line in JOBS[name])]
    if name not in on_one_device:
        job = configure.job(*settings)
        take_step(job, 1)
        job.engine.save(tmp_path).result()
        on_one_device[name] = (tmp_path, *second_step(job))
    checkpoint, expected_rollout, expected = on_one_device[name]

    count, *overrides = LAYOUTS[layout]
    use_devices(count)
    job = configure.job(*settings, *overrides)
    job.engine.restore(checkpoint)
    rollout, gradients = second_step(job)
    assert tiny.completions_of(rollout.batch) == tiny.completions_of(expected_rollout.batch)
    np.testing.assert_allclose(rollout.rewards, expected_rollout.rewards, atol=1e-5)
    assert all(np.abs(gradient).max() > 0 for gradient in expected.values())
    print(max(np.abs(gradients[key] - value).max() / np.abs(value).max() for key, value in expected.items()))
    tiny.assert_same_tensors(gradients, expected, ROUNDING)


@pytest.mark.slow
@pytest.mark.parametrize("lora", ["{rank: 8}", "null"])
def test_fsdp_splits_weights_and_optimiser_state_eight_ways(configure, use_devices, lora):
    use_devices(8)
    job = configure.job(FSDP, f"model.lora={lora}", "algorithm.name=xpo")
    take_step(job, 1)
    arrays = jax.tree.leaves((job.engine.state[:3], job.engine.roles))
    assert len(arrays) > 30
    for array in arrays:
        assert [shard.data.size for shard in array.addressable_shards] == [array.size // 8] * 8


def test_what_the_mesh_does_not_divide_is_named_with_its_cost(configure, tmp_path, use_devices, capsys):
    use_devices(4)
    configure.job("mesh={fsdp: 2, tensor: 2}", "algorithm.name=xpo")
    assert "warning" not in capsys.readouterr().err

    model = tiny.save_model(tmp_path / "odd", words=(*tiny.WORDS, "m"))
    configure.job(f"model.path={model}", "mesh={tensor: 4}", "algorithm.name=xpo")
    printed = capsys.readouterr().err
    assert printed.count("mesh.tensor=4 does not divide 17: lm_head.weight, model.embed_tokens.weight\n") == 1
    assert "costs each device 3.26kB more" in printed  # three quarters of two float32 tables of 17 by 32
    assert printed.count("does not divide 2 key-value heads") == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "memory", "shape"),
    [("mesh={}", 2**34, (8, 1, 1)), ("mesh={}", 2**21, (1, 8, 1)), (FSDP, 2**34, (1, 8, 1)), (MIXED, 2**34, (2, 2, 2))],
    ids=["default", "default, too large to replicate", "fsdp", "mixed"],
)
def test_the_compiled_decode_loop_gathers_no_weights(
    configure, tmp_path, use_devices, monkeypatch, mesh, memory, shape
):
    programs, compiled = [], generation.decode

    def decode(*arguments):
        programs.append(compiled.lower(*arguments).compile().as_text())
        return compiled(*arguments)

    # Sizes at which the smallest matrix, LoRA's B for the keys, is larger than any activation.
    model = tiny.save_model(tmp_path / "wide", hidden_size=256, intermediate_size=320, vocab_size=256)
    smallest_matrix, rows = 128 * 32, 8
    use_devices(8)
    monkeypatch.setattr(generation, "decode", decode)
    monkeypatch.setattr(devices, "memory_per_device", lambda _: memory)
    job = configure.job(f"model.path={model}", "model.lora.rank=32", mesh)
    job.worker.roll_out(job.examples(1), [POLICY], job.clock(1))

    assert tuple(job.engine.layout.mesh.shape[axis] for axis in ("data", "fsdp", "tensor")) == shape
    exchanges = re.findall(r"= (.+?) (?:all-gather|all-to-all|all-reduce|collective-permute)[-a-z]*\(", programs[0])
    sizes = [math.prod(map(int, dims.split(","))) for line in exchanges for dims in re.findall(r"\[([\d,]+)\]", line)]
    assert exchanges, "the rows must at least agree on when to stop"
    if decoding_copy(job.engine.budget, job.engine.roles[POLICY].network):
        assert max(sizes, default=0) <= rows * 256
        assert not [line for line in exchanges if re.search(r"\b(320|160|80)\b", line)], "the MLP's inner activations"
    else:
        assert "a second copy of the policy does not fit" in job.engine.describe()
        assert max(sizes) <= rows * 320 < smallest_matrix


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        (None, "{fsdp: 4, tensor: 2}"),
        tiny.long(None, "{sequence: 8}"),
        pytest.param("Qwen3.5", "{fsdp: 8}", marks=[pytest.mark.long, pytest.mark.torch]),
    ],
)
def test_decoding_gives_no_device_every_rows_heads_or_logits(configure, on, use_devices, monkeypatch, name, mesh):
    """Eight devices do not divide these models' four heads."""

    def only_compile(model, pages, states, burst, *others):
        raise KeyError(burst.roles.size, program.lower(model, pages, states, burst, *others).compile().as_text())

    program, model = generation.decode, on(name) if name else []
    use_devices(8)
    monkeypatch.setattr(generation, "decode", only_compile)
    monkeypatch.setattr(generation.JaxGenerator, "prefill", lambda *_: None)
    job = configure.job(*model, f"mesh={mesh}", "algorithm.name=rloo")
    with pytest.raises(KeyError) as stopped:
        job.worker.roll_out(job.examples(1), [POLICY], job.clock(1))
    rows, text = stopped.value.args
    assert " all-to-all(" in text and not re.findall(rf"f32\[{rows},\S+ all-gather\(", text)


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize(
    ("name", "encoder", "count", "mesh"),
    [
        ("Qwen2.5-VL", "full", 2, "mesh.fsdp=2"),
        tiny.long("PaliGemma", "frozen", 2, "mesh.data=2"),
        tiny.long("Idefics3", "lora", 8, MIXED),
    ],
)
def test_a_device_that_gets_only_text_changes_no_sample_loss_or_gradient(
    configure, on, tmp_path, use_devices, name, encoder, count, mesh
):
    settings = [*on(name), "algorithm.name=xpo", "train.batch_size=2", f"model.vision_tower={encoder}"]
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.read_rows(tmp_path / "rows.jsonl")[:2])

    def observe(job):
        experience = job.algorithm.collect(job.examples(1), job.clock(1))
        objective = tiny.likelihood(experience.rollout.batch)
        # Softmax cancels the bias of SigLIP's keys, and the rest of its gradient is rounding.
        found = {key: x for key, x in job.engine.gradients(objective).items() if not key.endswith("k_proj.bias")}
        return found | {"tokens": objective.batch.ids, "loss": job.engine.update(objective, 0.0)["loss"]}

    expected = observe(configure.job(*settings))
    use_devices(count)
    tiny.assert_same_tensors(observe(configure.job(*settings, mesh)), expected, ROUNDING)
