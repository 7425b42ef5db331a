"""Adapters that are merged as they load, such as DoRA, and adapters on experts, against PEFT itself."""

import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxrl
from jaxrl.cli import main
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.errors import InputError
from jaxrl.formats.peft import WEIGHTS_FILE, Adapter, write_adapter
from jaxrl.trainer.models import find_models
from jaxrl.trainer.saved_models import merged, open_model
from tests import tiny
from tests.models.test_adapters import assert_same_logprobs, assert_same_score, change_config, loaded, with_adapter

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::UserWarning:peft")]

EMBEDDING, HEAD = "embed_tokens", "lm_head"
EVERYTHING = {"use_dora": True, "modules_to_save": [EMBEDDING, HEAD, "norm"]}
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("tied"), model_type="qwen2", tie_word_embeddings=True)


def trained(base, folder, form, rows=None, kind="AutoModelForCausalLM"):
    """PEFT's model with all that it trains moved at random. With `rows`, its vocabulary is resized first."""
    import peft
    import torch

    torch.manual_seed(0)
    model = loaded(base, kind)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, **{"target_modules": ["v_proj"]} | form))
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained(folder)
    return model.eval()


def converted(source, output, *options):
    assert main(["convert", "to-hf", str(source), str(output), *options]) == 0
    return output


@pytest.mark.parametrize(
    ("form", "rows", "stays_tied"),
    [
        ({"use_dora": True, "use_rslora": True}, None, True),
        tiny.long({"modules_to_save": ["norm", "input_layernorm"], "bias": "all"}, None, True),
        tiny.long({}, 20, True),
        ({"modules_to_save": [EMBEDDING]}, None, False),
        tiny.long({"modules_to_save": [HEAD]}, 20, False),
        tiny.long({"modules_to_save": [EMBEDDING, HEAD], "ensure_weight_tying": True}, 20, True),
        ({"target_modules": [EMBEDDING], "use_dora": True}, 20, False),
        tiny.long({"target_modules": [HEAD]}, 20, False),
        tiny.long({"target_modules": [EMBEDDING, HEAD], "ensure_weight_tying": True}, None, None),
    ],
)
def test_a_merge_has_pefts_logprobs(tied, tmp_path, form, rows, stays_tied):
    theirs = trained(tied, tmp_path / "adapter", form, rows)
    ours = loaded(converted(tmp_path / "adapter", tmp_path / "merged", "--merge"))
    assert_same_logprobs(ours, theirs, tiny.random_batch(2, vocabulary=rows or 16))
    assert stays_tied in (ours.config.tie_word_embeddings, None)


@pytest.mark.long
def test_dora_merges_into_weights_that_are_stored_transposed(family, tmp_path):
    form = {"target_modules": ["c_attn", "c_proj"], "use_dora": True, "fan_in_fan_out": True}
    theirs = trained(family("GPT-2"), tmp_path / "adapter", form)
    assert_same_logprobs(loaded(converted(tmp_path / "adapter", tmp_path / "merged", "--merge")), theirs)
    trained(family("GPT-2"), tmp_path / "embedding", {"target_modules": ["wte"]})
    with pytest.raises(InputError, match="changes the tied embedding of a family that jaxrl does not know"):
        merged(open_model("model.path", str(tmp_path / "embedding")))


