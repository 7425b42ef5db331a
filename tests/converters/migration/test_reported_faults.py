"""Faults that users of other trainers reported, where no test of a single part would catch them."""

import json
import shutil

import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.config.roles import POLICY
from jaxrl.errors import InputError
from jaxrl.trainer.step import take_step
from tests import tiny
from tests.converters.migration.test_scenarios import save_value_head


@pytest.fixture
def registered(configure, tmp_path):
    def examples(algorithm, row, **entry):
        (tmp_path / "dataset_info.json").write_text(json.dumps({"set": {"file_name": "set.json", **entry}}))
        tiny.write_rows(tmp_path / "set.json", [row])
        (example,) = configure.job(
            *configure.using(algorithm), f"data.dataset_info={tmp_path}", "data.train=set"
        ).train.examples
        return [sequence.ids.tolist() for sequence in example.sequences]

    return examples


def test_old_and_new_pair_layouts_give_the_same_tokens(registered):
    """LLaMA-Factory#4108: DPO found no valid rows in the older layout."""
    columns = {"prompt": "q", "query": "", "chosen": "good", "rejected": "bad"}
    new = registered("dpo", {"q": "a", "good": "b", "bad": "c"}, ranking=True, columns=columns)
    assert new == registered("dpo", {"instruction": "a", "output": ["b", "c"]}, ranking=True) and len(new) == 2


def test_role_and_content_need_no_tags(registered):
    """LLaMA-Factory#6924: such rows raised a KeyError."""
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert registered("sft", {"messages": turns}, formatting="sharegpt") == registered(
        "sft", {"instruction": "a", "output": "b"}
    )


def test_a_reward_gets_its_own_rows_output_after_shuffling_and_repeating(configure, tmp_path):
    """LLaMA-Factory#1640: a reward could not read the row's reference output."""
    tiny.write_rows(
        tmp_path / "prompts.jsonl", [{"instruction": word, "output": str(n)} for n, word in enumerate("abc")]
    )
    (tmp_path / "rewards.py").write_text(
        "def count_a(prompts, output):\n    return [x == str('abc'.index(p)) for p, x in zip(prompts, output)]"
    )
    assert take_step(configure.job("algorithm={name: rloo, group_size: 2}"), 2).metrics["reward"] == 1


def test_every_listed_eos_id_ends_a_completion(configure, tmp_path):
    """trl#7039: only one of several EOS ids was honoured."""
    job = configure.job(f"model.path={tiny.save_model(tmp_path / 'model', eos_token_id=[1, 6, 7])}")
    rollout = job.worker.roll_out(job.examples(1), [POLICY], job.clock(1))
    lasts = np.array([completion.ids[-1] for completion in rollout.completions])
    assert {6, 7} & set(lasts) and (np.isin(lasts, [1, 6, 7]) == rollout.stopped[:, 0]).all()
    assert not any({1, 6, 7} & set(completion.ids[:-1]) for completion in rollout.completions)


def test_a_cut_completion_is_trained_as_it_was_sampled(configure, reward_model):
    """OpenRLHF#238: its last token was replaced by EOS."""
    job = configure.job(f"rewards=[{{model: {reward_model}}}]", "algorithm.epochs=1")
    experience = job.algorithm.collect(job.examples(1), job.clock(1))
    batch, cut = experience.objectives[0].batch, np.count_nonzero(~experience.rollout.stopped)
    assert sum(len(ids) == 8 and ids[-1] != tiny.EOS for ids in tiny.completions_of(batch)) == cut > 0


def test_any_checkpoint_of_a_reward_model_scores_and_an_sft_adapter_is_refused(configure, llama, tmp_path):
    """LLaMA-Factory#1411: a checkpoint lacked the head."""
    run = jaxrl.train(configure(*configure.using("reward"), "train.save_every=1"))
    assert take_step(configure.job(f"rewards=[{{adapter: {run / 'checkpoints' / '1'}}}]"), 1).metrics["reward_std"] > 0
    with pytest.raises(InputError, match=r"no trained score head.*value_head"):
        configure.job(f"rewards=[{{adapter: {tiny.save_adapter(tmp_path / 'sft', llama)}}}]")


