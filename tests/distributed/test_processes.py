"""Several gloo processes make the run that one does."""

import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import psutil
import pytest
from safetensors.numpy import load_file

import jaxrl
from jaxrl.cli import main
from jaxrl.config.roles import POLICY
from jaxrl.engine.micro_batches import micro_batches
from jaxrl.engine.positions import ImageLayout
from tests import launchers, tiny, warm

pytestmark = [pytest.mark.torch, pytest.mark.slow, pytest.mark.system]

COMMON = ["backend=torch", "device=cpu", "train.adam_eps=1e-4", "train.schedule=constant", "train.steps=4"]
PPO = ["algorithm.critic=separate", "train.remat=true", "train.batch_size=5", "train.micro_batch_size=1"]
XPO = ["algorithm={name: xpo, alpha: 0.01}", "model.lora=null", "train.learning_rate=1e-3"]
# With two prompts a step, each rank has one completion, so one of them ends first whenever their lengths differ.
ONE_COMPLETION_EACH = ["train.batch_size=2", "rollout.max_new_tokens=16", "rollout.stop_ids=[9, 10]"]
LITTLE_MEMORY = """
import os, sys, weakref
import torch.distributed as dist
from jaxrl.cli import main
from jaxrl.engine import footprint, rollout_sizes
from npu_backend import devices

rollout_sizes.COPY_SHARE = footprint.PROCESS_BYTES = 0
# Alone, the second rank would take smaller micro-batches than the first.
devices.memory_of = lambda *_: 2**21 if int(os.environ["RANK"]) else 2**34
groups, new_group = weakref.WeakSet(), dist.new_group
dist.new_group = lambda **options: groups.add(group := new_group(**options)) or group
status = main(["train", *sys.argv[1:]])
assert "jax" not in sys.modules
assert not groups, "their threads could abort the exit"
sys.exit(status)
"""