@pytest.mark.parametrize(
    ("lora", "engine"), [("{rank: 2}", "torch"), tiny.long("{rank: 2}", "jax"), tiny.long("null", "jax")]
)
def test_a_run_on_such_an_adapter_gives_whole_models(configure, tied, tmp_path, capsys, lora, engine):
    theirs, batch = trained(tied, start := tmp_path / "adapter", EVERYTHING, 20), tiny.random_batch(2, vocabulary=20)
    settings = [*configure.using("dpo"), f"backend={engine}", "train.schedule=constant"]
    run = jaxrl.train(configure(*settings, f"model.path={start}", f"model.lora={lora}", "train.steps=1"))
    assert capsys.readouterr().err.count("is merged in") == 1
    jaxrl.train(config := jaxrl.load_config(run / "config.yaml", ["train.steps=2"]))

    trained_engine = tiny.loaded_job(config, step=2).engine
    assert_same_logprobs(trained_engine.forward(REFERENCE, batch).logprobs, theirs, batch)
    ours = trained_engine.forward(POLICY, batch).logprobs
    assert np.abs(ours - trained_engine.forward(REFERENCE, batch).logprobs).max() > 0.01
    for folder in (run / "final", converted(run, tmp_path / "converted")):
        assert not (folder / "adapter_config.json").exists()
        assert_same_logprobs(ours, loaded(folder), batch)
    following = configure.job(*settings, f"model.path={run / 'checkpoints' / '2'}")
    assert following.config.model.path.endswith("2")
    np.testing.assert_allclose(following.engine.forward(POLICY, batch).logprobs, ours, atol=1e-5)

    if lora != "null":
        trained(tied, start, {"use_dora": True})
        with pytest.raises(InputError, match="and those have changed"):
            open_model("model.path", str(run / "checkpoints" / "2"))
        assert main(["convert", "to-hf", str(run), str(tmp_path / "wrong")]) == 2


@pytest.mark.long
def test_a_merged_reference_leaves_the_policys_base_alone(configure, llama, tmp_path):
    theirs, batch = trained(llama, tmp_path / "adapter", EVERYTHING), tiny.random_batch(2)
    engine = configure.job("backend=torch", "algorithm.name=xpo", f"model.reference={tmp_path / 'adapter'}").engine
    assert_same_logprobs(engine.forward(REFERENCE, batch).logprobs, theirs)
    assert_same_logprobs(engine.forward(POLICY, batch).logprobs, loaded(llama))


@pytest.mark.parametrize("form", [{"use_dora": True}, {"modules_to_save": [HEAD]}, {}])
def test_the_plan_knows_of_a_merge_from_the_config_alone(configure, llama, tmp_path, form):
    trained(llama, tmp_path / "adapter", form)
    config = configure(f"model.path={tmp_path / 'adapter'}")
    assert {find_models(config, meta=meta).config.model.lora.rank for meta in (True, False)} == {4 if form else 3}


@pytest.mark.long
@pytest.mark.parametrize("is_native", [True, False])
def test_a_reward_model_scores_as_peft_does(reward_model, tmp_path, monkeypatch, capsys, is_native):

    form = {"use_dora": True, "modules_to_save": [EMBEDDING], "task_type": "SEQ_CLS"}
    theirs = trained(reward_model, tmp_path / "scorer", form, 20, "AutoModelForSequenceClassification")
    assert_same_score(theirs, reward_model, tmp_path, monkeypatch, capsys, is_native)


@tiny.PEFT_ON_EXPERTS
@pytest.mark.parametrize(
    "form",
    [
        {"target_parameters": EXPERTS, "rank_pattern": {"experts.down_proj": 2}, "alpha_pattern": {"gate_up_proj": 9}},
        tiny.long({"target_parameters": EXPERTS[:1], "target_modules": []}),
        tiny.long({"target_parameters": ["layers.1.mlp.experts.down_proj", "layers.2.mlp.experts.gate_up_proj"]}),
        tiny.long({"target_modules": ["gate_proj", "up_proj", "down_proj"]}),
    ],
)
def test_lora_on_experts_is_read_and_written_as_peft_does(family, tmp_path, form):
    theirs = trained(base := family("Qwen3-MoE"), source := tmp_path / "adapter", form)
    copy = converted(source, tmp_path / "copy")
    tiny.assert_same_tensors(load_file(copy / WEIGHTS_FILE), load_file(source / WEIGHTS_FILE), 0)
    assert_same_logprobs(with_adapter(base, copy), theirs)
    assert_same_logprobs(loaded(converted(source, tmp_path / "merged", "--merge")), theirs)


@tiny.PEFT_ON_EXPERTS
@pytest.mark.parametrize("form", [{"target_modules": "all-linear"}, tiny.long({"modules_to_save": ["experts"]})])
def test_an_adapter_on_the_router_or_with_whole_experts_is_merged(family, tmp_path, capsys, form):
    theirs = trained(family("Qwen3-MoE"), source := tmp_path / "adapter", form)
    assert main(["convert", "to-hf", str(source), str(tmp_path / "copy")]) == 2
    assert "which jaxrl can only merge into its base. Add --merge" in capsys.readouterr().err
    assert_same_logprobs(loaded(converted(source, tmp_path / "merged", "--merge")), theirs)


