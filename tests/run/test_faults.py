"""What goes wrong during a run costs as little as it can."""

import logging
import resource
import signal
import threading
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import jaxrl
from jaxrl.engine.pools import writer
from jaxrl.errors import InputError
from jaxrl.rollout.request_state import RequestState
from jaxrl.run import checkpoints
from jaxrl.run.eval_history import EvalHistory
from jaxrl.trainer import loop
from jaxrl.trainer.saver import best_step
from tests import tiny, warm
from tests.tiny import outcome


def saved(run):
    return sorted(int(path.name) for path in (run / "checkpoints").iterdir())


def after_step(monkeypatch, action):
    take_step = loop.take_step
    monkeypatch.setattr(loop, "take_step", lambda job, step: (take_step(job, step), action(step))[0])


@pytest.mark.parametrize(
    "algorithm", ["{target_kl: 0.1, normalize_scores: true}", "{name: xpo, replay_updates: 1}", "sft"]
)
def test_the_dry_run_leaves_the_result_unchanged(configure, backend, tmp_path, algorithm):
    expected = outcome(jaxrl.train(configure(*configure.using(algorithm), f"output_dir={tmp_path / 'plain'}")))
    run = jaxrl.train(configure(*configure.using(algorithm), "train.rehearse=true"))
    assert outcome(run) == expected and not (run / ".dry-run").exists()


def test_the_dry_run_takes_the_longest_rows_to_their_full_length(configure, backend, tmp_path):
    (tmp_path / "rewards.py").write_text(
        "def count_a(prompts, completion_ids):\n    raise ValueError(prompts, [len(x) for x in completion_ids])"
    )
    with pytest.raises(InputError, match=r"\['g h i j k l a b', 'j i h g f'\], \[40, 40\]"):
        jaxrl.train(configure("train.rehearse=true", "train.batch_size=2", "rollout.max_new_tokens=40"))


@pytest.mark.parametrize(("is_ample", "rows", "lengths"), [(False, 8, "(3000, ){2,4}(8, )+8"), (True, 2, "3000, 3000")])
def test_the_dry_run_decodes_few_tokens_and_fills_micro_batches_unless_memory_is_ample(
    configure, tmp_path, monkeypatch, is_ample, rows, lengths
):
    monkeypatch.setattr("jaxrl.trainer.startup.AMPLE_SHARE", is_ample)
    (tmp_path / "rewards.py").write_text(
        "def count_a(completion_ids):\n    raise ValueError([len(x) for x in completion_ids])"
    )
    decoded, extend = [], RequestState.extend
    monkeypatch.setattr(RequestState, "extend", lambda *inputs: decoded.append(extend(*inputs)) or decoded[-1])
    with pytest.raises(InputError, match=rf"\[{lengths}\]"):
        jaxrl.train(configure("train.rehearse=true", "rollout.max_new_tokens=3000"))
    assert sum(decoded) == rows * 8


@pytest.mark.parametrize(
    "later",
    [
        "jaxrl.run.export.Policy.write",
        "jaxrl.run.checkpoints._seal",
        "jaxrl.run.folder.RunFolder.record_step",
        "jaxrl.trainer.loop.evaluate",
    ],
)
def test_what_would_fail_later_fails_before_step_1(configure, tmp_path, monkeypatch, later):
    monkeypatch.setattr(later, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        jaxrl.train(configure("train.rehearse=true", f"data.eval={tmp_path / 'prompts.jsonl'}"))
    assert not tiny.read_rows(tmp_path / "run" / "metrics.jsonl")


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(
    configure, backend, tmp_path, monkeypatch
):
    expected = jaxrl.train(configure("train.steps=1", "train.schedule=constant", f"output_dir={tmp_path / 'short'}"))
    second_step, describe = threading.Event(), checkpoints._describe
    after_step(monkeypatch, lambda step: step == 2 and second_step.set())
    monkeypatch.setattr(checkpoints, "_describe", lambda *args: describe(*args) if second_step.wait(60) else 1 / 0)
    run = jaxrl.train(configure("train.save_every=1", "train.schedule=constant"))
    found, undisturbed = (checkpoints.Checkpoint(path / "checkpoints/1").state().tensors for path in (run, expected))
    assert all(np.array_equal(found[name].whole(), tensor.whole()) for name, tensor in undisturbed.items())


def test_the_last_checkpoints_and_the_best_are_kept(configure, tmp_path):
    (tmp_path / "rewards.py").write_text(
        "def count_a(prompts, trainer_state):\n    return [trainer_state.global_step == 1] * len(prompts)"
    )
    settings = ["train.steps=6", "train.save_every=1", "train.eval_every=1", "train.keep_checkpoints=2"]
    run = jaxrl.train(configure(*settings, f"data.eval={tmp_path / 'prompts.jsonl'}"))
    (best,) = [row["step"] for row in tiny.read_rows(run / "metrics.jsonl") if row["eval/reward"]]
    assert best < 4 and saved(run) == [best, 5, 6]
    losses = [{"step": step, "loss": abs(step - 16) - 20 * (step == 40)} for step in range(1, 41)]
    assert best_step(EvalHistory("loss", -1), losses, [10, 20, 30, 40]) == 20


@pytest.fixture
def limit_files(monkeypatch):
    """A write past the limit fails as it does on a full disk, in any library."""
    monkeypatch.setattr("sys.dont_write_bytecode", True)  # Python would keep a file that was cut short
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size or soft, hard))
    resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def test_a_full_disk_is_reported_at_once_and_costs_no_checkpoint(
    configure, backend, tmp_path, monkeypatch, capsys, limit_files
):
    settings = ["train.steps=8", "train.save_every=2", "train.keep_checkpoints=1", "model.lora=null"]
    expected = outcome(jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'whole'}")))
    with monkeypatch.context() as patches, pytest.raises(InputError, match=r"step 6 could not be written.*from step 2"):
        after_step(patches, lambda step: step == 3 and writer.submit(limit_files, 12_000).result())
        jaxrl.train(configure(*settings))
    limit_files(None)
    assert "warning: The checkpoint of step 4 could not be written" in capsys.readouterr().err
    assert saved(tmp_path / "run") == [2]
    assert outcome(jaxrl.train(configure(*settings))) == expected


