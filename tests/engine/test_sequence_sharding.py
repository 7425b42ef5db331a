"""Sharding a sequence changes the memory on each device, and nothing else."""

import re
import sys
from functools import partial
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl import load_config
from jaxrl.api import run_on_backend
from jaxrl.config.roles import POLICY
from jaxrl.engine.hardware import read_devices
from jaxrl.engine.sequence_sharding import SequenceShards
from jaxrl.errors import InputError
from jaxrl.trainer.job import prepare
from jaxrl.trainer.planner import Plan
from jaxrl.trainer.step import take_step
from tests import tiny, warm

ROUNDING = 2e-5  # of each gradient's largest value
ALGORITHMS = (
    "{name: ppo, critic: separate}",
    "{name: grpo, group_size: 3, beta: 0.1}",
    "rloo",
    "xpo",
    "online_dpo",
    "dpo",
    "reward",
    "sft",
)
FAMILIES = {
    "Qwen3.5-MoE": ("model.lora=null", "model.vision_tower=full", "train.remat=true"),
    "Qwen3-VL": ("model.vision_tower=lora",),
    "Gemma 2": ("model.lora=null",),
    "Gemma 3": (),
    "PaliGemma": (),
    "GLM-4": (),
}
LONG = tiny.batch_of([np.arange(1500, dtype=np.int32) % 16], [[np.arange(549) % 13]])


