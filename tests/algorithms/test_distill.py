"""Distillation as a job: its teacher, with and without rewards, and with images, episodes and a server."""

import numpy as np
import pytest

import jaxrl
from jaxrl.api import run_on_backend
from jaxrl.cli import main
from jaxrl.config.roles import POLICY, TEACHER
from jaxrl.engine.objective import TokenOutputs
from jaxrl.errors import InputError
from jaxrl.run.best import exported_step
from jaxrl.trainer.eval_settings import check_eval_settings
from jaxrl.trainer.job import prepare
from tests import served, tiny
from tests.models import small
from tests.trainer.test_episode_jobs import CODE, GAME

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """Of another family and size than the policy, with an embedding that is padded beyond the tokenizer."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 24}
    return tiny.save_model(tmp_path_factory.mktemp("teacher"), seed=6, model_type="qwen2", **sizes)


@pytest.fixture
def distill(configure, teacher):
    return lambda *overrides: configure(f"algorithm={{name: distill, teacher: {teacher}}}", *overrides)


@pytest.mark.parametrize("engine", [tiny.long("jax"), pytest.param("torch", marks=pytest.mark.torch)])
def test_a_run_without_rewards_follows_the_kl_and_resumes_with_its_own_teacher_only(
    distill, engine, llama, tmp_path, capsys
):
    watched = "rewards.0.weight=0", f"data.eval={tmp_path / 'prompts.jsonl'}"
    settings = [*watched, "model.lora=null", "train.steps=20", "train.learning_rate=2e-3", "eval.samples=8"]
    settings += [f"backend={engine}", "train.batch_size=32", "train.rehearse=true"]
    run = jaxrl.train(distill(*settings))
    rows, said = tiny.metrics_of(run), capsys.readouterr()
    records = np.array([(x["teacher_kl"], x["length"]) for x in tiny.read_rows(run / "eval_samples.jsonl")])
    before, after = (np.average(kl, weights=lengths) for kl, lengths in records.reshape(2, -1, 2).transpose(0, 2, 1))
    assert (
        rows[-1]["eval/teacher_kl"] == pytest.approx(after) and f"change {after - before:7.3f}" in said.out + said.err
    )
    assert after < 0.8 * before and exported_step(run / "best") == 20
    assert not {"reward", "eval/reward", "eval/pass@8"} & rows[-1].keys() and "eval/rewards/count_a" in rows[-1]
    assert "Held-out teacher_kl on 12 rows" in said.out + said.err and "warning" not in said.err
    assert "KL to the teacher" in (run / "report.html").read_text()

    again = jaxrl.evaluate(distill(*settings, f"model.path={run / 'final'}", "rewards=[]"))
    assert again["eval/teacher_kl"] == pytest.approx(rows[-1]["eval/teacher_kl"], abs=1e-4)
    with pytest.raises(InputError, match=r"the content of algorithm\.teacher differs"):
        jaxrl.train(distill(*settings, f"algorithm.teacher={llama}"))


def test_a_teacher_that_cannot_grade_the_policys_tokens_is_refused(distill, configure, reward_model, tmp_path):
    reordered = tiny.save_model(tmp_path / "reordered", words=tiny.WORDS[::-1])
    for model, reason in {reordered: "another vocabulary .* a teacher reads", reward_model: "a reward model"}.items():
        with pytest.raises(InputError, match=reason):
            run_on_backend(distill(f"algorithm.teacher={model}"), prepare)
    with pytest.raises(InputError, match=r"algorithm\.teacher is required"):
        configure("algorithm.name=distill")


def test_plan_counts_the_teacher_and_greedy_evaluation_is_warned_of(distill, configure, teacher, capsys):
    words = [str(configure.path), f"algorithm={{name: distill, teacher: {teacher}}}"]
    assert (
        main(["plan", *words]) == 0 and capsys.readouterr().out.count("\n  teacher ") == 2
    )  # its weights and its pass
    check_eval_settings(run_on_backend(distill("rewards=[]", "data.eval_size=2", "eval.temperature=0"), prepare))
    assert "a KL only at rollout.temperature" in capsys.readouterr().err


@pytest.mark.torch
@pytest.mark.long
def test_a_vision_model_teaches_a_text_model(distill, backend, on, family):
    job = tiny.loaded_job(distill(*on("Qwen2"), f"algorithm.teacher={family('Qwen2.5-VL')}"))
    (objective,) = job.algorithm.collect(job.train.examples, job.clock(1)).objectives
    assert job.engine.update(objective, 1e-3)["grad_norm"] > 0.01


@pytest.mark.parametrize(("group_size", "expected"), [(1, [-2.25, 2.25, 0, 0]), (2, [-3, 3, 0, 0])])
def test_a_reward_adds_its_advantage_and_a_completion_without_one_still_has_the_teachers(
    distill, tmp_path, group_size, expected
):
    scores = [0, 3, None, 1.5]
    (tmp_path / "fixed.py").write_text(f"def fixed(completions): return {scores}")
    reward = f"rewards=[{{function: {tmp_path}/fixed.py:fixed, overlap: false}}]"
    job = tiny.loaded_job(distill(reward, f"algorithm.group_size={group_size}", "algorithm.teacher_weight=2"))
    (objective,) = job.algorithm.collect(job.train.examples[: 4 // group_size], job.clock(1)).objectives
    np.testing.assert_allclose(objective.per_sequence["advantages"], expected)

    out = job.engine.forward(POLICY, batch := objective.batch)
    kl = out.logprobs - job.engine.forward(TEACHER, batch).logprobs
    found = objective.evaluate(TokenOutputs(out.logprobs, out.entropy))
    assert found["loss"] == pytest.approx(np.mean(2 * kl - batch.broadcast(expected)), abs=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_the_teacher_alone_is_quantised_and_scores_as_it_would_as_a_policy(distill, configure, backend, teacher, kind):
    engine, batch = tiny.loaded_job(distill(f"algorithm.teacher_quantization={kind}")).engine, tiny.random_batch()
    specs = engine.budget.footprint.specs.roles
    assert (specs[POLICY].network.quantization, specs[TEACHER].network.quantization) == (None, kind)
    alone = configure.job(f"model.path={teacher}", f"model.quantization={kind}").engine
    np.testing.assert_allclose(
        engine.forward(TEACHER, batch).logprobs, alone.forward(POLICY, batch).logprobs, atol=1e-5
    )


@pytest.mark.torch
@pytest.mark.long
@pytest.mark.parametrize("name", ["Qwen2.5-VL", "PaliGemma", "Idefics3"])
def test_the_teacher_sees_the_images_with_its_own_encoder(distill, backend, on, family, tmp_path, name):
    import torch

    teacher, folder = small.load(family(name), name), small.save(tmp_path / "teacher", name)
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    torch.manual_seed(1)
    for weight in teacher.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    teacher.requires_grad_(False).save_pretrained(folder)
    job = tiny.loaded_job(distill(*on(name), f"algorithm.teacher={folder}", "rewards=[]"))
    (objective,) = job.algorithm.collect(examples := job.train.examples, job.clock(1)).objectives
    expected = small.chosen_logprobs(teacher, examples, objective.batch, tokens=job.worker.encoder.tokenizer.size)
    np.testing.assert_allclose(objective.per_token["teacher_logprobs"], expected, atol=1e-4)
    assert job.engine.update(objective, 1e-3)["grad_norm"] > 0.01


@pytest.mark.parametrize("environment", ["Game", tiny.long("Unpaid")])
def test_episodes_are_distilled_on_the_policys_own_turns(distill, backend, tmp_path, monkeypatch, environment):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(CODE)
    settings = GAME if environment == "Game" else ("rollout.environment=mine.py:Unpaid", "rewards=[]")
    job = tiny.loaded_job(distill(*settings))
    experience = job.algorithm.collect(job.examples(1), job.clock(1))
    (objective,), metrics = experience.objectives, experience.rollout.metrics()
    assert ("reward" in metrics) == (metrics["turns"] > 1) == (environment == "Game")
    first = job.engine.update(objective, 3e-3)
    assert first["sampler_gap"] < 1e-5 and first["grad_norm"] > 0.01
    assert len(objective.per_token["teacher_logprobs"]) == experience.rollout.lengths.sum()


@pytest.mark.long
def test_a_stale_server_gets_importance_weights(distill, backend, serve, tmp_path):
    settings = served.on(serve()), "rollout.max_staleness=2", "train.steps=6", f"data.eval={tmp_path / 'prompts.jsonl'}"
    rows = served.rows_of(jaxrl.train(distill("rewards=[]", *settings)))
    assert rows[0]["importance_weight"] == pytest.approx(1, abs=1e-4) and rows[-1]["eval/teacher_kl"] > 0
    assert max(row["staleness_max"] for row in rows) > 0
