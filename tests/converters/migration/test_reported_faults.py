"""Thirty faults that users of other trainers reported. Each has a test here, or names the one that covers it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxrl
from jaxrl.config.roles import POLICY
from jaxrl.errors import InputError
from jaxrl.trainer.step import take_step
from tests import tiny
from tests.converters.migration.test_scenarios import save_value_head

HERE = "migration/test_reported_faults"
REPORTS = {
    "LF#4108": (HERE, "old_and_new_pair_layouts"),
    "LF#6924": (HERE, "role_and_content_need_no_tags"),
    "LF#5817": ("vision/test_rows", "a_bad_image_is_named"),
    "LF#5964": ("vision/test_rows", "a_limit_inside_an_image"),
    "verl#7038": ("vision/test_sight", "a_placeholder_is_never_sampled"),
    "LF#7157": ("parity/test_processes", "a_rank_that_gets_only_text"),
    "LF#8796": ("vision/test_rows", "a_row_never_loses_an_image"),
    "LF#1640": (HERE, "a_reward_gets_its_own_rows_answer"),
    "trl#6805": ("algorithms/test_xpo", "the_missing_eos_penalty"),
    "trl#7039": (HERE, "every_listed_eos_id"),
    "trl#4970": ("test_engines", "logprobs_are_the_same_alone_and_with_any_ids_in_the_padding"),
    "trl#3595": ("rewards/test_models", "it_reads_the_text_in_its_own_ids"),
    "OpenRLHF#238": (HERE, "a_cut_answer_is_trained_as_it_was_sampled"),
    "trl#3750": ("algorithms/test_ppo", "each_return_is_the_score"),
    "LF#7403": ("rewards/test_models", "a_value_head_folder_scores"),
    "LF#5967": ("test_chain", "sft_then_a_reward_model_then_ppo_and_a_text_has_one_score"),
    "LF#689": ("test_against_transformers", "a_reward_model_scores_as_transformers_does_alone"),
    "trl#1379": ("test_cli", "a_reward_model_needs_one_trained_score"),
    "LF#1411": (HERE, "any_checkpoint_of_a_reward_model_scores"),
    "LF#5097": (HERE, "a_reward_adapter_may_have_a_base_of_its_own"),
    "LF#6373": ("test_chain", "a_stage_may_train_other_weights"),
    "LF#6805": ("algorithms/test_ppo", "a_continued_adapter_starts_with_no_kl"),
    "LF#1833": (HERE, "an_unchanged_policy_has_no_kl"),
    "trl#4159": (HERE, "an_unchanged_policy_has_no_kl"),
    "trl#3857": (HERE, "rewards_that_are_equal_within_each_group"),
    "LF#7538": ("run/test_resume", "a_killed_run_ends_bit_for_bit"),
    "verl#5725": (HERE, "a_resume_at_the_end_of_an_epoch"),
    "OpenRLHF#519": ("run/test_faults", "the_dry_run_takes_the_longest_rows"),
    "LF#9623": (HERE, "an_unchanged_policy_has_no_kl"),
    "LF#10757": ("migration/test_scenarios", "c_the_original_checkpoint"),
}


def test_each_report_has_its_test():
    assert len(REPORTS) == 30
    for file, name in REPORTS.values():
        assert f"def test_{name}" in (Path(__file__).parents[1] / f"{file}.py").read_text()


@pytest.fixture
def registered(configure, tmp_path):
    def examples(algorithm, row, **entry):
        (tmp_path / "dataset_info.json").write_text(json.dumps({"set": {"file_name": "set.json", **entry}}))
        tiny.write_rows(tmp_path / "set.json", [row])
        (example,) = configure.job(
            *configure.using(algorithm), f"data.dataset_info={tmp_path}", "data.train=set"
        ).train.examples
        return [[*example.ids, *answer.ids] for answer in example.completions]

    return examples


def test_old_and_new_pair_layouts_give_the_same_tokens(registered):
    columns = {"prompt": "q", "query": "", "chosen": "good", "rejected": "bad"}
    new = registered("dpo", {"q": "a", "good": "b", "bad": "c"}, ranking=True, columns=columns)
    assert new == registered("dpo", {"instruction": "a", "output": ["b", "c"]}, ranking=True) and len(new) == 2


def test_role_and_content_need_no_tags(registered):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert registered("sft", {"messages": turns}, formatting="sharegpt") == registered(
        "sft", {"instruction": "a", "output": "b"}
    )


def test_a_reward_gets_its_own_rows_answer_after_shuffling_and_repeating(configure, tmp_path):
    tiny.write_rows(
        tmp_path / "prompts.jsonl", [{"instruction": word, "output": str(n)} for n, word in enumerate("abc")]
    )
    (tmp_path / "rewards.py").write_text(
        "def count_a(prompts, output):\n    return [x == str('abc'.index(p)) for p, x in zip(prompts, output)]"
    )
    assert take_step(configure.job("algorithm={name: rloo, group_size: 2}"), 2).metrics["reward"] == 1


def test_every_listed_eos_id_ends_an_answer(configure, tmp_path):
    job = configure.job(f"model.path={tiny.save_model(tmp_path / 'model', eos_token_id=[1, 6, 7])}")
    rollout = job.sampler.sample(job.examples(1), [POLICY], job.clock(1))
    lasts = np.array([answer.ids[-1] for answer in rollout.completions])
    assert {6, 7} & set(lasts) and (np.isin(lasts, [1, 6, 7]) == rollout.stopped[:, 0]).all()
    assert not any({1, 6, 7} & set(answer.ids[:-1]) for answer in rollout.completions)


def test_a_cut_answer_is_trained_as_it_was_sampled(configure, reward_model):
    job = configure.job(f"rewards=[{{model: {reward_model}}}]", "algorithm.epochs=1")
    experience = job.algorithm.collect(job.examples(1), job.clock(1))
    batch, cut = experience.objectives[0].batch, np.count_nonzero(~experience.rollout.stopped)
    assert np.count_nonzero((batch.lengths == 8) & (batch.responses[..., -1] != tiny.EOS)) == cut > 0


def test_any_checkpoint_of_a_reward_model_scores_and_an_sft_adapter_is_refused(configure, llama, tmp_path):
    run = jaxrl.train(configure(*configure.using("reward"), "train.save_every=1"))
    assert take_step(configure.job(f"rewards=[{{adapter: {run / 'checkpoints' / '1'}}}]"), 1).metrics["reward_std"] > 0
    with pytest.raises(InputError, match=r"no trained score head.*value_head"):
        configure.job(f"rewards=[{{adapter: {tiny.save_adapter(tmp_path / 'sft', llama)}}}]")


def test_a_reward_adapter_may_have_a_base_of_its_own(configure, llama, tmp_path):
    other = tiny.save_model(tmp_path / "other", intermediate_size=96)
    save_value_head(adapter := tiny.save_adapter(tmp_path / "adapter", other))
    with pytest.raises(
        InputError, match=r"rewards\.0\.adapter .* has shape \(96, 4\), where the model calls for \(64, 4\)"
    ):
        configure.job(f"rewards=[{{adapter: {adapter}}}]")
    expected = take_step(configure.job(f"rewards=[{{model: {adapter}}}]"), 1).metrics["reward"]
    moved = shutil.move(other, tmp_path / "moved")
    assert take_step(configure.job(f"rewards=[{{model: {adapter}, base: {moved}}}]"), 1).metrics["reward"] == expected


def test_an_unchanged_policy_has_no_kl_and_its_cached_sampler_agrees_with_the_trainer(configure, backend, tmp_path):
    model = tiny.save_model(tmp_path / "model", attention_dropout=0.1, use_cache=False)
    settings = [
        "train.learning_rate=0",
        "train.remat=true",
        "rollout={max_new_tokens: 8, top_p: 0.9, temperature: 0.6}",
    ]
    metrics = take_step(configure.job(f"model.path={model}", *settings), 1).metrics
    assert max(abs(metrics[name]) for name in ("kl", "update_kl", "sampler_gap", "clip_fraction")) < 1e-5


def test_rewards_that_are_equal_within_each_group_give_a_warning_and_no_nan(configure, tmp_path, capsys):
    (tmp_path / "rewards.py").write_text("def count_a(prompts):\n    return list(map(len, prompts))")
    metrics = tiny.read_rows(
        jaxrl.train(configure("algorithm={name: grpo, group_size: 2}", "train.steps=3")) / "metrics.jsonl"
    )
    assert all(row["reward_std"] > 0 and abs(row["loss"]) < 1e-3 for row in metrics)
    assert "nothing is being learnt" in capsys.readouterr().err


def test_a_resume_at_the_end_of_an_epoch_trains_the_next(configure, tmp_path):
    tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in tiny.PROMPTS[:8]] * 2)
    jaxrl.train(configure("train.epochs=1"))
    assert [row["step"] for row in tiny.metrics_of(jaxrl.train(configure("train.epochs=2")))] == [1, 2, 3, 4]
