"""What can be shown of Ascend without one: runs on a simulated device, held against the real torch-npu wheel."""

import ast
import inspect
import json
import os
import re
import subprocess
import sys
import zipfile
from importlib import metadata, resources
from pathlib import Path

import pytest
import yaml
from filelock import FileLock

import jaxrl
from tests import offloaded, tiny
from tests.models import small

pytestmark = [pytest.mark.torch, pytest.mark.slow, pytest.mark.system]

ROOT = Path(__file__).parents[2]
TORCH_NPU = "2.13.0"
RELEASES = ("2.10.0", TORCH_NPU, "2.14.0")  # the oldest that we allow, that of the tests' torch, and the newest
KERNELS = "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml"
COMMON = ["backend=auto", "device=npu", "train.adam_eps=1e-4", "train.schedule=constant", "rollout.top_p=0.9"]
JOBS = {
    "ppo": ["algorithm.critic=separate", "train.remat=true", "rollout.top_k=12", "rollout.temperature=0.8"],
    "xpo": ["algorithm.name=xpo", *offloaded.FULL, offloaded.EVERYTHING],
}
FAMILIES = [
    ("chatglm", "ppo"),
    ("GLM-4", "{name: grpo, variant: gspo, group_size: 2, beta: 0.1}"),
    ("Qwen2.5-VL", "ppo", "model.vision_tower=full", "model.projector=lora", "train.learning_rate=1e-3"),
    ("PaliGemma", "sft", "model.lora=null", "train.learning_rate=1e-3"),
    ("PaliGemma 2", "online_dpo", "model.vision_tower=lora"),
    ("Qwen2-VL", "{name: rloo, group_size: 2}"),
    ("Idefics3", "reward"),
    ("Qwen3", "{name: dpo, loss: hinge}"),
    ("Qwen3.5", "{name: grpo, group_size: 2}", "model.lora=null", "train.learning_rate=1e-4"),
    ("Qwen3-MoE", "xpo", "model.lora.experts=true"),
    ("Qwen3-VL", "{name: rloo, group_size: 2}", "model.vision_tower=full", "train.learning_rate=1e-3"),
    ("Gemma 3", "online_dpo"),
]


@pytest.fixture(scope="module")
def wheel():
    with opened_wheel(TORCH_NPU) as archive:
        yield archive


def opened_wheel(release):
    """Downloaded and never installed: without CANN it would break `import torch`."""
    folder = ROOT / ".cache" / f"torch-npu-{release}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        if not any(folder.glob("*.whl")):
            target = ["--platform=manylinux_2_28_x86_64", "--only-binary=:all:", "--no-deps", f"--dest={folder}"]
            subprocess.run([sys.executable, "-m", "pip", "download", *target, f"torch-npu=={release}"], check=True)
    return zipfile.ZipFile(next(folder.glob("*.whl")))


