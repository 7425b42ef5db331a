"""A completion that no reward scored is left out: each update is that of the batch without it."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import jaxrl
from jaxrl.algorithms.advantages import group_advantages, leave_one_out
from jaxrl.algorithms.base import ALGORITHMS
from jaxrl.config.algorithm import ALGORITHM_CONFIGS
from jaxrl.config.roles import POLICY
from jaxrl.config.rollout import RolloutConfig
from jaxrl.config.schedules import Clock
from jaxrl.engine.objective import TokenOutputs
from jaxrl.rewards.base import Feedback, Reward
from jaxrl.rewards.scoring import Scoring
from jaxrl.rollout.rollout import Rollout
from tests import tiny

NAN, CLOCK = np.nan, Clock(1, 1, 0)
PROMPTS = tiny.random_prompts(4)
COMPLETIONS = [[np.arange(1 + (row + 2 * member) % 5) + 3 * row + member for member in range(3)] for row in range(4)]
SCORES = np.array([[3.0, 1, 8], [2, 5, 2], [0, 4, 7], [6, -1, 1]])
GROUPED = [
    ("grpo", {}),
    ("grpo", {"epochs": 2, "minibatches": 2, "kl_correction": False}),
    ("grpo", {"variant": "dr_grpo"}),
    ("grpo", {"variant": "dapo", "beta": 0.1}),
    ("grpo", {"variant": "gspo"}),
    ("rloo", {"minibatches": 2}),
    ("rloo", {"beta": 0}),
]
UNGROUPED = [
    ("ppo", {"normalize_scores": True, "whiten_rewards": True, "target_kl": 0.1, "kl_horizon": 8, "minibatches": 2}),
    ("online_dpo", {}),
    ("online_dpo", {"labels": "hard", "loss": "ipo"}),
    ("xpo", {"alpha": 0.1, "replay_updates": 2}),
]


def outputs(role, batch):
    """A stand-in for a model, whose outputs depend on the token alone."""
    ids = batch.ids[batch.loss_mask] + 0.3 * len(role)
    return TokenOutputs(-1.5 + np.sin(ids), 1 + np.cos(ids), np.cos(2 * ids))


def learn(name, settings, members, scores):
    """Collects from a rollout with these `members` of each row. Returns all that decides the updates, and the step."""
    settings, rows = ALGORITHM_CONFIGS[name](**settings), list(members)
    batch = tiny.batch_of([PROMPTS[row] for row in rows], [[COMPLETIONS[row][n] for n in members[row]] for row in rows])
    scores = np.array([scores[row, members[row]] for row in rows])
    example = tiny.completion({"prompt": "a"}, "b").example
    data = [replace(example, place=row, ids=ids) for row, ids in enumerate(PROMPTS)]
    completions = [SimpleNamespace(example=data[row]) for row in rows for _ in members[row]]
    stopped, logprobs = batch.loss_lengths.reshape(scores.shape) < 5, outputs("sampler", batch).logprobs
    rollout = Rollout(batch, completions, settings.sampled_roles, logprobs, stopped, scores, scores, Feedback(CLOCK))
    worker = SimpleNamespace(settings=RolloutConfig(max_new_tokens=5), roll_out=lambda *_: rollout)
    algorithm = ALGORITHMS[name](settings, SimpleNamespace(forward=outputs), worker, data, seed=0)
    experience = algorithm.collect([], CLOCK)
    updates = [
        {"ids": x.batch.ids, **x.per_token, **x.per_sequence, **x.scalars, **x.evaluate(outputs("new", x.batch))}
        for x in (*experience.objectives, *experience.replays)
    ]
    return [*updates, algorithm.state, experience.metrics], experience


def assert_same(found, expected):
    assert [part.keys() for part in found] == [part.keys() for part in expected]
    for ours, theirs in zip(found, expected, strict=True):
        for name, value in theirs.items():
            np.testing.assert_allclose(ours[name], value, rtol=1e-9, equal_nan=False, err_msg=name)


def without(*places):
    scores = SCORES.copy()
    for place in places:
        scores[place] = NAN
    return scores


def test_a_baseline_is_made_of_the_scored_completions_alone():
    scores = np.array([[4.0, NAN, 0, 2], [NAN, 7, NAN, NAN], [NAN] * 4])
    for found, first in [
        (group_advantages(scores, scale=False), [2, NAN, -2, 0]),
        (group_advantages(scores, scale=True), [2 / 2.0001, NAN, -2 / 2.0001, 0]),
        (leave_one_out(scores), [3, NAN, -3, 0]),
    ]:
        np.testing.assert_allclose(found, [first, [NAN, 0, NAN, NAN], [NAN] * 4])


@pytest.mark.parametrize(("name", "settings"), GROUPED)
def test_groups_train_as_if_they_had_only_their_scored_members(name, settings):
    whole = dict.fromkeys(range(4), (0, 1, 2))
    found, experience = learn(name, settings | {"group_size": 3}, whole, without((0, 2), (1, 1), 2, (3, 0)))
    expected, _ = learn(name, settings | {"group_size": 2}, {0: (0, 1), 1: (0, 2), 3: (1, 2)}, SCORES)
    assert_same(found, expected)
    metrics = experience.rollout.metrics()
    assert (metrics["reward"], metrics["unscored"]) == (pytest.approx(8 / 6), 6)
    assert experience.metrics["tied_groups"] == pytest.approx(1 / 3)


@pytest.mark.parametrize(("name", "settings"), UNGROUPED)
def test_a_prompt_is_left_out_with_its_only_completion_or_either_of_its_pair(name, settings):
    members = (0,) if name == "ppo" else (0, 1)
    found, _ = learn(name, settings, dict.fromkeys(range(4), members), without((0, 0), (2, members[-1])))
    expected, _ = learn(name, settings, dict.fromkeys((1, 3), members), SCORES)
    if name == "xpo":  # like `reward`, it is the mean of every score that there is
        assert (found[-1].pop("reference_reward"), expected[-1].pop("reference_reward")) == pytest.approx((5 / 3, 2))
    assert_same(found, expected)


def test_a_groups_only_score_has_no_advantage_and_counts_as_a_tie():
    scores, members = without((0, 0), (0, 1), (1, 2)), dict.fromkeys(range(2), (0, 1, 2))
    (update, _, metrics), _ = learn("grpo", {"group_size": 3, "scale_advantages": False}, members, scores)
    assert update["advantages"].tolist() == [0] * 5 + [-1.5] * 2 + [1.5] * 4
    assert (update["divisor"], metrics["tied_groups"]) == (3, 0.5)
    assert learn("grpo", {"group_size": 3, "skip_tied_groups": True}, members, scores)[0][0]["divisor"] == 2


def test_fewer_scored_prompts_than_minibatches_make_fewer_updates():
    _, experience = learn("ppo", {"epochs": 1, "minibatches": 4}, dict.fromkeys(range(4), (0,)), without(1, 2))
    assert [len(objective.batch) for objective in experience.objectives] == [1, 1]


@pytest.mark.parametrize(("name", "settings"), [GROUPED[0], GROUPED[-1], *UNGROUPED])
def test_a_step_with_no_score_makes_no_update_and_changes_no_state(name, settings, capsys):
    settings = settings | {"group_size": 2} if name in ("grpo", "rloo") else settings
    members = dict.fromkeys(range(2), (0,) if name == "ppo" else (0, 1))
    found, experience = learn(name, settings, members, without(0, 1))
    assert found == [{}, {}] and "reward" not in experience.rollout.metrics()
    assert "step 1 makes no update" in capsys.readouterr().err


def test_a_reward_of_weight_zero_does_not_stand_in_for_the_others():
    rewards = [Reward("judge", 2, lambda *_: [None, 1]), Reward("watched", 0, lambda *_: [5, 5])]
    scoring = Scoring(rewards, 2, 1, CLOCK)
    for index in range(2):
        scoring.add(index, tiny.completion({"prompt": "a"}, "b"))
    np.testing.assert_array_equal(scoring.total()[0], [NAN, 2])


def test_a_run_logs_what_it_left_out_and_outlasts_steps_with_no_score(configure, tmp_path, capsys):
    (tmp_path / "judge.py").write_text(
        "def f(completions, trainer_state):\n"
        " is_down = len(completions) == 16 and trainer_state.global_step < 3\n"
        " return [None if is_down or n % 2 == 0 else 1 for n in range(len(completions))]"
    )
    held_out = tiny.write_rows(tmp_path / "held_out.jsonl", [{"prompt": prompt} for prompt in "ghij"])
    settings = [f"rewards=[{{function: '{tmp_path}/judge.py:f'}}]", f"data.eval={held_out}", "train.steps=4"]
    run = jaxrl.train(configure("algorithm={name: grpo, group_size: 2, beta: 0}", *settings))
    *idle, last = tiny.read_rows(run / "metrics.jsonl")
    assert [(row["unscored"], "reward" in row, "loss" in row) for row in idle] == [(16, False, False)] * 3
    names = ("reward", "reward_std", "unscored", "grad_norm", "kl", "eval/reward", "eval/unscored")
    assert [last[name] for name in names] == [1, 0, 8, 0, pytest.approx(0, abs=1e-6), 1, 2]
    assert {row["reward"] for row in tiny.read_rows(run / "samples.jsonl")} == {None}
    printed = capsys.readouterr()
    assert "no reward scored 8 of the 16 completions at step 4" in printed.err and "report.html is" not in printed.err
    assert "after    1.000 +/- 0.000" in printed.out


def test_a_dry_run_trains_on_unscored_completions_too(configure):
    job = configure.job()
    worker = replace(job.worker, rewards=[Reward("none", 1, lambda completions, _: [None] * len(completions))])
    assert replace(worker, scores_all=True).roll_out(job.examples(1), [POLICY], job.clock(1)).kept.all()