def causal_attention(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize(("heads", "key_heads", "count"), [(28, 4, 8), (9, 3, 4), (8, 4, 2), (2, 1, 3)])
def test_heads_that_the_devices_do_not_divide_are_padded_and_change_nothing(heads, key_heads, count):
    draws = np.random.default_rng(0)
    *qkv, weights = (draws.normal(size=(24, n, 4)).astype(np.float32) for n in (heads, key_heads, key_heads, heads))

    def on_device(*qkv):
        all_to_all = partial(jax.lax.all_to_all, axis_name="devices", split_axis=0, concat_axis=0)
        return SequenceShards(jnp, count, 0, all_to_all).attend(causal_attention, *qkv)

    def sharded(*qkv):
        slices = (x.reshape(count, -1, *x.shape[1:]) for x in qkv)
        return jax.vmap(on_device, axis_name="devices")(*slices).reshape(weights.shape)

    def both_ways(attend):
        mixed, pull_back = jax.vjp(attend, *qkv)
        return mixed, *pull_back(weights)

    for found, expected in zip(*jax.jit(lambda: (both_ways(sharded), both_ways(causal_attention)))(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def second_step(job):
    """The outputs and gradients of step 2. By then adapters and critics are no longer zero, so all have gradients."""
    objective = job.algorithm.collect(job.examples(2), job.clock(2)).objectives[0]
    outputs = job.engine.forward(POLICY, objective.batch)._asdict()
    found = {name: x for name, x in outputs.items() if x is not None} | job.engine.gradients(objective)
    # Softmax cancels the bias of keys, and a pair's loss that of scores. The rest of their gradients is rounding.
    found = {name: x for name, x in found.items() if not re.search(r"(k_proj|policy/score)\.bias", name)}
    return found | {"tokens": objective.batch.ids, "loss": job.engine.update(objective, 0.0)["loss"] + 1}


def on_one_device(job, checkpoint):
    for _ in range(2):  # a reward model's head starts at zero, and until it has moved no adapter does
        take_step(job, 1)
    checkpoint.mkdir()
    job.engine.save(checkpoint).result()
    expected = second_step(job)
    assert np.mean([np.abs(x).max() > 0 for x in expected.values()]) > 0.9
    return expected


def assert_same(found, expected):
    print("worst:", max(np.abs(found[name] - x).max() / np.abs(x).max() for name, x in expected.items() if np.any(x)))
    tiny.assert_same_tensors(found, expected, ROUNDING)


def settings_of(case, configure, on):
    if case in ALGORITHMS:
        return configure.using(case)
    return [*on(case), "algorithm={name: grpo, group_size: 3, beta: 0.1}", *FAMILIES[case]]


@pytest.mark.long  # tests/jax_backend/test_sharding.py has the quick case
@pytest.mark.torch
@pytest.mark.parametrize("mesh", ["{sequence: 8}", "{fsdp: 2, sequence: 2, tensor: 2}"])
@pytest.mark.parametrize("case", [*ALGORITHMS, *FAMILIES])
def test_eight_jax_devices_give_the_gradients_of_one(configure, on, tmp_path, use_devices, case, mesh):
    settings = settings_of(case, configure, on)
    expected = on_one_device(configure.job(*settings), tmp_path / "saved")
    use_devices(8)
    job = configure.job(*settings, f"mesh={mesh}", "train.micro_batch_tokens=8")  # or the first would have them all
    job.engine.restore(tmp_path / "saved")
    assert_same(second_step(job), expected)


def on_ranks(count, path, task):
    ranks = warm.start_ranks("torch", count, before=partial(_run_task, path, task))
    assert warm.statuses(*ranks, seconds=900) == [0] * count


def _run_task(path, task):
    sys.exit(run_on_backend(load_config(path, ["backend=torch"]), task))


def _loaded(config, build_engine):
    job = prepare(config, build_engine)
    job.engine.load()
    return job


def _compare(cases, _, build_engine):
    for config, checkpoint, expected in cases:
        job = _loaded(config, build_engine)
        job.engine.restore(checkpoint)
        assert_same(second_step(job), expected)


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "mesh", "cases"),
    [
        pytest.param(2, "{sequence: 2}", [*ALGORITHMS, "Qwen3.5-MoE"], marks=pytest.mark.system),
        tiny.long(4, "{sequence: 4}", [*ALGORITHMS, *FAMILIES]),
        tiny.long(4, "{data: 2, sequence: 2}", [ALGORITHMS[0], "dpo", "Qwen3-VL"]),
        tiny.long(4, "{fsdp: 2, sequence: 2}", [ALGORITHMS[0], "dpo", "Qwen3-VL"]),
    ],
    ids=["2", "4", "2 replicas of 2", "fsdp 2 x 2"],
)
def test_gloo_ranks_give_the_gradients_of_one(configure, on, tmp_path, count, mesh, cases):
    prepared = []
    for number, case in enumerate(cases):
        settings, checkpoint = ["backend=torch", *settings_of(case, configure, on)], tmp_path / str(number)
        if case in FAMILIES:  # the next family's rows would replace these
            settings.append(f"data.train={(tmp_path / 'rows.jsonl').rename(tmp_path / f'rows{number}.jsonl')}")
        expected = on_one_device(configure.job(*settings), checkpoint)
        prepared.append((configure(*settings, f"mesh={mesh}"), checkpoint, expected))
    on_ranks(count, configure.path, partial(_compare, prepared))


def assert_falls(sizes):
    """Each doubling of the shards takes two fifths off, at least. Indices and masks do not fall."""
    print("bytes:", sizes)
    assert all(more < 0.6 * fewer for fewer, more in pairwise(sizes))


@pytest.mark.slow
@pytest.mark.parametrize("counts", [(1, 2), tiny.long((2, 4, 8))], ids=str)
def test_the_compiled_update_needs_less_on_each_device_with_more_shards(configure, tmp_path, use_devices, counts):
    def scratch_bytes(count):
        def only_compile(*arguments):
            raise StopIteration(program.lower(*arguments).compile().memory_analysis().temp_size_in_bytes)

        use_devices(count)
        engine = configure.job(*settings, f"mesh.sequence={count}", f"train.micro_batch_tokens={2048 // count}").engine
        program, engine._add_gradients = engine._add_gradients, only_compile
        with pytest.raises(StopIteration) as stopped:
            engine.gradients(tiny.likelihood(LONG))
        return stopped.value.value

    model = tiny.save_model(tmp_path / "wide", hidden_size=64, num_attention_heads=8, num_key_value_heads=8)
    settings = [f"model.path={model}", *configure.using("sft"), "train.micro_batch_size=1"]
    assert_falls([scratch_bytes(count) for count in counts])


def _count_saved_bytes(configs, _, build_engine):
    import torch

    def saved_bytes(config):
        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        engine, storages = _loaded(config, build_engine).engine, {}
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            engine.gradients(tiny.likelihood(LONG))
        return sum(storages.values())

    assert_falls(list(map(saved_bytes, configs)))


@pytest.mark.torch
@pytest.mark.long
def test_a_torch_rank_keeps_less_for_the_backward_pass_with_more_shards(configure, tmp_path):
    model = tiny.save_model(tmp_path / "wide", hidden_size=64, num_attention_heads=8, num_key_value_heads=8)
    settings = ["backend=torch", f"model.path={model}", *configure.using("sft"), "train.remat=false"]
    configs = [configure(*settings, f"mesh={{data: 1, sequence: {count}}}") for count in (1, 2, 4)]
    on_ranks(4, configure.path, partial(_count_saved_bytes, configs))


@pytest.mark.torch
def test_a_family_that_reads_whole_sequences_is_refused(configure, on):
    with pytest.raises(InputError, match=r"mesh\.sequence: .* reads whole sequences"):
        Plan.of(configure(*on("Cohere"), "backend=torch", "mesh.sequence=2"), read_devices("2xcpu")).estimate()
