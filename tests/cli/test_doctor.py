import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import jax
import pytest

from jaxrl.api import run_on_backend
from jaxrl.cli import main
from jaxrl.cli.doctor import checks, child, comparison, self_test
from jaxrl.cli.doctor.redaction import redact
from jaxrl.cli.doctor.supervisor import Supervisor
from jaxrl.cli.doctor.versions import describe_machine
from jaxrl.config import ClusterConfig
from jaxrl.jax_backend import kernels
from tests import tiny, warm
from tests.cli import faulty_checks

DOCTOR = [Path(sys.executable).with_name("jaxrl"), "doctor"]
PATIENT = "cluster.timeout=3000"  # for a machine that is busy with other tests
SECRET = "correct-horse"


@pytest.fixture
def run_checks(tmp_path, monkeypatch, use_devices):
    """Runs checks in this process, the CPU's side too. It returns the outcome and the lines of each that applies."""

    def run(backend, *names, devices=1):
        @cache
        def on_cpu(name):
            use_devices(1)
            config = checks.job_config(request, checks.Devices("cpu", devices, "float32"), name, "float32")
            observed = run_on_backend(config, comparison.observe)
            use_devices(devices)
            return observed

        request, events = checks.Request(backend, "cpu", ClusterConfig()), []
        monkeypatch.setattr(self_test, "on_cpu", lambda name, _: on_cpu(name))
        use_devices(devices)
        self_test.self_test(request, self_test.tasks_of(names), events.append)
        return [(x.kind, "\n".join(x.lines)) for x in events if x.kind not in ("found", "begins") and x.lines]

    monkeypatch.chdir(tmp_path)
    checks.write_models(tmp_path)
    return run


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize("only", [pytest.param(["kernels", "nf4", "speed"], marks=pytest.mark.system), tiny.long([])])
def test_the_report_covers_both_engines_with_no_download_and_nothing_private(tmp_path, only):
    variables = tiny.ONE_DEVICE | {"HF_HOME": str(tmp_path), "HF_TOKEN": SECRET}
    result = subprocess.run([*DOCTOR, *(f"--only={x}" for x in only)], capture_output=True, text=True, env=variables)
    assert result.returncode == 0 and not result.stderr, result.stdout + result.stderr
    assert result.stdout.endswith("The self-test passed on jax and torch.\n")
    for words in ("JAX on 1 x", "torch on 1 x", "gradients", "tokens a second", "peak memory", "has no fused kernel"):
        assert words in result.stdout
    assert result.stdout.count("  ok  ") == 2 * (len(only) or len(checks.CHECKS) - 2)
    assert SECRET not in result.stdout and "/" not in result.stdout and not any(tmp_path.iterdir())


@pytest.mark.long
def test_a_launchers_ranks_run_every_axis_from_folders_of_their_own_and_the_first_reports(backend, tmp_path):
    port, ranks = warm.free_port(), []
    for rank in range(2):
        cluster = [f"cluster.coordinator=127.0.0.1:{port}", "cluster.processes=2", f"cluster.process={rank}"]
        torchrun = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        settings, variables = (cluster, {}) if backend == "jax" else ([], torchrun | {"GLOO_SOCKET_IFNAME": "lo"})
        command = [
            *DOCTOR,
            *(f"--only={name}" for name in ("nf4", "xpo", "sequence", "checkpoint")),
            *settings,
            PATIENT,
        ]
        variables = tiny.ONE_DEVICE | {name: str(value) for name, value in variables.items()}
        ranks.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables))
        warm.started.append(ranks[-1])
    first, second = (rank.communicate()[0] for rank in ranks)
    assert [rank.returncode for rank in ranks] == [0, 0] and not second, first + second
    assert re.findall(r"  ok .*, (\w+)=2", first) == ["fsdp", "data", "sequence"] and "skip checkpoint" in first


@pytest.mark.slow
@pytest.mark.torch
def test_a_wrong_backward_pass_fails_and_names_the_tensor(run_checks, monkeypatch):
    """The forward pass stays right. Only the side under test uses remat."""
    from npu_backend import component

    monkeypatch.setattr(component, "recomputed", lambda function, x, **_: function(0.9 * x + 0.1 * x.detach()))
    ((outcome, lines),) = run_checks("torch", "nf4")
    assert outcome == "FAIL" and "gradients: above the limit of 0.001 in policy/model." in lines


