"""The health checks, on made-up metrics and on runs that learn nothing."""

import html
import math

import numpy as np
import pytest

import jaxrl
from jaxrl.run.health import HealthChecks
from tests import tiny

HEALTHY = {"learning_rate": 1e-5, "loss": 0.5, "grad_norm": 1, "kl": 3, "length": 20, "eos_rate": 0.5, "entropy": 2}
HEALTHY |= {"sampler_gap": 0.01, "reward_std": 1, "tied_groups": 0.5}
# What a constant reward leads to. A spread of 0.1, 0.1 and 0.1 is not quite 0.
FLAT = {"reward": 0.1, "rewards/mine": 0.1, "reward_std": np.std([0.1] * 3), "reward_std/mine": np.std([0.1] * 3)}
FLAT |= {"tied_groups": 1, "grad_norm": 0, "loss": math.log(2), "preference_loss": math.log(2)}
TWO_REWARDS = "rewards=[{function: a.py:mine}, {function: a.py:other}]"
OWN_ADVANTAGES = "algorithm={name: grpo, advantages: a.py:mine}"
FAULTY = """
def by_prompt(prompts):
    return list(map(len, prompts))

def blind(scores):
    return scores * (scores > 100)

def unsure(xp, logprobs, old_logprobs, advantages, entropy):
    return xp.where(entropy > 5, -advantages * logprobs, 0.0)
"""
NOTHING = "nothing is being learnt"


def findings(config, change, steps=40):
    """`change` gives a step's figures that are not the healthy ones. The healthy reward goes up and down."""
    checks = HealthChecks(config)
    rows = (HEALTHY | {"step": n, "reward": 1 + n % 3 / 10} | change(n) for n in range(1, steps + 1))
    printed = [finding for row in rows for finding in checks.observe(row)] + checks.conclude()
    assert [finding.text for finding in printed] == [finding.text for finding in checks.findings]
    return checks.findings


@pytest.mark.parametrize(
    ("settings", "change", "step", "words"),
    [
        *((f"algorithm.name={x}", FLAT, 3, "The reward mine is 0.1 for every") for x in ("ppo", "xpo", "grpo")),
        ("train.batch_size=4", FLAT, 6, "The reward mine is 0.1 for every"),
        (TWO_REWARDS, FLAT | {"rewards/other": 0, "reward_std/other": 0}, 3, "(mine 0.1, other 0) is 0.1"),
        ("algorithm.name=xpo", FLAT | {"eos_rate": 0}, 3, "every one is cut. The reward mine"),
        ("algorithm.name=grpo", {"eos_rate": 0, "grad_norm": 0}, 3, "every one is cut. The gradient is zero"),
        ("algorithm.name=xpo", {"tied_groups": 1, "preference_loss": math.log(2)}, 3, "reward reads the completion"),
        ("algorithm.name=rloo", {"tied_groups": 1, "grad_norm": 0, "entropy": 0.01}, 3, "rollout.temperature"),
        ("algorithm.name=grpo", {"grad_norm": 0}, 3, "algorithm.policy_loss"),
        ("algorithm.name=ppo", {"no_policy_gradient": 1}, 3, "algorithm.policy_loss"),
        ("algorithm.name=xpo", FLAT | {"logged/mine/disagreement": 1}, 3, "The reward mine changes its verdict"),
        ("algorithm={name: grpo, entropy_bonus: 1}", {"tied_groups": 1}, 3, "the gradient comes from other terms"),
        (OWN_ADVANTAGES, {"tied_groups": 1, "grad_norm": 0}, 3, "Every group is tied"),
        ("train.learning_rate=0", FLAT, 1, "train.learning_rate is 0"),
        ("rewards.0.weight=0", FLAT, 1, "a weight of 0"),
    ],
)
def test_only_the_root_cause_is_named_early_and_once(configure, settings, change, step, words):
    (found,) = findings(configure(settings), lambda _: change)
    assert (found.step, found.ended) == (step, None) and words in found.text and NOTHING in found.text


@pytest.mark.parametrize(
    ("change", "words", "setting"),
    [
        ({"eos_rate": 0}, "No completion reaches EOS", "rollout.max_new_tokens"),
        (FLAT, "At the start the mean was 1.1", "train.learning_rate"),
        ({"tied_groups": 1}, "Every group is tied", "data.train"),
        ({"loss": math.log(2)}, "ln 2", "train.learning_rate"),
        ({"kl": 60}, "running away", "algorithm.beta"),
        ({"entropy": 0.1}, "collapsed", "algorithm.beta"),
        ({"sampler_gap": 0.3}, "disagree", "model.dtype"),
    ],
)
def test_a_later_fault_is_named_once_with_a_setting_and_a_passing_one_is_not(configure, change, words, setting):
    (found,) = findings(configure("algorithm.name=online_dpo"), lambda n: change if n in (10, 11) or n > 30 else {}, 90)
    assert found.step > 30 and words in found.text and setting in found.text


