"""Adapters on some modules only, or with a rank and an alpha for each, against PEFT itself."""

import json
from dataclasses import fields

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxrl
from jaxrl.cli import main
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.errors import InputError
from jaxrl.formats.peft import CONFIG_FILE, WEIGHTS_FILE
from jaxrl.formats.peft_config import PeftConfig
from jaxrl.trainer.saved_models import merged, open_model
from tests import tiny
from tests.engine.test_against_transformers import their_outputs

pytestmark = pytest.mark.torch

UNEVEN = {
    "target_modules": ["q_proj", "v_proj", "layers.0.mlp.up_proj"],
    "exclude_modules": ["layers.0.self_attn.v_proj"],
    "rank_pattern": {"layers.1.self_attn.q_proj": 5, "up_proj": 2},
    "alpha_pattern": {r"layers\.0\..*q_proj": 1, "v_proj": 11},
}
FORMS = [
    UNEVEN,
    UNEVEN | {"use_rslora": True},
    {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]},
    pytest.param(
        {"target_modules": ["down_proj"], "layers_to_transform": 0, "layers_pattern": "layers"},
        marks=tiny.needs("peft", "0.21", "takes layer 0 for no layer"),
    ),
    {"target_modules": ["model.layers.0.mlp.up_proj", "o_proj"], "layers_to_transform": [1]},
    {"target_modules": r".*\.1\.mlp\.(up|gate)_proj"},
    {"target_modules": "all-linear", "exclude_modules": r".*\.0\.self_attn.*"},
]


def loaded(folder, kind="AutoModelForCausalLM"):
    import transformers

    return getattr(transformers, kind).from_pretrained(folder)


def adapted(base, folder, form, kind="AutoModelForCausalLM"):
    import peft
    import torch

    torch.manual_seed(0)
    lora = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **form)
    model = peft.get_peft_model(loaded(base, kind), lora).eval()
    model.save_pretrained(folder)
    return model


def with_adapter(base, folder, kind="AutoModelForCausalLM"):
    import peft

    return peft.PeftModel.from_pretrained(loaded(base, kind), folder)


def change_config(folder, **changes):
    (folder / CONFIG_FILE).write_text(json.dumps(json.loads((folder / CONFIG_FILE).read_text()) | changes))


def assert_same_score(theirs, reward_model, tmp_path, monkeypatch, capsys, is_native):
    """`jaxrl score` with the adapter in `scorer`, against PEFT's model."""
    import torch

    monkeypatch.setattr("jaxrl.trainer.models._is_native", lambda _: is_native)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "a b", "completion": "c"}])
    assert main(["score", str(tmp_path / "scorer"), str(rows), "backend=torch"]) == 0
    ids = loaded(reward_model, "AutoTokenizer").encode("a b <end> c <end> <user>")
    expected = theirs(torch.tensor([ids])).logits.item()
    assert json.loads(capsys.readouterr().out)["score"] == pytest.approx(expected, abs=1e-4)


def assert_same_logprobs(found, model, batch=tiny.random_batch(2)):  # noqa: B008
    found = found if isinstance(found, np.ndarray) else their_outputs(found, batch)[0]
    np.testing.assert_allclose(found, their_outputs(model, batch)[0], atol=1e-4)


@pytest.mark.parametrize("form", FORMS)
def test_the_converter_reads_and_writes_each_form_as_peft_does(llama, tmp_path, form):
    theirs = adapted(llama, source := tmp_path / "adapter", form)
    config = PeftConfig(
        **{field.name: form[field.name] for field in fields(PeftConfig) if field.name in form}, r=3, lora_alpha=5
    )
    paths = open_model("model.path", str(llama)).base.architecture.linears
    assert list(filter(config.covers, paths)) == sorted(theirs.targeted_module_names, key=list(paths).index)

    assert main(["convert", "to-hf", str(source), str(tmp_path / "copy")]) == 0
    assert_same_logprobs(with_adapter(llama, tmp_path / "copy"), theirs)
    assert main(["convert", "to-hf", "--merge", str(source), str(tmp_path / "merged")]) == 0
    assert_same_logprobs(loaded(tmp_path / "merged"), theirs)


def test_only_its_own_modules_train_and_they_get_pefts_gradients(configure, backend, llama, tmp_path):
    import torch

    theirs, batch = adapted(llama, tmp_path / "adapter", UNEVEN), tiny.random_batch(2)
    engine = configure.job("algorithm.name=xpo", f"model.adapter={tmp_path / 'adapter'}").engine
    for role in (POLICY, REFERENCE):
        assert_same_logprobs(engine.forward(role, batch).logprobs, theirs)
    assert f"training {theirs.get_nb_trainable_parameters()[0]:,} values" in engine.describe()

    for ids, loss_mask, *_ in batch:
        inputs, labels = (torch.tensor(x[None]).long() for x in (ids, np.where(loss_mask, ids, -100)))
        (theirs(inputs, labels=labels).loss * loss_mask.sum()).backward()
    ours = engine.gradients(tiny.likelihood(batch))
    expected = {name: np.zeros_like(gradient) for name, gradient in ours.items()}
    for name, weight in theirs.named_parameters():
        if weight.requires_grad:
            place = expected["policy/" + name.removeprefix("base_model.model.").replace(".default", "")]
            place[tuple(map(slice, weight.shape))] = weight.grad.numpy()
    tiny.assert_same_tensors(ours, expected, 1e-4)


