"""Against a mirror on loopback, in child processes: huggingface_hub reads its variables once, on import."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml

from tests import tiny
from tests.stand_in_hub import FIRST, SECOND, TOKEN, serving

pytestmark = [pytest.mark.slow, pytest.mark.system]


@pytest.fixture
def hub(llama, tmp_path):
    """It has one gated model."""
    with serving({"org/tiny": llama}) as server:
        server.is_gated = True
        yield server


@pytest.fixture
def launch(hub, configure, tmp_path):
    def launch(*overrides, command=None, **variables):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
            "JAX_NUM_CPU_DEVICES": "1",
        }
        command = [
            sys.executable,
            "-m",
            *(command or ["jaxrl.launch", configure.path, "model.path=org/tiny", *overrides]),
        ]
        result = subprocess.run(command, env=environment | variables, capture_output=True, text=True)
        assert TOKEN not in result.stdout + result.stderr and "Traceback" not in result.stderr
        return result.returncode, result.stderr

    return launch


def test_a_model_that_cannot_be_fetched_says_why(launch):
    for (status, message), expected in (
        (launch(), "is gated"),
        (launch("model.path=org/other"), "neither a folder nor a model on the hub"),
        (launch("model.path=org/other", HF_HUB_OFFLINE="1"), "HF_HUB_OFFLINE is set"),
    ):
        assert status == 2 and expected in message


def test_a_run_stays_on_its_commit_and_goes_on_offline(hub, launch, tmp_path):
    assert launch("data.max_prompt_tokens=1", HF_TOKEN=TOKEN)[0] == 2
    assert not any(path.endswith(".safetensors") for path in hub.requests), "bad data must not cost a download"
    assert launch("train.steps=1", HF_TOKEN=TOKEN)[0] == 0

    hub.commits[SECOND], hub.main = {"org/tiny": tiny.save_model(tmp_path / "retrained", seed=9)}, SECOND
    assert launch("train.steps=2", HF_TOKEN=TOKEN)[0] == 0
    hub.requests.clear()
    assert launch("train.steps=3", HF_HUB_OFFLINE="1")[0] == 0
    assert not hub.requests
    status, message = launch("train.steps=4", "model.revision=main", HF_TOKEN=TOKEN)
    assert status == 2 and "the content of model.path differs" in message

    run = tmp_path / "run"
    assert yaml.safe_load((run / "config.yaml").read_text())["model"]["revision"] == FIRST
    adapter = json.loads((run / "final" / "adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == ("org/tiny", FIRST)
    assert not any(TOKEN.encode() in path.read_bytes() for path in run.rglob("*") if path.is_file())


@pytest.mark.parametrize("kind", ["model", "adapter", pytest.param("pickle", marks=pytest.mark.torch)])
def test_the_converter_takes_a_hub_id(hub, launch, llama, tmp_path, kind):
    if kind == "adapter":
        hub.commits[FIRST]["org/tiny"] = tiny.save_adapter(tmp_path / "adapter", llama)
    if kind == "pickle":
        import torch
        from safetensors.torch import load_file

        hub.commits[FIRST]["org/tiny"] = shutil.copytree(
            llama, tmp_path / "pickled", ignore=shutil.ignore_patterns("*.safetensors")
        )
        torch.save(load_file(llama / "model.safetensors"), tmp_path / "pickled" / "pytorch_model.bin")
    command = ["converters", "diff", "org/tiny", tmp_path / "adapter" if kind == "adapter" else llama]
    status, message = launch(command=command, HF_TOKEN=TOKEN)
    assert status == 0, message


def test_a_cache_that_lacks_files_is_used_with_one_warning_that_names_them(hub, launch, tmp_path):
    assert launch("data.max_prompt_tokens=1", HF_TOKEN=TOKEN)[0] == 2  # it fetches all but the weights
    next(tmp_path.glob("hf/hub/*/snapshots/*/tokenizer.json")).unlink()
    status, message = launch(HF_HUB_OFFLINE="1")
    assert message.count("org/tiny is read from the cache, which lacks tokenizer.json.") == 1, message
    assert status == 2 and "has no tokenizer.json" in message
