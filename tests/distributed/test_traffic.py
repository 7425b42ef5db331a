"""What a follower compiles, and the bytes that reach its sockets, in real processes."""

import json
import os
import pickle
import socket
import struct
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxrl import load_config
from jaxrl.algorithms.base import ALGORITHMS
from jaxrl.api import run_on_backend
from jaxrl.cli import main
from jaxrl.config.roles import POLICY
from jaxrl.engine.objective import Objective
from jaxrl.engine.protocol import Engine
from jaxrl.trainer.models import find_models
from tests import tiny, warm

pytestmark = [pytest.mark.slow, pytest.mark.system]

BYTES_RECEIVED = 128  # where `tcp_info` has that count


def train_each(jobs, folder, arguments):
    """Notes each compilation with the job, and the steps that rank 0 has logged of it."""
    compiled = []

    def note(event, _, **about):
        if event.endswith("backend_compile_duration"):
            metrics = folder / name / "metrics.jsonl"
            compiled.append((name, metrics.read_text().count("\n") if metrics.exists() else 0, about.get("fun_name")))

    jax.monitoring.register_event_duration_secs_listener(note)
    for name, settings in jobs.items():
        assert main([*arguments, *settings, f"output_dir={folder / name}"]) == 0
        (folder / f"compiled{jax.process_index()}.json").write_text(json.dumps(compiled))


@pytest.mark.parametrize("names", [("dpo", "grpo"), tiny.long(tuple(ALGORITHMS))], ids=["two", "all"])
def test_no_algorithm_compiles_after_its_second_step_on_two_processes(configure, tmp_path, names):
    jobs = {name: configure.using(name) for name in names}
    before = partial(warm.set_value, "tests.warm.main", partial(train_each, jobs, tmp_path))
    ranks = warm.start_ranks("jax", 2, "train", configure.path, "train.steps=4", before=before)
    assert warm.statuses(*ranks, seconds=1800) == [0, 0]
    for rank in range(2):
        compiled = json.loads((tmp_path / f"compiled{rank}.json").read_text())
        assert {name for name, *_ in compiled} == set(jobs)
        assert not [x for x in compiled if x[1] in (2, 3)]  # after step 4 comes the first checkpoint
    assert all(len(tiny.metrics_of(tmp_path / name)) == 4 for name in jobs)


def bytes_received():
    """By this process's open TCP connections, whichever library holds them."""
    total = 0
    for number in [int(path.name) for path in Path("/proc/self/fd").iterdir()]:
        with suppress(OSError, struct.error), socket.fromfd(number, socket.AF_INET, socket.SOCK_STREAM) as connection:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
            total += struct.unpack_from("Q", info, BYTES_RECEIVED)[0]
    return total


def large_objective():
    """It has so many targets that they outweigh the gradients, which the ranks sum over the same connections."""
    batch, random = tiny.random_batch(prompts=48, tokens=160), np.random.default_rng(0)
    targets = {str(n): random.random(batch.loss_offsets[-1], np.float32) for n in range(64)}
    return Objective(batch, tiny.cross_entropy, targets, {"counts": np.ones(len(batch), np.float32)})


def measure_a_step(folder, arguments):
    def lead(config, build_engine):
        engine, objective = build_engine(find_models(config)), large_objective()
        engine.load()
        engine.stop_decoding()  # which does nothing but leave a mark
        engine.forward(POLICY, objective.batch)
        engine.stop_decoding()
        engine.update(objective, 0.0)
        engine.stop_decoding()

    marks = []
    Engine.stop_decoding = lambda _: marks.append(bytes_received())
    run_on_backend(load_config(Path(arguments[0]), arguments[1:]), lead)
    rank = os.environ.get("RANK") or jax.process_index()
    (folder / f"received{rank}.json").write_text(json.dumps(np.diff(marks).tolist()))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's counters")
@pytest.mark.parametrize("count", [2, tiny.long(4)])
def test_the_bytes_that_reach_a_rank_are_about_its_share(configure, backend, tmp_path, count):
    before = partial(warm.set_value, "tests.warm.main", partial(measure_a_step, tmp_path))
    ranks = warm.start_ranks(backend, count, configure.path, *configure.using("sft"), before=before)
    assert warm.statuses(*ranks) == [0] * count
    objective = large_objective()
    shares = [len(pickle.dumps(whole)) // count for whole in (objective.batch, objective)]
    for rank in range(1, count):
        received = json.loads((tmp_path / f"received{rank}.json").read_text())
        print(
            f"{backend}, rank {rank} of {count}: {received} bytes for a pass and an update, whose shares are {shares}"
        )
        assert 0.5 < sum(received) / sum(shares) < 1.6
