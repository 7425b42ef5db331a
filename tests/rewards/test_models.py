"""Reward models in each form that users own. transformers and PEFT are the oracle."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxrl.cli import main
from jaxrl.config.rewards import LearnedReward
from jaxrl.config.roles import POLICY
from jaxrl.data.chat.layouts import read_dialogue
from jaxrl.data.chat.score_encoding import ScoreEncoder
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.trainer.saved_models import open_model
from tests import tiny

END, USER, A, B = 1, 2, 15, 14  # in the reward model's own vocabulary
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ROWS = [{"prompt": row["prompt"], "completion": row["rejected"]} for row in tiny.PAIRS]
BIAS = 0.75


@pytest.mark.parametrize(
    ("template", "settings", "expected"),
    [
        ("auto", {}, [A, END, B, END, USER]),
        ("auto", {"score_at": "eos"}, [A, END, B, END]),
        ("auto", {"reads": "completion"}, [B, END]),
        ("none", {}, [A, B, END]),
    ],
)
def test_it_reads_the_text_in_its_own_ids_and_template(reward_model, template, settings, expected):
    model, dialogue = (
        open_model("rewards.0.model", str(reward_model)),
        read_dialogue({"prompt": "a", "completion": " b"}),
    )
    encoder = ScoreEncoder(model, Tokenizer(model), LearnedReward(**settings), template)
    assert encoder.ids(dialogue, dialogue.completions[0]).tolist() == expected


@pytest.fixture
def score(tmp_path, capsys):
    def score(model, *overrides, rows=ROWS, status=0):
        capsys.readouterr()
        assert main(["score", str(model), str(tiny.write_rows(tmp_path / "scored.jsonl", rows)), *overrides]) == status
        printed = capsys.readouterr()
        return printed.err if status else [json.loads(line)["score"] for line in printed.out.splitlines()]

    return score


def chats(folder):
    import torch
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for row in ROWS:
        chat = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        yield torch.tensor([tokenizer.apply_chat_template(chat)["input_ids"]])


def save_value_head(folder, pickled=False):
    head = {
        "v_head.summary.weight": np.linspace(-1, 1, 32, dtype=np.float32)[None],
        "v_head.summary.bias": np.float32([BIAS]),
    }
    if pickled:
        import torch

        torch.save({name: torch.from_numpy(x) for name, x in head.items()}, folder / "value_head.bin")
    else:
        save_file(head, folder / "value_head.safetensors")
    return head["v_head.summary.weight"][0]


@pytest.mark.torch
@pytest.mark.parametrize("is_adapter", [True, False], ids=["adapter", "whole and pickled"])
def test_a_value_head_folder_scores_as_in_llama_factory_and_converts(
    score, backend, llama, tmp_path, capsys, is_adapter
):
    import transformers

    folder = tiny.save_adapter(tmp_path / "rm", llama) if is_adapter else shutil.copytree(llama, tmp_path / "rm")
    assert "no trained score head" in score(folder, status=2)
    weight, model = save_value_head(folder, not is_adapter), transformers.AutoModelForCausalLM.from_pretrained(folder)
    hidden = [model(ids, output_hidden_states=True).hidden_states[-1][0, -1].detach().numpy() for ids in chats(llama)]
    expected = np.array(hidden) @ weight + BIAS
    np.testing.assert_allclose(score(folder, f"backend={backend}"), expected, atol=1e-4)

    assert main(["convert", "to-classifier", str(folder), str(tmp_path / "classifier")]) == 0
    assert f"bias, {BIAS}" in capsys.readouterr().out
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "classifier")
    np.testing.assert_allclose([classifier(ids).logits.item() + BIAS for ids in chats(llama)], expected, atol=1e-4)


@pytest.mark.torch
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_peft_score_adapter_scores_as_in_peft(score, backend, tmp_path, family):
    import peft
    import transformers

    sizes = {
        "vocab_size": 16,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "intermediate_size": 64,
    }
    config = transformers.AutoConfig.for_model(family, **sizes, pad_token_id=tiny.EOS, bos_token_id=0, eos_token_id=1)
    transformers.set_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    tiny.save_tokenizer(tmp_path / "base")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=1)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    model.save_pretrained(tmp_path / "rm")
    expected = [model(ids).logits.item() for ids in chats(tmp_path / "base")]
    np.testing.assert_allclose(score(tmp_path / "rm", f"backend={backend}"), expected, atol=1e-5)


def test_an_adapter_goes_on_the_policys_base_wherever_its_own_was(configure, backend, score, llama, tmp_path, capsys):
    folder = tiny.save_adapter(tmp_path / "rm", shutil.copytree(llama, tmp_path / "gone"))
    shutil.rmtree(tmp_path / "gone")
    save_value_head(folder)
    assert "as `adapter` in place of `model`" in score(folder, status=2)
    (folder / "trainer_log.jsonl").write_text('{"loss": 0.1, "reward": 2.5}\n')
    job = configure.job(f"rewards=[{{adapter: {folder}}}]")
    assert "whose value head is its critic" in capsys.readouterr().err
    policy, reward = job.engine.roles[POLICY], job.engine.roles["rewards.0"]
    name = "model.embed_tokens.weight"
    assert policy.frozen[name] is reward.frozen[name] if backend == "jax" else policy.decoder is reward.decoder

    rollout = job.worker.roll_out(job.examples(1), [POLICY], job.clock(1))
    alone = score(folder, f"model.path={llama}", f"backend={backend}", rows=rollout.records())
    np.testing.assert_allclose(rollout.rewards[:, 0], alone, atol=1e-5)


@pytest.mark.torch
@pytest.mark.slow
def test_a_classifier_of_another_family_gives_the_probability_of_its_label(score, configure):
    import transformers

    texts = ["a joy to watch.", "dull, and far too long.", "a joy to endure.", "very " * 600 + "dull."]
    rows = [{"prompt": "The film was", "completion": text} for text in texts]
    assert "NEGATIVE, POSITIVE" in score(SENTIMENT, rows=rows, status=2)
    found = score(SENTIMENT, "rewards.0.label=positive", rows=rows)
    pipeline = transformers.pipeline("text-classification", SENTIMENT, top_k=None, device="cpu")
    results = pipeline([f"The film was {text}" for text in texts[:3]])
    expected = [next(entry["score"] for entry in result if entry["label"] == "POSITIVE") for result in results]
    np.testing.assert_allclose(found[:3], expected, atol=1e-5)
    assert found[3] < 0.1, "a long text must keep its end"

    job = configure.job(f"rewards=[{{model: {SENTIMENT}, label: POSITIVE}}]")
    rollout = job.worker.roll_out(job.examples(1), [POLICY], job.clock(1))
    alone = score(SENTIMENT, "rewards.0.label=POSITIVE", "train.batch_size=1", rows=rollout.records())
    np.testing.assert_allclose(rollout.rewards[:, 0], alone, atol=1e-5)


@pytest.fixture
def two_labels(reward_model, tmp_path):
    """A classifier that the engines leave to transformers."""
    folder = shutil.copytree(reward_model, tmp_path / "two_labels")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"id2label": {"0": "bad", "1": "good"}}))
    return folder


def test_a_classifier_that_needs_torch_says_how_to_install_it(score, two_labels, monkeypatch):
    monkeypatch.setattr("jaxrl.models.torch_import.find_spec", lambda _: None)
    assert 'The package torch is missing. Run `pip install ".[torch]"`' in score(two_labels, status=2)


@pytest.mark.torch
@pytest.mark.parametrize(("device", "warnings"), [("auto", 1), ("cpu", 0)])
def test_a_classifier_says_when_it_leaves_the_accelerator_to_jax(score, two_labels, monkeypatch, device, warnings):
    monkeypatch.setattr("jaxrl.rewards.classifier.installed_accelerator", lambda: "gpu")
    printed = score(two_labels, "rewards.0.label=good", "backend=jax", f"device={device}", rows=[{}], status=2)
    assert printed.count("runs on the CPU, because JAX") == warnings


@pytest.mark.torch
def test_a_classifier_sets_up_its_own_device(score, two_labels, monkeypatch):
    """With launched ranks it runs in their parent, where an NPU would otherwise compile each op for each shape."""
    selected = []
    monkeypatch.setattr("jaxrl.rewards.classifier.select", lambda *device: selected.append(device))
    score(two_labels, "rewards.0.label=good", "backend=torch", "device=cpu", rows=[{}], status=2)
    assert selected == [("cpu", 0)]


def test_the_completions_of_a_prompt_are_scored_as_a_group_that_shares_it(configure, reward_model, monkeypatch):
    job = configure.job("algorithm={name: grpo, group_size: 4}", f"rewards=[{{model: {reward_model}}}]")
    batches, forward = [], job.engine.forward
    monkeypatch.setattr(job.engine, "forward", lambda role, batch: batches.append(batch) or forward(role, batch))
    job.worker.roll_out(job.examples(1)[:3], [POLICY] * 4, job.clock(1))
    assert len(batches[0].members) == 3 < len(batches[0])
