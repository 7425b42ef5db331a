"""Reward functions that were written for verl, EasyR1 and OpenRLHF."""

from types import SimpleNamespace

import numpy as np
import pytest

from jaxrl.api import load_config, run_on_backend
from jaxrl.config.loading import config_to_yaml
from jaxrl.config.rewards import BuiltinReward, FunctionReward
from jaxrl.config.schedules import Clock
from jaxrl.errors import InputError
from jaxrl.rewards.base import Completion, Feedback, Reward
from jaxrl.rewards.builtin import Builtin
from jaxrl.rewards.function import RewardFunction
from jaxrl.trainer.job import prepare
from tests import tiny

VERL = [
    {"data_source": "sums", "reward_model": {"ground_truth": "7"}, "extra_info": {"index": 5}, "ability": "math"},
    {"data_source": "words", "reward_model": {"ground_truth": "b"}},
]
PLAIN = [{"answer": "7", "topic": "x"}, {"answer": "b", "topic": "y"}]
TOKENIZER = SimpleNamespace(decode=lambda ids, controls: "".join(f"<{number}>" for number in ids if controls))


@pytest.fixture
def score(tmp_path):
    def score(source, rows, name="compute_score", **settings):
        """Scores the completions "7" and "a". Returns the scores, what was logged, and the columns that are read."""
        (path := tmp_path / "reward.py").write_text(source)
        settings = FunctionReward(function=f"{path}:{name}", **settings)
        function = RewardFunction("rewards.0", settings, {name for row in rows for name in row}, TOKENIZER)
        completions = [tiny.completion({"prompt": "?", **rows[n]}, text, n + 1) for n, text in enumerate("7a")]
        scores = Reward(name, 1, function).checked_scores(completions, feedback := Feedback(Clock(1, 1, 0)))
        return scores.tolist(), feedback, function.caller.columns

    return score


@pytest.mark.parametrize("rows", [VERL, PLAIN], ids=["verl's rows", "plain rows"])
@pytest.mark.parametrize(
    "source",
    [
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        " return solution_str == ground_truth",
        "async def compute_score(solution_str, ground_truth, **kwargs): return {'score': solution_str == ground_truth}",
        "def compute_score(solution_str=None, ground_truth=0, topic=1): return topic * (solution_str == ground_truth)",
        "def compute_score(**kw): return [c == '7' for c in kw['completions']]",
        "def compute_score(data_sources, solution_strs, ground_truths, extra_infos):\n"
        " return [{'score': a == b} for a, b in zip(solution_strs, ground_truths)]",
        "def compute_score(predict_str, ground_truth): return float(predict_str == ground_truth)",
        "def compute_score(predicts, ground_truths):\n"
        " return [{'overall': a == b} for a, b in zip(predicts, ground_truths)]",
        "def compute_score(reward_input): return {'overall': reward_input['response'] == reward_input['ground_truth']}",
        "REWARD_TYPE = 'sequential'\ndef compute_score(x): return {'overall': x['response'] == x['ground_truth']}",
        "def compute_score(xs, w=1): return [{'overall': w * (x['response'] == x['ground_truth'])} for x in xs]",
        "import numpy\ndef compute_score(queries, prompts, labels): return numpy.array(labels) == '7'",
        "def compute_score(queries, labels): return {'rewards': float(labels[0] == '7')}",
    ],
)
def test_each_form_compares_the_completion_with_its_rows_ground_truth(score, source, rows):
    assert score(source, rows)[0] == [1, 0]


def test_verl_gets_its_four_arguments_and_those_of_the_config(score):
    source = (
        "def compute_score(solution_str, bonus, **kw): return {'score': bonus, 'kw': kw, 'acc': solution_str == '7'}"
    )
    scores, feedback, columns = score(source, VERL, args={"bonus": 3})
    added = {"num_turns": None, "rollout_reward_scores": {}}
    assert feedback.columns["kw"] == [
        {"data_source": "sums", "ground_truth": "7", "extra_info": {"index": 5} | added},
        {"data_source": "words", "ground_truth": "b", "extra_info": added},
    ]
    assert scores == [3, 3] and feedback.metrics == {"acc": [1, 0]} and VERL[0]["extra_info"] == {"index": 5}
    assert columns == {"data_source", "reward_model", "extra_info"}


def test_easyr1_gets_the_text_its_length_and_the_column_that_the_config_names(score):
    source = "def f(reward_inputs, scale): return [{'overall': scale, 'got': x, 'format': 0.5} for x in reward_inputs]"
    scores, feedback, columns = score(source, PLAIN, "f", args={"scale": 2}, column="topic")
    assert feedback.columns["got"][1] == {"response": "a", "response_length": 2, "ground_truth": "y"}
    assert (scores, feedback.metrics, columns) == ([2, 2], {"format": [0.5, 0.5]}, {"topic"})


@pytest.mark.parametrize("library", ["numpy.array", pytest.param("torch.tensor", marks=pytest.mark.torch)])
def test_openrlhf_gets_rendered_texts_by_position_and_may_return_tensors(score, library):
    source = (
        f"import {library.partition('.')[0]}\ndef reward_func(q, p, answers, **kwargs):\n"
        f" x = {library}([2.0] * len(q))\n"
        " return {'rewards': x, 'scores': x / 2, 'extra_logs': {'mean': x.mean(), 'got': repr((q, p, answers))}}"
    )
    scores, feedback, _ = score(source, [{"label": "7", "answer": "no"}, {"answer": "b"}], "reward_func")
    assert feedback.columns["got"] == ["(['<4><1><0>'], ['<4>'], ['7'])", "(['<4><2><0>'], ['<4>'], ['b'])"]
    assert scores == [2, 2] and feedback.metrics == {"scores": [1, 1], "mean": [2, 2]}