@pytest.mark.long
@pytest.mark.parametrize("roles", [[POLICY], [POLICY, REFERENCE]])
def test_it_samples_with_each_modules_scale(configure, backend, llama, tmp_path, roles):
    theirs, prompts = adapted(llama, tmp_path / "adapter", UNEVEN), tiny.random_prompts(2)
    engine = configure.job("algorithm.name=xpo", f"model.adapter={tmp_path / 'adapter'}").engine
    results = tiny.sample(engine, [request for role in roles for request in tiny.requests(prompts, role=role)])
    batch = tiny.batch_of(prompts * len(roles), [[result.ids] for result in results])
    assert_same_logprobs(np.concatenate([result.logprobs for result in results]), theirs, batch)


@pytest.mark.parametrize("engines", [("torch", "torch"), tiny.long(("jax", "torch")), tiny.long(("torch", "jax"))])
def test_a_run_resumes_and_exports_the_same_modules(configure, llama, tmp_path, engines):
    start = adapted(llama, source := tmp_path / "adapter", UNEVEN)
    settings = [*configure.using("sft"), f"model.adapter={source}", "train.weight_decay=0.1", "train.schedule=constant"]
    for steps, engine in enumerate(engines, 1):
        run = jaxrl.train(config := configure(*settings, f"backend={engine}", f"train.steps={steps}"))
    before, after = (load_file(folder / WEIGHTS_FILE) for folder in (source, run / "final"))
    assert {name: x.shape for name, x in after.items()} == {name: x.shape for name, x in before.items()}
    assert all(np.abs(after[name] - before[name]).max() > 1e-3 for name in before)

    ours = tiny.loaded_job(config, step=2).engine.forward(POLICY, tiny.random_batch(2)).logprobs
    assert np.abs(ours - their_outputs(start, tiny.random_batch(2))[0]).max() > 0.01
    assert_same_logprobs(ours, with_adapter(llama, run / "final"))
    again = configure.job(*settings[:-3], f"backend={engine}", f"model.path={run / 'checkpoints' / '2'}")
    np.testing.assert_allclose(again.engine.forward(POLICY, tiny.random_batch(2)).logprobs, ours, atol=1e-5)


@pytest.mark.parametrize("is_native", [True, False])
def test_a_reward_model_scores_as_peft_does(reward_model, tmp_path, monkeypatch, capsys, is_native):

    kind = "AutoModelForSequenceClassification"
    theirs = adapted(reward_model, tmp_path / "scorer", UNEVEN | {"task_type": "SEQ_CLS"}, kind)
    assert_same_score(theirs, reward_model, tmp_path, monkeypatch, capsys, is_native)


@pytest.mark.parametrize(
    ("name", "targets"),
    [tiny.long("GPT-2", ["attn.c_proj", "h.1.mlp.c_fc"]), tiny.long("Qwen2.5-VL", ["blocks.1.attn.qkv", "q_proj"])],
)
def test_other_families_export_the_same_modules(configure, on, family, tmp_path, name, targets):
    kind = "AutoModelForCausalLM" if name == "GPT-2" else "AutoModelForImageTextToText"
    form = {"target_modules": targets, "alpha_pattern": {targets[0]: 9}, "rank_pattern": {targets[1]: 2}}
    theirs = adapted(family(name), source := tmp_path / "adapter", form, kind)
    engine = "torch" if name == "GPT-2" else "jax"
    settings = [*on(name), f"backend={engine}", f"model.adapter={source}", "train.learning_rate=0", "train.steps=1"]
    final = jaxrl.train(configure(*settings)) / "final"
    tiny.assert_same_tensors(*(load_file(folder / WEIGHTS_FILE) for folder in (final, source)), 0)
    scales = [
        {path: layer.scaling["default"] for path, layer in model.named_modules() if hasattr(layer, "lora_A")}
        for model in (with_adapter(family(name), final, kind), theirs)
    ]
    assert scales[0] == pytest.approx(scales[1])


def test_the_config_decides_which_of_the_files_modules_count(llama, tmp_path, capsys):
    adapted(llama, folder := tmp_path / "adapter", {"target_modules": ["q_proj"]})
    change_config(folder, layers_to_transform=[1])
    assert set(open_model("model.path", str(folder)).adapter.tensors) == {
        f"model.layers.1.self_attn.q_proj.lora_{side}.weight" for side in "AB"
    }
    assert "leaves out 1 of the adapter's modules" in capsys.readouterr().err

    change_config(folder, layers_to_transform=None)
    save_file({name: x for name, x in load_file(folder / WEIGHTS_FILE).items() if ".1." in name}, folder / WEIGHTS_FILE)
    with pytest.raises(InputError, match=r"lacks the tensor model\.layers\.0\.self_attn\.q_proj"):
        merged(open_model("model.path", str(folder)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_modules": ["wq"]}, "targets none of the adapter's modules"),
        ({"target_modules": "(q"}, "is not a regular expression"),
        ({"rank_pattern": {"(q": 4}}, "is not a regular expression"),
        ({"rank_pattern": {"q_proj": 8}}, "has rank 4, where adapter_config.json calls for 8"),
        ({"r": 0}, "r: Input should be greater than 0"),
    ],
)
def test_a_config_that_does_not_fit_its_file_is_refused(llama, tmp_path, changes, message):
    change_config(tiny.save_adapter(tmp_path / "adapter", llama), **changes)
    with pytest.raises(InputError, match=message):
        open_model("model.path", str(tmp_path / "adapter"))
