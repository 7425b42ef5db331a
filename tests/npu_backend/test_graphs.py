"""The bookkeeping around CUDA graphs, with a stand-in that replays a step on the tensors that it was captured with."""

from dataclasses import replace

import pytest

from jaxrl.engine.rollout_sizes import RolloutSizes
from tests import tiny

pytestmark = pytest.mark.torch


def test_replayed_steps_sample_what_plain_ones_do(configure, monkeypatch):
    from npu_backend.generation import Graph

    def capture(graph, step, inputs, _):
        graph._inputs, graph.replay = inputs, step
        captured.append(graph)

    engine = configure.job("backend=torch", "algorithm.name=xpo", "rollout.max_new_tokens=60").engine
    requests, captured, chosen = tiny.requests(tiny.random_prompts(24), 60, [tiny.EOS]), [], RolloutSizes.of
    expected = tiny.sample(engine, requests)
    monkeypatch.setattr(Graph, "__init__", capture)
    monkeypatch.setattr(
        RolloutSizes, "of", lambda *x: replace(chosen(*x), is_static=True, burst=2, smaller_slots=(4, 8))
    )
    tiny.assert_same_samples(tiny.sample(engine, requests), expected)
    assert 1 < len(captured) < 6  # of over 30 bursts
