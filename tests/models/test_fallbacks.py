"""A model that the engines do not compute goes to transformers with a word of why, or is refused."""

import json
import shutil

import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.errors import InputError
from jaxrl.trainer.models import find_models, log_fallbacks
from tests import tiny


@pytest.fixture
def with_reward(configure, reward_model, tmp_path):
    """The setup of a job whose reward model has these changes to its config.json. None removes a key."""

    def with_reward(changes):
        file = shutil.copytree(reward_model, tmp_path / "changed") / "config.json"
        config = json.loads(file.read_text()) | changes
        file.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))
        return find_models(configure(f"rewards=[{{model: {file.parent}}}]"))

    return with_reward


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, None),
        ({"model_type": "gpt2"}, "has model_type gpt2"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method hqq"),
        ({"intermediate_size": None}, "lacks 'intermediate_size'"),
        ({"id2label": {"0": "bad", "1": "good"}}, "has several labels"),
    ],
)
def test_a_reward_model_that_runs_through_transformers_says_why(with_reward, capsys, changes, reason):
    log_fallbacks(setup := with_reward(changes))
    assert list(setup.foreign) == ["rewards.0"] * bool(reason)
    lines = capsys.readouterr().err.splitlines()
    assert [reason in line and "runs through transformers" in line for line in lines] == [True] * bool(reason)


def test_a_reward_model_with_a_damaged_config_is_refused(with_reward):
    with pytest.raises(InputError, match=r"rewards.0.model .* has a value of the wrong kind in its config.json"):
        with_reward({"hidden_size": "wide"})


@pytest.mark.torch
def test_a_policy_that_runs_through_transformers_says_so_once(configure, on, capsys):
    configure.job(*on("GPT-2"), "backend=torch")
    printed = capsys.readouterr().err
    assert "has model_type gpt2" in printed and printed.count("runs through transformers") == 1


@pytest.mark.torch
def test_generate_and_score_say_so_too(family, reward_model, tmp_path, capsys):
    rows = str(tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b"}]))
    assert main(["generate", str(family("GPT-2")), rows, "backend=torch", "rollout.max_new_tokens=2"]) == 0
    assert capsys.readouterr().err.count("runs through transformers") == 1

    file = shutil.copytree(reward_model, tmp_path / "changed") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"hidden_act": "relu"}))
    assert main(["score", str(file.parent), rows]) == 0
    assert capsys.readouterr().err.count("runs through transformers") == 1


@pytest.mark.torch
def test_the_dry_run_of_a_model_with_its_own_cache_reads_sequences_of_full_length(configure, on, monkeypatch):
    shapes = []
    monkeypatch.setattr("jaxrl.trainer.startup.AMPLE_SHARE", 0)
    monkeypatch.setattr(
        "npu_backend.any_family.AnyDecoder.write", lambda _, x, *__: shapes.append(x["input_ids"].shape) or 1 / 0
    )
    with pytest.raises(ZeroDivisionError):
        jaxrl.train(configure(*on("GPT-2"), "backend=torch", "train.rehearse=true", "rollout.max_new_tokens=40"))
    assert shapes[0][0] == 4 and shapes[0][1] > 32
