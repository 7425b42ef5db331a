import numpy as np
import pytest

from converters.errors import InputError
from jaxrl.data.examples import Example
from jaxrl.data.sources import Row
from jaxrl.rewards.base import Answer, Feedback, Reward, total_reward
from jaxrl.rewards.function import RewardFunction
from jaxrl.schedules import Clock

CHAT = [{"role": "user", "content": "hi"}]
ROWS = [{"prompt": "2+2?", "answer": "4"}, {"prompt": CHAT}]
ANSWERS = [
    Answer(Example(Row("rows.jsonl", number, row), row["prompt"], np.zeros(1)), [number, 0], text)
    for number, (row, text) in enumerate(zip(ROWS, ["4", "hello"], strict=True), 1)
]


@pytest.fixture
def score(tmp_path):
    def score(*sources):
        rewards, feedback = [], Feedback(Clock(step=3, steps=9, epoch=0.5))
        for number, source in enumerate(sources):
            path = tmp_path / f"math{number}.py"
            path.write_text(source)
            rewards.append(Reward(f"f{number}", number + 1, RewardFunction("rewards.0", f"{path}:f", ["answer"])))
        return total_reward(rewards, ANSWERS, feedback).tolist(), feedback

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
        ("def f(): return [1]", "f0 returned 1 values for 2 completions"),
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


def test_a_step_that_no_reward_applies_to_gets_a_warning(score, capsys):
    assert score("def f(): return None, None")[0] == [0, 0]
    assert "every reward returned None" in capsys.readouterr().err