@tiny.PEFT_ON_EXPERTS
def test_a_lora_for_each_expert_is_merged(family, tmp_path):
    """transformers 4 had a module for each expert. PEFT converts such an adapter as it loads it."""
    base, random, tensors = family("Qwen3-MoE"), np.random.default_rng(0), {}
    for file in base.glob("*.safetensors"):
        for name, weight in load_file(file).items():
            if ".mlp." in name:
                for side, shape in (("A", (2, weight.shape[1])), ("B", (len(weight), 2))):
                    tensors[name.replace(".weight", f".lora_{side}.weight")] = random.normal(0, 0.2, shape).astype("f4")
    (source := tmp_path / "adapter").mkdir()
    write_adapter(source, Adapter(2, 4, tensors), str(base), None, {})
    change_config(source, target_modules=["gate", "gate_proj", "up_proj", "down_proj"])
    assert_same_logprobs(loaded(converted(source, tmp_path / "merged", "--merge")), with_adapter(base, source))


@pytest.mark.long
def test_a_merge_imports_no_framework(family, tmp_path):
    trained(family("Qwen3-MoE"), source := tmp_path / "adapter", {"target_modules": "all-linear"})
    command = [sys.executable, "-X", "importtime", "-m", "converters", "to-hf", "--merge", source, tmp_path / "merged"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert not {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()} & {"jax", "torch"}


@pytest.mark.long
def test_lora_merges_into_square_experts_that_are_stored_transposed(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "head_dim": 8, "num_hidden_layers": 2, "num_local_experts": 4}
    config = transformers.GptOssConfig(vocab_size=16, num_attention_heads=2, num_key_value_heads=1, **sizes)
    transformers.GptOssForCausalLM(config).save_pretrained(tmp_path / "base")
    theirs = trained(tmp_path / "base", source := tmp_path / "adapter", {"target_parameters": EXPERTS})
    assert_same_logprobs(loaded(converted(source, tmp_path / "merged", "--merge")), theirs)


@pytest.mark.parametrize(
    ("ending", "rows", "message"),
    [
        ("v_proj.lora_magnitude_vector", 0, r"lacks the tensor .*lora_magnitude_vector"),
        ("v_proj.lora_magnitude_vector", 3, r"lora_magnitude_vector has shape \(3,\)"),
        ("model.norm.weight", 3, r"model.norm.weight has shape \(3,\)"),
        ("lm_head.weight", 3, r"lm_head.weight has shape \(3, 32\)"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(llama, tmp_path, ending, rows, message):
    trained(llama, folder := tmp_path / "adapter", EVERYTHING)
    tensors = {name: x[:rows] if name.endswith(ending) else x for name, x in load_file(folder / WEIGHTS_FILE).items()}
    save_file({name: x for name, x in tensors.items() if x.size}, folder / WEIGHTS_FILE)
    with pytest.raises(InputError, match=message):
        merged(open_model("model.path", str(folder)))


@pytest.mark.long
def test_an_adapter_on_some_experts_goes_on_training(configure, backend, family, tmp_path):
    form = {"target_parameters": [EXPERTS[0], "layers.2.mlp.experts.down_proj"], "rank_pattern": {"down_proj": 2}}
    theirs, batch = trained(base := family("Qwen3-MoE"), source := tmp_path / "adapter", form), tiny.random_batch(2)
    run = jaxrl.train(config := configure(*configure.using("dpo"), f"model.path={source}", "train.steps=1"))
    before, after = (load_file(folder / WEIGHTS_FILE) for folder in (source, run / "final"))
    assert {name: x.shape for name, x in after.items()} == {name: x.shape for name, x in before.items()}
    assert all(np.abs(after[name] - before[name]).max() > 1e-3 for name in before)
    engine = tiny.loaded_job(config, step=1).engine
    assert_same_logprobs(engine.forward(REFERENCE, batch).logprobs, theirs)
    assert_same_logprobs(engine.forward(POLICY, batch).logprobs, with_adapter(base, run / "final"))
