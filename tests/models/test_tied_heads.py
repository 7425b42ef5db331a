"""A model whose config says that it is tied is read by what its files hold, as transformers reads it."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxrl
from jaxrl.api import run_on_backend
from jaxrl.cli import main
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.errors import InputError
from jaxrl.formats import huggingface
from jaxrl.formats.names import EMBEDDING, HEAD
from jaxrl.models.model import ModelFiles
from jaxrl.run.folder import RunFolder
from jaxrl.trainer.job import prepare
from jaxrl.trainer.models import find_models
from jaxrl.trainer.resuming import resumes_tied
from tests import tiny
from tests.models.test_adapters import assert_same_logprobs, loaded, with_adapter


def with_head(folder, change):
    """A tied model that stores a head too, whose last row differs by `change`."""
    tensors = load_file(tiny.save_model(folder, tie_word_embeddings=True) / "model.safetensors")
    tensors[HEAD] = tensors[EMBEDDING].copy()
    tensors[HEAD][-1] += change * np.arange(32)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize(("change", "is_tied"), [(0, True), (1e-4, False)])
def test_any_differing_row_unties_the_head(configure, tmp_path, monkeypatch, capsys, change, is_tied):
    monkeypatch.setattr(huggingface, "ROWS_AT_ONCE", 5)
    setup = find_models(configure(f"model.path={with_head(tmp_path / 'model', change)}"))
    assert setup.policy.base.architecture.tied_head == is_tied
    assert ("holds one of its own" in capsys.readouterr().err) != is_tied


def test_a_hub_model_that_stores_no_head_is_not_downloaded_to_find_out(tmp_path, monkeypatch):
    config = json.loads((tiny.save_model(tmp_path, tie_word_embeddings=True) / "config.json").read_text())
    header = SimpleNamespace(tensors=load_file(tmp_path / "model.safetensors"))
    (tmp_path / "model.safetensors").unlink()
    monkeypatch.setattr("huggingface_hub.HfApi.parse_safetensors_file_metadata", lambda *_, **__: header)
    monkeypatch.setattr("jaxrl.models.model.download", lambda *_, **__: pytest.fail("the weights were fetched"))
    files = ModelFiles("model.path", "owner/name", "commit", tmp_path, config, is_remote=True)
    assert files.with_head_as_stored().architecture.tied_head


def test_a_tied_model_may_store_only_its_head(configure, tmp_path):
    file = with_head(tmp_path / "model", 0) / "model.safetensors"
    save_file(tensors := {name: x for name, x in load_file(file).items() if name != EMBEDDING}, file)
    base = find_models(configure(f"model.path={file.parent}")).policy.base
    base.require_fit()
    assert base.architecture.tied_head and np.array_equal(base.weights[EMBEDDING].whole(), tensors[HEAD])


def without_key(file, key="is_untied"):
    file.write_text(json.dumps({name: x for name, x in json.loads(file.read_text()).items() if name != key}))


@pytest.mark.parametrize(("stamp", "is_tied"), [({"step": 2}, True), ({"step": 2, "is_untied": True}, False)])
def test_a_trained_model_opens_and_converts_with_the_head_that_it_was_trained_with(configure, tmp_path, stamp, is_tied):
    (with_head(folder := tmp_path / "model", 0.02) / "jaxrl.json").write_text(json.dumps(stamp))
    assert find_models(configure(f"model.path={folder}")).policy.base.architecture.tied_head == is_tied
    assert main(["convert", "to-hf", str(folder), str(tmp_path / "exported")]) == 0
    assert (HEAD not in load_file(tmp_path / "exported/model.safetensors")) == is_tied


def test_a_run_that_does_not_record_an_untied_head_goes_on_tied(configure, tmp_path, capsys):
    config = configure(f"model.path={with_head(tmp_path / 'model', 0.02)}")
    with (folder := RunFolder(config.output_dir)).claim(run_on_backend(config, prepare).identity, 2):
        folder.record_step({"step": 1, "seconds": 1.0}, [])
    without_key(folder.path / "run.json")
    setup = find_models(config, keeps_tied=resumes_tied(config, folder, overwrite=False))
    assert setup.policy.base.architecture.tied_head and "It stays tied" in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.parametrize("lora", ["null", "{rank: 4, alpha: 8}"])
def test_a_run_that_was_trained_tied_resumes_opens_and_exports_tied(configure, tmp_path, monkeypatch, capsys, lora):
    settings = [*configure.using("sft"), f"model.lora={lora}", f"model.path={with_head(tmp_path / 'model', 0.02)}"]
    with monkeypatch.context() as released:
        released.setattr(ModelFiles, "has_unused_head", lambda _: False)
        whole = jaxrl.train(configure(*settings, "train.save_every=1"))
    run = shutil.copytree(whole, tmp_path / "cut", ignore=shutil.ignore_patterns("2", "final"))
    for file in (run / "run.json", whole / "final/jaxrl.json"):
        without_key(file)
    config = configure(*settings, f"output_dir={run}")
    assert resumes_tied(config, RunFolder(str(run)), overwrite=True)

    jaxrl.train(config)
    assert "It stays tied" in capsys.readouterr().err and tiny.outcome(run) == tiny.outcome(whole)
    assert not resumes_tied(config, RunFolder(str(run)), overwrite=True)
    for number, saved in enumerate((whole / "final", run / "checkpoints/2")):
        assert find_models(configure(f"model.path={saved}")).policy.base.architecture.tied_head
        output = tmp_path / f"exported{number}"
        assert main(["convert", "to-hf", str(saved), str(output), *["--merge"] * (lora != "null")]) == 0
        assert HEAD not in load_file(output / "model.safetensors")
        assert json.loads((output / "config.json").read_text())["tie_word_embeddings"]


def test_another_network_is_refused_before_the_folder_changes(configure, tmp_path):
    job = run_on_backend(configure(f"model.path={with_head(tmp_path / 'model', 0.02)}"), prepare).identity
    with (folder := RunFolder(str(tmp_path / "run"))).claim(job, 2):
        folder.record_step({"step": 1, "seconds": 1.0}, [])
    assert folder.job().is_untied and not resumes_tied(job.config, folder, overwrite=False)
    before = tiny.snapshot(folder.path)
    for other, difference in (
        (replace(job, shapes=job.shapes | {"policy/more": "2x3"}), "policy/more was absent, and is now 2x3"),
        (replace(job, is_untied=False), "the head was untied, and is now tied"),
    ):
        with pytest.raises(InputError, match=difference), folder.claim(other, 2):
            pass
    assert tiny.snapshot(folder.path) == before


@pytest.mark.torch
def test_the_policy_and_the_reference_use_the_stored_head(configure, backend, tmp_path):
    engine = configure.job(f"model.path={(folder := with_head(tmp_path / 'model', 0.02))}").engine
    for role in (POLICY, REFERENCE):
        assert_same_logprobs(engine.forward(role, tiny.random_batch(2)).logprobs, loaded(folder))


@pytest.mark.torch
@pytest.mark.parametrize(
    ("engine", "lora"), [("torch", "null"), tiny.long("jax", "null"), tiny.long("torch", "{}"), tiny.long("jax", "{}")]
)
def test_the_head_survives_checkpoints_and_the_export(configure, tmp_path, engine, lora):
    folder = with_head(tmp_path / "model", 0.02)
    settings = [*configure.using("sft"), f"backend={engine}", f"model.lora={lora}"]
    run = jaxrl.train(configure(*settings, f"model.path={folder}"))
    again = configure.job(*settings, f"model.path={run / 'checkpoints' / '2'}").engine
    theirs = loaded(run / "final") if lora == "null" else with_adapter(folder, run / "final")
    assert_same_logprobs(again.forward(POLICY, tiny.random_batch(2)).logprobs, theirs)
    assert lora != "null" or json.loads((run / "final" / "config.json").read_text())["tie_word_embeddings"] is False


@pytest.mark.torch
@pytest.mark.long
def test_a_family_that_only_transformers_knows_uses_the_stored_head(configure, family, tmp_path):
    import torch

    model = loaded(folder := shutil.copytree(family("GPT-2"), tmp_path / "model"))
    for file in folder.glob("model*"):
        file.unlink()
    tensors = {name: x.clone().numpy() for name, x in model.state_dict().items()}
    save_file(tensors | {HEAD: torch.randn_like(model.lm_head.weight).numpy()}, folder / "model.safetensors")
    engine = configure.job(*configure.using("sft"), "backend=torch", f"model.path={folder}").engine
    assert_same_logprobs(engine.forward(POLICY, tiny.random_batch(2)).logprobs, loaded(folder))
