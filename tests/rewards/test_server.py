import json
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import jaxrl
from jaxrl.config.roles import POLICY
from jaxrl.engine.requests import Sample
from jaxrl.errors import InputError
from jaxrl.rewards import endpoint as client
from jaxrl.trainer import loop
from tests import tiny
from tests.scripted import finish_with

TOKEN = "sk-secret-4711"


class Handler(BaseHTTPRequestHandler):
    """LLaMA-Factory's protocol. Each request first takes the next of the server's `faults`."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.asked.set()
        fault = self.server.faults.pop(0) if self.server.faults else None
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            fault = 401
        if fault == "drop":
            return
        if isinstance(fault, threading.Barrier):
            fault.wait(20)
        if fault == "slow":
            received = len(self.server.requests)
            time.sleep(0.2)
            fault = 409 if len(self.server.requests) > received else None
        scores = [text.partition("<assistant>")[2].split().count("a") for text in request["messages"]]
        bodies = {"short": {"scores": scores[1:]}, "null": {"scores": [None, *scores[1:]]}, "text": {"scores": [TOKEN]}}
        self.send_response(fault if isinstance(fault, int) else 200)
        self.end_headers()
        with suppress(OSError):
            for _ in range(100 * (fault == "trickle")):
                self.wfile.write(b" ")
                time.sleep(0.1)
            self.wfile.write(json.dumps(bodies.get(fault, {"scores": scores, "echo": TOKEN})).encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving(port=0):
    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        server.requests, server.faults, server.asked = [], [], threading.Event()
        url = f"http://127.0.0.1:{server.server_port}/v1/score/evaluation"
        server.setting = f"rewards=[{{url: '{url}', token_env: SCORER_KEY, retries: 2, timeout: 2}}]"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("SCORER_KEY", TOKEN)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.01)
    with serving() as server:
        yield server


def test_a_server_that_goes_down_and_comes_back_changes_nothing(server, configure, backend, tmp_path, monkeypatch):
    expected = tiny.outcome(jaxrl.train(configure(server.setting, f"output_dir={tmp_path / 'steady'}")))
    take_step, warnings = loop.take_step, []

    def stop_before_step_2(job, step):
        if step == 2:
            server.shutdown()
            server.server_close()
        return take_step(job, step)

    def start_at_second_warning(text):
        warnings.append(text)
        if len(warnings) == 2:
            restarted.enter_context(serving(server.server_port))

    monkeypatch.setattr(loop, "take_step", stop_before_step_2)
    monkeypatch.setattr(client.log, "warning", start_at_second_warning)
    with ExitStack() as restarted:
        assert tiny.outcome(jaxrl.train(configure(server.setting))) == expected
    assert ["could not be reached" in text for text in warnings] == [True, True]


def test_a_run_outlasts_passing_faults_stops_at_a_lasting_one_and_resumes(server, configure, tmp_path, capsys):
    expected = tiny.metrics_of(jaxrl.train(configure(f"output_dir={tmp_path / 'function'}")))
    server.faults = [503, "trickle", None, "drop", 429, 500]
    with pytest.raises(InputError, match=r"rewards.0 \(http.*status 500 in 3 tries, for .*prompts.jsonl, rows \d"):
        jaxrl.train(configure(server.setting))
    assert len(server.requests) == 6 and (tmp_path / "run" / "checkpoints" / "1").is_dir()

    run = jaxrl.train(configure(server.setting))
    assert [row["loss"] for row in tiny.metrics_of(run)] == [row["loss"] for row in expected]
    assert server.requests[0]["model"] == "model" and server.requests[0]["messages"][0].startswith("<user> ")
    assert not any(TOKEN.encode() in content for content in tiny.snapshot(run).values())
    printed = capsys.readouterr().err
    assert "timeout of 2 s. Trying again" in printed and TOKEN not in printed


def test_a_request_goes_out_once_its_32_completions_are_sampled(server, configure, monkeypatch):
    def finish_backwards(*_):
        for index in reversed(range(40)):
            assert index != 31 or server.asked.wait(30)
            yield index, Sample(np.full(index + 1, len(tiny.CONTROLS)), np.zeros(index + 1), "length", 0)

    job = configure.job(server.setting)
    finish_with(monkeypatch, finish_backwards)
    rewards = job.worker.roll_out(job.examples(1), [POLICY] * 5, job.clock(1)).rewards
    assert rewards.ravel().tolist() == list(range(1, 41))
    assert [len(request["messages"]) for request in server.requests] == [8, 32]


@pytest.mark.parametrize("is_asked_for", [True, False])
def test_requests_are_under_way_together_if_that_is_asked_for(server, configure, monkeypatch, is_asked_for):
    def finish(*_):
        for index in range(96):
            yield index, Sample(np.full(index + 1, len(tiny.CONTROLS)), np.zeros(index + 1), "length", 0)

    job = configure.job(server.setting, "rewards.0.timeout=30", *["rewards.0.concurrency=3"] * is_asked_for)
    # Either none is answered until all are in, or the first is refused if another arrives meanwhile.
    server.faults = [threading.Barrier(3)] * 3 if is_asked_for else ["slow"]
    finish_with(monkeypatch, finish)
    rewards = job.worker.roll_out(job.examples(1), [POLICY] * 12, job.clock(1)).rewards
    assert rewards.ravel().tolist() == list(range(1, 97)) and len(server.requests) == 3


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (401, "token_env"),
        (404, "status 404"),
        (307, "status 307"),
        ("short", "7 scores for 8"),
        ("null", "nan for"),
        ("text", "numbers"),
    ],
)
def test_a_wrong_reply_is_not_asked_for_again(server, configure, fault, message):
    server.faults = [fault]
    job = configure.job(server.setting)
    with pytest.raises(InputError, match=message) as caught:
        job.worker.roll_out(job.examples(1), [POLICY], job.clock(1))
    assert len(server.requests) == 1 and TOKEN not in str(caught.value)


@pytest.mark.parametrize(
    "entry",
    [
        f"url: 'http://me:{TOKEN}@127.0.0.1/'",
        f"url: 'http://127.0.0.1/', token_env: {TOKEN}",
        f"url: 'http://127.0.0.1/', token: {TOKEN}",
        "url: 'http://127.0.0.1/', token_env: UNSET_VARIABLE",
    ],
)
def test_a_secret_in_the_config_is_refused_and_not_repeated(configure, entry):
    with pytest.raises(InputError, match=r"rewards\.0\.") as caught:
        configure.job(f"rewards=[{{{entry}}}]")
    assert TOKEN not in str(caught.value)
