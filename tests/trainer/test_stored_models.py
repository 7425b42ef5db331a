"""Models on an object store give what the same folders give on a disk."""

import json
import math
import shutil

import pytest

import jaxrl
from jaxrl.errors import InputError
from jaxrl.trainer.models import check_weights, find_models
from jaxrl.trainer.saved_models import open_model
from tests import tiny
from tests.stand_in_store import StandInFileSystem


@pytest.fixture
def downloads(monkeypatch):
    """The names of the objects that were downloaded whole."""
    names, get_file = [], StandInFileSystem.get_file

    def recording(fs, path, file):
        names.append(path.removeprefix("bucket/"))
        get_file(fs, path, file)

    monkeypatch.setattr(StandInFileSystem, "get_file", recording)
    return names


def weights_among(names):
    return sorted(name for name in names if not name.endswith((".json", ".jinja")))


def test_each_model_of_a_job_may_be_on_a_store_and_its_weights_come_last(
    store, configure, reward_model, tmp_path, downloads
):
    tied = tiny.save_model(tmp_path / "tied", tie_word_embeddings=True)  # only its tensors' names tell if it is
    folders = {"tied": tied, "adapter": tiny.save_adapter(tmp_path / "adapter", tied), "scorer": reward_model}
    folders["reference"] = tiny.save_model(tmp_path / "reference", seed=3)
    urls = {name: store.put(folder, name) for name, folder in folders.items()}
    job = "model.path={tied};model.adapter={adapter};model.reference={reference};rewards.0={{model: '{scorer}'}}"
    local, remote = (configure(*job.format(**places).split(";")) for places in (folders, urls))

    find_models(remote, meta=True)
    assert not weights_among(downloads)
    setup = find_models(remote)
    assert weights_among(downloads) == ["adapter/adapter_model.safetensors"]
    check_weights(setup)
    expected = {role: model.fingerprint() for role, model in find_models(local).models.items()}
    assert {role: model.fingerprint() for role, model in setup.models.items()} == expected
    assert len(downloads) == len(set(downloads)) and str(store.folder) not in setup.config.model_dump_json()


@pytest.mark.parametrize(
    "setting",
    ["model.path=", "model.adapter=", "model.reference=", "rewards.0={model: ", "data.train=", "data.image_dir="],
)
def test_a_url_with_a_secret_is_refused_and_not_repeated(store, configure, tmp_path, capsys, setting):
    for url in ("stand-in://me:hunter2@bucket/x", "stand-in://bucket/x?sig=hunter2"):
        with pytest.raises(InputError, match="cannot hold credentials") as refusal:
            jaxrl.train(configure(f"{setting}'{url}'}}" if "{" in setting else setting + url))
        assert "hunter2" not in f"{refusal.value}{capsys.readouterr()}" and not (tmp_path / "run").exists()


def test_a_file_or_nothing_is_no_model(store, llama):
    url = store.put(llama, "model")
    for name, message in {f"{url}/model.safetensors": "is a file", f"{url}s": "there is nothing at"}.items():
        with pytest.raises(InputError, match=message):
            open_model("model.path", name)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", pytest.param("torch", marks=[pytest.mark.torch, pytest.mark.long])])
def test_a_run_records_urls_and_resumes_from_an_empty_cache(store, configure, backend, llama, tmp_path):
    job = configure.using("sft")
    local = jaxrl.train(configure(*job, f"output_dir={tmp_path / 'local'}"))
    model, rows = store.put(llama, "model"), store.put(tmp_path / "pairs.jsonl", "pairs.jsonl")
    run = jaxrl.train(configure(*job, f"model.path={model}", f"data.train={rows}", "train.steps=1"))
    shutil.rmtree(store.folder / "cache")
    jaxrl.train(jaxrl.load_config(run / "config.yaml", "train.steps=2"))

    assert tiny.metrics_of(run) == tiny.metrics_of(local)
    ours, theirs = ({x.name: x.read_bytes() for x in (folder / "final").iterdir()} for folder in (run, local))
    assert json.loads(ours.pop("adapter_config.json"))["base_model_name_or_path"] == model
    assert ours == {name: content for name, content in theirs.items() if name != "adapter_config.json"}
    assert not [path for path, content in tiny.snapshot(run).items() if str(store.folder).encode() in content]

    store.file("pairs.jsonl").write_text(store.file("pairs.jsonl").read_text().replace(" a", " b"))
    with pytest.raises(InputError, match=r"the content of data\.train differs"):
        jaxrl.train(jaxrl.load_config(run / "config.yaml", "train.steps=3"))


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("kind", ["adapter", "whole", "reward"])
def test_the_models_of_a_run_open_from_a_store(store, configure, tmp_path, downloads, kind):
    tied = store.put(tiny.save_model(tmp_path / "tied", tie_word_embeddings=True), "tied")
    job = [*configure.using("reward" if kind == "reward" else "sft"), "train.steps=1", f"model.path={tied}"]
    run = jaxrl.train(configure(*job, *["model.lora=null"] * (kind != "adapter")))
    url, key = store.put(run, "run"), "rewards.0.model" if kind == "reward" else "model.path"
    shutil.rmtree(store.folder / "cache")
    downloads.clear()

    for name in ("final", "checkpoints/1"):
        config = configure(f"rewards.0={{model: '{url}/{name}'}}" if kind == "reward" else f"{key}={url}/{name}")
        find_models(config, meta=True)
        assert kind == "adapter" or find_models(config)
    assert not weights_among(downloads)
    for name in ("final", "checkpoints/1"):
        remote, local = open_model(key, f"{url}/{name}"), open_model(key, str(run / name))
        assert remote.fingerprint() == local.fingerprint()
        assert remote.base.name == (tied if kind == "adapter" else f"{url}/{name}")
        if kind == "whole":  # its reference is the model that its run started from
            jobs = (configure(*configure.using("dpo"), f"model.path={place}/{name}") for place in (url, run))
            found, expected = (jaxrl.evaluate(config)["eval/loss"] for config in jobs)
            assert found == expected != pytest.approx(math.log(2))

    with pytest.raises(InputError, match="is a run folder"):
        open_model(key, url)
    store.file("run/checkpoints/1/algorithm.safetensors").write_bytes(b"damaged")
    with pytest.raises(InputError, match=f"{url}/checkpoints/1/algorithm.safetensors is missing or damaged"):
        open_model(key, f"{url}/checkpoints/1").fingerprint()