def simulate(folder, chip, *commands, **variables):
    script = [sys.executable, Path(__file__).with_name("simulated_npu.py"), folder / "trace.json", chip]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), os.getenv("PYTHONPATH", "")])} | variables
    result = subprocess.run([*script, *map(json.dumps, commands)], env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads((folder / "trace.json").read_text()), result.stdout + result.stderr


def fallbacks(ops, calls, wheel):
    """The ops that would run on the CPU, by torch-npu's list of kernels."""
    listed = yaml.load(wheel.read(KERNELS), yaml.CSafeLoader)
    entries = [
        entry["func"] if isinstance(entry, dict) else entry for entry in listed["supported"] + listed["autograd"]
    ]
    native = {entry.partition("(")[0] for entry in entries}
    native |= {f"npu::{entry['func'].partition('(')[0]}" for entry in listed["custom"]}
    schemas = (resources.files("torchgen") / "packaged/ATen/native/native_functions.yaml").read_text()
    delegates = {
        entry.partition("(")[0]: found[1]
        for entry in schemas.split("\n- func: ")
        if (found := re.search(r"structured_delegate: (\S+)", entry))
    }

    def is_native(op):
        if op in native or op in delegates:
            return op in native or delegates[op] in native
        return calls[op] is not None and all(map(is_native, calls[op]))

    return sorted(op for op in ops if not is_native(op))


def public_names(wheel):
    """Those of `torch.npu`."""
    package = ast.parse(wheel.read("torch_npu/npu/__init__.py"))
    exported = next(ast.literal_eval(node.value) for node in package.body if ast.unparse(node).startswith("__all__ ="))
    return {*exported, *(Path(name).stem for name in wheel.namelist() if Path(name).parent == Path("torch_npu/npu"))}


def test_every_algorithm_runs_with_native_ops_and_real_names(configure, reward_model, on, tmp_path):
    def train(job, *settings):
        return ["train", str(configure.path), *COMMON, *JOBS[job], *settings]

    scored = f"rewards=[{{model: {reward_model}}}]"
    resumed = [train(job, scored, f"output_dir={tmp_path / job}", f"train.steps={n}") for job in JOBS for n in (2, 4)]
    narrow = train("ppo", "model.dtype=auto", "algorithm.critic=shared", "train.remat=false")
    others = {}
    for number, (name, algorithm, *training) in enumerate(FAMILIES):
        (folder := tmp_path / f"family{number}").mkdir()
        rows = small.save_rows(folder, name in small.VISION_FAMILIES)
        others[folder / "run"] = [*COMMON, *configure.using(algorithm), *on(name), f"data.train={rows}", *training]
    others |= {tmp_path / name: [*COMMON, *configure.using(name)] for name in (*tiny.PREFERENCES, "distill")}
    wide = tiny.save_model(tmp_path / "wide", hidden_size=64)
    for kind in ("nf4", "int8"):
        others[tmp_path / kind] = [*COMMON, *configure.using("sft"), f"model.path={wide}", f"model.quantization={kind}"]
    commands = [["train", str(configure.path), *settings, f"output_dir={run}"] for run, settings in others.items()]
    trace, printed = simulate(tmp_path, "Ascend910B3", *resumed, narrow, ["doctor", "kernels", "nf4"], *commands)
    assert trace["statuses"] == [0] * (6 + len(others)), printed
    for run, settings in others.items():
        tiny.assert_same_run(
            run, jaxrl.train(configure(*settings, "backend=torch", "device=cpu", f"output_dir={run}-cpu"))
        )
    assert printed.count("Resuming from the checkpoint of step 2") == 2
    assert "torch on 1 x Ascend910B3 in bfloat16" in printed and printed.count("  ok  ") == 3
    assert not trace["missed"] and not trace["imports_jax"]
    assert "self-test, so" not in printed and "could not be captured" not in printed
    for job, settings in JOBS.items():
        on_cpu = configure(*COMMON, *settings, scored, "backend=torch", "device=cpu", "train.steps=4")
        tiny.assert_same_run(
            tmp_path / job, jaxrl.train(on_cpu.model_copy(update={"output_dir": f"{tmp_path / job}-cpu"}))
        )

    print(f"{len(trace['ops'])} ops, and the names {trace['names']}")
    assert len(trace["ops"]) > 60 and "logcumsumexp" not in trace["ops"]
    sources = [*ROOT.glob("npu_backend/*.py"), *ROOT.glob("jaxrl/**/*.py")]
    written = {name for file in sources for name in re.findall(r"torch\.npu\.(\w+)", file.read_text())}
    assert written < set(trace["names"]) and "NPUGraph" in trace["names"]
    for release in RELEASES:
        with opened_wheel(release) as wheel:
            assert fallbacks([*trace["ops"], "logcumsumexp"], trace["calls"], wheel) == ["logcumsumexp"], release
            assert set(trace["names"]) <= public_names(wheel), release


@pytest.mark.parametrize("release", RELEASES)
def test_the_fused_ops_and_graphs_have_the_signatures_of_the_wheel(release):
    from tests.npu_backend import fused_ops, simulated_graphs

    with opened_wheel(release) as wheel:
        kernels, graphs = wheel.read(KERNELS).decode(), ast.parse(wheel.read("torch_npu/npu/graphs.py"))
    for name, schema in fused_ops.SCHEMAS.items():
        assert f"func: {name}{schema}\n" in kernels and f"func: {name}_backward(" in kernels
    classes = {node.name: node.body for node in graphs.body if isinstance(node, ast.ClassDef)}
    capture, graph = ({getattr(node, "name", ""): node for node in classes[name]} for name in ("graph", "NPUGraph"))
    arguments = [argument.arg for argument in capture["__init__"].args.args]
    assert arguments[2:] == list(inspect.signature(simulated_graphs.capture).parameters)[1:]
    assert {"pool", "replay"} <= graph.keys()


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("torch_npu/npu/utils.py", 'def get_cann_version(module="CANN")'),
        ("torch_npu/npu/npu_config.py", "def set_compile_mode(jit_compile="),
        ("torch_npu/npu/npu_config.py", 'name == "allow_internal_format"'),
        ("torch_npu/_init/registry/distributed.py", '"hccl"'),
        ("torch_npu/__init__.py", "Two accelerators"),
        ("torch_npu/lib/libtorch_npu.so", "TORCH_NPU_FALLBACK_CPU_DISABLE"),
        ("torch_npu/lib/libtorch_npu.so", "PYTORCH_NPU_ALLOC_CONF"),
        ("torch_npu/lib/libtorch_npu.so", "expandable_segments"),
    ],
)
def test_the_arguments_settings_and_messages_that_we_rely_on_are_in_the_wheel(wheel, file, text):
    assert text.encode() in wheel.read(file)


def test_a_chip_without_bfloat16_or_graphs_falls_back_or_gets_a_message(configure, tmp_path):
    jobs = (["train", str(configure.path), *COMMON, f"model.dtype={dtype}"] for dtype in ("bfloat16", "auto"))
    trace, printed = simulate(tmp_path, "Ascend910B", *jobs, TASK_QUEUE_ENABLE="2")
    assert trace["statuses"] == [2, 0] and trace["stream"] == "default"
    assert printed.count("could not be captured") == printed.count("TASK_QUEUE_ENABLE = 2") == 1
    assert "error: model.dtype: the Ascend910B has no bfloat16" in printed and "1 x Ascend910B in float32" in printed


def test_torch_npu_without_cann_or_with_another_torch_gets_the_fix_in_one_line(configure, tmp_path, wheel):
    def message():
        command = [sys.executable, "-m", "jaxrl.launch", configure.path, "backend=torch"]
        result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True)
        assert result.returncode == 2 and result.stderr.count("\n") == 1, result.stderr
        return result.stderr

    site = tmp_path / "site"
    wheel.extractall(site)
    record, needs = site / f"torch_npu-{TORCH_NPU}.dist-info" / "METADATA", r"(?<=Requires-Dist: torch==).*"
    record.write_text(re.sub(needs, metadata.version("torch"), record.read_text()))
    assert "set_env.sh" in message()
    record.write_text(re.sub(needs, "2.7.1+cpu", record.read_text()))
    assert f"torch-npu {TORCH_NPU} needs torch==2.7.1+cpu, and torch {metadata.version('torch')} is" in message()
