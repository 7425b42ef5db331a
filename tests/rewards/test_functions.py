import math
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from jaxrl.api import run_on_backend
from jaxrl.config.rewards import FunctionReward
from jaxrl.config.schedules import Clock
from jaxrl.config.user_code.importing import import_function
from jaxrl.errors import InputError
from jaxrl.rewards import deadline
from jaxrl.rewards.base import Reward
from jaxrl.rewards.function import RewardFunction
from jaxrl.rewards.scoring import Scoring
from jaxrl.trainer.job import prepare
from tests import tiny

CHAT = [{"role": "user", "content": "hi"}]
ROWS = [{"prompt": "2+2?", "answer": "4"}, {"prompt": CHAT}]
COMPLETIONS = [
    tiny.completion(row, text, number) for number, (row, text) in enumerate(zip(ROWS, ["4", "hello"], strict=True), 1)
]


@pytest.fixture
def score(tmp_path):
    def score(*sources, timeout=60):
        rewards = []
        for number, source in enumerate(sources):
            path = tmp_path / f"math{number}.py"
            path.write_text(source)
            settings = FunctionReward(function=f"{path}:f", timeout=timeout)
            rewards.append(Reward(f"f{number}", number + 1, RewardFunction("rewards.0", settings, ["answer"], None)))
        scoring = Scoring(rewards, len(COMPLETIONS), 1, Clock(step=3, steps=9, epoch=0.5))
        for index, completion in enumerate(COMPLETIONS):
            scoring.add(index, completion)
        total, feedback = scoring.total()
        return total.tolist(), feedback

    return score


def test_a_function_gets_what_trl_passes(score):
    _, feedback = score(
        "def f(log_extra, log_metric, **kw):\n log_extra('kw', [kw, 0]); log_metric('m', 2); return 1, 1"
    )
    passed = feedback.columns["kw"][0]
    assert vars(passed.pop("trainer_state")) == {"global_step": 2, "max_steps": 9, "epoch": 0.5}
    assert passed == {
        "prompts": ["2+2?", CHAT],
        "completions": ["4", [{"role": "assistant", "content": "hello"}]],
        "completion_ids": [[1, 0], [2, 0]],
        "answer": ["4", None],
    }
    assert feedback.metrics == {"m": [2]}


def test_rewards_are_summed_by_weight_and_none_adds_nothing(score):
    total, _ = score(
        "def f(completions, answer, bonus=5): return [a and bonus * (c == a) for c, a in zip(completions, answer)]",
        "import numpy\nasync def f(): return numpy.array([0.5, -1])",
    )
    assert total == [6, -2]


def test_an_edit_that_keeps_a_files_size_and_time_is_seen(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)
    for value in (1, 2):
        (path := tmp_path / "edited.py").write_text(f"def f(): return {value}")
        os.utime(path, (0, 0))
        assert import_function("rewards.0", f"{path}:f")[0]() == value


def test_a_function_cannot_edit_the_data(score):
    score("def f(prompts): prompts[1].clear(); return [0, 0]")
    assert CHAT == [{"role": "user", "content": "hi"}]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(solution): pass", "needs `solution`, which is not a column"),
        ("def f(:", "raised SyntaxError"),
        ("import absent_module", "absent_module.*line 1"),
        ("def f(): return {}['key']", r"f raised KeyError: 'key' \(.*math0.py, line 1\)"),
        ("def f(): return [1]", r"f0 returned 1 values for 2 completions \(rows.jsonl, rows 1, 2\)"),
        ("def f(answer): return [int(a) for a in answer]", r"f raised TypeError.*for rows.jsonl, row 2\."),
        ("def f(log_extra): log_extra('a', [1])", r"got 1 values for 2 completions \(.*math0.py, line 1\)"),
        ("def f(): raise SystemExit(0)", "f raised SystemExit"),
        ("async def f(): raise SystemExit(0)", "f raised SystemExit"),
        ("class Late(BaseException): ...\ndef f(answer):\n if None in answer: raise Late", r"f raised Late.*row 2\."),
        ("class Late(BaseException): ...\nasync def f(): raise Late", "f raised Late"),
        ("def f(): return 1.0", "f0 returned a float"),
        ("def f(): return [1, float('nan')]", "f0 returned nan for rows.jsonl, row 2"),
        ("def f(): return ['1', 1]", "f0 returned '1' for rows.jsonl, row 1"),
    ],
)
def test_a_fault_names_the_reward_and_the_place(score, source, message):
    with pytest.raises(InputError, match=message):
        score(source)


