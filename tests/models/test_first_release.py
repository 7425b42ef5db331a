"""What the first release trained through transformers goes on that way, also where the family is now built in."""

import json
import shutil

import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.config.roles import POLICY
from jaxrl.trainer import loop
from tests import tiny
from tests.models import listed_models

pytestmark = pytest.mark.torch


def without_record(file):
    record = json.loads(file.read_text())
    assert record.pop("as_first_release")
    file.write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("name", "lora", "trained", "exported"),
    [
        tiny.long("Qwen3.5", "{rank: 4}", "model.layers.0.linear_attn.out_proj.lora_A.weight", "Qwen3_5ForCausalLM"),
        tiny.long("Qwen3-MoE", "null", "model.layers.1.mlp.gate.weight", "Qwen3MoeForCausalLM"),
        tiny.long(
            "Gemma 3",
            "{rank: 4}",
            "model.vision_tower.encoder.layers.0.mlp.fc1.lora_A.weight",
            "Gemma3ForConditionalGeneration",
        ),
    ],
)
def test_its_runs_resume_open_and_export(configure, family, tmp_path, monkeypatch, name, lora, trained, exported):
    model = shutil.copytree(family(name), tmp_path / "model")
    (model / "chat_template.jinja").write_text(tiny.TEMPLATE)
    settings, run = [*configure.using("sft"), f"model.path={model}", f"model.lora={lora}"], tmp_path / "run"
    with monkeypatch.context() as patch:
        patch.setattr(loop, "resumes_as_first_release", lambda *_: True)
        jaxrl.train(configure(*settings, "backend=torch", "train.steps=1"))
    without_record(run / "run.json")

    jaxrl.train(configure(*settings, "backend=auto"))
    assert f"policy/{trained}" in json.loads((run / "run.json").read_text())["shapes"]
    without_record(run / "final/jaxrl.json")
    assert main(["convert", "to-hf", str(run / "final"), str(tmp_path / "whole"), *["--merge"] * (lora != "null")]) == 0
    whole, batch = listed_models.load(tmp_path / "whole"), tiny.batch_of([np.array([2, 20, 3])], [[[19, 21]]])
    assert type(whole).__name__ == exported

    import torch

    logits = whole(input_ids=torch.tensor(batch.ids[None]).long()).logits[0]
    expected = logits.log_softmax(-1)[[2, 3], [19, 21]].detach()
    for source in ("final", "checkpoints/2"):
        job = configure.job(*settings, "backend=auto", f"model.path={run / source}", f"output_dir={tmp_path / 'next'}")
        np.testing.assert_allclose(job.engine.forward(POLICY, batch).logprobs, expected, atol=1e-4)
