"""A run that is stopped, by a signal or by a fault, keeps every step that it finished."""

import os
import signal
import threading
import time
from functools import partial
from pkgutil import resolve_name
from unittest.mock import Mock

import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.distributed import stopping
from jaxrl.errors import InputError
from jaxrl.rewards import deadline
from jaxrl.run.folder import RunFolder
from jaxrl.run.logs import Log
from jaxrl.trainer import finished_step, loop
from tests import tiny, warm
from tests.run.test_faults import after_step, saved
from tests.tiny import outcome

# Its state changes before the updates, and it makes two of them.
PPO = ["algorithm={target_kl: 0.1, normalize_scores: true}", "train.steps=3", "train.eval_every=2"]
SLOW_REWARD = """(completions, trainer_state):
    import os, signal, time
    if trainer_state.global_step == 2 and (sent := os.environ.get("SENT")):
        try:
            signal.raise_signal(int(sent))
            time.sleep(30)
            raise ValueError("The run has waited for its reward.")
        except ValueError:
            raise
        except:
            return [7] * len(completions)"""


@pytest.fixture(autouse=True)
def heed_signals():
    """These tests may run under nohup, or in a shell's background."""
    handlers = {number: signal.signal(number, signal.default_int_handler) for number in stopping.SIGNALS}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def signal_after(patches, name, is_due):
    """Sends SIGTERM at the end of a call, once `is_due`. Returns the list of that call and the later ones."""
    original, late = resolve_name(name), []

    def call(*arguments):
        result = original(*arguments)
        if is_due():
            late.append(name)
            signal.raise_signal(signal.SIGTERM)
        return result

    patches.setattr(name.replace(":", "."), call)
    return late


@pytest.mark.parametrize("backend", ["jax", pytest.param("torch", marks=[pytest.mark.torch, pytest.mark.long])])
def test_a_signal_ends_the_work_at_once_and_the_run_resumes_exactly(configure, backend, tmp_path, monkeypatch):
    settings, run = [*PPO, "train.micro_batch_size=4", f"data.eval={tmp_path / 'prompts.jsonl'}"], tmp_path / "run"
    expected, engine = outcome(jaxrl.train(configure(*settings, f"output_dir={run}-whole"))), tiny.ENGINES[backend]

    def stop_in(name, is_due):
        with monkeypatch.context() as patches, pytest.raises(SystemExit, match="143"):
            late = signal_after(patches, name, is_due)
            jaxrl.train(configure(*settings))
        assert len(tiny.read_rows(run / "metrics.jsonl")) == saved(run)[-1]
        return len(late), saved(run)[-1]

    def has(name):
        return lambda: (run / name).exists() and (run / name).stat().st_size

    assert stop_in(f"{engine}.decode", has("metrics.jsonl")) == (1, 1)
    # After the first micro-batch of the first update.
    assert stop_in("jaxrl.engine.vision_features:BatchFeatures.add_gradients", lambda: True) == (1, 1)
    # Once the weights have begun to change, the step is finished, and its evaluation is left to the resume.
    assert stop_in(f"{engine}.update", lambda: True) == (2, 2)
    assert stop_in(f"{engine}.decode", has("metrics.pending")) == (1, 3)
    assert outcome(jaxrl.train(configure(*settings))) == expected


def test_a_hangup_interrupts_a_slow_reward_whose_bare_except_then_counts_for_nothing(configure, tmp_path, monkeypatch):
    (tmp_path / "rewards.py").write_text(tiny.REWARDS.replace("(completions):", SLOW_REWARD))
    monkeypatch.setenv("SENT", str(signal.SIGHUP.value))
    with pytest.raises(SystemExit, match="129"):
        jaxrl.train(configure(*PPO))
    assert saved(tmp_path / "run") == [2] and len(tiny.read_rows(tmp_path / "run" / "metrics.jsonl")) == 2