def test_async_functions_run_on_one_loop_in_every_step(score):
    source = "import asyncio\nasync def f(log_extra): log_extra('loop', [asyncio.get_running_loop()] * 2); return 0, 0"
    assert score(source)[1].columns["loop"][0] is score(source)[1].columns["loop"][0]


def test_a_completion_that_no_reward_scores_has_no_sum(score):
    total, _ = score("def f(): return None, None", "def f(): return 0, None")
    assert total[0] == 0 and math.isnan(total[1])


@pytest.mark.parametrize(
    "source",
    [
        "import time\ndef f(answer):\n while None in answer:\n  try: time.sleep(5)\n  except Exception: pass",
        "import asyncio\nasync def f(answer):\n while None in answer: await asyncio.sleep(5)",
        "import re\ndef f(answer): None in answer and re.match('(a+)+b', 'a' * 60)",
    ],
    ids=["retrying", "async", "busy"],
)
def test_a_function_that_hangs_is_stopped_and_its_row_is_found(score, source):
    with pytest.raises(InputError, match=r"f did not return within its timeout of 0.5 s.*for rows.jsonl, row 2\."):
        score(source, timeout=0.5)
    assert signal.getsignal(signal.SIGVTALRM) == signal.SIG_DFL


NESTED_RETRIES = """
import time
def ask():
    while True:
        try:
            try: time.sleep(5)
            except: pass
        except: continue
def f(answer):
    while None in answer:
        try: ask()
        except: pass
    return [1] * len(answer)
"""


@pytest.mark.parametrize(
    "source",
    [
        "import time\ndef f(answer):\n try: time.sleep(5 * (None in answer))\n except: pass\n return [0] * len(answer)",
        "import time\ndef f(answer):\n while None in answer:\n  try: time.sleep(5)\n  except: pass",
        NESTED_RETRIES,
    ],
    ids=["falling back", "retrying", "nested"],
)
def test_a_bare_except_does_not_defeat_the_time_limit(score, source, monkeypatch):
    monkeypatch.setattr(deadline, "GRACE_SECONDS", 0.05)
    tracer = sys.gettrace()
    with pytest.raises(InputError, match=r"timeout of 0.3 s \(.*math0.py, line \d+\), for rows.jsonl, row.* 2\."):
        score(source, timeout=0.3)
    assert sys.gettrace() is tracer


def test_a_function_that_is_stopped_may_clean_up(score, tmp_path):
    source = f"import time\ndef f():\n try: time.sleep(5)\n finally:\n  open('{tmp_path}/clean', 'w').close()"
    with pytest.raises(InputError, match="did not return"):
        score(source, timeout=0.1)
    assert (tmp_path / "clean").exists()


def test_a_file_is_executed_once_a_job(configure, tmp_path):
    (tmp_path / "two.py").write_text("open(__file__ + '.runs', 'a').write('x')\nf = g = lambda completions: []")
    config = configure(f"rewards=[{{function: '{tmp_path}/two.py:f'}}, {{function: '{tmp_path}/two.py:g'}}]")
    for runs in ("x", "xx"):
        run_on_backend(config, prepare)
        assert (tmp_path / "two.py.runs").read_text() == runs


def test_a_function_may_use_alarms_and_training_may_run_in_a_thread(score):
    alarms = "from signal import *\ndef f(): signal(SIGALRM, getsignal(SIGALRM)); alarm(0); return 1, 2"
    assert score(alarms)[0] == [1, 2]
    with ThreadPoolExecutor() as pool, pytest.raises(InputError, match="did not return"):
        pool.submit(score, "import time\ndef f(): time.sleep(5)", timeout=0.2).result()


@pytest.mark.slow
def test_the_command_saves_and_exits_though_the_rewards_own_threads_hang(configure, tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import time, concurrent.futures as c\n"
        "def f(completions, trainer_state):\n"
        " c.ThreadPoolExecutor().submit(time.sleep, 9000 * trainer_state.global_step).result()\n"
        " return list(map(len, completions))"
    )
    reward = f"rewards=[{{function: '{tmp_path}/stuck.py:f', timeout: 2}}]"
    command = [sys.executable, "-m", "jaxrl.launch", configure.path, reward]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, env=tiny.ONE_DEVICE)
    assert result.returncode == 2 and "stuck.py, line 3" in result.stderr
    assert (tmp_path / "run" / "checkpoints" / "1").is_dir()
