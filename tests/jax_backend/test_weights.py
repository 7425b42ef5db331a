import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxrl.config.roles import POLICY
from jaxrl.engine import rollout_sizes
from jaxrl.jax_backend import generation, weights
from jaxrl.rollout.sampler import sample
from tests import tiny


def round_to_bfloat16(model, saved_as):
    file = model / "model.safetensors"
    save_file({name: x.astype(jnp.bfloat16).astype(saved_as) for name, x in load_file(file).items()}, file)


@pytest.mark.parametrize("copy_share", [0.5, 0], ids=["from a copy", "in place"])
def test_frozen_layers_stay_in_bfloat16_and_give_the_results_of_float32(configure, tmp_path, monkeypatch, copy_share):
    monkeypatch.setattr(rollout_sizes, "COPY_SHARE", copy_share)
    monkeypatch.setattr(weights, "WIDENS_BY_LAYER", True)  # JAX's version decides the memory, and not the results
    found = {}
    for dtype in (jnp.bfloat16, np.float32):
        model = tiny.save_model(tmp_path / dtype.__name__, model_type="qwen2", architectures=["Qwen2ForCausalLM"])
        adapter = tiny.save_adapter(model / "adapter", model)
        round_to_bfloat16(model, saved_as=dtype)
        job = configure.job(f"model.path={model}", f"model.adapter={adapter}", "model.dtype=float32")
        assert {x.dtype for name, x in job.engine.roles[POLICY].frozen.items() if "layers" in name} == {np.dtype(dtype)}
        samples = sample(job.worker.sampler, tiny.requests(tiny.random_prompts(4)))
        found[dtype] = samples, job.engine.gradients(tiny.likelihood(tiny.random_batch()))
    (samples, gradients), (expected_samples, expected_gradients) = found.values()
    tiny.assert_same_samples(samples, expected_samples)
    tiny.assert_same_tensors(gradients, expected_gradients, 1e-6)


def test_a_bfloat16_checkpoint_saves_memory_from_jax_0_12_and_costs_none_before(configure, tmp_path, monkeypatch):
    def prefill_bytes(dtype):
        model, held = tiny.save_model(tmp_path / dtype.__name__, num_hidden_layers=8), []
        round_to_bfloat16(model, saved_as=dtype)

        def measured(*inputs):
            memory = prefill.lower(*inputs).compile().memory_analysis()
            held.append(memory.argument_size_in_bytes + memory.temp_size_in_bytes)
            return prefill(*inputs)

        monkeypatch.setattr(generation, "prefill", measured)
        tiny.sample(configure.job(f"model.path={model}").engine, requests)
        return max(held)

    monkeypatch.setattr(rollout_sizes, "COPY_SHARE", 0)  # so that the layers are scanned
    prefill, requests = generation.prefill, tiny.requests(tiny.random_prompts(1))
    narrow, wide = prefill_bytes(jnp.bfloat16), prefill_bytes(np.float32)
    assert narrow < wide if jax.__version_info__ >= (0, 12) else narrow == wide
