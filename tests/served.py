"""Fixtures and helpers for jobs that sample on the stand-in for a vLLM server."""

import threading
import time
from contextlib import ExitStack

import numpy as np
import pytest

from jaxrl.config.roles import POLICY
from jaxrl.rollout.rollout import Rollout
from jaxrl.rollout.vllm.snapshots import SnapshotWriter
from tests import tiny
from tests.vllm.numpy_llama import Llama
from tests.vllm.stand_in import StandIn

ADAPTERS, WHOLE = "model.lora={rank: 4, alpha: 8}", "model.lora=null"
MODES = [pytest.param(ADAPTERS, id="adapters"), pytest.param(WHOLE, id="whole")]


def cases(quick, *axes):
    """Every combination of the axes' values. All but those in `quick` are long."""
    rows = [()]
    for axis in axes:
        rows = [(*row, value) for row in rows for value in axis]
    marks = [[pytest.mark.long] * (row not in quick) + [pytest.mark.torch] * ("torch" in row) for row in rows]
    return [pytest.param(*row, marks=mark) for row, mark in zip(rows, marks, strict=True)]


def on(*servers):
    return f"rollout.server=[{', '.join(repr(server.url) for server in servers)}]"


def rows_of(run):
    return tiny.read_rows(run / "metrics.jsonl")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture
def serve(llama, monkeypatch):
    """Starts stand-ins. The test must leave none of the sampler's threads behind."""
    monkeypatch.setattr("jaxrl.rollout.vllm.pool.RETRY_SECONDS", 0.02)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with ExitStack() as servers:
        yield lambda model=llama, **flags: servers.enter_context(StandIn(model, **flags))
    assert not {"jaxrl-servers", "jaxrl-rollout"} & {thread.name for thread in threading.enumerate()}


class Audit:
    """Keeps each version of the weights and each step's rollout, and recomputes every token's log-prob in NumPy."""

    def __init__(self, base):
        self.base, self.policies, self.rollouts = base, {}, []

    def keep(self, role, snapshot):
        if role == POLICY:
            read = self.base.reloaded if snapshot.is_whole else self.base.adapted
            self.policies[snapshot.version] = read(snapshot.folder)
        return snapshot

    def gap(self, ids, loss_mask, logprobs, versions, role=POLICY, temperature=1.0):
        versions, worst = np.broadcast_to(versions, len(logprobs)), 0
        for version in set(versions):
            model = self.policies[version] if role == POLICY else self.base
            expected = model.logprobs(ids[:1], ids[1:], temperature)[loss_mask[1:]]
            worst = max(worst, np.abs(expected - logprobs)[versions == version].max())
        return worst

    def check(self, temperature=1.0):
        """No step may have trained on a token from other weights than those of its version."""
        assert self.rollouts
        for rollout in self.rollouts:
            columns = (tiny.by_sequence(rollout.batch, x) for x in (rollout.sampler_logprobs, rollout.versions))
            roles = list(rollout.roles) * len(rollout.scores)
            for sequence, *details in zip(rollout.batch, *columns, roles, strict=True):
                assert self.gap(sequence.ids, sequence.loss_mask, *details, temperature) < 1e-4


@pytest.fixture
def audit(llama, monkeypatch):
    audit, write, staleness = Audit(Llama.read(llama)), SnapshotWriter._write, Rollout.staleness
    monkeypatch.setattr(SnapshotWriter, "_write", lambda self, role: audit.keep(role, write(self, role)))
    monkeypatch.setattr(Rollout, "staleness", lambda self, *x: audit.rollouts.append(self) or staleness(self, *x))
    return audit
