import asyncio
import gc
import signal
import sqlite3
import subprocess
import sys
import threading
import time

import pytest

from jaxrl.distributed import stopping
from jaxrl.rewards.event_loop import awaited
from jaxrl.rollout.environments import loading, threads
from jaxrl.rollout.environments.base import EnvironmentFault


def tool(function):
    function.__doc__ = "A tool."
    return function


def soon(condition):
    due = time.monotonic() + 20
    while not condition() and time.monotonic() < due:
        time.sleep(0.005)
    return condition()


@pytest.fixture
def gate():
    """What a hung call waits for."""
    yield (event := threading.Event())
    event.set()


class Database:
    def __init__(self):
        self.connection = sqlite3.connect(":memory:")

    def reset(self):
        self.query()

    @tool
    def query(self):
        return self.connection.execute("select 1").fetchone()

    @tool
    def spin(self):
        while True:
            time.sleep(0.001)

    def get_reward(self):
        return self.query()[0]


@pytest.mark.parametrize("is_async", [False, True])
def test_episodes_do_not_wait_for_each_other(job, is_async):
    barrier = threading.Barrier(40, timeout=20)  # more than asyncio's own executor has threads

    @tool
    def meet():
        return asyncio.to_thread(barrier.wait) if is_async else barrier.wait()

    job = job(tools=[meet])
    futures = [job.submit(job.start(), "meet") for _ in range(40)]
    assert {future.result(30)[0].text for future in futures} == set(map(str, range(40)))


def test_calls_above_the_limit_queue_with_their_clocks_stopped(job, gate):
    begun = []

    class Slow(Database):
        def get_reward(self):
            begun.append(self)
            return gate.wait()

    job = job(environment=Slow, tool_concurrency=2, tool_timeout=0.3)
    *slow, last = (job.start() for _ in range(3))
    for episode in slow:
        episode.final_reward()
    queued = job.submit(last, "query")
    assert soon(lambda: len(begun) == 2)
    time.sleep(0.35)
    assert not queued.done()
    gate.set()
    assert queued.result(20)[0].text == "(1,)"


def test_hung_calls_do_not_use_up_the_concurrency(job, gate):
    job = job(tools=[tool(lambda: gate.wait())], tool_concurrency=2, tool_timeout=0.01)
    futures = [job.submit(job.start(), "<lambda>") for _ in range(5)]
    assert {x.result(20)[0].text for x in futures} == {"{'error': 'Tool <lambda> timed out after 0.01 seconds.'}"}


def test_an_instance_keeps_its_thread_after_a_time_out_and_is_not_reused(either_job):
    job = either_job(environment=Database, tool_timeout=0.05)
    episode = job.start()
    assert "timed out" in job.call("spin").text
    assert episode.final_reward().result(20) == 1
    job.release()
    assert job.start().instance is not episode.instance


def test_an_episode_goes_on_when_a_hung_call_cannot_be_interrupted(job, gate, monkeypatch):
    class Stuck:
        def reset(self): ...

        @tool
        def hang(self):
            gate.wait()

        def get_reward(self):
            return 1

    monkeypatch.setattr(threads, "GRACE_SECONDS", 0.01)
    job = job(environment=Stuck, tool_timeout=0.05)
    assert job.call("hang").is_error and job.opened[0].final_reward().result(20) == 1


def test_async_tools_share_the_rewards_loop_and_are_cancelled_when_overdue(either_job):
    loops = []

    @tool
    async def hang():
        try:
            await asyncio.Event().wait()
        finally:
            loops.append(asyncio.get_running_loop())

    async def reward():
        return asyncio.get_running_loop()

    assert "timed out" in either_job(tools=[hang], tool_timeout=0.1).call("hang").text
    assert soon(lambda: loops) == awaited([reward()])


def test_a_concurrency_of_one_runs_on_the_main_thread_at_once(job):
    job = job(tools=[tool(lambda: threading.current_thread().name)], tool_concurrency=1)
    assert job.submit(job.start(), "<lambda>").result(0)[0].text == "MainThread"


def test_an_overdue_environment_is_a_fault_at_its_line(either_job):
    class Stuck(Database):
        reset = Database.spin

    job = either_job(environment=lambda: Stuck(), environment_timeout=0.2)
    with pytest.raises(EnvironmentFault, match=r"Stuck.reset .*environment_timeout of 0.2 s \(.*line \d+") as caught:
        job.start()
    assert caught.value.leaves_threads


def test_release_gives_up_calls_under_way_and_queued_ones(job, capsys):
    spinning = []

    class Watched(Database):
        def spin(self):
            spinning.append(self)
            try:
                super().spin()
            finally:
                spinning.remove(self)

    job = job(environment=Watched, tool_concurrency=2)
    episodes = [job.start() for _ in range(3)]
    futures = [job.submit(episode, "spin") for episode in episodes]
    assert soon(lambda: len(spinning) == 2)
    job.release()
    assert all(isinstance(future.exception(20), EnvironmentFault) for future in futures)
    assert soon(lambda: not spinning) and not capsys.readouterr().err
    assert job.start().instance not in [episode.instance for episode in episodes]


@pytest.mark.parametrize("stop", [KeyboardInterrupt, stopping.Abandoned])
def test_a_stop_passes_through(either_job, stop):
    @tool
    def interrupted():
        raise stop

    with pytest.raises(stop):
        either_job(tools=[interrupted]).call("interrupted")


def test_a_run_that_is_stopping_closes_its_environments_for_a_short_time(either_job, monkeypatch, capsys):
    closed = []

    class Game(Database):
        def step(self, text): ...

        def close(self):
            closed.append(self)
            if self is episodes[1].instance:
                self.spin()

    monkeypatch.setattr(loading, "CLOSING_SECONDS", 0.3)
    job = either_job(environment=Game, environment_api="gym")
    episodes = [job.start(), job.start()]
    with pytest.raises(stopping.Abandoned), stopping.handled(), stopping.abandonable(lambda: True):
        try:
            stopping.request(signal.SIGTERM)
            stopping.check()
        finally:
            job.release()
    assert len(closed) == 2 and "1 of the 2 environments" in capsys.readouterr().err


@pytest.mark.parametrize("api", ["trl", "gym"])
def test_threads_do_not_pile_up_over_steps_or_jobs(job, api):
    class Game(Database):
        @tool
        def step(self): ...

    def new_threads():
        return len(set(threading.enumerate()) - before)

    before = set(threading.enumerate())
    job, kept = job(environment=Game, environment_api=api, tools=[tool(lambda: 1 / 0)]), []
    for _ in range(5):
        kept += [job.start(), job.start()]
        job.call("<lambda>")
        job.release()
    assert soon(lambda: new_threads() == (2 if api == "trl" else 0))
    del job, kept
    gc.collect()
    assert soon(lambda: not new_threads())


@pytest.mark.slow
@pytest.mark.long
def test_hung_calls_do_not_keep_python_from_exiting_and_no_schema_imports_torch():
    script = """
import asyncio, sys, time
from tests.rollout.environments.conftest import Job
def hang() -> str:
    "Hangs."
    time.sleep(1000)
async def hang_aside():
    "Hangs."
    await asyncio.to_thread(hang)
job = Job(tools=[hang, hang_aside], tool_timeout=0.2)
assert job.call("hang").is_error and job.call("hang_aside").is_error
job = Job(tools=[hang], tool_timeout=1000)
job.submit(job.start(), "hang")
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)
