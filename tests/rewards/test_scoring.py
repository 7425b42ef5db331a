"""Rewards that overlap with sampling. A scripted sampler and events decide the order, and no test reads a clock."""

import asyncio
import signal
import sys
import threading
from queue import Empty, SimpleQueue

import numpy as np
import pytest

import jaxrl
from jaxrl.api import run_on_backend
from jaxrl.config.roles import POLICY
from jaxrl.config.schedules import Clock
from jaxrl.engine.requests import Sample
from jaxrl.errors import InputError
from jaxrl.rewards.base import Reward
from jaxrl.rewards.builtin import Builtin
from jaxrl.rewards.scoring import Scoring
from jaxrl.trainer.job import prepare
from tests import tiny
from tests.scripted import finish_with

PATIENCE = 30  # seconds, which pass only where a test fails
A = len(tiny.CONTROLS)  # the id of the word "a"
FUNCTIONS = """
def plain(completions, log_metric, log_extra):
    return hook(completions, log_metric, log_extra)

async def awaited(completions):
    return await hook(completions)
"""


@pytest.fixture
def roll_out(configure, tmp_path, monkeypatch):
    """Scores three groups of two with `hook`. They finish in the `order` given, and completion n is n times "a"."""
    (tmp_path / "hooked.py").write_text(FUNCTIONS)

    def roll_out(hook, order=range(6), function="plain", settings="overlap: true"):
        def finish(*_):
            for index in order:
                yield index, Sample(np.array([A] * index + [tiny.EOS]), np.zeros(index + 1), "stop", 0)

        entry = f"{{function: '{tmp_path}/hooked.py:{function}', {settings}}}"
        job = run_on_backend(configure(f"rewards=[{entry}, {{builtin: length, tokens: 1, weight: 0.5}}]"), prepare)
        job.worker.rewards[0].score._function.__globals__["hook"] = hook
        finish_with(monkeypatch, finish)
        return job.worker.roll_out(job.examples(1)[:3], [POLICY] * 2, job.clock(1))

    return roll_out


def numbers(completions):
    return [len(text.split()) for text in completions]


def join_reward_threads():
    for thread in threading.enumerate():
        if thread.name == "reward plain":
            thread.join(PATIENCE)
            assert not thread.is_alive()


def test_a_group_is_scored_once_it_is_whole_and_sampling_does_not_wait_for_it(roll_out):
    calls, sampled = SimpleQueue(), threading.Event()

    def hook(completions, *_):
        calls.put(numbers(completions))
        assert sampled.wait(PATIENCE)
        return numbers(completions)

    def order():
        yield from (0, 5, 3, 2)
        assert calls.get(timeout=PATIENCE) == [2, 3]
        yield from (4, 1)
        assert calls.empty()  # one call at a time
        sampled.set()

    assert roll_out(hook, order()).rewards.ravel().tolist() == [n / 2 for n in range(6)]
    assert [calls.get_nowait(), calls.get_nowait()] == [[4, 5], [0, 1]]
    join_reward_threads()


def test_by_default_a_function_gets_the_whole_batch_on_the_main_thread(roll_out):
    calls = []

    def hook(completions, *_):
        calls.append((numbers(completions), threading.current_thread()))
        return numbers(completions)

    roll_out(hook, [5, 4, 3, 2, 1, 0], settings="")
    assert calls == [([0, 1, 2, 3, 4, 5], threading.main_thread())]


@pytest.mark.parametrize("order", [[0, 1, 2, 3, 4, 5], [5, 2, 4, 1, 3, 0]])
def test_scores_and_logs_do_not_depend_on_the_order_of_finishing(roll_out, order):
    def hook(completions, log_metric, log_extra):
        found = numbers(completions)
        log_metric("first", found[0])
        if 2 in found:
            log_extra("seen", found)
        return [None, None] if 0 in found else found

    result = roll_out(hook, order)
    assert result.rewards.tolist() == [[0, -0.5], [1, 1.5], [2, 2.5]]
    assert result.lengths.ravel().tolist() == [len(x.ids) for x in result.completions] == [1, 2, 3, 4, 5, 6]
    assert result.feedback.metrics == {"first": [0, 2, 4]} and result.metrics()["rewards/plain"] == 3.5
    assert result.feedback.columns == {"seen": [None, None, 2, 3, None, None]}


