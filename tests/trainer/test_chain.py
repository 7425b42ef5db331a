"""Each stage's final folder, or a checkpoint, is the next one's input as it is."""

import io
import json
import sys
from functools import partial

import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.engine.sequences import Batch, TokenSequence
from jaxrl.errors import InputError
from tests import tiny

pytestmark = pytest.mark.slow


@pytest.fixture
def stage(configure, tmp_path):
    def stage(algorithm, *overrides):
        config = configure(*configure.using(algorithm), f"output_dir={tmp_path / algorithm}", *overrides)
        return jaxrl.train(config), tiny.loaded_job(config, 2)

    return stage


@pytest.fixture
def command(capsys):
    def command(*arguments):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return command


@pytest.mark.parametrize(
    ("lora", "source"),
    [tiny.long("{rank: 4, alpha: 8}", "checkpoints/2"), ("{rank: 4, alpha: 8}", "final"), ("null", "checkpoints/2")],
)
def test_sft_then_a_reward_model_then_ppo_and_a_text_has_one_score(
    stage, command, configure, backend, tmp_path, lora, source
):
    sft, taught = stage("sft", f"model.lora={lora}")
    start = [f"model.lora={lora}", f"model.path={sft / source}"]
    reward, trained = stage("reward", *start)
    pairs = trained.algorithm.batch_of(trained.train.examples)
    in_training = trained.engine.forward(POLICY, pairs).values.reshape(-1, 2)
    assert np.abs(in_training).min() > 1e-3

    rows = command("score", reward / source, tmp_path / "pairs.jsonl", f"backend={backend}", "train.batch_size=1")
    np.testing.assert_allclose([[row["chosen_score"], row["rejected_score"]] for row in rows], in_training, atol=1e-5)

    critic = f"algorithm={{critic: separate, critic_from: {reward / source}}}"
    config = configure(*start, critic, f"rewards=[{{model: {reward / source}}}]")
    ppo = tiny.loaded_job(config)
    completions = [tiny.completion(row, row[side]) for row in tiny.PAIRS for side in ("chosen", "rejected")]
    np.testing.assert_allclose(ppo.worker.rewards[0].score(completions, None), in_training.ravel(), atol=1e-5)
    np.testing.assert_allclose(ppo.engine.forward(POLICY, pairs).values, in_training.ravel(), atol=1e-5)
    texts = Batch.of([TokenSequence.of(ids[:1], ids[1:])] for ids, *_ in pairs)
    for role in (POLICY, REFERENCE):
        found, expected = ppo.engine.forward(role, texts), taught.engine.forward(POLICY, texts)
        np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=1e-5)
    jaxrl.train(config)
    assert (jaxrl.train(config) / "final").is_dir()


@pytest.mark.torch
@pytest.mark.parametrize("lora", ["{rank: 4, alpha: 8}", "null"])
def test_a_reward_model_of_raw_text_loads_in_transformers_and_stays_raw(stage, command, tmp_path, lora):
    import torch
    import transformers

    rows = [{side: f"{row['prompt']} {row[side]}" for side in ("chosen", "rejected")} for row in tiny.PAIRS]
    run, job = stage(
        "reward", "backend=torch", f"model.lora={lora}", f"data.train={tiny.write_rows(tmp_path / 'raw.json', rows)}"
    )
    ours = job.engine.forward(POLICY, job.algorithm.batch_of(job.train.examples)).values[::2]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(run / "final", num_labels=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "final")
    theirs = [model(torch.tensor([tokenizer.encode(f"{row['chosen']} <end>")])).logits.item() for row in rows]
    np.testing.assert_allclose(ours, theirs, atol=1e-5)

    split = tiny.write_rows(
        tmp_path / "split.json", [{"prompt": x["prompt"], "completion": f" {x['chosen']}"} for x in tiny.PAIRS]
    )
    np.testing.assert_allclose(
        [x["score"] for x in command("score", run / "final", split, "backend=torch")], ours, atol=1e-5
    )