@pytest.mark.long
def test_a_signal_ends_the_wait_for_an_environment_and_the_run_resumes_exactly(configure, tmp_path):
    opened, answers = [], threading.Event()

    class Slow:
        def reset(self):
            opened.append(self)

        def step(self, text):
            if not answers.is_set() and self in opened[8:]:  # those of step 2
                if self is opened[8]:
                    os.kill(os.getpid(), signal.SIGTERM)
                assert answers.wait(60)
            return "b", len(text), False

    def train(folder):
        rollout = {"environment": Slow, "environment_api": "gym", "max_turns": 2, "max_turn_tokens": 3}
        return jaxrl.train(jaxrl.load_config(configure(*PPO), {"rollout": rollout, "output_dir": folder}))

    with pytest.raises(SystemExit, match="143"):
        train(tmp_path / "run")
    assert saved(tmp_path / "run") == [1]
    answers.set()
    tiny.assert_same_run(train(tmp_path / "run"), train(tmp_path / "whole"))


@pytest.mark.parametrize(("calls", "naps"), [(20, 1), (1, 20)], ids=["a call for each completion", "one for all"])
def test_a_bare_except_does_not_make_a_stop_wait_for_the_batch(monkeypatch, calls, naps):
    monkeypatch.setattr(deadline, "GRACE_SECONDS", 0.1)
    begun = []

    def reward():
        for _ in range(naps):
            try:
                begun.append(True)
                signal.raise_signal(signal.SIGTERM) if len(begun) == 1 else time.sleep(2)
            except BaseException:
                continue

    with stopping.handled(loop._ask_to_stop()), pytest.raises(stopping.Abandoned), stopping.abandonable(lambda: True):
        for _ in range(calls):
            deadline.call_within(600, reward)
    assert len(begun) <= min(naps, 3) and signal.getsignal(deadline.INTERRUPT) == signal.SIG_DFL


def test_under_nohup_a_hangup_is_no_request_to_stop():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with stopping.handled():
        signal.raise_signal(signal.SIGHUP)
        assert not stopping.requested()


@pytest.mark.slow
@pytest.mark.long
def test_a_run_whose_terminal_is_closed_saves_and_exits_by_the_hangup(configure, tmp_path):
    window, terminal = os.openpty()
    command = ["train", configure.path, *configure.using("sft"), "train.steps=100000", "train.save_every=100000"]
    process = warm.start(*command, log=os.ttyname(terminal))
    warm.await_step(tmp_path / "run", process)
    os.close(window), os.close(terminal)
    time.sleep(0.3)
    os.kill(process.pid, signal.SIGHUP)
    assert warm.statuses(process, seconds=60) == [129]
    assert saved(tmp_path / "run") == [len(tiny.read_rows(tmp_path / "run" / "metrics.jsonl"))]


@pytest.mark.slow
@pytest.mark.long
def test_several_ranks_give_up_an_update_between_the_same_two_micro_batches(configure, backend, tmp_path):
    command = ["train", configure.path, *configure.using("sft"), "train.steps=3", "train.micro_batch_size=2"]
    # Each rank has two micro-batches in a step, so the third is the first of step 2.
    before = partial(warm.die_at, "jaxrl.engine.vision_features:BatchFeatures.add_gradients", 3, signal.SIGTERM)
    assert warm.statuses(*warm.start_ranks(backend, 2, *command, before=before)) == [143, 0]
    assert saved(tmp_path / "run") == [1]
    for folder in ("run", "whole"):
        assert warm.statuses(*warm.start_ranks(backend, 2, *command, f"output_dir={tmp_path / folder}")) == [0, 0]
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("steps", [3, 9], ids=["the last step", "three in a row"])
def test_steps_that_are_not_finite_fail_the_run_and_cost_none_before_them(configure, tmp_path, capsys, steps):
    reward = "(completions, trainer_state):\n    if trainer_state.global_step >= 2: return [1e30] * 8"
    (tmp_path / "rewards.py").write_text(tiny.REWARDS.replace("(completions):", reward))
    command, run = (
        ["train", str(configure.path), "train.schedule=constant", "train.keep_checkpoints=1"],
        tmp_path / "run",
    )
    assert main([*command, "train.steps=1"]) == 0
    assert main([*command, f"train.steps={steps}"]) == 2 and "train.steps=2 exports them" in capsys.readouterr().err
    assert saved(run) == [1, 2], "weights that may have diverged push out no checkpoint"
    if steps == 3:
        assert main([*command, "train.steps=2"]) == main([*command, f"output_dir={run}-whole"]) == 0
        assert outcome(run) == outcome(tmp_path / "run-whole")


