"""Models as their makers publish them: in bfloat16, with a config that says so, and with a few tensors in float32."""

import json
import shutil

import numpy as np
import pytest

from jaxrl.config.roles import POLICY
from jaxrl.engine import gated_delta
from tests.models import small

pytestmark = pytest.mark.torch

IN_FLOAT32 = ("A_log", "linear_attn.norm.weight")


@pytest.fixture
def published(family, tmp_path):
    def published(name):
        from safetensors.torch import load_file, save_file

        folder = shutil.copytree(family(name), tmp_path / "published")
        for file in folder.glob("*.safetensors"):
            tensors = {
                key: x.clone() if key.endswith(IN_FLOAT32) else x.bfloat16() for key, x in load_file(file).items()
            }
            save_file(tensors, file, {"format": "pt"})
        config = (folder / "config.json").read_text()
        (folder / "config.json").write_text(config.replace('"float32"', '"bfloat16"'))
        assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"
        return folder

    return published


def their_logprobs(folder, name, dtype, examples, batch):
    import torch
    import transformers

    loader = (
        transformers.AutoModelForImageTextToText if name in small.VISION_FAMILIES else transformers.AutoModelForCausalLM
    )
    model = loader.from_pretrained(folder, attn_implementation="eager", dtype=dtype).requires_grad_(False)
    model.lm_head.register_forward_hook(lambda *x: x[-1].to(torch.float32))
    return small.chosen_logprobs(model, examples, batch, 1.0, len(small.ID)).numpy()


def test_a_float32_job_rounds_nothing_to_the_type_in_the_config(configure, on, published):
    """transformers would build Gemma's embedding scale in that type."""
    folder = published(name := "Gemma 3 text")
    job = configure.job(*on(name), f"model.path={folder}", "backend=torch")
    rollout = job.worker.roll_out(job.train.examples, [POLICY], job.clock(1))
    expected = their_logprobs(folder, name, "float32", job.train.examples, rollout.batch)
    np.testing.assert_allclose(rollout.sampler_logprobs, expected, atol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("name", ["Qwen3-MoE", "Qwen3.5-MoE"])
def test_bfloat16_is_as_near_to_float32_as_in_transformers(configure, backend, on, published, monkeypatch, name):
    def in_float32(function):
        def checked(ops, *arrays):
            results = function(ops, *arrays)
            assert all(x.dtype == ops.xp.float32 for x in (*arrays, *results))
            return results

        return checked

    monkeypatch.setattr(gated_delta, "_delta_rule", in_float32(gated_delta._delta_rule))
    folder = published(name)
    settings = "model.dtype=bfloat16", "algorithm.name=grpo", "rollout.max_new_tokens=40"
    job = configure.job(*on(name), f"model.path={folder}", *settings)
    rollout = job.worker.roll_out(job.train.examples, [POLICY] * 8, job.clock(1))
    exact, theirs = (
        their_logprobs(folder, name, x, job.train.examples, rollout.batch) for x in ("float32", "bfloat16")
    )
    sampled, trained = rollout.sampler_logprobs, job.engine.forward(POLICY, rollout.batch).logprobs
    *errors, usual = (np.abs(x - exact).mean() for x in (sampled, trained, theirs))
    gap = np.abs(sampled - trained).mean()
    print(f"sampler_gap {gap:.3f}, errors {errors[0]:.3f} and {errors[1]:.3f}, in transformers {usual:.3f}")
    assert max(gap, *errors) < 1.5 * usual