def test_a_kernel_that_fails_is_named_with_its_error(run_checks, monkeypatch):
    def cudnn(*_):
        raise RuntimeError("no plan in /home/ada/cudnn.so")

    monkeypatch.setattr(kernels, "fused_kernel", lambda *_: cudnn)
    problem = "attention by cudnn: a run goes on without it, since it failed (RuntimeError: no plan in <hidden>)"
    assert run_checks("jax", "kernels") == [("FAIL", problem)]


@pytest.mark.long
def test_a_kernel_that_is_wrong_only_in_a_real_pass_fails(run_checks, monkeypatch):
    def kernel(q, k, v, visible, *others):
        return kernels.cudnn(q, k, v, visible & (jax.numpy.arange(len(k)) < 256), *others, implementation="xla")

    monkeypatch.setattr("jaxrl.jax_backend.kernel_check.self_test", lambda *_: None)
    observe = comparison.observe

    def on_the_devices(*arguments):
        monkeypatch.setattr(kernels, "fused_kernel", lambda *_: kernel)
        return observe(*arguments)

    monkeypatch.setattr(self_test, "observe", on_the_devices)
    ((outcome, lines),) = run_checks("jax", "attention")
    assert outcome == "FAIL" and "log-probs: above the limit" in lines


@pytest.mark.long
def test_a_wrong_collective_fails_the_axis_that_uses_it(run_checks, monkeypatch):
    exchange = jax.lax.all_to_all
    monkeypatch.setattr(jax.lax, "all_to_all", lambda x, *others, **named: exchange(1.01 * x, *others, **named))
    jax.clear_caches()
    assert [outcome for outcome, _ in run_checks("jax", "attention", "sequence", devices=2)] == ["ok", "FAIL"]
    jax.clear_caches()


@pytest.mark.long
@pytest.mark.torch
def test_a_restore_that_loses_the_moments_fails(run_checks, monkeypatch):
    from npu_backend.engine import TorchEngine

    def restore(engine, folder, restore=TorchEngine.restore):
        restore(engine, folder)
        engine.update(tiny.likelihood(tiny.random_batch()), 0.0)

    monkeypatch.setattr(TorchEngine, "restore", restore)
    ((outcome, lines),) = run_checks("torch", "checkpoint")
    assert outcome == "FAIL" and re.findall(r"(\S+): above", lines) == ["update"]


@pytest.mark.slow
@pytest.mark.system
def test_a_check_that_raises_crashes_or_hangs_gives_its_cause_and_hides_no_other(tmp_path, monkeypatch):
    def report(*names, coordinator=None):
        request, shown = checks.Request("jax", "cpu", ClusterConfig(timeout=2, coordinator=coordinator)), []
        tasks = [(name, "float32") for name in names]
        assert Supervisor(request, tmp_path, tasks, shown.append, test=faulty_checks.self_test).run() == "failed"
        return [" ".join(text.split()) for text in shown]

    monkeypatch.setenv("HF_TOKEN", SECRET)
    _, raised, crashed, hung, passed = report("raises", "crashes", "hangs", "passes")
    assert raised.startswith("FAIL raises it ended with status 1")
    assert raised.endswith("RuntimeError: no room in <hidden> on <hidden> for <hidden>")
    assert crashed.startswith("FAIL crashes it was ended by signal 11") and SECRET not in crashed + hung
    assert hung.startswith("FAIL hangs it had not ended after 2 s (cluster.timeout)")
    assert passed == "ok passes its figures warning: a slower way is taken, as <hidden> is missing"
    assert report("raises", "passes", coordinator="127.0.0.1:1")[-1] == "Not run: passes."


def test_the_place_of_a_fault_is_our_innermost_frame():
    outer, inner = (f'  File "/home/ada/jaxrl/npu_backend/{name}.py", line 7, in run' for name in ("engine", "roles"))
    theirs = '  File "/home/ada/jaxrl/.venv/lib/python3.11/site-packages/torch/nn.py", line 9, in run'
    traceback = ["Traceback (most recent call last):", outer, "    code", inner, theirs, "KeyError: 1", outer]
    stack = [line.replace(", in", " in") for line in ("Stack (most recent call first):", theirs, inner, outer)]
    assert child.place_in(traceback) == child.place_in(stack) == "npu_backend.roles.run, line 7"
    assert child.errors_in(traceback) == ["KeyError: 1"]


