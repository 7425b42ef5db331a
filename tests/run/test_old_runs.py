"""Run folders that a release wrote. They are never written anew: a new format gets a folder of its own."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxrl.cli.main import main
from tests import tiny

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("written_by", ["jax", pytest.param("torch", marks=pytest.mark.torch)])
@pytest.mark.parametrize("version", [path.name for path in FIXTURES.glob("format-*")])
def test_it_opens_exports_and_goes_on_as_it_did_then(tmp_path, monkeypatch, version, written_by):
    monkeypatch.chdir(shutil.copytree(FIXTURES / version, tmp_path / "copy"))
    assert main(["report", written_by]) == main(["convert", "to-hf", f"{written_by}/checkpoints/2", "exported"]) == 0
    np.testing.assert_equal(*(load_file(f"{x}/adapter_model.safetensors") for x in ("exported", f"{written_by}/final")))

    assert main(["train", f"{written_by}/config.yaml", "train.steps=4"]) == 0
    for found, expected in zip(
        tiny.metrics_of(Path(written_by)), tiny.read_rows(Path("four_steps.jsonl")), strict=True
    ):
        assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4)
