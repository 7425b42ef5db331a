"""`algorithm.reference: false`, which changes what a run holds and logs but not what it learns."""

import pytest
from safetensors.numpy import load_file

import jaxrl
from jaxrl.config.roles import REFERENCE
from jaxrl.errors import InputError
from jaxrl.trainer.step import take_step
from tests import tiny

WITHOUT = "algorithm.reference=false"
KL_METRICS = {"kl", "kl_loss", "eval/kl"}


@pytest.mark.parametrize(
    ("settings", "lora"),
    [("grpo, group_size: 2, epochs: 2", "null"), ("rloo, group_size: 2", "{rank: 4}"), ("ppo", "{rank: 4}")],
)
def test_the_steps_are_the_same_but_for_the_kl(configure, backend, settings, lora):
    overrides = [f"algorithm={{name: {settings}, beta: 0}}", f"model.lora={lora}"]
    default, without = configure.job(*overrides), configure.job(*overrides, WITHOUT)
    for step in (1, 2):
        expected, found = (
            {name: value for name, value in take_step(job, step).metrics.items() if "second" not in name}
            for job in (default, without)
        )
        assert found == pytest.approx({name: expected[name] for name in expected.keys() - KL_METRICS}, abs=1e-5)
    assert abs(expected["kl"]) > 1e-3
    tiny.assert_same_tensors(without.engine.weights(), default.engine.weights(), 1e-5)
    assert REFERENCE not in without.engine.roles
    assert bool(without.engine.budget.footprint.specs.frozen) == (lora != "null")


def test_a_run_evaluates_and_reports_without_a_reference_and_may_resume_with_one(configure, backend, tmp_path):
    settings = ["algorithm={name: grpo, variant: dapo, group_size: 2}", "train.schedule=constant"]
    settings += [f"data.eval={tmp_path / 'prompts.jsonl'}", "train.eval_every=1"]
    default = jaxrl.train(configure(*settings, f"output_dir={tmp_path / 'default'}"))
    run = jaxrl.train(configure(*settings, WITHOUT, "train.steps=1", "train.rehearse=true"))
    assert all("kl" not in row for row in tiny.read_rows(run / "eval_samples.jsonl"))
    assert "KL from the reference" not in (run / "report.html").read_text()

    jaxrl.train(configure(*settings))
    (first, second), (expected_first, expected_second) = tiny.metrics_of(run), tiny.metrics_of(default)
    assert expected_first.keys() - first.keys() == KL_METRICS
    assert second == pytest.approx(expected_second, abs=1e-5)
    tiny.assert_same_tensors(*(load_file(x / "final" / "adapter_model.safetensors") for x in (run, default)), 1e-5)
    assert "KL from the reference" in (run / "report.html").read_text()


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ("grpo", "beta is 0.04, and weighs the KL to the reference. Set algorithm.beta=0 or algorithm.reference=true"),
        ("ppo", "beta is 0.05"),
        ("{name: ppo, beta: 0, target_kl: 6}", "beta must be above 0"),
        *((name, f"{name} always needs the reference") for name in ("dpo", "online_dpo", "xpo")),
        ("sft", "algorithm.reference is not a known key. It does not apply to sft"),
    ],
)
def test_a_job_that_needs_the_reference_is_refused(configure, algorithm, message):
    with pytest.raises(InputError, match=message):
        configure(*configure.using(algorithm), WITHOUT)
