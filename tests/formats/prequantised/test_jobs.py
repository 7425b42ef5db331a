"""A quantised checkpoint acts in a job as its dequantised weights do."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.config.roles import POLICY
from jaxrl.errors import InputError
from jaxrl.formats import prequantised
from jaxrl.formats.tensors import as_array, open_tensors, write_tensors
from jaxrl.trainer.models import describe_dequantised, find_models
from tests import tiny
from tests.formats.prequantised.cases import MODULE, SETTINGS, recorded, rewrite, save_twins
from tests.models import small

CASES = [case for case in SETTINGS if recorded(case)[1].shape == (32, 64)]
CLASSIFIER = {"architectures": ["LlamaForSequenceClassification"], "id2label": {"0": "LABEL_0"}}
WIDE = {"hidden_size": 64, "intermediate_size": 128}


def save_in_nf4(plain, folder, kind, skipped):
    import transformers

    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": skipped}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    model = getattr(transformers, kind).from_pretrained(plain, quantization_config=config, device_map="cpu")
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return model


def assert_gives_logprobs_of(job, model):
    examples = job.train.examples
    batch = tiny.batch_of([x.ids for x in examples], [[[1, 2, 3]]] * len(examples), [x.prompt_images for x in examples])
    found, expected = job.engine.forward(POLICY, batch).logprobs, small.chosen_logprobs(model, examples, batch)
    print(f"largest difference: {np.abs(found - expected.detach().numpy()).max():.1e}")
    # On Qwen3.5-MoE, transformers' own log-probs move by 6e-5 when its weights change in their last bit.
    np.testing.assert_allclose(found, expected.detach(), atol=1e-4)


def assert_trains_and_merges(configure, tmp_path, expected, *settings):
    """It starts as the model `expected`, a step changes it, and transformers loads the merged result."""
    config = configure(*configure.using("sft"), *settings, "train.steps=1")
    assert_gives_logprobs_of(tiny.loaded_job(config), expected)
    run = jaxrl.train(config)
    adapter = open_tensors(run / "final" / "adapter_model.safetensors")
    assert any(x.whole().any() for name, x in adapter.items() if "lora_B" in name)
    assert main(["convert", "to-hf", str(run), str(tmp_path / "merged"), "--merge"]) == 0
    assert "quantization_config" not in (tmp_path / "merged" / "config.json").read_text()
    merged, found = type(expected).from_pretrained(tmp_path / "merged", output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    assert_gives_logprobs_of(tiny.loaded_job(config, step=1), merged)


def test_the_gradients_are_those_of_the_dequantised_weights(configure, backend, tmp_path, capsys):
    twins, objective = save_twins(tmp_path, "gptq-desc-act"), tiny.likelihood(tiny.random_batch())
    found, expected = (configure.job(f"model.path={folder}").engine.gradients(objective) for folder in twins)
    tiny.assert_same_tensors(found, expected, 1e-6)
    assert capsys.readouterr().err.count("is stored in GPTQ. It is dequantised as it loads") == 1


@pytest.mark.long
@pytest.mark.parametrize("case", ["gptq-desc-act", "awq", "nf4"])
def test_a_mesh_reads_its_shards(configure, tmp_path, use_devices, case):
    (quantised, plain), batch = save_twins(tmp_path, case), tiny.random_batch()
    expected = configure.job(f"model.path={plain}").engine.forward(POLICY, batch).logprobs
    use_devices(4)
    engine = configure.job(f"model.path={quantised}", "mesh={fsdp: 2, tensor: 2}").engine
    assert engine.roles[POLICY].frozen["model.layers.*.mlp.down_proj.weight"].addressable_shards[0].data.size == 1024
    np.testing.assert_allclose(engine.forward(POLICY, batch).logprobs, expected, atol=1e-5)


@pytest.mark.torch
@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_each_format_trains_and_merges(configure, backend, tmp_path, case):
    quantised, plain = save_twins(tmp_path, case)
    assert_trains_and_merges(configure, tmp_path, small.load(plain, "Llama 2"), f"model.path={quantised}")


@pytest.mark.torch
@pytest.mark.long
@pytest.mark.parametrize("name", ["Qwen3-MoE", "Qwen3-VL-MoE", "Qwen3.5-MoE", "Mixtral"])
def test_experts_in_fp8(configure, backend, on, family, tmp_path, name):
    import torch
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    if name in small.OTHER_FAMILIES and backend == "jax":
        pytest.skip("it runs only on torch")
    config, packed, rounded = FineGrainedFP8Config(weight_block_size=(4, 8)), {}, {}
    quantise = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert
    for key, weight in open_tensors(*family(name).glob("*.safetensors")).items():
        if (".experts." in key or ".self_attn." in key) and len(weight.shape) > 1:
            parts = quantise({key: torch.from_numpy(weight.whole())})
            packed |= {key: as_array(x) for key, x in parts.items()}
            rounded[key] = Fp8Dequantize(None)._dequantize_one(*parts.values()).numpy()
    plain = rewrite(shutil.copytree(family(name), tmp_path / "plain"), lambda tensors: tensors | rounded)
    folder = rewrite(shutil.copytree(plain, tmp_path / "fp8"), lambda tensors: tensors | packed, config.to_dict())
    assert_trains_and_merges(configure, tmp_path, small.load(plain, name), *on(name), f"model.path={folder}")


@pytest.mark.torch
@pytest.mark.long
def test_gpt_oss_in_mxfp4(configure, tmp_path):
    import torch
    from transformers import GptOssConfig, GptOssForCausalLM, Mxfp4Config

    def quantise(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            tensors[f"{name}_blocks"] = random.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
            tensors[f"{name}_scales"] = random.integers(120, 124, (experts, outputs, inputs // 32), dtype=np.uint8)
        return tensors

    random, folder = np.random.default_rng(0), tmp_path / "mxfp4"
    sizes = small.TEXT | {"intermediate_size": 64, "head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2}
    GptOssForCausalLM(GptOssConfig(**sizes)).save_pretrained(folder)
    tiny.save_tokenizer(rewrite(folder, quantise, SETTINGS["mxfp4"]))
    options = {"quantization_config": Mxfp4Config(dequantize=True), "dtype": torch.float32}
    expected = GptOssForCausalLM.from_pretrained(folder, **options).float()
    assert_trains_and_merges(configure, tmp_path, expected, f"model.path={folder}", "backend=torch")


@pytest.mark.torch
@pytest.mark.long
def test_nf4_as_transformers_saves_it_with_a_module_left_out(configure, backend, tmp_path):
    import torch

    plain, folder = tiny.save_model(tmp_path / "plain", **WIDE), tmp_path / "nf4"
    model = save_in_nf4(plain, folder, "LlamaForCausalLM", skipped=["lm_head", MODULE])
    assert_trains_and_merges(configure, tmp_path, model.dequantize(torch.float32), f"model.path={folder}")


def test_the_converter_writes_plain_weights_without_the_unused_biases_of_autogptq(tmp_path):
    quantised, plain = save_twins(tmp_path, "gptq", extra={"bias": np.zeros(32, np.float16)})
    assert main(["convert", "to-hf", str(quantised), str(tmp_path / "out")]) == 0
    found, expected = (open_tensors(folder / "model.safetensors") for folder in (tmp_path / "out", plain))
    tiny.assert_same_tensors(*({name: x.whole() for name, x in side.items()} for side in (found, expected)), 0)
    assert "quantization_config" not in json.loads((tmp_path / "out" / "config.json").read_text())


def test_a_bias_that_the_model_has_no_place_for_is_refused_unless_it_is_zero(configure, tmp_path):
    quantised, _ = save_twins(tmp_path, "gptq", extra={"bias": np.ones(32, np.float16)})
    with pytest.raises(InputError, match=f"holds the tensor {MODULE}.bias"):
        configure.job(f"model.path={quantised}")


def test_training_every_weight_is_refused(configure, tmp_path):
    config = configure(f"model.path={save_twins(tmp_path, 'awq')[0]}", "model.lora=null")
    with pytest.raises(InputError, match=r"stored in AWQ.* Set model.lora, .* `jaxrl convert to-hf "):
        find_models(config)
    assert find_models(config, "generate").policy


@pytest.mark.parametrize(
    ("case", "kind", "message"),
    [
        ("nf4", "null", "GiB in bfloat16. To hold it as small as its files, set its quantization to nf4."),
        ("nf4", "nf4", "held in nf4 with the same codes"),
        ("int8", "int8", "held in int8 with the same codes"),
        ("fp4", "nf4", "rounded a second time, to nf4"),
    ],
)
def test_a_run_says_what_it_holds(configure, tmp_path, case, kind, message):
    folder = rewrite(tiny.save_model(tmp_path / "model", **WIDE), dict, SETTINGS[case])
    (line,) = describe_dequantised(find_models(configure(f"model.path={folder}", f"model.quantization={kind}")))
    assert message in line


def test_a_plan_needs_no_weights(configure, tmp_path, capsys):
    (save_twins(tmp_path, "fp8")[0] / "model.safetensors").unlink()
    assert main(["plan", str(configure.path), f"model.path={tmp_path / 'quantised'}", "--devices", "1x80GB"]) == 0
    assert "is stored in FP8" in capsys.readouterr().err


@pytest.fixture
def score(tmp_path, capsys):
    """The scores that a reward model gives some rows, and what it logs."""

    def score(folder, *settings):
        rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": x, "completion": "a b"} for x in tiny.PROMPTS[:3]])
        assert main(["score", str(folder), str(rows), *settings]) == 0
        printed = capsys.readouterr()
        return [json.loads(line)["score"] for line in printed.out.splitlines()], printed.err

    return score


@pytest.mark.parametrize("labels", [1, pytest.param(2, marks=pytest.mark.torch)])
def test_a_reward_model_needs_no_library(score, tmp_path, monkeypatch, labels):
    monkeypatch.setattr(prequantised.Method, "has_library", False)
    twins = save_twins(tmp_path, "awq", **CLASSIFIER | {"id2label": {str(n): f"LABEL_{n}" for n in range(labels)}})
    for folder in twins:
        tensors = {name: x.whole() for name, x in open_tensors(folder / "model.safetensors", with_codes=True).items()}
        tensors["score.weight"] = np.concatenate([tensors["score.weight"] * (-1) ** n for n in range(labels)])
        write_tensors(folder / "model.safetensors", tensors)
    (found, said), (expected, _) = (score(folder, *["rewards.0.label=LABEL_0"] * (labels > 1)) for folder in twins)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    assert ("runs through transformers" in said) == (labels > 1)


@pytest.mark.torch
@pytest.mark.long
def test_a_reward_model_stays_with_its_library_unless_its_quantization_is_set(score, tmp_path):
    plain = tiny.save_model(tmp_path / "plain", **WIDE, **CLASSIFIER)
    save_in_nf4(plain, tmp_path / "nf4", "LlamaForSequenceClassification", skipped=["score"])
    (expected, first), (found, second) = (
        score(tmp_path / "nf4", f"rewards.0.quantization={x}") for x in ("null", "nf4")
    )
    assert "runs through transformers" in first and "held in nf4 with the same codes" in second
    np.testing.assert_allclose(found, expected, atol=2e-3)  # the blocks' scales are rounded around a new mean
