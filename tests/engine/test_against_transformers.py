"""transformers and PEFT are the oracle for each engine's passes, reward models and `final/`."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.engine import memory
from jaxrl.engine.packing import pack
from jaxrl.engine.positions import ImageLayout
from jaxrl.jax_backend.forward import hidden_states
from tests import tiny

pytestmark = pytest.mark.torch

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def transformers():
    import transformers

    return transformers


def their_logits(model, ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor(np.array([ids], np.int64))).logits[0]


def their_outputs(model, batch, temperature=1.0):
    """Log-probs and entropy, one sequence at a time and with no padding."""
    logprobs, entropy = [], []
    for ids, loss_mask, *_ in batch:
        every = (their_logits(model, ids)[:-1] / temperature).log_softmax(-1).numpy()[loss_mask[1:]]
        logprobs.append(every[np.arange(len(every)), ids[loss_mask]])
        entropy.append(-(np.exp(every) * every).sum(-1))
    return np.concatenate(logprobs), np.concatenate(entropy)


@pytest.mark.parametrize("lora", [True, False])
def test_gradients_match_torch(transformers, configure, backend, llama, tmp_path, monkeypatch, lora):
    import peft
    import torch

    model, batch = transformers.AutoModelForCausalLM.from_pretrained(llama), tiny.random_batch()
    if lora:
        model = peft.PeftModel.from_pretrained(model, tiny.save_adapter(tmp_path / "adapter", llama), is_trainable=True)
    for ids, loss_mask, *_ in batch:
        inputs, labels = (torch.tensor(x[None]).long() for x in (ids, np.where(loss_mask, ids, -100)))
        (model(inputs, labels=labels).loss * loss_mask.sum()).backward()
    theirs = {
        "policy/" + name.removeprefix("base_model.model.").replace(".default", ""): weight.grad.numpy()
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }
    monkeypatch.setattr(memory.Footprint, "head_chunk", 20)
    job = configure.job("algorithm.name=xpo", f"model.adapter={tmp_path / 'adapter'}" if lora else "model.lora=null")
    tiny.assert_same_tensors(job.engine.gradients(tiny.likelihood(batch)), theirs, 1e-4)


@pytest.mark.parametrize("settings", [["model.lora.targets=[q_proj, down_proj]"], [], ["model.lora=null"]])
def test_the_final_folder_loads_and_gives_our_logprobs(transformers, configure, backend, settings):
    config = configure(*settings)
    run = jaxrl.train(config)
    job, batch = tiny.loaded_job(config, step=2), tiny.random_batch()
    ours = job.engine.forward(POLICY, batch).logprobs
    assert np.abs(ours - job.engine.forward(REFERENCE, batch).logprobs).max() > 0.1

    loaders = [transformers.AutoModelForCausalLM]
    if config.model.lora:
        import peft

        loaders.append(peft.AutoPeftModelForCausalLM)
    for loader in loaders:
        np.testing.assert_allclose(ours, their_outputs(loader.from_pretrained(run / "final"), batch)[0], atol=1e-4)
    example, tokenizer = job.examples(1)[0], transformers.AutoTokenizer.from_pretrained(run / "final")
    chat = tokenizer.apply_chat_template([{"role": "user", "content": example.prompt}], add_generation_prompt=True)
    assert chat["input_ids"] == example.ids.tolist()


@pytest.mark.parametrize("rank_stabilised", [False, True])
def test_an_adapter_saved_by_peft_is_both_the_start_and_the_reference(
    transformers, configure, backend, llama, tmp_path, rank_stabilised
):
    import peft

    lora = peft.LoraConfig(
        r=3, lora_alpha=5, target_modules=["v_proj", "up_proj"], init_lora_weights=False, use_rslora=rank_stabilised
    )
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(llama), lora)
    model.save_pretrained(tmp_path / "adapter")
    engine, batch = configure.job(f"model.adapter={tmp_path / 'adapter'}").engine, tiny.random_batch()
    for role in (POLICY, REFERENCE):
        np.testing.assert_allclose(engine.forward(role, batch).logprobs, their_outputs(model, batch)[0], atol=1e-4)


@pytest.mark.parametrize("pad_id", [None, 0, 2], ids=["no pad id", "pad id unused", "pad id ends the text"])
def test_a_reward_model_scores_as_transformers_does_alone(
    transformers, configure, backend, reward_model, tmp_path, pad_id
):
    folder = shutil.copytree(reward_model, tmp_path / "reward")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"pad_token_id": pad_id}))
    job = configure.job(f"rewards=[{{model: {folder}}}]")
    rollout = job.worker.roll_out(job.examples(1), [POLICY], job.clock(1))

    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for completion, reward in zip(rollout.completions, rollout.rewards[:, 0], strict=True):
        turns = {"user": completion.example.prompt, "assistant": completion.text}
        chat = [{"role": role, "content": content} for role, content in turns.items()]
        assert reward == pytest.approx(
            their_logits(model, tokenizer.apply_chat_template(chat)["input_ids"]).item(), abs=1e-4
        )


@pytest.mark.slow
def test_smollm2_logits_match_cached_or_not_and_alone_or_in_a_batch(transformers, configure, tmp_path):
    import torch

    questions = ["Why is the sky blue?", "Hi", "Name three rivers of Europe, and say which of them is the longest."]
    tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": question} for question in questions])
    job = configure.job(f"model.path={SMOLLM2}", "algorithm.name=xpo")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    role, layout = job.engine.roles[REFERENCE], job.engine.layout
    decoder, prompts = role.bind({}), [example.ids for example in job.train.examples]

    def worst_error(hidden, ids, positions):
        ours = np.asarray(hidden @ decoder.token_head.weight[...].T)
        return np.abs(ours - their_logits(model, ids)[positions].numpy()).max()

    errors = {}
    for name, texts in {"alone": prompts[:1], "in a batch": prompts}.items():
        packed, (paths,) = pack([list(map(ImageLayout().decoder_input, texts))], 64 * len(texts))
        hidden = hidden_states(decoder, jnp.float32, packed, None, layout.during("packed"))
        errors[f"uncached, {name}"] = max(
            worst_error(hidden[0, paths[row]], text, slice(None)) for row, text in enumerate(texts)
        )
        samples = tiny.sample(job.engine, tiny.requests(texts))
        batch = tiny.batch_of(texts, [[sample.ids] for sample in samples])
        sampled = np.concatenate([sample.logprobs for sample in samples])
        errors[f"cached, {name}"] = np.abs(sampled - their_outputs(model, batch)[0]).max()
    errors["log-probs"] = np.abs(job.engine.forward(POLICY, batch).logprobs - their_outputs(model, batch)[0]).max()
    print(errors)
    assert max(errors.values()) < 1e-3