def test_openrlhf_needs_no_labels_and_says_when_it_has_none(score, capsys):
    assert score("def f(queries, prompts, labels): return [labels == ['']]", [{"x": 1}] * 2, "f")[0] == [1, 1]
    assert "its labels are empty" in capsys.readouterr().err


@pytest.mark.parametrize(
    "source",
    [
        "def compute_score(queries, prompts, labels): return [len(queries), prompts == ['?', '?']]",
        "def compute_score(completions, ground_truth, solution_str=None): return [len(ground_truth), not solution_str]",
    ],
)
def test_a_function_that_trl_could_call_is_called_so(score, source):
    assert score(source, [{"queries": 1, "labels": 2, "ground_truth": 3}] * 2)[0] == [2, 1]


def test_an_async_function_gets_its_completions_side_by_side(score):
    source = "import asyncio\nboth = asyncio.Barrier(2)\nasync def f(solution_str): await both.wait(); return 1"
    assert score(source, PLAIN, "f", timeout=10)[0] == [1, 1]


def test_none_is_no_score_in_a_dict_too(score):
    assert np.isnan(score("def compute_score(solution_str): return {'score': None}", PLAIN)[0]).all()


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("def f(solution_str): return {'acc': 1}", {}, "a dict of acc for rows.jsonl, row 1. .* under `score`"),
        ("def f(solution_str): return int(solution_str)", {}, r"raised ValueError.*line 1\), for rows.jsonl, row 2\."),
        ("async def f(solution_str): return int(solution_str)", {}, r"raised ValueError.*for rows.jsonl, row 2\."),
        ("def f(solution_str): return float('nan')", {}, "returned nan for rows.jsonl, row 1"),
        ("def f(solution_strs): return [{'score': 1}]", {}, "returned 1 values for 2 completions"),
        ("def f(reward_inputs, limit): pass", {}, "needs `limit`.*`args`"),
        ("def f(solution_str, ground_truth): pass", {"column": "gold"}, "no row has `gold`.*one of: answer, topic"),
        ("def f(completions): pass", {"args": {"scale": 1}}, "rewards.0.args: f got an unexpected keyword .*scale"),
        ("def f(completions): pass", {"column": "answer"}, "Remove `column`"),
    ],
)
def test_a_fault_is_named(score, source, settings, message):
    with pytest.raises(InputError, match=message):
        score(source, PLAIN, "f", **settings)


def test_args_have_the_types_that_they_are_written_with_also_in_the_recorded_config(configure, tmp_path):
    written = "{a: 3, b: '3', c: [1e-5, '1e-5', -0.5], d: {e: false}, f: strict, g: null, h: 007}"
    config = configure(f"rewards=[{{function: rewards.py:count_a, args: {written}}}]", "rewards.0.args.i=2.0")
    (recorded := tmp_path / "recorded.yaml").write_text(config_to_yaml(config))
    expected = {"a": 3, "b": "3", "c": [1e-5, "1e-5", -0.5], "d": {"e": False}, "f": "strict", "g": None}
    for loaded in (config, load_config(recorded)):
        assert repr(loaded.rewards[0].args) == repr(expected | {"h": "007", "i": 2.0})


def test_a_secret_among_the_args_is_refused_and_not_repeated(configure):
    with pytest.raises(InputError, match="from the environment") as refusal:
        configure("rewards=[{function: rewards.py:count_a, args: {api_key: hunter2}}]")
    assert "hunter2" not in str(refusal.value)


def test_a_built_in_reward_reads_verls_ground_truth_too():
    builtin = Builtin("rewards.0", BuiltinReward(builtin="exact_match", column="reward_model.ground_truth"), VERL[0])
    assert builtin([tiny.completion({"prompt": "?", **row}, "7") for row in VERL], None) == [1, 0]


def test_in_a_job_queries_are_in_the_template_and_two_functions_log_apart(configure, tmp_path):
    (tmp_path / "two.py").write_text(
        "def f(queries, prompts, labels): return {'rewards': 1, 'extra_logs': {'acc': (queries, prompts, labels)}}\n"
        "def g(solution_str, scale): return {'score': 1, 'acc': scale}"
    )
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "a b", "answer": "c", "topic": "x"}] * 8)
    entries = f"{{function: '{tmp_path}/two.py:f'}}, {{function: '{tmp_path}/two.py:g', args: {{scale: 3}}}}"
    job = run_on_backend(configure(f"rewards=[{entries}]", f"data.train={rows}"), prepare)
    feedback, prompt = Feedback(job.clock(1)), "<user> a b <end> <assistant>"
    for reward in job.worker.rewards:
        reward.checked_scores([Completion(job.train.examples[0], [6, tiny.EOS], "c")], feedback)
    assert feedback.columns == {"f/acc": [([f"{prompt} c <end>"], [prompt], ["c"])], "g/acc": [3]}
    assert [job.worker.rewards[0].reads_column(name) for name in ("answer", "topic")] == [True, False]