@pytest.mark.parametrize("kind", [ZeroDivisionError, BaseException])
def test_any_error_before_a_steps_first_update_keeps_the_steps_so_far(configure, tmp_path, monkeypatch, kind):
    fail = Mock(side_effect=kind("unforeseen"))
    after_step(monkeypatch, lambda _: monkeypatch.setattr("jaxrl.engine.protocol.Engine._accumulate", fail))
    with pytest.raises(kind, match="unforeseen"):
        jaxrl.train(configure())
    assert saved(tmp_path / "run") == [1]


def test_a_step_whose_samples_cannot_be_logged_is_saved_with_its_metrics(configure, tmp_path, monkeypatch):
    after_step(monkeypatch, lambda step: step == 2 and monkeypatch.setattr(RunFolder, "_logged", lambda *_: 1 / 0))
    with pytest.raises(ZeroDivisionError):
        jaxrl.train(configure("train.steps=3"))
    assert saved(tmp_path / "run") == [2] and len(tiny.read_rows(tmp_path / "run" / "metrics.jsonl")) == 2


def test_a_value_that_json_cannot_hold_is_logged_by_its_repr(tmp_path):
    (cycle := []).append(cycle)
    (samples := Log(tmp_path / "samples.jsonl")).append([{"pairs": {(1, 2): 3}, "cycle": cycle, "plain": {"a": [1]}}])
    assert list(samples.read()) == [{"pairs": "{(1, 2): 3}", "cycle": "[[...]]", "plain": {"a": [1]}}]


def unscored_from(step, folder):
    reward = "(completions, trainer_state):\n"
    reward += f"    if trainer_state.global_step >= {step - 1}: return [None] * len(completions)"
    (folder / "rewards.py").write_text(tiny.REWARDS.replace("(completions):", reward))


@pytest.mark.parametrize(("steps", "last"), [(2, 2), (1000, finished_step.MOST_IDLE_STEPS)])
def test_a_run_that_makes_no_update_fails_and_saves_nothing(configure, tmp_path, capsys, steps, last):
    unscored_from(1, tmp_path)
    settings = [f"train.steps={steps}", "train.save_every=1", f"data.eval={tmp_path / 'prompts.jsonl'}"]
    assert main(["train", str(configure.path), *settings]) == 2
    printed = "".join(capsys.readouterr())
    assert f"No step up to step {last} made an update" in printed and "nan +/-" not in printed
    assert not {"checkpoints", "final"} & {path.name for path in (tmp_path / "run").iterdir()}


def test_a_reward_that_stops_scoring_ends_the_run_and_costs_no_step(configure, tmp_path, monkeypatch):
    monkeypatch.setattr(finished_step, "MOST_IDLE_STEPS", 2)
    unscored_from(2, tmp_path)
    with pytest.raises(InputError, match=r"For 2 steps in a row.*train\.steps=3 exports"):
        jaxrl.train(configure("train.steps=5"))
    assert saved(tmp_path / "run") == [3]
    assert (jaxrl.train(configure("train.steps=5")) / "final").exists(), "the last steps may go without a score"


@pytest.mark.torch
@pytest.mark.parametrize("algorithm", ["ppo", tiny.long("{name: xpo, replay_updates: 4}")])
def test_an_image_that_is_deleted_costs_no_finished_step(configure, on, tmp_path, monkeypatch, algorithm):
    """It goes when a step has just used it: before its thumbnail is made, and before any replay reads it."""
    settings = [*configure.using(algorithm), *on("Idefics3"), "backend=torch", "train.steps=6", "train.batch_size=2"]
    images, last = tiny.snapshot(tmp_path), []
    with monkeypatch.context() as patches, pytest.raises(InputError, match=r"cannot be read.*Restore it"):
        after_step(patches, lambda step: (last.append(step), [path.unlink() for path in tmp_path.glob("*.png")]))
        jaxrl.train(configure(*settings))
    assert saved(tmp_path / "run") == last[-1:]
    for path, content in images.items():
        path.write_bytes(content)
    assert outcome(jaxrl.train(configure(*settings))) == outcome(
        jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'whole'}"))
    )
