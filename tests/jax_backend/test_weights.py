import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxrl.config.roles import POLICY
from jaxrl.engine import rollout_sizes
from jaxrl.rollout.sampler import sample
from tests import tiny


@pytest.mark.parametrize("copy_share", [0.5, 0], ids=["from a copy", "in place"])
def test_frozen_layers_stay_in_bfloat16_and_give_the_results_of_float32(configure, tmp_path, monkeypatch, copy_share):
    monkeypatch.setattr(rollout_sizes, "COPY_SHARE", copy_share)
    found = {}
    for dtype in (jnp.bfloat16, np.float32):
        model = tiny.save_model(tmp_path / dtype.__name__, model_type="qwen2", architectures=["Qwen2ForCausalLM"])
        file, adapter = model / "model.safetensors", tiny.save_adapter(model / "adapter", model)
        save_file({name: x.astype(jnp.bfloat16).astype(dtype) for name, x in load_file(file).items()}, file)
        job = configure.job(f"model.path={model}", f"model.adapter={adapter}", "model.dtype=float32")
        assert {x.dtype for name, x in job.engine.roles[POLICY].frozen.items() if "layers" in name} == {np.dtype(dtype)}
        samples = sample(job.worker.sampler, tiny.requests(tiny.random_prompts(4)))
        found[dtype] = samples, job.engine.gradients(tiny.likelihood(tiny.random_batch()))
    (samples, gradients), (expected_samples, expected_gradients) = found.values()
    tiny.assert_same_samples(samples, expected_samples)
    tiny.assert_same_tensors(gradients, expected_gradients, 1e-6)
