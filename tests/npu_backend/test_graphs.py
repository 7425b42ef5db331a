"""The bookkeeping around graphs, with a stand-in that replays a step on the tensors that it was captured with."""

import os
from dataclasses import replace
from unittest import mock

import pytest

import jaxrl
from jaxrl.config.roles import POLICY
from jaxrl.engine import rollout_sizes
from jaxrl.engine.memory import Hardware
from jaxrl.engine.mesh import choose_budget
from jaxrl.engine.rollout_sizes import RolloutSizes
from jaxrl.trainer.models import find_models
from tests import tiny, warm

pytestmark = pytest.mark.torch


@pytest.fixture
def replay(monkeypatch):
    """From when it is called, the CPU decodes as an accelerator does. It returns the list of captured graphs."""
    from npu_backend.graphs import Graph

    def capture(graph, step, inputs, _):
        graph._inputs, graph.replay = inputs, step
        captured.append(graph)

    def replay(capture=capture, **sizes):
        monkeypatch.setattr(Graph, "__init__", capture)
        monkeypatch.setattr(RolloutSizes, "of", lambda *x: replace(chosen(*x), is_static=True, **sizes))
        return captured

    captured, chosen = [], RolloutSizes.of
    return replay


def test_replayed_steps_sample_what_plain_ones_do(configure, replay):
    engine = configure.job("backend=torch", "algorithm.name=xpo", "rollout.max_new_tokens=60").engine
    requests = tiny.requests(tiny.random_prompts(24), 60, [tiny.EOS])
    expected, captured = tiny.sample(engine, requests), replay(burst=2, smaller_slots=(4, 8))
    tiny.assert_same_samples(tiny.sample(engine, requests), expected)
    assert 1 < len(captured) < 6  # of over 30 bursts


def test_a_burst_waits_once_or_as_often_as_the_last_one_would_have_ended(configure, replay, monkeypatch):
    from npu_backend import generation

    def noted(state):
        waits.append(int(state.steps))
        return sampled(state)

    engine, waits, sampled = configure.job("backend=torch", "rollout.max_new_tokens=20").engine, [], generation.sampled
    monkeypatch.setattr(generation, "sampled", noted)
    replay(burst=8, slots=2)
    tiny.sample(engine, tiny.requests(tiny.random_prompts(2), 20))
    assert waits == [8, 8, 4]
    waits.clear()
    tiny.sample(engine, tiny.requests(tiny.random_prompts(6), 20, stop_ids=range(16)))
    assert waits == [8, 1, 1]  # every completion ends with its first token


def test_a_capture_that_fails_gives_one_warning_and_the_same_samples(configure, replay, capsys):
    def fail(*_):
        raise RuntimeError("Cannot run aclop operators during NPU graph capture.\n[ERROR] ERR00007")

    engine, requests = configure.job("backend=torch").engine, tiny.requests(tiny.random_prompts(3), 5)
    expected = tiny.sample(engine, requests)
    replay(fail, burst=2)
    for _ in range(2):
        tiny.assert_same_samples(tiny.sample(engine, requests), expected)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "graph" in line]
    assert line.startswith("warning: decoding could not be captured") and line.endswith("NPU graph capture.")


def test_a_simulated_graph_notices_a_weight_that_was_offloaded():
    import torch

    from npu_backend.offloading import Releasable
    from tests.npu_backend import simulated_graphs

    graph, weight = simulated_graphs.Graph(lambda _: None), torch.ones(4)
    graph.record(torch.ops.aten.neg.default, (weight,), {})
    graph.replay()
    Releasable(weight)
    with pytest.raises(RuntimeError, match="freed after its capture"):
        graph.replay()


def replay_on_rank_0_and_fail_on_rank_1():
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    from npu_backend.graphs import Graph

    def capture(graph, step, inputs, _):
        with mock.patch.object(FSDPState, "_root_pre_forward", side_effect=AssertionError("it waits on its streams")):
            step()
        if os.environ["RANK"] == "1":
            raise RuntimeError("no stream is left")
        graph._inputs, graph.replay = inputs, step

    Graph.__init__, chosen = capture, RolloutSizes.of
    RolloutSizes.of = lambda *x: replace(chosen(*x), is_static=True, burst=3)


@pytest.mark.slow
@pytest.mark.system
def test_sharded_ranks_capture_with_no_part_of_fsdp_and_fall_back_together(configure, tmp_path):
    job = ["train", str(configure.path), "backend=torch", "mesh.fsdp=2"]
    ranks = warm.start_ranks("torch", 2, *job, before=replay_on_rank_0_and_fail_on_rank_1, logs=tmp_path)
    statuses, printed = warm.statuses(*ranks), "".join(log.read_text() for log in tmp_path.glob("rank*.log"))
    assert statuses == [0, 0] and printed.count("could not be captured") == 1, printed
    tiny.assert_same_run(tmp_path / "run", jaxrl.train(configure("backend=torch", f"output_dir={tmp_path}/alone")))


@pytest.mark.parametrize(("share", "is_replayed"), [(0.5, True), (0, False)], ids=["gathered", "sharded"])
def test_sharded_npus_replay_unless_each_token_gathers_the_weights(configure, monkeypatch, share, is_replayed):
    monkeypatch.setattr(rollout_sizes, "COPY_SHARE", share)
    setup = find_models(configure("backend=torch", "mesh.fsdp=8"))
    budget = choose_budget(setup, Hardware("torch", "npu", 8, 2**36), "float32")
    assert RolloutSizes.of(budget, budget.footprint.specs.roles[POLICY].network).is_static == is_replayed
