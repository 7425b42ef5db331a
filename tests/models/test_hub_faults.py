"""Hubs that fail: the Hugging Face hub as a stand-in on loopback, and ModelScope as a stand-in for its library."""

import json
import logging
import shutil
import sys
import time
from fnmatch import fnmatch
from itertools import repeat
from types import SimpleNamespace

import pytest
from huggingface_hub import close_session, constants, hf_hub_download

import jaxrl
from jaxrl.config.data import DataConfig
from jaxrl.data.sources.mixing import open_rows
from jaxrl.errors import InputError, warn_once
from jaxrl.models.hub import split_revision
from jaxrl.trainer.models import find_models
from jaxrl.trainer.saved_models import open_model
from tests import tiny
from tests.stand_in_hub import FIRST, SECOND, TOKEN, serving

SET = pytest.param("set", marks=[pytest.mark.torch, pytest.mark.long])
KINDS = ["model", tiny.long("adapter"), tiny.long("scorer"), SET]
CONTENT, LISTING = r"GET .*\.(safetensors|jsonl)$", " /api/"


@pytest.fixture(scope="module")
def repositories(llama, reward_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("repositories")
    model = shutil.copytree(llama, folder / "model")
    (model / "generation_config.json").write_text('{"eos_token_id": [7]}')
    (rows := folder / "set").mkdir()
    for shard in "ab":
        tiny.write_rows(rows / f"train-{shard}.jsonl", [{"prompt": shard}])
    adapter = tiny.save_adapter(folder / "adapter", llama)
    return {"org/model": model, "org/adapter": adapter, "org/scorer": reward_model, "org/set": rows}


@pytest.fixture
def hub(repositories, tmp_path, monkeypatch):
    """The stand-in is also the proxy for every other host, so that no request can leave this machine."""
    with serving(dict(repositories)) as server:
        address, server.pauses = f"127.0.0.1:{server.server_port}", []
        for name, value in {"http_proxy": address, "https_proxy": address, "no_proxy": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        for name, value in {"CACHE": str(tmp_path / "hub"), "OFFLINE": False, "DISABLE_TELEMETRY": True}.items():
            monkeypatch.setattr(constants, f"HF_HUB_{name}", value)
        monkeypatch.setattr(time, "sleep", server.pauses.append)
        point_at(f"http://{address}", monkeypatch)
        yield server
        close_session()


def point_at(url, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    close_session()
    warn_once.cache_clear()


@pytest.fixture
def read(tmp_path, monkeypatch):
    """Reads all of a kind of repository, from the hub or from a folder."""

    def read(kind, folder=None):
        name = str(folder or f"org/{kind}")
        if kind != "set":
            return open_model("model.path", name).fingerprint()
        from datasets import config

        settings = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_OFFLINE": constants.HF_HUB_OFFLINE}
        settings["HUB_DATASETS_URL"] = constants.ENDPOINT + "/datasets/{repo_id}/resolve/{revision}/{path}"
        settings |= {"HF_DATASETS_CACHE": tmp_path / "sets", "USE_PARQUET_EXPORT": False}  # that asks another host
        for setting, value in settings.items():
            monkeypatch.setattr(config, setting, value)
        return [row.content for row in open_rows("data.train", DataConfig(train=name))]

    return read


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("where", "fault"), [(CONTENT, "cut"), (CONTENT, 429), (LISTING, 429)])
def test_a_fault_that_passes_changes_nothing(hub, repositories, read, kind, where, fault):
    hub.faults[where] = iter([fault] * 2)
    assert read(kind) == read(kind, repositories[f"org/{kind}"])
    assert fault != 429 or sum(pause >= 7 for pause in hub.pauses) == 2, "it waits for as long as Retry-After asks"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("where", "fault", "message"),
    [(CONTENT, "cut", "cut short|peer closed"), (LISTING, 429, "the rate"), ("", "html", "login"), ("", 503, "503")],
)
def test_a_fault_that_lasts_is_named_and_spoils_no_cache(hub, repositories, read, kind, where, fault, message):
    hub.faults[where] = repeat(fault)
    with pytest.raises(InputError, match=message):
        read(kind)
    hub.faults.clear()
    assert read(kind) == read(kind, repositories[f"org/{kind}"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_proxy_that_refuses_is_named_and_the_cache_still_serves(hub, read, monkeypatch, kind):
    with monkeypatch.context() as patch, pytest.raises(InputError, match="the proxy refused"):
        point_at("https://mirror.invalid", patch)
        read(kind)
    expected = read(kind)
    point_at("https://mirror.invalid", monkeypatch)
    assert read(kind) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_mirror_needs_no_tree_api(hub, repositories, read, kind):
    hub.faults["/(tree|paths-info)/"] = repeat(404)
    assert read(kind) == read(kind, repositories[f"org/{kind}"])


def test_a_mirror_may_have_only_the_tree_api(hub, repositories, read):
    hub.names_files = False
    assert read("model") == read("model", repositories["org/model"])


@pytest.mark.parametrize("kind", KINDS)
def test_the_cache_serves_offline(hub, read, monkeypatch, kind):
    with monkeypatch.context() as patch, pytest.raises(InputError, match="HF_HUB_OFFLINE is set"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        read(kind)
    expected = read(kind)
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read(kind) == expected and not hub.requests


def test_a_file_that_the_cache_lacks_is_fetched_or_else_named(hub, read, tmp_path, monkeypatch, capsys):
    expected = read("model")
    (snapshot,) = tmp_path.glob("hub/*/snapshots/*")
    (snapshot / "generation_config.json").unlink()
    assert 7 in open_model("model.path", "org/model", snapshot.name).base.eos_ids()

    (snapshot / "generation_config.json").unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read("model") == read("model") == expected
    assert capsys.readouterr().err.count("lacks generation_config.json. The stop tokens that it lists are left") == 1
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"the cache lacks model\.safetensors, and HF_HUB_OFFLINE is set"):
        read("model")


def test_a_cache_that_transformers_filled_may_lack_stop_tokens(hub, read, monkeypatch, capsys):
    for file in ("config.json", "model.safetensors"):
        hf_hub_download("org/model", file)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    read("model")
    assert capsys.readouterr().err.count("has no generation_config.json") == 1


def test_no_retry_quotes_the_password_of_a_mirror(hub, read, monkeypatch, capsys):
    point_at(constants.ENDPOINT.replace("//", "//me:secret@"), monkeypatch)
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "handlers", [logging.StreamHandler(sys.stderr)])
    hub.faults[CONTENT] = repeat("cut")
    with pytest.raises(InputError) as refusal:
        read("model")
    assert "resume" in (printed := capsys.readouterr().err) and "secret" not in f"{printed}{refusal.value}"


def test_an_adapter_that_names_the_branch_master_gets_the_default_one(hub, tmp_path, repositories):
    adapter = shutil.copytree(repositories["org/adapter"], tmp_path / "adapter")
    settings = json.loads((file := adapter / "adapter_config.json").read_text())
    file.write_text(json.dumps(settings | {"base_model_name_or_path": "org/model", "revision": "master"}))
    assert open_model("model.path", str(adapter)).base.revision == hub.main


def test_an_adapter_at_a_revision_is_recorded_so_that_another_host_finds_it(hub, configure, llama, tmp_path):
    hub.commits[SECOND], hub.main = {"org/adapter": tiny.save_adapter(tmp_path / "later", llama, rank=2)}, SECOND
    first = find_models(configure("model.path=org/adapter", f"model.revision={FIRST}"))
    assert (first.config.model.path, first.config.model.adapter) == (str(llama), f"org/adapter@{FIRST}")
    shutil.rmtree(constants.HF_HUB_CACHE)
    again = find_models(first.config)
    assert again.config.model.lora.rank == 4 and again.policy.fingerprint() == first.policy.fingerprint()


class ModelScope:
    """What `import modelscope` gives. As in its release 1.38, a file that fails to download is only logged."""

    def __init__(self, repositories, cache):
        self.repositories, self.cache, self.lost, self.is_down = repositories, cache, set(), False

    def snapshot_download(self, name, revision=None, repo_type="model", allow_patterns=("*",), local_files_only=False):
        folder = self.cache / name
        if local_files_only:
            return str(folder.resolve(strict=True))
        for file in {entry["Path"] for entry in self.get_model_files(name)} - self.lost:
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                folder.mkdir(parents=True, exist_ok=True)
                shutil.copy(self.repositories[name] / file, folder)
        return str(folder)

    def HubApi(self):
        return SimpleNamespace(get_model_files=self.get_model_files, get_dataset_files=self.get_model_files)

    def get_model_files(self, name, **_):
        if self.is_down:
            raise ConnectionError
        return [{"Path": file.name} for file in self.repositories[name].iterdir()]


@pytest.fixture
def modelscope(repositories, tmp_path, monkeypatch):
    monkeypatch.setenv("USE_MODELSCOPE_HUB", "1")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setitem(sys.modules, "modelscope", library := ModelScope(repositories, tmp_path / "modelscope"))
    return library


ON_MODELSCOPE = [
    ("model", "org/model", "generation_config.json"),
    pytest.param("set", "modelscope:org/set", "train-b.jsonl", marks=SET.marks),
]


@pytest.mark.parametrize(("kind", "name", "file"), ON_MODELSCOPE)
def test_a_file_that_modelscope_leaves_out_is_named(modelscope, repositories, read, kind, name, file):
    modelscope.lost = {file}
    with pytest.raises(InputError, match=f"ModelScope did not serve {file}"):
        read(kind, name)
    modelscope.is_down = True
    with pytest.raises(InputError, match="the cache lacks"):
        read(kind, name)
    modelscope.lost, modelscope.is_down = set(), False
    assert read(kind, name) == read(kind, repositories[f"org/{kind}"])


@pytest.mark.parametrize(("kind", "name", "file"), ON_MODELSCOPE)
def test_modelscope_serves_from_its_cache_offline(modelscope, read, monkeypatch, kind, name, file):
    expected, modelscope.is_down = read(kind, name), True
    assert read(kind, name) == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    modelscope.HubApi = pytest.fail
    assert read(kind, name) == expected


def test_an_adapter_is_not_given_the_default_branch_of_modelscope(modelscope, monkeypatch):
    revisions = [open_model("model.path", "org/model", asked).base.revision for asked in (None, "master", "v1")]
    assert revisions == [None, None, "v1"]
    monkeypatch.setitem(sys.modules, "modelscope", None)
    with pytest.raises(InputError, match="pip install modelscope"):
        open_model("model.path", "org/model")


@pytest.mark.long
def test_a_run_stays_with_the_commit_of_its_teacher(hub, configure, tmp_path):
    assert split_revision(f"gpt2@{FIRST}") == ("gpt2", FIRST)  # the oldest models have no owner
    name = "org/teacher"
    hub.commits[FIRST][name] = tiny.save_model(tmp_path / "first", seed=6)
    settings = (f"algorithm={{name: distill, teacher: {name}}}",)
    run = jaxrl.train(configure(*settings, "train.steps=1"))
    hub.commits[SECOND], hub.main = {name: tiny.save_model(tmp_path / "second", seed=7)}, SECOND
    jaxrl.train(configure(*settings, "train.steps=2"))
    assert jaxrl.load_config(run / "config.yaml").algorithm.teacher == f"{name}@{FIRST}"
