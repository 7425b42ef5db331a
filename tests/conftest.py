import gc
import os
from functools import cache
from importlib import metadata
from pathlib import Path

# Before JAX is imported, here and in every child process.
if os.environ.setdefault("JAXRL_TEST_DEVICE", "cpu") == "cpu":
    os.environ["JAX_PLATFORMS"] = "cpu"
    # For tiny models, LLVM's optimisations take far longer than they save. XLA's own passes still run.
    flags = ["backend_optimization_level=0", "llvm_disable_expensive_passes=true", "cpu_parallel_codegen_split_count=1"]
    flags += ["cpu_use_fusion_emitters=false"] * metadata.version("jaxlib").startswith("0.10.")
    os.environ.setdefault("XLA_FLAGS", " ".join(f"--xla_{flag}" for flag in flags))
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the engines and the test processes share a GPU
os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch's threads would spin against the other test process
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".cache" / "compiled"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")

import jax
import psutil
import pytest

from jaxrl.jax_backend import devices
from jaxrl.jax_backend.devices import find_devices
from jaxrl.models.versions import OldTransformers
from tests import tiny, warm
from tests.models import chatglm, small
from tests.served import audit, serve  # noqa: F401  (fixtures)
from tests.stand_in_store import store  # noqa: F401  (a fixture)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that JAX, torch and transformers have imported


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """In `make test-oldest`, a test of what jaxrl refuses there is skipped, with the refusal as its reason."""
    try:
        return (yield)
    except OldTransformers as refusal:
        if not os.environ.get("JAXRL_TEST_OLDEST"):
            raise
        pytest.skip(str(refusal))


@pytest.fixture(autouse=True)
def use_devices(monkeypatch):
    """Runs see one device, unless a test asks for more."""

    def use(count):
        monkeypatch.setattr(devices, "find_devices", lambda device: find_devices(device)[:count])

    use(1)
    return use


@pytest.fixture(autouse=True)
def end_processes():
    yield
    while warm.started:
        warm.started.pop().kill()


@pytest.fixture(autouse=True, scope="module")
def release_programs():
    """Each compiled kernel is a memory mapping, and Linux ends a process that has 65,530 of them."""
    if psutil.LINUX and len(Path("/proc/self/maps").read_bytes().splitlines()) > 25_000:
        jax.clear_caches()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def reward_model(tmp_path_factory):
    """Of another family and hidden size than the policy, with other ids for the same words and another template."""
    return tiny.save_model(
        tmp_path_factory.mktemp("reward"),
        words=tiny.WORDS[::-1],
        template="{% for m in messages %}{{ m.content }} <end> {% endfor %}<user>",
        seed=1,
        model_type="qwen2",
        hidden_size=48,
        architectures=["Qwen2ForSequenceClassification"],
        id2label={"0": "LABEL_0"},
        pad_token_id=0,
    )


@pytest.fixture(params=["jax", pytest.param("torch", marks=pytest.mark.torch)])
def backend(request):
    """A test that uses it runs on each engine."""
    return request.param


@pytest.fixture
def configure(llama, tmp_path, request):
    """Makes the config of a small job from overrides, written as on the command line."""
    backend = request.getfixturevalue("backend") if "backend" in request.fixturenames else "jax"
    return tiny.Configure(tiny.save_job(tmp_path, llama, backend))


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """The folder of a family's small model."""

    @cache
    def family(name):
        folder = tmp_path_factory.mktemp("family")
        return chatglm.save(folder) if name == "chatglm" else small.save(folder, name)

    return family


@pytest.fixture
def on(family, tmp_path):
    """The overrides for a job on a family's model, with images if it takes them."""

    def on(name):
        rows = small.save_rows(tmp_path, name in small.VISION_FAMILIES)
        return [f"model.path={family(name)}", f"data.train={rows}", "train.batch_size=4"]

    return on


@pytest.fixture(scope="session")
def delta_model(family, tmp_path_factory):
    """A small Qwen3.5 whose heads remember from a few tokens to hundreds, so that a lost state shows."""
    import torch

    model, folder = small.load(family("Qwen3.5 text"), "Qwen3.5 text"), tmp_path_factory.mktemp("delta")
    for layer in model.model.layers[::2]:
        layer.linear_attn.A_log.data = torch.tensor([-6.0, -4.0, -2.0, 2.0])
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder, (*tiny.WORDS, *"wxyz"), controls=small.CONTROLS)  # so that sampling rules no id out
    return folder
