"""Bad input gets exit status 2 and a message that names it, before any weights load."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxrl.cli import main
from tests import tiny


@pytest.fixture
def refusal(configure, backend, tmp_path, monkeypatch, capsys):
    def refusal(*overrides):
        assert main(["train", str(configure.path), *overrides]) == 2
        assert not (tmp_path / "run").exists()
        return capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    engine = "jaxrl.jax_backend.engine.JaxEngine" if backend == "jax" else "npu_backend.engine.TorchEngine"
    monkeypatch.setattr(f"{engine}.load", lambda _: pytest.fail("weights were loaded"))
    return refusal


@pytest.fixture
def model(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("train.stpes=3", "train.stpes"),
        ("data.train=absent.jsonl", "absent.jsonl does not exist"),
        ("data.eval=absent.jsonl", "data.eval"),
        ("data.chat_template=chatml", "no template chatml"),
        ("data.max_prompt_tokens=4", "data.max_prompt_tokens (4)"),
        ("model.path=./absent/model/folder", "model.path (./absent/model/folder) is not a folder"),
        ("model.path=.", "has no config.json"),
        ("model.path=job.yaml", "is a file"),
        ("model.adapter=.", "adapter_config.json"),
        ("model.lora.targets=[qkv]", "qkv cannot be adapted"),
        ("rewards.0.function=absent.py:f", "absent.py does not exist"),
        ("rewards.0.function=rewards.py:absent", "has no function absent"),
        ("rollout.stop_ids=[16]", "rollout.stop_ids"),
        ("mesh.tensor=2", "tensor"),
        ("device=npu", "or set device=cpu"),
        ("output_dir=job.yaml", "cannot write to"),
    ],
)
def test_a_bad_setting_is_named(refusal, override, named):
    assert named in refusal(override)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "homemade"}, "homemade"),
        ({"rope_scaling": {"type": "yarn"}}, "lacks 'max_position_embeddings'"),
        ({"hidden_size": "wide"}, "a value of the wrong kind"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
        ({"num_hidden_layers": 1}, "holds the tensor model.layers.1."),
        ({"intermediate_size": 8}, "has shape (64, 32)"),
        ({"vocab_size": 8}, "embeds 8 ids, which does not match its tokenizer's 16"),
    ],
)
def test_a_model_that_would_be_computed_wrongly_is_refused(refusal, model, changes, named):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | changes))
    assert named in refusal(f"model.path={model}")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_cut_or_missing_model_file_is_named(refusal, model, name):
    (model / name).write_bytes((model / name).read_bytes()[:-20])
    assert name.partition(".")[0] in refusal(f"model.path={model}")
    (model / name).unlink()
    assert name in refusal(f"model.path={model}")


def test_a_reward_model_needs_one_trained_score(refusal, llama, reward_model, tmp_path):
    assert "LlamaForCausalLM" in refusal(f"rewards=[{{model: {llama}}}]")
    folder = shutil.copytree(reward_model, tmp_path / "reward")
    tensors = load_file(folder / "model.safetensors")
    del tensors["score.weight"]
    save_file(tensors, folder / "model.safetensors")
    assert "lacks the tensor score.weight" in refusal(f"rewards=[{{model: {folder}}}]")


def test_an_adapter_must_fit_its_base(refusal, llama, reward_model, tmp_path):
    adapter = tiny.save_adapter(tmp_path / "adapter", reward_model)
    assert "has shape" in refusal(f"model.adapter={adapter}")
    save_file({"base_model.model.lm_head.weight": np.ones(2)}, adapter / "adapter_model.safetensors")
    assert "lm_head.weight has shape (2,)" in refusal(f"model.adapter={adapter}")


def test_a_config_error_shows_no_traceback_and_imports_no_framework():
    command = [sys.executable, "-X", "importtime", "-m", "jaxrl.launch", "demo", "train.stpes=3"]
    result = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 2
    assert result.stderr.endswith("error: demo: train.stpes is not a known key. Did you mean train.steps?\n")
    assert "pydantic" in imported and not imported & {"jax", "torch", "transformers"}


def test_weights_that_cannot_fit_are_refused(refusal, model):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"hidden_size": 2**20}))
    assert "GiB on each device" in refusal(f"model.path={model}")


def test_jax_is_not_started_once_for_each_of_torchruns_ranks(refusal, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "Start JAX without it" in refusal("backend=jax")


@pytest.mark.parametrize("size", ["1,5GB", "1.5.GB", "0MB", "many"])
def test_a_shard_size_that_is_no_size_is_refused(size, capsys):
    with pytest.raises(SystemExit):
        main(["convert", "to-hf", "source", "output", "--shard-size", size])
    assert f"{size} is not a size such as 500MB" in capsys.readouterr().err


def test_another_tools_value_is_not_taken_for_the_help_flag(capsys):
    flags = "--model_name_or_path m --dataset_name some/rows --output_dir out --run_name -hot"
    assert main(["convert", "recipe", "sft", *flags.split()]) == 0
    with pytest.raises(SystemExit, match="0"):
        main(["train", "-h"])
    assert "usage: jaxrl train" in capsys.readouterr().out