def test_a_reward_adapter_may_have_a_base_of_its_own(configure, llama, tmp_path):
    """LLaMA-Factory#5097: it was always put on the policy's base."""
    other = tiny.save_model(tmp_path / "other", intermediate_size=96)
    save_value_head(adapter := tiny.save_adapter(tmp_path / "adapter", other))
    with pytest.raises(
        InputError, match=r"rewards\.0\.adapter .* has shape \(96, 4\), where the model calls for \(64, 4\)"
    ):
        configure.job(f"rewards=[{{adapter: {adapter}}}]")
    expected = take_step(configure.job(f"rewards=[{{model: {adapter}}}]"), 1).metrics["reward"]
    moved = shutil.move(other, tmp_path / "moved")
    assert take_step(configure.job(f"rewards=[{{model: {adapter}, base: {moved}}}]"), 1).metrics["reward"] == expected


def test_adapters_with_regex_targets_and_different_ranks_share_a_base_undisturbed(configure, llama, tmp_path):
    """LLaMA-Factory#6373: the reward adapter's regex also matched modules inside the policy's adapter."""
    policy, reward = (tiny.save_adapter(tmp_path / name, llama, rank) for name, rank in (("policy", 4), ("reward", 2)))
    save_value_head(reward)
    for file in (policy / "adapter_config.json", reward / "adapter_config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"target_modules": "^(?!.*visual).*(?:_proj).*"}))
    assert main(["convert", "to-hf", str(policy), f"{policy}-merged", "--merge"]) == 0
    assert main(["convert", "to-classifier", str(reward), f"{reward}-merged"]) == 0

    shared = take_step(configure.job(f"model.adapter={policy}", f"rewards=[{{adapter: {reward}}}]"), 1).metrics
    apart = take_step(configure.job(f"model.path={policy}-merged", f"rewards=[{{model: {reward}-merged}}]"), 1).metrics
    assert shared["reward"] == pytest.approx(apart["reward"] + 0.5, abs=1e-4), "a classifier has no place for the bias"
    assert shared["entropy"] == pytest.approx(apart["entropy"], abs=1e-4) and shared["reward_std"] > 0.01


def test_an_unchanged_policy_has_no_kl_and_its_cached_sampler_agrees_with_the_trainer(configure, backend, tmp_path):
    """LLaMA-Factory#1833 and #9623, trl#4159: dropout, a disabled cache and the temperature made them differ."""
    model = tiny.save_model(tmp_path / "model", attention_dropout=0.1, use_cache=False)
    settings = [
        "train.learning_rate=0",
        "train.remat=true",
        "rollout={max_new_tokens: 8, top_p: 0.9, temperature: 0.6}",
    ]
    metrics = take_step(configure.job(f"model.path={model}", *settings), 1).metrics
    assert max(abs(metrics[name]) for name in ("kl", "update_kl", "sampler_gap", "clip_fraction")) < 1e-5


def test_rewards_that_are_equal_within_each_group_give_a_warning_and_no_nan(configure, tmp_path, capsys):
    """trl#3857: the gradient was zero, and nothing said why."""
    (tmp_path / "rewards.py").write_text("def count_a(prompts):\n    return list(map(len, prompts))")
    metrics = tiny.read_rows(
        jaxrl.train(configure("algorithm={name: grpo, group_size: 2}", "train.steps=3")) / "metrics.jsonl"
    )
    assert all(row["reward_std"] > 0 and abs(row["loss"]) < 1e-3 for row in metrics)
    assert "nothing is being learnt" in capsys.readouterr().err


def test_a_resume_at_the_end_of_an_epoch_trains_the_next(configure, tmp_path):
    """verl#5725: the resumed run ended without training."""
    tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in tiny.PROMPTS[:8]] * 2)
    jaxrl.train(configure("train.epochs=1"))
    assert [row["step"] for row in tiny.metrics_of(jaxrl.train(configure("train.epochs=2")))] == [1, 2, 3, 4]
