"""Work that no real token needs, counted where an accelerator would pay for it."""

import math
import re
from collections import Counter

import numpy as np
import pytest

from jaxrl.engine.footprint import attention_block
from jaxrl.engine.memory import Hardware
from jaxrl.engine.mesh import choose_budget
from jaxrl.jax_backend import generation
from jaxrl.trainer.models import find_models
from tests import tiny
from tests.engine.test_packing import batch_with, parts_of


def torch_ops(work):
    """The name, the arguments and the result of each op that `work` runs."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, _, args=(), kwargs=None):
            ops.append((op, args, op(*args, **kwargs or {})))
            return ops[-1][-1]

    ops = []
    with Recorder():
        work()
    return ops


@pytest.mark.torch
def test_the_bytes_of_torchs_first_tokens_do_not_grow_with_the_limit(configure):
    def bytes_read(limit):
        engine = configure.job("backend=torch", f"rollout.max_new_tokens={limit}").engine
        ops = torch_ops(lambda: tiny.sample(engine, tiny.requests(tiny.random_prompts(2), limit, range(16))))
        # These touch only the rows that they name.
        whole = [args for op, args, _ in ops if not op.is_view and not re.search("index_(select|copy)|new_", op.name())]
        gathered = [result for op, _, result in ops if "index_select" in op.name()]
        return sum(getattr(x, "nbytes", 0) for x in (*gathered, *(x for args in whole for x in args)))

    assert bytes_read(4096) == bytes_read(128)


def test_under_fsdp_a_token_sends_hidden_states_and_a_share_of_the_logits(
    configure, tmp_path, use_devices, monkeypatch
):
    class Compiled(Exception):
        pass

    def decode(*arguments, program=generation.decode):
        raise Compiled(program.lower(*arguments).compile().as_text())

    devices, rows, layers, hidden, wide = 4, 16, 2, 32, 1024
    model = tiny.save_model(tmp_path / "wide", intermediate_size=wide, vocab_size=wide, num_key_value_heads=4)
    use_devices(devices)
    monkeypatch.setattr(generation, "decode", decode)
    monkeypatch.setattr(generation.JaxGenerator, "prefill", lambda *_: None)
    job = configure.job(f"model.path={model}", "mesh={data: 1}", f"train.batch_size={rows}")
    with pytest.raises(Compiled) as compiled:
        tiny.sample(job.engine, tiny.requests(tiny.random_prompts(rows)))

    collective = r"= (.+?) (?:all-gather|all-to-all|all-reduce|reduce-scatter|collective-permute)(?:-start)?\("
    shapes = re.findall(r"\[([\d,]+)\]", " ".join(re.findall(collective, str(compiled.value))))
    values = sum(math.prod(map(int, shape.split(","))) for shape in shapes)
    # One sum of the MLP's inner activations, or of the logits, would be `rows * wide` alone.
    assert 0 < values <= rows * (5 * layers * hidden + wide / devices) < rows * wide


def work_ratios(configure, backend, platform, batch, devices):
    """The tokens in matmuls and the scores in attention, each over those that are needed."""
    setup = find_models(configure("algorithm={name: grpo, group_size: 8}", "rollout.max_new_tokens=8192"))
    budget, block = (
        choose_budget(setup, Hardware(backend, platform, devices, 2**36), np.float32),
        attention_block(platform),
    )
    counts = Counter()
    for part, _ in parts_of(batch, budget):
        for tree in map(part.packed.tree.take, range(devices)):
            real = np.count_nonzero(tree.depths >= 0)
            counts.update(tokens=len(tree.depths), real=real, needed=(tree.depths + 1).sum())
            if backend == "torch":
                from npu_backend.attention import pieces

                found = pieces(tree, None, block, may_be_causal=True)
                counts["scores"] += sum(
                    len(x.keys) * (len(x.keys) / 2 if x.is_causal else len(x.queries)) for x in found
                )
            else:  # a kernel is told how many keys a block has, and splash takes them in whole tiles
                keys = [
                    tree.keys_of(np, np.arange(first, first + block), None).sum() for first in range(0, real, block)
                ]
                counts["scores"] += block * sum(count + -count % block * (platform == "tpu") for count in keys)
    return counts["tokens"] / counts["real"], counts["scores"] / counts["needed"]


ACCELERATORS = [("jax", "gpu"), ("jax", "tpu"), pytest.param("torch", "npu", marks=pytest.mark.torch)]


@pytest.mark.parametrize(("backend", "platform"), ACCELERATORS)
def test_a_reasoning_jobs_passes_do_little_more_than_the_real_work(configure, backend, platform):
    lengths = np.random.default_rng(0).lognormal(np.log(1500) - 0.32, 0.8, (32, 8)).clip(1, 8192).astype(int)
    matmuls, attention = work_ratios(configure, backend, platform, batch_with(200 + lengths, prompt=200), devices=8)
    assert matmuls < 1.15 and attention < {"gpu": 1.4, "tpu": 1.6, "npu": 1.1}[platform]


@pytest.mark.parametrize(("backend", "platform"), ACCELERATORS)
def test_a_token_more_than_a_power_of_two_does_not_double_the_work(configure, backend, platform):
    matmuls, attention = work_ratios(configure, backend, platform, batch_with([[8194]]), devices=1)
    assert matmuls <= 1.25 and attention < 1.25


@pytest.mark.torch
@pytest.mark.parametrize("name", ["Qwen2", tiny.long("Qwen3.5-MoE text"), tiny.long("GPT-2")])
def test_padding_sends_no_gradient_to_one_row(configure, on, name):
    """CUDA makes the additions to one row one after another. A delta layer's padding stays within its chunk of 64."""
    engine = configure.job("backend=torch", *on(name)).engine
    objective = tiny.likelihood(tiny.batch_of([[2], [3], [4], [5]], [[[6] * 60], [[7]], [[8]], [[9] * 2]]))
    added = [
        np.concatenate([x.flatten() for x in (args[1] if "index_put" in op.name() else args[2:3]) if x is not None])
        for op, args, _ in torch_ops(lambda: engine.gradients(objective))
        if re.search("index_add|index_put", op.name())
    ]
    assert added and max(np.bincount(rows).max() for rows in added) <= 64