def test_a_built_in_reward_scores_a_group_while_the_others_are_sampled(roll_out, monkeypatch):
    scored, length = threading.Event(), Builtin.length
    monkeypatch.setattr(Builtin, "length", lambda *given: scored.set() or length(*given))

    def order():
        yield from (0, 1)
        assert scored.wait(PATIENCE)
        yield from range(2, 6)

    assert roll_out(lambda texts, *_: numbers(texts), order()).rewards.ravel().tolist() == [n / 2 for n in range(6)]


def test_an_async_function_scores_several_groups_at_once(roll_out):
    together = asyncio.Barrier(3)

    async def hook(completions):
        await asyncio.wait_for(together.wait(), PATIENCE)
        return numbers(completions)

    assert roll_out(hook, function="awaited").feedback.rewards["awaited"].tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("score", "message"),
    [(lambda: 1 / 0, "raised ZeroDivisionError"), (lambda: [1, np.nan], "returned nan"), (sys.exit, "SystemExit")],
)
def test_a_failure_ends_the_sampling_and_names_the_row(roll_out, score, message):
    calls, finished = [], []

    def order():
        yield from (2, 3)
        join_reward_threads()
        for index in (0, 1, 4, 5):
            finished.append(index)
            yield index

    def hook(*_):
        calls.append(1)
        return score()

    with pytest.raises(InputError, match=rf"The reward plain .*{message}.*prompts.jsonl, row \d+\."):
        roll_out(hook, order())
    assert finished == [0] and len(calls) == 1


def test_a_call_that_hangs_is_reported_with_its_line(roll_out):
    released = threading.Event()

    def hook(*_):
        released.wait(PATIENCE)

    place = f"test_scoring.py, line {hook.__code__.co_firstlineno + 1}"
    with pytest.raises(InputError, match=rf"timeout of 0.1 s \(.*{place}\), for .*, row \d+\.") as caught:
        roll_out(hook, settings="overlap: true, timeout: 0.1")
    released.set()
    assert caught.value.leaves_threads


def test_ctrl_c_does_not_wait_for_a_call_and_drops_the_rest(roll_out):
    calls, sampled, released = [], threading.Event(), threading.Event()

    def order():
        yield from range(6)
        sampled.set()

    def hook(completions, *_):
        assert sampled.wait(PATIENCE)
        released.wait(0.2)  # for the main thread to start waiting
        signal.raise_signal(signal.SIGINT)  # on this thread, so that it does not wake the main one
        calls.append((released.wait(PATIENCE), threading.current_thread().daemon))  # or the exit would wait for it
        return numbers(completions)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    try:
        with pytest.raises(KeyboardInterrupt):
            roll_out(hook, order())
    finally:
        signal.signal(signal.SIGINT, previous)
    released.set()
    join_reward_threads()
    assert calls == [(True, True)]


def test_rollouts_share_a_rewards_threads_and_a_closed_one_drops_the_call_that_waited_for_them():
    calls, released = SimpleQueue(), threading.Event()
    reward = Reward("plain", 1, lambda texts, _: [calls.put(texts) or released.wait(PATIENCE)], threads=1)
    first, second = (Scoring([reward], 1, 1, Clock(1, 1, 0)) for _ in range(2))
    first.add(0, "first")
    assert calls.get(timeout=PATIENCE) == ["first"]
    second.add(0, "second")
    with pytest.raises(Empty):
        calls.get(timeout=0.05)
    for scoring in (first, second):
        scoring.close()
    released.set()
    join_reward_threads()
    assert calls.empty()


def test_a_run_is_the_same_with_overlap_and_may_resume_without(configure, backend, tmp_path):
    settings = ["algorithm={name: grpo, group_size: 2}", "train.schedule=constant"]
    expected = tiny.outcome(jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'plain'}")))
    jaxrl.train(configure(*settings, "rewards.0.overlap=true", "train.steps=1"))
    assert tiny.outcome(jaxrl.train(configure(*settings))) == expected
