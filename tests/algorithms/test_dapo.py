"""DAPO's dynamic sampling and overlong penalty."""

from unittest import mock

import numpy as np
import pytest

import jaxrl
from jaxrl.api import run_on_backend
from jaxrl.config import RolloutConfig
from jaxrl.engine.requests import Sample
from jaxrl.errors import InputError
from jaxrl.rollout.worker import overlong_penalty
from jaxrl.run.folder import RunFolder
from jaxrl.run.resumed_data import Resume
from jaxrl.trainer.finished_step import FinishedStep
from jaxrl.trainer.job import prepare
from jaxrl.trainer.step import take_step
from tests import tiny
from tests.scripted import finish_with

DAPO = "algorithm={name: grpo, variant: dapo, group_size: 2, reference: false, dynamic_sampling: true}"
A, B = (len(tiny.CONTROLS) + tiny.WORDS.index(word) for word in "ab")


@pytest.fixture
def scripted(configure, tmp_path, monkeypatch):
    """A job whose rewards differ for the prompts that are `a`. Each second completion is longer than the first."""

    def scripted(prompts, *settings):
        def finish(requests):
            keys.extend(request.key for request in requests)
            for index, request in enumerate(requests):
                ids = np.array([B, B, B, tiny.EOS] if index % 2 else [request.prompt[1], tiny.EOS], np.int32)
                yield index, Sample(ids, np.zeros(len(ids)), "stop", 0)

        keys = []
        finish_with(monkeypatch, finish)
        tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
        return run_on_backend(configure(DAPO, "train.batch_size=4", "train.steps=9", *settings), prepare), keys

    return scripted


def collect(job, step):
    return job.algorithm.collect(job.examples(step), job.clock(step))


@pytest.mark.parametrize("is_stream", [False, True])
def test_the_steps_train_on_the_rows_whose_rewards_differ_in_order_and_miss_none(scripted, is_stream):
    job, keys = scripted(["a", "c", "d"] * 9, f"data.streaming={is_stream}", "rollout.overlong_buffer=6")
    order = [job.train[place] for place in job.train.places(0, 0, 200)]
    useful, trained, surplus = [example.place for example in order if example.prompt == "a"], [], 0
    for step in range(1, 7):
        experience = collect(job, step)
        (objective,), sampled = experience.objectives, [x.example for x in experience.rollout.completions[::2]]
        assert [sequence.ids[1] for sequence in objective.batch] == [A] * 8
        found = [example.place for example in sampled if example.prompt == "a"]
        trained, surplus = trained + found[:4], surplus + len(found[4:])
        assert experience.rollout.trained_tokens == 4 * (2 + 4)
        # The penalty sets every group's scores apart, and breaks no tie.
        assert np.ptp(experience.rollout.scores, axis=-1).all()
        assert experience.metrics["sampled_prompts"] == len(sampled)
        assert experience.metrics["tied_groups"] == pytest.approx(1 - len(found) / len(sampled))
        metrics = experience.rollout.metrics()
        assert metrics["reward"] == metrics["rewards/count_a"] == pytest.approx(len(found) / len(sampled) / 2)
        np.testing.assert_allclose(experience.rollout.rewards - experience.rollout.scores, [[0, 1 / 3]] * len(sampled))
    assert trained == useful[:24] and surplus and len(set(keys)) == len(keys)


def test_a_skipped_update_repeats_no_row_and_is_saved_as_the_step_before(scripted, monkeypatch):
    job, _ = scripted(["a", "c", "d"] * 9)
    monkeypatch.setattr(job.engine, "update", lambda *_: {"loss": np.nan, "grad_norm": np.nan})
    lost = FinishedStep(job, 0).after(take_step(job, 1))
    order = [job.train[place] for place in job.train.places(0, 0, 27)]
    last_used = [number for number, example in enumerate(order) if example.prompt == "a"][3]
    assert last_used > 4 and job.examples(2)[0].place == order[last_used + 1].place
    lost.save(mock.Mock())
    assert job.examples(1)[0].place == order[0].place


def test_at_the_limit_tied_groups_fill_the_batch_and_the_run_says_so_once(scripted, capsys):
    job, _ = scripted(["a", *["c"] * 11], "algorithm.max_sampling_rounds=3")
    for step in (1, 2):
        experience = collect(job, step)
        assert experience.metrics == {
            "sampled_prompts": 12,
            "sampling_rounds": 3,
            "tied_groups": pytest.approx(11 / 12),
        }
        assert sorted(sequence.ids[1] == A for sequence in experience.objectives[0].batch) == [False] * 6 + [True] * 2
    assert capsys.readouterr().err.count("only 1 of 12 prompts") == 1


def test_tied_groups_fill_the_batch_before_those_without_a_score(scripted, tmp_path):
    (tmp_path / "rewards.py").write_text(
        "def count_a(prompts):\n    return [0 if prompt == 'c' else None for prompt in prompts]"
    )
    job, _ = scripted(["c", "d", "d"] * 4, "algorithm.max_sampling_rounds=3")
    assert len(collect(job, 1).objectives[0].batch) == 8


def test_the_dry_run_trains_on_the_rows_that_it_is_given(scripted):
    job, _ = scripted(["c"] * 8)
    experience = job.algorithm.for_dry_run(job.worker).collect(job.examples(1), job.clock(1))
    assert len(experience.rollout.batch) == len(experience.objectives[0].batch) == 8 and not job.algorithm.state


def test_the_overlong_penalty_is_the_papers():
    settings = RolloutConfig(max_new_tokens=20480, overlong_buffer=4096)
    lengths = np.array([1, 16384, 16385, 17408, 20480])
    assert overlong_penalty(settings, lengths).tolist() == [0, 0, 1 / 4096, 0.25, 1]
    assert overlong_penalty(settings.model_copy(update={"overlong_penalty": 0.5}), lengths)[-1] == 0.5
    assert not overlong_penalty(RolloutConfig(max_new_tokens=20480), lengths).any()


@pytest.mark.parametrize(("setting", "message"), [("buffer=9", "at most 8"), ("penalty=2", "needs an overlong_buffer")])
def test_a_penalty_needs_a_buffer_within_the_limit(configure, setting, message):
    with pytest.raises(InputError, match=message):
        configure(f"rollout.overlong_{setting}")


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize(
    ("backend", "data"),
    [pytest.param("torch", "file", marks=pytest.mark.torch), ("jax", "stream"), ("jax", "images")],
)
def test_a_resumed_run_equals_an_unbroken_one(configure, backend, data, request, tmp_path):
    settings = [DAPO, "train.schedule=constant", "train.batch_size=4", "rollout.overlong_buffer=4"]
    settings += {"file": [], "stream": ["data.streaming=true", "train.rehearse=true"], "images": []}[data]
    settings += request.getfixturevalue("on")("Qwen2.5-VL") if data == "images" else []
    whole = jaxrl.train(configure(*settings, "train.steps=3", f"output_dir={tmp_path / 'whole'}"))
    config = configure(*settings, "train.steps=2")
    folder = RunFolder(str(jaxrl.train(config)))
    position = Resume(folder, folder.earlier_job(), config.data)._position
    assert 8 < position <= sum(row["sampled_prompts"] for row in tiny.metrics_of(folder.path))
    assert tiny.outcome(jaxrl.train(configure(*settings, "train.steps=3"))) == tiny.outcome(whole)
    assert all(row["tokens"] == round(2 * row["sampled_prompts"] * row["length"]) for row in tiny.metrics_of(whole))