def test_distillation_goes_on_learning_whatever_its_rewards_do(configure):
    config, flat = configure("algorithm={name: distill, teacher: some/model}"), FLAT | {"grad_norm": 1}
    assert not findings(config, lambda n: flat | {"reward": 2, "rewards/mine": 2} if n > 3 else {})
    (found,) = findings(config, lambda _: flat)
    assert "The reward mine has been 0.1" in found.text and NOTHING not in found.text


def test_kto_is_told_when_its_loss_stays_at_a_half(configure):
    (found,) = findings(configure(*configure.using("kto")), lambda _: {"preference_loss": 0.5})
    assert "stays at 0.5" in found.text


@pytest.mark.parametrize(
    ("settings", "change", "is_fault", "words"),
    [
        ([], {"staleness": 0}, True, "the trainer's dtype"),
        (["rollout.top_k=5"], {"staleness": 0}, False, "renormalised"),
        ([], {"staleness": 2}, True, "Nothing corrects"),
        ([], {"staleness": 2, "importance_weight": 1, "importance_truncated": 0.01}, False, "weights correct"),
        ([], {"staleness": 2, "sampler_gap": 0.09, "importance_truncated": 0.06}, True, "Lower rollout.max_stale"),
        ([], {"staleness": 0, "sampler_gap": 0.09, "importance_truncated": 0.06}, True, "the trainer's dtype"),
    ],
)
def test_the_advice_on_a_servers_gap_follows_its_cause(configure, settings, change, is_fault, words):
    config = configure("rollout.server=http://127.0.0.1:8000", *settings)
    (found,) = findings(config, lambda _: {"sampler_gap": 0.3} | change)
    assert found.is_fault == is_fault and words in found.text and "jaxrl doctor" not in found.text


@pytest.mark.parametrize("algorithm", ["ppo", "xpo"])
def test_a_constant_reward_is_named_though_another_varies(configure, algorithm):
    def change(step):
        return {"rewards/mine": 0, "reward_std/mine": int(step > 7), "rewards/other": step, "reward_std/other": 1}

    (found,) = findings(configure(f"algorithm.name={algorithm}", TWO_REWARDS), change)
    assert (found.step, found.ended) == (3, 8) and "The reward mine has been 0" in found.text
    assert NOTHING not in found.text


@pytest.mark.parametrize(
    "solved",
    [
        FLAT | {"reward": 2, "rewards/mine": 2, "entropy": 0.01},
        {"reward": 1.9, "reward_std": 0.3, "tied_groups": 1, "grad_norm": 0},  # some prompts stay out of its reach
    ],
)
def test_a_solved_task_is_a_note_and_no_fault(configure, solved):
    (found,) = findings(configure("algorithm.name=online_dpo"), lambda n: solved if n > 5 else {})
    assert not found.is_fault and "no more to teach" in found.text


@pytest.mark.parametrize("weight", [1, 0])
def test_a_task_is_not_solved_while_a_weighted_reward_has_never_moved(configure, weight):
    def change(step):
        saturated = FLAT | {"reward": 2, "rewards/mine": 2}
        mine = saturated if step > 5 else {"rewards/mine": 1, "reward_std/mine": 1}
        return mine | {"rewards/other": 0, "reward_std/other": 0}

    constant, later = findings(configure("algorithm.name=grpo", TWO_REWARDS, f"rewards.1.weight={weight}"), change)
    assert "The reward other has been 0" in constant.text and constant.ended is None
    assert ("(mine 2, other 0)" if weight else "no more to teach") in later.text


def test_a_judge_that_goes_by_position_is_named_beside_a_reward_that_teaches(configure):
    def told(share):
        row = {"rewards/mine": 0.5, "reward_std/mine": 1 - share, "logged/mine/disagreement": share}
        return findings(configure(TWO_REWARDS), lambda n: row | {"rewards/other": n, "reward_std/other": 1})

    assert ["in 100% of pairs" in found.text for found in told(1)] == [True] and not told(0.5)


def test_entropy_that_falls_as_the_reward_rises_is_a_note_too(configure):
    (found,) = findings(configure(), lambda n: {"reward": 2 + n % 2 / 10, "entropy": 0.1} if n > 5 else {})
    assert not found.is_fault and "has settled" in found.text


def test_a_healthy_run_is_told_nothing(configure):
    def mastered(step):
        return {
            "rewards/mine": min(step / 4, 1),
            "reward_std/mine": step < 4,
            "rewards/other": 1,
            "reward_std/other": 1,
        }

    assert not findings(configure(TWO_REWARDS), mastered)
    assert not findings(configure(OWN_ADVANTAGES), lambda _: {"tied_groups": 1})
    assert not findings(configure("train.batch_size=1"), lambda _: {"reward_std": 0, "tied_groups": None})
    assert not findings(configure("algorithm.name=grpo"), lambda n: FLAT if n % 8 > 1 else {})  # a sparse reward
    assert not findings(configure("algorithm.name=xpo"), lambda _: {"reward": 1, "reward_std": 0})  # it beats the other
    assert not findings(configure(*configure.using("dpo")), lambda n: {"grad_norm": 0, "loss": 0} if n > 5 else {})
    assert not findings(configure("model.reference=far/away"), lambda _: {"kl": 80})