@pytest.mark.parametrize(
    "private",
    [
        *("/home/ada/secret.py", "'/mnt/Ada Lovelace/x'", "~/ada", "runs/ada", r"C:\Users\ada", "--dump_to=/srv/ada"),
        *("https://ada:pw@example.com/?sig=ada", "s3://ada/b", "ada@example.com", "ada.example.com", "model.ada.com"),
        *("192.0.2.7", "[192.0.2.7]:29500", "fe80::ada:7%eth0", "2001:db8:0:0:0:0:ada:1", "02:42:ac:11:00:02"),
        *("ada:29500", "ada<4711>", "ada-node-17", "GPU-ada12345-6789-0123-4567-890123456789", "ada.py.example.org"),
        *("hf_adaBcDeF", "Bearer ada", "api_key=ada", '"password": "ada"', "user: ada", "q8ada7Zx9Lm2Pw4Rt6Yv"),
        *(
            "grace",
            "worker3",
            "worker12",
            "worker3.ada.org",
            "ada@worker3",
            f"x{SECRET}y",
            "an ordinary value",
            "peer_b",
        ),
    ],
)
def test_foreign_text_loses_paths_users_hosts_and_secrets(monkeypatch, private):
    monkeypatch.setattr("socket.gethostname", lambda: "worker3")
    variables = {"LOGNAME": "grace", "MY_TOKEN": SECRET, "X": "an ordinary value", "NODES": "a,peer_b"}
    monkeypatch.setattr(os, "environ", variables)
    shown = redact(f"OSError: it failed at {private} (twice)")
    assert shown.startswith("OSError: it failed at ") and shown.endswith(" (twice)") and "<hidden>" in shown
    assert not re.search(r"(?i)ada|192|29500|:42|grace|worker|horse|ordinary|peer", shown)


@pytest.mark.parametrize(
    "text",
    [
        "jax.errors.JaxRuntimeError: INTERNAL: CUDNN_STATUS_NOT_SUPPORTED in cuda_dnn.cc:5432 on cuda:0",
        "RuntimeError: call aclnnFlashAttentionScoreV2 failed, error code is 561103 (torch 2.13.0, torch.ops.npu)",
        'Run `source /usr/local/Ascend/cann/set_env.sh`, or `pip install ".[tpu]"`. See docs/clusters.md.',
        "the fused kernel needs bfloat16, and model.dtype is float32",
    ],
)
def test_a_cause_and_our_advice_stay_readable(monkeypatch, text):
    monkeypatch.setattr(os, "environ", {})
    assert redact(text) == text


def test_the_head_has_the_drivers_and_only_listed_variables(tmp_path, monkeypatch):
    files = {
        "proc/driver/nvidia/version": "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.65.06  (ada@build)",
        "usr/local/Ascend/driver/version.info": "Version=25.2.0\nascendhal_version=7.35.23\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(
        os, "environ", {"XLA_FLAGS": "--xla_dump_to=/home/ada --xla_gpu_x=false", "NCCL_COMM_ID": "ada"}
    )
    facts = dict(re.split(r"\s{2,}", line) for line in describe_machine(tmp_path))
    assert (facts["NVIDIA driver"], facts["Ascend driver"], facts["jax"]) == ("580.65.06", "25.2.0", jax.__version__)
    assert facts["XLA_FLAGS"] == "--xla_dump_to=<hidden> --xla_gpu_x=false" and "ada" not in str(facts)


@pytest.mark.slow
def test_a_device_that_is_not_there_gets_the_fix(capfd):
    assert main(["doctor", "--backend", "jax", "--device", "tpu"]) == 2
    assert 'pip install ".[tpu]"' in capfd.readouterr().out


@pytest.mark.parametrize("setting", ["mesh.data=2", "cluster.timeout=soon"])
def test_a_wrong_setting_is_refused_by_name(capfd, setting):
    assert main(["doctor", setting]) == 2
    assert setting.partition("=")[0] in capfd.readouterr().err
