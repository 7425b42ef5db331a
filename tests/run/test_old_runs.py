"""Run folders that a release wrote. They are never written anew: a new format gets a folder of its own."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxrl.cli import main
from jaxrl.run.final import damaged_file
from tests import tiny

FIXTURES = Path(__file__).parents[1] / "fixtures"
LOGS = ("metrics.jsonl", "samples.jsonl", "eval_samples.jsonl")


@pytest.mark.parametrize("written_by", ["jax", pytest.param("torch", marks=pytest.mark.torch)])
@pytest.mark.parametrize("version", [path.name for path in FIXTURES.glob("format-*")])
def test_it_opens_exports_and_goes_on_as_it_did_then(tmp_path, monkeypatch, version, written_by):
    monkeypatch.chdir(shutil.copytree(FIXTURES / version, tmp_path / "copy"))
    assert main(["report", written_by]) == main(["convert", "to-hf", f"{written_by}/checkpoints/2", "exported"]) == 0
    exported, final = (load_file(f"{path}/adapter_model.safetensors") for path in ("exported", f"{written_by}/final"))
    np.testing.assert_equal(exported, final)

    assert main(["train", f"{written_by}/config.yaml", "train.steps=4"]) == 0
    for found, expected in zip(
        tiny.metrics_of(Path(written_by)), tiny.read_rows(Path("four_steps.jsonl")), strict=True
    ):
        assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4)


def test_its_adapter_is_whole_without_a_generation_config(tmp_path):
    final = FIXTURES / "format-2/jax/final"
    (shutil.copytree(final, tmp_path / "fresh") / "generation_config.json").write_text('{"eos_token_id": 1}')
    assert damaged_file(final, tmp_path / "fresh") is None
    (tmp_path / "fresh/jaxrl.json").write_text('{"step": 2, "data": {}}')  # as a checkpoint is stamped now
    assert damaged_file(final, tmp_path / "fresh") == final / "generation_config.json"


@pytest.mark.parametrize(
    "name",
    [
        "xpo-jax",
        "grpo-jax",
        "sft-jax",
        pytest.param("xpo-torch", marks=pytest.mark.torch),
        pytest.param("dpo-torch", marks=pytest.mark.torch),
    ],
)
def test_an_interrupted_run_ends_as_it_would_have_then(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "interrupted", tmp_path / "copy"))
    released = {log: tiny.read_rows(Path(name, log)) for log in LOGS}

    assert main(["train", f"{name}/config.yaml"]) == 0

    resumed = {log: tiny.read_rows(Path(name, log)) for log in LOGS}
    # The timings show which steps were taken again.
    is_kept = [new == old for new, old in zip(resumed["metrics.jsonl"], released["metrics.jsonl"], strict=True)]
    assert is_kept == [True, True, False, False]
    for log in LOGS:
        for found, expected in zip(resumed[log], released[log], strict=True):
            assert found.keys() >= expected.keys()
            for key in (key for key in expected if "second" not in key):
                # The absolute part is for differences of log-probs, such as `kl`, which round as log-probs do.
                is_float = isinstance(expected[key], float)
                close = pytest.approx(expected[key], rel=1e-4, abs=2e-5) if is_float else expected[key]
                assert found[key] == close, f"{key} at step {expected['step']} of {log}"
    final = load_file(f"{name}/final/adapter_model.safetensors")
    tiny.assert_same_tensors(final, load_file(f"{name}.safetensors"), tolerance=1e-4)
