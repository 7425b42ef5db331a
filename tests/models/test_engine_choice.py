"""With `backend: auto`, a model that JAX lacks takes the job to torch, at every entry point."""

import json
import shutil

import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.errors import InputError
from jaxrl.models import torch_import
from jaxrl.trainer.engine_choice import with_backend
from tests import tiny

NOTICE = "runs through transformers on the torch engine"


@pytest.fixture
def unknown(llama, tmp_path):
    """A Llama with an activation that the engines lack."""
    file = shutil.copytree(llama, tmp_path / "unknown") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"hidden_act": "relu"}))
    return file.parent


@pytest.mark.torch
@pytest.mark.parametrize(
    ("settings", "task", "expected"),
    [
        ([], "train", "auto"),
        (["model.path=UNKNOWN"], "generate", "torch"),
        (["model.path=ADAPTER"], "train", "torch"),
        (["model.reference=UNKNOWN"], "evaluate", "torch"),
        (["algorithm={name: ppo, critic: separate, critic_from: UNKNOWN}"], "train", "torch"),
        (["algorithm={name: ppo, critic: separate, critic_from: UNKNOWN}"], "evaluate", "auto"),
        (["rewards=[{model: UNKNOWN}]"], "train", "auto"),  # transformers runs it beside JAX
        (["model.path=UNKNOWN", "backend=jax"], "train", "jax"),
    ],
)
def test_any_role_of_the_task_decides(configure, unknown, tmp_path, settings, task, expected):
    adapter = tiny.save_adapter(tmp_path / "adapter", unknown)
    settings = [x.replace("UNKNOWN", str(unknown)).replace("ADAPTER", str(adapter)) for x in settings]
    assert with_backend(configure("backend=auto", "algorithm.name=grpo", *settings), task).backend == expected


def test_without_torch_it_says_what_to_install(configure, unknown, monkeypatch):
    monkeypatch.setattr(torch_import, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r'sets hidden_act to relu.* torch engine.* Run `pip install "\.\[torch\]"`'):
        jaxrl.train(configure("backend=auto", f"model.path={unknown}"))


def test_a_tpu_is_refused(configure, unknown):
    with pytest.raises(InputError, match="does not run on a TPU"):
        with_backend(configure("backend=auto", "device=tpu", f"model.path={unknown}"))


@pytest.mark.torch
def test_jax_is_refused_when_it_is_asked_for(configure, unknown):
    with pytest.raises(InputError, match=r"JAX cannot run it\. With backend=torch or auto"):
        jaxrl.train(configure(f"model.path={unknown}"))


@pytest.mark.long
@pytest.mark.torch
def test_each_command_says_so_once(configure, unknown, tmp_path, capsys):
    job, rows = [str(configure.path), "backend=auto", f"model.path={unknown}"], str(tmp_path / "prompts.jsonl")
    for command in (
        ["check", *job],
        ["plan", *job, "--devices", "1xa100-80gb"],
        ["train", *job, "train.steps=1"],
        ["train", *job],  # a resume
        ["eval", *job],
        ["generate", str(tmp_path / "run/checkpoints/2"), rows, "rollout.max_new_tokens=2"],
    ):
        assert main(command) == 0
        assert capsys.readouterr().err.count(NOTICE) == 1, command
