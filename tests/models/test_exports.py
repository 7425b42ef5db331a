"""Every export of the newer families loads as the class that its config declares, and gives our log-probs."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxrl
from jaxrl.cli import main
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.formats.huggingface import PROCESSOR_FILES
from jaxrl.formats.peft import WEIGHTS_FILE
from jaxrl.formats.tensors import INDEX_FILE, model_file_names
from jaxrl.trainer.saved_models import open_model
from tests import tiny
from tests.models import small

pytestmark = pytest.mark.torch

WITH_EXPERTS = ("Qwen3-MoE", "Qwen3.5-MoE text", "Qwen3.5-MoE", "Qwen3-VL-MoE")
NAMES = (*WITH_EXPERTS, "Qwen3.5 text", "Qwen3.5", "Qwen3-VL", "Gemma 3 text", "Gemma 3")
WITH_CLASSIFIER = ("Qwen3-MoE", "Qwen3.5 text", "Qwen3.5", "Gemma 3 text", "Gemma 3")
LORA = {"adapter": "{rank: 2}", "experts": "{rank: 2, experts: true}", "whole": "null"}
TURNS = "<user> a b <end> <assistant> c <end>"
QUICK = {("Qwen3-MoE", "experts"): tiny.PEFT_ON_EXPERTS, ("Qwen3.5", "adapter"): ()}
CASES = [(name, kind) for name in NAMES for kind in LORA if kind != "experts" or name in WITH_EXPERTS]


def convert(*arguments):
    assert main(["convert", *map(str, arguments)]) == 0


def weights(folder):
    return {name: x for file in model_file_names(folder) for name, x in load_file(folder / file).items()}


def as_declared(folder):
    import transformers

    (declared,) = json.loads((folder / "config.json").read_text())["architectures"]
    model, found = getattr(transformers, declared).from_pretrained(folder, output_loading_info=True)
    assert not any(found.values()), found
    return model


def with_adapter(base, folder):
    import peft

    model = peft.PeftModel.from_pretrained(base, folder)
    assert peft.get_peft_model_state_dict(model).keys() == load_file(folder / WEIGHTS_FILE).keys()
    return model


@pytest.mark.parametrize(("name", "kind"), [pytest.param(*x, marks=QUICK.get(x, pytest.mark.long)) for x in CASES])
def test_an_export_loads_as_declared_with_our_logprobs(configure, on, family, tmp_path, name, kind):
    settings = [*configure.using("dpo"), *on(name), "backend=torch", "train.steps=1", f"model.lora={LORA[kind]}"]
    if name in small.VISION_FAMILIES and kind == "adapter":
        settings += ["model.vision_tower=lora", "model.projector=full"]
    run, base = jaxrl.train(config := configure(*settings)), family(name)
    job = tiny.loaded_job(config, step=1)
    batch = job.algorithm.batch_of(job.train.examples)
    ours = job.engine.forward(POLICY, batch).logprobs
    assert np.abs(ours - job.engine.forward(REFERENCE, batch).logprobs).max() > 0.01

    whole, models = run / "final", []
    if kind != "whole":
        assert any(".experts." in x for x in load_file(run / "final" / WEIGHTS_FILE)) == (kind == "experts")
        convert("to-hf", run / "final", whole := tmp_path / "merged", "--merge")
        models = [with_adapter(as_declared(base), run / "final")]
    for model in (*models, as_declared(whole)):
        np.testing.assert_allclose(ours, small.chosen_logprobs(model, job.train.examples, batch).detach(), atol=1e-4)
    for folder in (run / "final", whole):
        assert all((folder / file).exists() for file in PROCESSOR_FILES if (base / file).exists())
    convert("diff", run, run / "final")
    following = configure.job(*settings[:-1], f"model.path={run / 'final'}")
    np.testing.assert_allclose(following.engine.forward(POLICY, batch).logprobs, ours, atol=1e-5)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.long
def test_a_reward_model_loads_as_a_classifier_where_transformers_has_one(configure, on, family, tmp_path, capsys, name):
    import torch
    import transformers

    rows = small.save_rows(tmp_path, images=False)
    settings = [*configure.using("reward"), f"model.path={family(name)}", f"data.train={rows}", "train.batch_size=4"]
    run = jaxrl.train(configure(*settings, "backend=torch"))
    convert("to-classifier", run, whole := tmp_path / "classifier")
    assert "".join(capsys.readouterr()).count("only jaxrl loads this") == 2 * (name not in WITH_CLASSIFIER)

    scored, scores = tiny.write_rows(tmp_path / "scored.jsonl", [{"prompt": "a b", "completion": "c"}]), []
    for folder in (run / "final", whole):
        assert main(["score", str(folder), str(scored), "backend=torch"]) == 0
        scores.append(json.loads(capsys.readouterr().out)["score"])
    if name in WITH_CLASSIFIER:
        base = transformers.AutoModelForSequenceClassification.from_pretrained(family(name), num_labels=1)
        ids = [small.ID[token] for token in TURNS.split()]
        for model in (as_declared(whole), with_adapter(base, run / "final")):
            scores.append(model(torch.tensor([ids])).logits.item())
    assert scores == pytest.approx([scores[0]] * len(scores), abs=1e-4) and abs(scores[0]) > 0.01


@pytest.mark.parametrize(
    ("name", "tensor", "shape"),
    [
        tiny.long("Qwen3-MoE", "model.layers.1.mlp.experts.3.up_proj.weight", (24, 32)),
        ("Qwen3-VL-MoE", "model.language_model.layers.1.mlp.experts.gate_up_proj", (4, 32, 48)),
        tiny.long("Qwen3.5-MoE", "model.language_model.layers.1.mlp.experts.gate_up_proj", (4, 48, 32)),
    ],
)
def test_experts_come_back_from_orbax_as_their_makers_store_them(family, tmp_path, name, tensor, shape):
    convert("to-orbax", family(name), tmp_path / "orbax")
    convert("to-hf", tmp_path / "orbax", tmp_path / "back")
    assert weights(tmp_path / "back")[tensor].shape == shape
    convert("diff", family(name), tmp_path / "back")


@pytest.mark.parametrize("size", [16, tiny.long(32)])
def test_square_experts_are_read_and_written_the_right_way_round(family, tmp_path, monkeypatch, size):
    kind, settings = small.FAMILIES["Qwen3-VL-MoE"]
    text = settings["text_config"] | {"moe_intermediate_size": size}
    monkeypatch.setitem(small.FAMILIES, "Qwen3-VL-MoE", (kind, settings | {"text_config": text}))
    theirs = as_declared(folder := small.save(tmp_path / "saved", "Qwen3-VL-MoE")).state_dict()
    makers = {name: (x.mT if ".experts." in name else x).contiguous().numpy() for name, x in theirs.items()}
    shutil.copytree(folder, tmp_path / "makers", ignore=shutil.ignore_patterns("model*"))
    save_file(makers, tmp_path / "makers" / "model.safetensors")

    convert("diff", folder, tmp_path / "makers")
    convert("to-hf", tmp_path / "makers", tmp_path / "written")
    tiny.assert_same_tensors(
        *({x: y.numpy() for x, y in side.items()} for side in (as_declared(tmp_path / "written").state_dict(), theirs)),
        0,
    )


@pytest.mark.long
@pytest.mark.parametrize("lora", ["null", "{rank: 2}"])
def test_layers_for_multi_token_prediction_are_kept_as_they_were(configure, family, tmp_path, capsys, lora):
    base = shutil.copytree(family("Qwen3.5 text"), tmp_path / "base")
    mtp = {"mtp.fc.weight": np.eye(3, dtype="f4"), "mtp.layers.0.mlp.experts.0.up_proj.weight": np.ones((2, 2), "f4")}
    save_file(weights(base) | mtp, base / "model.safetensors")
    (base / INDEX_FILE).unlink()
    settings = [*configure.using("sft"), "backend=torch", f"model.path={base}", f"model.lora={lora}", "train.steps=1"]
    convert("to-hf", jaxrl.train(configure(*settings)), tmp_path / "whole", *["--merge"] * (lora != "null"))
    assert "".join(capsys.readouterr()).count("mtp.* layers") == 2
    tiny.assert_same_tensors({name: weights(tmp_path / "whole")[name] for name in mtp}, mtp, 0)
    open_model("model.path", str(tmp_path / "whole")).base.require_fit()


@pytest.mark.long
@pytest.mark.parametrize(("name", "kind"), [("Qwen3-MoE", "whole"), ("Qwen3.5-MoE", "experts")])
def test_a_run_with_layers_of_several_kinds_goes_to_the_other_engine_and_back(
    configure, on, use_devices, tmp_path, name, kind
):
    settings = [*configure.using("sft"), *on(name), f"model.lora={LORA[kind]}", "train.schedule=constant"]
    if kind == "whole":  # so that each device reads its own shard of a stack
        use_devices(2)
        settings.append("mesh.fsdp=2")
    run = jaxrl.train(configure(*settings, "train.steps=1", "train.learning_rate=1e-3"))
    convert("to-engine", "torch", run, there := tmp_path / "there")
    convert("to-engine", "jax", there, back := tmp_path / "back")
    convert("diff", run, back)
    for folder in (run, there, back):
        mesh = [] if folder == there else [x for x in settings if x.startswith("mesh")]
        jaxrl.train(jaxrl.load_config(folder / "config.yaml", ["train.steps=3", f"device={configure().device}", *mesh]))
    assert tiny.outcome(back) == tiny.outcome(run)
    tiny.assert_same_run(there, run)