def heed_ctrl_c():
    """A shell ignores it in all that it runs in the background, as it may these tests."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def assert_same_as_one_process(configure, run, *settings):
    alone = jaxrl.train(configure(*COMMON, *settings, f"output_dir={run}-alone"))
    tiny.assert_same_run(run, alone)
    assert main(["convert", "diff", str(run), str(alone), "--tolerance", "1e-4"]) == 0


def on_ranks(configure, count, *settings):
    assert warm.statuses(*warm.start_ranks("torch", count, "train", configure.path, *COMMON, *settings)) == [0] * count
    return configure.path.parent / "run"


def test_fsdp_matches_one_process_with_uneven_batches_and_resumes_on_other_meshes(configure, reward_model, tmp_path):
    settings = [*PPO, "model.lora.rank=3", f"rewards=[{{model: {reward_model}}}]"]
    jaxrl.train(configure(*COMMON, *settings, "train.steps=1"))
    run = on_ranks(configure, 2, *settings, "train.steps=3", "mesh.fsdp=2")
    shards = [load_file(file) for file in sorted(run.glob("checkpoints/3/torch/*.safetensors"))]
    name = "adam_mu/policy/model.layers.0.mlp.up_proj.lora_A.weight"
    assert [shard[name].shape for shard in shards] == [(2, 32), (1, 32)]
    jaxrl.train(configure(*COMMON, *settings))
    assert_same_as_one_process(configure, run, *settings)


def test_replicas_of_shards_match_one_process_when_completions_end_early(configure):
    run = on_ranks(configure, 4, *XPO, *ONE_COMPLETION_EACH, "train.batch_size=3", "mesh={data: 2, fsdp: 2}")
    assert len(list(run.glob("checkpoints/4/torch/*.safetensors"))) == 2
    assert_same_as_one_process(configure, run, *XPO, *ONE_COMPLETION_EACH, "train.batch_size=3")


def test_one_group_over_several_micro_batches_and_ranks_matches_one_process(configure, reward_model):
    group = ["algorithm={name: grpo, group_size: 16, beta: 0.05}", "train.batch_size=1"]
    group += [f"rewards=[{{model: {reward_model}}}]"]
    split = "train.micro_batch_tokens=24"

    job = configure.job(*COMMON, *group, split)
    (objective,) = job.algorithm.collect(job.examples(1), job.clock(1)).objectives
    two_ranks = replace(job.engine.budget.footprint, mesh={"data": 1, "fsdp": 2, "sequence": 1, "tensor": 1})
    parts = micro_batches(POLICY, objective.batch, ImageLayout(), replace(job.engine.budget, footprint=two_ranks))
    assert sum((part.sequences[:, 0] >= 0).all() for part, _ in parts) > 1, "both ranks work in several micro-batches"

    run = on_ranks(configure, 2, *group, split, "mesh.fsdp=2")
    assert all(row["grad_norm"] > 0 for row in tiny.metrics_of(run))
    assert_same_as_one_process(configure, run, *group)


def test_under_torchrun_a_rank_that_ends_early_goes_on_lending_its_shards(configure, tmp_path):
    port = warm.free_port()
    (tmp_path / "little_memory.py").write_text(LITTLE_MEMORY)
    settings = [*ONE_COMPLETION_EACH, "model.lora=null", "train.learning_rate=1e-3"]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [
        sys.executable,
        *torchrun,
        tmp_path / "little_memory.py",
        configure.path,
        *COMMON,
        *settings,
        "mesh.fsdp=2",
    ]
    result = subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("decoding gathers its weights for every token") == 1

    lengths = [len(row["completion"].split()) for row in tiny.read_rows(tmp_path / "run" / "samples.jsonl")]
    gaps = [first - second for first, second in zip(lengths[::2], lengths[1::2], strict=True)]
    assert min(gaps) < -1 and max(gaps) > 1
    assert_same_as_one_process(configure, tmp_path / "run", *settings)


@pytest.mark.parametrize(
    ("backend", "devices"),
    [
        ("jax", 1),
        ("torch", 1),
        tiny.long("torch", 2),
    ],
)
def test_the_tasks_of_srun_make_one_run(configure, tmp_path, backend, devices):
    """A task of the torch engine with several devices starts a rank for each of the others."""
    settings = [*configure.using("sft"), f"backend={backend}", "train.steps=2"]
    command = ["train", configure.path, *COMMON, *settings, f"mesh={{data: {devices}, fsdp: 2}}"]
    port = warm.free_port()
    tasks = [
        warm.start(*command, variables=launchers.srun(rank, 1, nodelist="127.0.0.[1-2]", MASTER_PORT=port))
        for rank in range(2)
    ]
    assert warm.statuses(*tasks) == [0, 0]
    assert_same_as_one_process(configure, tmp_path / "run", *settings)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_a_sweep_under_mpirun_loses_no_job_in_silence(configure, tmp_path, backend):
    port, tasks = warm.free_port(), []
    for rank in range(2):
        command = ["train", configure.path, *COMMON, f"backend={backend}", f"output_dir={tmp_path}/sweep{rank}"]
        variables, log = launchers.open_mpi(rank, 2, 1, MASTER_PORT=port), tmp_path / f"rank{rank}.log"
        tasks.append(warm.start(*command, variables=variables, log=log))
    assert warm.statuses(*tasks) == [2, 2] and not list(tmp_path.glob("sweep*"))
    assert all("different jobs. With cluster.processes=1" in log.read_text() for log in tmp_path.glob("rank*.log"))


def test_a_failing_reward_is_one_message_and_leaves_a_checkpoint(configure, tmp_path, capfd):
    failing = "(completions, calls=[]):\n    calls.append(1); 1 / (len(calls) - 3)"
    (tmp_path / "rewards.py").write_text(tiny.REWARDS.replace("(completions):", failing))
    assert main(["train", str(configure.path), *COMMON, "mesh.data=2"]) == 2
    printed = capfd.readouterr().err
    assert printed.count("ZeroDivisionError") == 1 and "Traceback" not in printed
    assert_same_as_one_process(configure, tmp_path / "run", "train.steps=2")


@pytest.mark.parametrize(
    ("victim", "sent", "status"),
    [
        tiny.long("launcher", signal.SIGKILL, -9),
        tiny.long("rank", signal.SIGKILL, 1),
        ("launcher", signal.SIGINT, 130),
    ],
)
def test_a_run_under_nohup_survives_a_hangup_and_no_process_outlives_its_end(configure, tmp_path, victim, sent, status):
    command = [
        "nohup",
        sys.executable,
        "-m",
        "jaxrl.launch",
        configure.path,
        *COMMON,
        "mesh.fsdp=2",
        "train.steps=100000",
    ]
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, preexec_fn=heed_ctrl_c
    ) as launcher:
        metrics = tmp_path / "run" / "metrics.jsonl"
        while launcher.poll() is None and not (metrics.exists() and metrics.read_text()):
            time.sleep(0.1)
        ranks = psutil.Process(launcher.pid).children()
        assert len(ranks) == 2
        launcher.send_signal(signal.SIGHUP)
        with pytest.raises(subprocess.TimeoutExpired):
            launcher.wait(1)
        os.kill(launcher.pid if victim == "launcher" else ranks[1].pid, sent)
        assert launcher.wait(60) == status
    assert (tmp_path / "run" / "checkpoints" / str(len(tiny.read_rows(metrics)))).is_dir() or sent != signal.SIGINT
    _, left = psutil.wait_procs(ranks, timeout=5)
    assert all(rank.status() == psutil.STATUS_ZOMBIE for rank in left)


@pytest.mark.parametrize(
    ("name", "tuning"), [("Qwen2.5-VL", "full"), ("PaliGemma", "frozen"), ("GPT-2", "frozen")], ids=lambda value: value
)
def test_a_rank_that_gets_only_text_keeps_step_with_one_that_gets_images(configure, on, tmp_path, name, tuning):
    """GPT-2 has no images at all, and decodes through transformers' own loop."""
    settings = [*on(name), "train.batch_size=2", "train.steps=2", f"model.vision_tower={tuning}"]
    settings += [f"model.projector={tuning}", "train.learning_rate=1e-3", "train.remat=true"]
    tiny.write_rows(tmp_path / "rows.jsonl", tiny.read_rows(tmp_path / "rows.jsonl")[:2])
    assert_same_as_one_process(configure, on_ranks(configure, 2, *settings, "mesh.fsdp=2"), *settings)