@pytest.mark.torch
@pytest.mark.parametrize(
    "loras", [("null", "{rank: 4}"), ("{rank: 4}", "null")], ids=["LoRA on a checkpoint", "merged"]
)
def test_a_stage_may_train_other_weights_than_the_one_before(stage, loras):
    import transformers

    from tests.engine.test_against_transformers import their_outputs

    sft, taught = stage("sft", "backend=torch", f"model.lora={loras[0]}")
    dpo, job = stage("dpo", "backend=torch", f"model.lora={loras[1]}", f"model.path={sft / 'checkpoints' / '2'}")
    batch = tiny.random_batch()
    np.testing.assert_allclose(
        job.engine.forward(REFERENCE, batch)[0], taught.engine.forward(POLICY, batch)[0], atol=1e-4
    )
    final = transformers.AutoModelForCausalLM.from_pretrained(dpo / "final")
    np.testing.assert_allclose(job.engine.forward(POLICY, batch)[0], their_outputs(final, batch)[0], atol=1e-4)


def test_generate_repeats_the_runs_held_out_completions_and_feeds_score(
    command, configure, backend, reward_model, tmp_path, monkeypatch
):
    prompts = tmp_path / "prompts.jsonl"
    run = jaxrl.train(configure(f"data.eval={prompts}", f"rewards=[{{model: {reward_model}}}]"))
    expected = tiny.read_rows(run / "eval_samples.jsonl")[12:]
    rows = command(
        "generate", run / "final", prompts, f"backend={backend}", "rollout.max_new_tokens=8", "train.batch_size=8"
    )
    assert rows == [{name: row[name] for name in ("prompt", "completion", "eos")} for row in expected]

    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(map(json.dumps, rows)).encode())))
    scores = [row["score"] for row in command("score", reward_model, "-", f"backend={backend}")]
    np.testing.assert_allclose(scores, [row["reward"] for row in expected], atol=1e-5)


def test_generate_is_greedy_at_temperature_0_which_training_refuses(command, configure, backend, llama, tmp_path):
    generate = partial(command, "generate", llama, tmp_path / "prompts.jsonl", f"backend={backend}")
    assert generate("rollout.temperature=0", "train.seed=1") == generate("rollout.top_k=1") != generate()
    with pytest.raises(InputError, match=r"rollout\.temperature: at 0"):
        jaxrl.train(configure("rollout.temperature=0"))


def test_held_out_figures_are_those_of_the_loss_and_improve(configure, capsys):
    for algorithm in tiny.OFFLINE:
        settings = [*configure.using(algorithm), "data.eval_size=4", "train.steps=6", "train.batch_size=8"]
        config = configure(*settings, f"output_dir={configure.path.parent / algorithm}")
        last = tiny.metrics_of(jaxrl.train(config))[-1]
        job = tiny.loaded_job(config, 6)
        whole = job.engine.update(job.algorithm.collect(job.eval.examples * 2, job.clock(6)).objectives[0], 0)
        assert last["eval/loss"] == pytest.approx(whole["loss"], rel=1e-5) and last["eval/loss_stderr"] > 0
        assert "change  -" in capsys.readouterr().out


def test_a_model_in_the_wrong_place_is_refused(stage, configure, llama, reward_model):
    reward, _ = stage("reward")
    for override, message in {
        f"model.path={reward / 'final'}": "is a reward model",
        f"model.path={reward}": "is a run folder",
        f"algorithm={{critic: separate, critic_from: {reward_model}}}": "another vocabulary",
        f"algorithm={{critic: separate, critic_from: {llama}}}": "no trained score head",
        f"rewards=[{{adapter: {reward_model}}}]": "is not a LoRA adapter",
        "algorithm.name=sft": "rewards does not apply to sft",
    }.items():
        with pytest.raises(InputError, match=message):
            configure.job(override)
    with pytest.raises(InputError, match="rewards is required for ppo"):  # a loaded config may leave them to the call
        jaxrl.train(configure("rewards=[]"))