def test_a_short_run_is_judged_at_its_end_and_a_damaged_line_does_no_harm(configure):
    assert NOTHING in findings(configure("train.batch_size=2"), lambda _: FLAT, steps=3)[0].text
    assert not findings(configure(), lambda _: dict.fromkeys(HEALTHY | FLAT))


def test_a_run_without_a_reference_is_told_that_a_beta_needs_one(configure):
    config = configure("algorithm={name: grpo, beta: 0, reference: false}")
    (found,) = findings(config, lambda n: {"entropy": 0.1} if n > 3 else {})
    assert "algorithm.beta with algorithm.reference=true" in found.text


@pytest.mark.parametrize(
    ("algorithm", "settings", "words"),
    [
        (
            "ppo",
            ["rewards=[{function: rewards.py:count_a}, {builtin: regex, pattern: z}]"],
            "The reward regex has been 0",
        ),
        tiny.long("xpo", ["rewards=[{builtin: regex, pattern: z}]"], "The reward regex is 0"),
        tiny.long("grpo", ["rewards=[{function: rewards.py:by_prompt}]"], "Every group is tied: the rewards differ"),
        tiny.long("grpo", ["rollout.top_k=1", "rollout.stop_ids=[4, 5, 6, 7, 8, 9]"], "hardly differ"),
        tiny.long("grpo", ["algorithm.advantages=rewards.py:blind", "algorithm.beta=0"], "The gradient is zero"),
        tiny.long("ppo", ["algorithm.policy_loss=rewards.py:unsure"], "The gradient is zero"),
    ],
)
def test_a_real_run_says_so_in_the_terminal_and_the_report(configure, capsys, monkeypatch, algorithm, settings, words):
    monkeypatch.chdir(folder := configure.path.parent)
    (folder / "rewards.py").write_text(tiny.REWARDS + FAULTY)
    run = jaxrl.train(configure(*configure.using(algorithm), *settings, "train.steps=4"))
    printed = capsys.readouterr().err
    assert printed.count("warning: at step") == 1 and "warning: at step 3: " in printed
    assert words in printed and words in html.unescape((run / "report.html").read_text())
    assert "\r" not in printed and "\x1b" not in printed


TOOLS, GYM = "rollout.tools=a.py:look", "rollout={environment: a.py:Game, environment_api: gym, max_turn_tokens: 4}"
PLAYED = {"turns": 2, "tool_calls": 1, "tool_errors": 0.5, "end_reason/stop": 1}
LIMITED = {"end_reason/max_turns": 0.2, "end_reason/max_new_tokens": 0.4}


@pytest.mark.parametrize(
    ("job", "change", "words"),
    [
        (TOOLS, {"tool_calls": 0, "tool_errors": 0}, "never calls a tool"),
        ("rollout.environment=a.py:Shop", {"tool_calls": 0, "tool_errors": 0}, "never calls a tool"),
        (TOOLS, {"tool_errors": 0.95}, "Nearly every tool call fails"),
        (TOOLS, LIMITED, "chiefly rollout.max_new_tokens (8)"),
        (TOOLS, {"end_reason/max_turns": 1, "tool_calls": 0, "tool_errors": 0}, "chiefly rollout.max_turns (8)"),
        (GYM, {"end_reason/max_turn_tokens": 1, "eos_rate": 0}, "chiefly rollout.max_turn_tokens (4)"),
        (GYM, {"end_reason/done": 1, "eos_rate": 0}, "reaches EOS within rollout.max_turn_tokens (4)"),
    ],
)
@pytest.mark.parametrize("stall", [{}, FLAT], ids=["learning", "stalled"])
def test_a_fault_of_the_episodes_is_named_alone_and_as_the_cause_of_a_stall(configure, job, change, words, stall):
    (found,) = findings(configure(job), lambda _: PLAYED | change | stall)
    assert found.step == 3 and words in found.text and (NOTHING in found.text) == bool(stall)


def test_a_model_that_stops_calling_its_tools_is_told_from_one_that_never_did(configure):
    (found,) = findings(configure(TOOLS), lambda n: PLAYED | ({"tool_calls": 0, "tool_errors": 0} if n > 9 else {}))
    assert "has stopped calling" in found.text


def test_sound_episodes_get_no_warning(configure):
    assert not findings(configure(TOOLS), lambda _: PLAYED | {"end_reason/max_turns": 0.5})
    game = {"tool_calls": 0, "tool_errors": 0, "end_reason/max_turns": 1, "rewards/mine": 1, "rewards/environment": 1}
    (note,) = findings(configure(GYM, "rewards.0.weight=0"), lambda _: game)
    assert "rollout.max_turns" in note.text and not note.is_fault