def test_a_full_disk_in_the_dry_run_of_a_resume_does_not_say_that_the_run_starts_over(configure, monkeypatch):
    def save(*_):
        raise OSError(28, "No space left on device")

    jaxrl.train(configure())
    monkeypatch.setattr(f"{tiny.ENGINES['jax'].replace(':', '.')}.save", save)
    with pytest.raises(InputError, match=r"could not be written .*\(No space left on device\)\.$"):
        jaxrl.train(configure("train.steps=3", "train.rehearse=true"))


def test_scratch_folders_of_a_killed_run_are_removed(configure):
    run = jaxrl.train(configure())
    left = [run / name for name in (".dry-run", ".rehearsal", "checkpoints/.converted", "checkpoints/.3.partial")]
    for folder in left:
        folder.mkdir()
    jaxrl.train(configure())
    assert not any(folder.exists() for folder in left)


def test_a_script_that_turns_logging_off_still_gets_the_warnings(configure, request, capsys):
    request.addfinalizer(partial(logging.disable, logging.NOTSET))
    logging.disable()
    jaxrl.train(configure("rollout.top_k=3"))
    assert "warning: top_k and top_p" in capsys.readouterr().err


def test_a_full_disk_under_the_logs_is_one_message(configure, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    after_step(monkeypatch, lambda _: monkeypatch.setattr("jaxrl.run.logs.as_lines", fail))
    with pytest.raises(InputError, match=r"No space left on device.*Make room"):
        jaxrl.train(configure())
    assert saved(tmp_path / "run") == [1]


@pytest.mark.slow
@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_stops_and_the_run_goes_on_as_if_undisturbed(configure, backend, tmp_path, sent):
    settings = [*configure.using("sft"), "train.steps=5"]
    before = partial(warm.die_at, f"{tiny.ENGINES[backend]}.update", 2, sent)
    assert warm.statuses(warm.start("train", configure.path, *settings, before=before)) == [128 + sent]
    assert saved(tmp_path / "run") == [2] and (tmp_path / "run" / "report.html").exists()
    whole = jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'whole'}"))
    assert outcome(jaxrl.train(configure(*settings))) == outcome(whole)


def test_a_requeued_command_resumes_although_it_says_overwrite(configure, tmp_path, monkeypatch, capsys):
    settings = [*configure.using("sft"), "overwrite=true", "train.steps=3"]
    for changed in (["train.seed=1"], []):
        with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
            after_step(patches, lambda _: signal.raise_signal(signal.SIGINT))
            jaxrl.train(configure(*settings, *changed))
    jaxrl.train(configure(*settings))
    assert "Resuming from the checkpoint of step 1" in capsys.readouterr().err
    assert sorted(path.name for path in tmp_path.glob("run*")) == ["run", "run.old-1"]


def steep(xp, out, targets, segments):
    """Finite, with a gradient that is not."""
    return xp.sum(xp.sqrt(out.logprobs * 0)), {}


def test_an_update_that_is_not_finite_changes_nothing(configure, backend, tmp_path):
    engines = [configure.job("algorithm.name=xpo").engine for _ in range(2)]
    good = tiny.likelihood(tiny.random_batch())
    assert np.isnan(engines[0].update(tiny.likelihood(good.batch, np.nan), 0.1)["loss"])
    metrics = engines[0].update(replace(good, loss=steep), 0.1)
    assert metrics["loss"] == 0 and not np.isfinite(metrics["grad_norm"])
    for engine in engines:
        engine.update(good, 0.1)
    np.testing.assert_equal(*(engine.weights() for engine in engines))


def test_one_lost_step_is_named_and_three_in_a_row_stop_the_run(configure, backend, tmp_path, capsys):
    reward = "(completions, trainer_state):\n    if trainer_state.global_step in (1, 3, 4, 5): return [1e30] * 8"
    (tmp_path / "rewards.py").write_text(tiny.REWARDS.replace("(completions):", reward))
    with pytest.raises(InputError, match="For 3 steps in a row"):
        jaxrl.train(configure("train.steps=9", "train.save_every=1"))
    metrics = tiny.read_rows(tmp_path / "run" / "metrics.jsonl")
    assert [row.get("skipped_updates", 0) for row in metrics] == [0, 2, 0, 2, 2, 2]
    assert "step 2 skipped 2 of its updates" in capsys.readouterr().err and saved(tmp_path / "run") == [1, 3]
