"""Processes that find each other over loopback, as they would across hosts."""

import os
import re
import signal
from functools import partial

import pytest

import jaxrl
from jaxrl.cli import main
from tests import tiny, warm
from tests.offloaded import EVERYTHING, FULL

pytestmark = [pytest.mark.slow, pytest.mark.system]

COMMON = ["train.adam_eps=1e-4", "train.schedule=constant"]
ENDLESS = ["train.steps=100000", "train.save_every=100000"]


def test_two_jax_processes_make_the_run_of_one_and_each_resumes_the_other(configure, reward_model, tmp_path):
    settings = [*COMMON, f"rewards=[{{model: {reward_model}}}]", "train.batch_size=6", "train.steps=4"]
    alone = jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'alone'}"))
    jaxrl.train(configure(*settings, "train.steps=1"))
    command = ["train", configure.path, *settings, "train.steps=3", "mesh={data: 1, fsdp: 2, tensor: 2}"]
    assert warm.statuses(*warm.start_ranks("jax", 2, *command, devices=2, logs=tmp_path)) == [0, 0]
    assert (
        "JAX on 4 x cpu" in (tmp_path / "rank0.log").read_text() and "step" not in (tmp_path / "rank1.log").read_text()
    )
    run = jaxrl.train(configure(*settings))
    tiny.assert_same_run(run, alone)
    assert main(["convert", "diff", str(run), str(alone), "--tolerance", "1e-5"]) == 0


@pytest.mark.torch
@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "algorithm", "mesh"),
    [
        ("Qwen3.5", "grpo", "data: 2"),
        ("Idefics3", "sft", "sequence: 2"),
        ("Idefics3", "sft", "data: 1, fsdp: 1, tensor: 2"),
    ],
)
def test_each_jax_process_gets_its_own_images_for_a_trained_encoder(configure, on, tmp_path, name, algorithm, mesh):
    """Under `tensor` both hold every row, and its gradients must count once."""
    settings = [*configure.using(algorithm), *COMMON, *on(name), "model.vision_tower=lora"]
    alone = jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'alone'}"))
    command = ["train", configure.path, *settings, f"mesh={{{mesh}}}", f"train.rehearse={algorithm == 'sft'}"]
    assert warm.statuses(*warm.start_ranks("jax", 2, *command), seconds=900) == [0, 0]
    tiny.assert_same_run(tmp_path / "run", alone)


@pytest.mark.long
def test_ranks_that_share_a_sequence_and_offload_count_each_metric_once(configure, backend, reward_model, tmp_path):
    settings = [*COMMON, *FULL, f"rewards=[{{model: {reward_model}}}]", "train.steps=2", "train.micro_batch_tokens=32"]
    alone = jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'alone'}"))
    command = ["train", configure.path, *settings, "mesh.sequence=2", EVERYTHING]
    assert warm.statuses(*warm.start_ranks(backend, 2, *command), seconds=900) == [0, 0]
    tiny.assert_same_run(tmp_path / "run", alone)


@pytest.fixture
def ranks(configure, backend, tmp_path):
    def start(*settings, before=None):
        command = ["train", configure.path, *configure.using("sft"), *ENDLESS, *settings]
        processes = warm.start_ranks(backend, 2, *command, before=before, logs=tmp_path)
        warm.await_step(tmp_path / "run", *processes)
        return processes

    return start


@pytest.mark.parametrize(
    ("victim", "sent"), [tiny.long(1, signal.SIGKILL), tiny.long(0, signal.SIGKILL), (0, signal.SIGSTOP)]
)
def test_a_rank_that_dies_or_freezes_stops_the_other(ranks, tmp_path, victim, sent):
    processes = ranks(before=partial(warm.set_value, "jaxrl.distributed.watchdog.SILENCE", 6))
    os.kill(processes[victim].pid, sent)
    assert warm.statuses(processes[1 - victim], seconds=30)[0] not in (0, None)
    logged = (tmp_path / f"rank{1 - victim}.log").read_text()
    reasons = (f"rank {victim} has been silent for 6 s", "another rank has died", "another task died")
    assert any(reason in logged for reason in reasons[: 1 if sent == signal.SIGSTOP else None]), logged


def test_a_call_that_stalls_stops_every_rank(ranks, backend, tmp_path):
    processes = ranks(before=partial(warm.stall_in, f"{tiny.ENGINES[backend]}._step"))
    assert all(warm.statuses(*processes, seconds=30))
    assert re.search(r"`(update|\w+_share)` has taken over cluster.timeout", (tmp_path / "rank0.log").read_text())


@pytest.mark.long
@pytest.mark.torch
def test_a_rollout_that_moves_may_outlast_the_time_limit(configure, tmp_path):
    settings = ["backend=torch", "train.steps=1", "train.batch_size=24", "rollout.batch_size=1"]
    before = partial(warm.slow_down_decoding, tiny.ENGINES["torch"])
    assert warm.statuses(*warm.start_ranks("torch", 2, "train", configure.path, *settings, before=before)) == [0, 0]
    assert tiny.read_rows(tmp_path / "run" / "metrics.jsonl")[0]["seconds/rollout"] > 6


def test_sigterm_to_any_rank_saves_and_stops_them_all(ranks, tmp_path):
    processes = ranks()
    processes[1].terminate()
    assert warm.statuses(*processes, seconds=60) == [128 + signal.SIGTERM, 0]
    steps = tiny.read_rows(tmp_path / "run" / "metrics.jsonl")
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == [str(len(steps))]


def test_a_jax_rank_that_cannot_write_even_to_its_log_stops_them_all(configure, tmp_path):
    command = ["train", configure.path, *configure.using("sft"), *ENDLESS, "train.save_every=1"]
    ranks = warm.start_ranks("jax", 2, *command, "mesh.fsdp=2", before=warm.fill_second_disk, logs=tmp_path)
    assert all(warm.statuses(*ranks, seconds=90)) and not list(tmp_path.glob("run/checkpoints/[0-9]*"))
