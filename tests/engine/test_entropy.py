"""The entropy's gradient, against plain autodiff of a dense softmax."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxrl.engine import memory
from jaxrl.engine.objective import Objective
from tests import tiny

pytestmark = pytest.mark.torch
BATCH, TEMPERATURE = tiny.random_batch(), 0.7


def loss(xp, out, targets, segments):
    return xp.sum(targets["weight"] * out.entropy + 0.1 * out.logprobs), {}


OBJECTIVE = Objective(BATCH, loss, {"weight": np.cos(np.arange(BATCH.loss_offsets[-1]))}, trains_entropy=True)


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """It caps its logits, and half of its ids are not the tokenizer's."""
    settings = {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"], "vocab_size": 32, "head_dim": 8}
    settings["pad_token_id"] = None  # or transformers gives that embedding no gradient
    folder = tmp_path_factory.mktemp("gemma")
    tiny.save_model(folder, num_hidden_layers=1, final_logit_softcapping=1.5, tie_word_embeddings=True, **settings)
    norms = {f"model.layers.0.{x}_feedforward_layernorm.weight": np.zeros(32, np.float32) for x in ("pre", "post")}
    save_file(load_file(folder / "model.safetensors") | norms, folder / "model.safetensors")
    return folder


def dense_gradients(folder, adapter):
    import peft
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True) if adapter else model
    for (ids, mask, *_), weight in zip(BATCH, tiny.by_sequence(BATCH, OBJECTIVE.per_token["weight"]), strict=True):
        logits = model(torch.tensor(ids[None]).long()).logits[0, :-1, :16][mask[1:]]
        tokens = torch.distributions.Categorical(logits=logits / TEMPERATURE)
        (torch.tensor(weight) * tokens.entropy() + 0.1 * tokens.log_prob(torch.tensor(ids[mask]))).sum().backward()
    trained = {name.removeprefix("base_model.model."): x for name, x in model.named_parameters() if x.requires_grad}
    return {"policy/" + name.replace(".default", ""): x.grad.numpy() for name, x in trained.items()}


def assert_dense_gradients(configure, gemma, adapter, *settings):
    trained = f"model.adapter={adapter}" if adapter else "model.lora=null"
    job = configure.job(
        "algorithm.name=grpo", f"model.path={gemma}", f"rollout.temperature={TEMPERATURE}", trained, *settings
    )
    tiny.assert_same_tensors(job.engine.gradients(OBJECTIVE), dense_gradients(gemma, adapter), 1e-4)


@pytest.mark.parametrize("has_frozen_head", [True, tiny.long(False)])
def test_the_gradient_is_that_of_a_dense_softmax(configure, backend, gemma, tmp_path, monkeypatch, has_frozen_head):
    monkeypatch.setattr(memory.Footprint, "head_chunk", 20)
    assert_dense_gradients(configure, gemma, has_frozen_head and tiny.save_adapter(tmp_path / "adapter", gemma))


@pytest.mark.slow
@pytest.mark.long
def test_so_it_is_with_a_sharded_vocabulary(configure, gemma, use_devices):
    use_devices(4)
    assert_dense_gradients(configure, gemma, None, "mesh={data: 2, tensor: 2}")
