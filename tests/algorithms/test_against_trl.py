"""From the same rows and weights, TRL's trainers and ours give the same loss. Each side makes its own tokens."""

import copy
import shutil
from functools import partial

import numpy as np
import pytest

import jaxrl
from jaxrl.cli import main
from jaxrl.config.arguments import with_arguments, with_episodes
from jaxrl.engine.requests import Sample
from jaxrl.run.folder import RunFolder
from tests import scripted, tiny

pytestmark = [pytest.mark.torch, pytest.mark.slow]


def turn(role, text):
    return [{"role": role, "content": text}]


PAIRS = [
    {"prompt": turn("user", row["prompt"]), "margin": n / 8}
    | {side: turn("assistant", row[side]) for side in ("chosen", "rejected")}
    for n, row in enumerate(tiny.PAIRS[:8])
]


@pytest.fixture
def sides(configure, llama, tmp_path, monkeypatch):
    """Returns our job after one step, the folders of the models after one and two, and a builder of TRL's trainers."""
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    import datasets
    import transformers
    import trl

    def sides(algorithm, rows, *overrides):
        data = f"data.train={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}"
        ours = ["backend=torch", "model.lora=null", "train.save_every=1", "train.learning_rate=1e-3"]
        config = configure(*configure.using(algorithm), data, *ours, *overrides)
        run = jaxrl.train(config)
        assert main(["convert", "to-hf", str(run / "checkpoints" / "1"), str(tmp_path / "first")]) == 0

        def build(name, folder, others=None, **settings):
            # TRL's reward model passes over a pad id at the end, and its GRPO takes a sampled one for an ending.
            pad = "<end>" if name == "GRPO" else "<unk>"
            plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
            return getattr(trl, f"{name}Trainer")(
                load(folder, name),
                args=getattr(trl, f"{name}Config")(str(tmp_path / "trl"), **plain, **settings),
                train_dataset=datasets.Dataset.from_list(rows),
                processing_class=transformers.PreTrainedTokenizerFast.from_pretrained(llama, pad_token=pad),
                **others or {},
            )

        return tiny.loaded_job(config, 1), tmp_path / "first", run / "final", build

    return sides


def load(folder, trainer=""):
    import transformers

    kind = "SequenceClassification" if trainer == "Reward" else "CausalLM"
    return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder)


def assert_same_loss(job, trainer):
    theirs = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset))).item()
    ours = job.engine.update(job.algorithm.collect(job.train.examples, job.clock(1)).objectives[0], 0)["loss"]
    print(f"ours {ours:.7f}, TRL's {theirs:.7f}")
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_sft(sides):
    job, model, _, build = sides("sft", [{"prompt": row["prompt"], "completion": row["rejected"]} for row in PAIRS])
    assert_same_loss(job, build("SFT", model))


def test_reward(sides):
    job, model, _, build = sides("{name: reward, centering: 10}", PAIRS)
    assert_same_loss(job, build("Reward", model, center_rewards_coefficient=10))


@pytest.mark.parametrize("loss", ["sigmoid", "ipo", "hinge"])
def test_dpo(sides, llama, loss):
    job, model, _, build = sides(f"{{name: dpo, beta: 0.3, loss: {loss}}}", PAIRS)
    assert_same_loss(job, build("DPO", model, {"ref_model": load(llama)}, beta=0.3, loss_type=[loss]))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("variant: grpo", {"loss_type": "grpo"}),
        ("kl_correction: false", {"loss_type": "grpo", "use_bias_correction_kl": False}),
        ("variant: dr_grpo", {"loss_type": "dr_grpo", "scale_rewards": "none"}),
        ("variant: dapo, skip_tied_groups: false", {"epsilon_high": 0.28, "mask_truncated_completions": True}),
        (
            "variant: gspo",
            {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
        ),
        # TRL's epsilon_high is the bound itself.
        tiny.long(
            "policy_loss: cispo, average: token, clip_range_high: 0.1, entropy_bonus: 0.3",
            {"loss_type": "cispo", "epsilon_high": 1.1, "entropy_coef": 0.3},
        ),
    ],
    ids=["GRPO", "plain k3", "Dr. GRPO", "DAPO", "GSPO", "CISPO with an entropy bonus"],
)
def test_grpo_on_trls_own_completions_after_the_weights_have_moved(sides, llama, monkeypatch, ours, theirs):
    rows = [{"prompt": row["prompt"]} for row in PAIRS]
    algorithm = f"{{name: grpo, group_size: 3, epochs: 2, beta: 0.2, {ours}}}"
    job, first, second, build = sides(
        algorithm, rows, "rewards=[{builtin: length, tokens: 3}]", "train.learning_rate=1e-2"
    )

    def length(completion_ids, **_):
        return [-abs(len(ids) - 3) / 3 for ids in completion_ids]

    sizes = {"num_generations": 3, "per_device_train_batch_size": 24, "max_completion_length": 8, "num_iterations": 2}
    trainer = build("GRPO", first, {"reward_funcs": length}, beta=0.2, **sizes, **theirs)
    trainer.ref_model.load_state_dict(load(llama).state_dict())
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    inputs = trainer._generate_and_score_completions([dict(row) for row in rows for _ in range(3)])
    trainer.model.load_state_dict(load(second).state_dict())
    expected = trainer.compute_loss(trainer.model, inputs).item()

    tokens = inputs["completion_ids"].numpy().astype(np.int32)
    stopped = (tokens == tiny.EOS).any(-1)
    lengths = np.where(stopped, (tokens == tiny.EOS).argmax(-1) + 1, 8).astype(np.int32)
    samples = [
        Sample(ids[:n], np.zeros(n), "stop" if ended else "length", 1)
        for ids, n, ended in zip(tokens, lengths, stopped, strict=True)
    ]
    scripted.finish_with(monkeypatch, lambda _: enumerate(samples))
    objective = job.algorithm.collect(job.train.examples, job.clock(1)).objectives[0]
    RunFolder(job.config.output_dir).checkpoint(2).restore(job.engine)
    found = job.engine.update(objective, 0)
    print(f"ours {found['loss']:.7f}, TRL's {expected:.7f}")
    assert found["clip_fraction"] > 0 and stopped.any() and not stopped.all()
    assert found["loss"] == pytest.approx(expected, abs=1e-6)


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first.
        b: The second.
    """
    if not b:
        raise ValueError("b is zero")
    return a * b


@pytest.mark.parametrize("template", ["qwen2_5", tiny.long("qwen3_instruct_2507")])
def test_grpo_with_a_tool_trains_on_trls_ids_with_trls_loss(configure, backend, tmp_path, monkeypatch, template):
    import datasets
    import torch
    import transformers
    import trl

    model, rows = scripted.save_agent(tmp_path, template), [{"prompt": turn("user", "What is 6 times 7?")}]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model, pad_token="<|endoftext|>")
    times = partial(scripted.call, "multiply")
    scripts = [
        [times(a=6, b=7), "It is 42."],
        [f"Twice.\n{times(a=6, b=0)}\n{times(a=2, b=3)}", times(a=6, b=7), "42"],
        [scripted.call("divide", a=1), "I cannot."],
        ["41"],
    ]
    scripts = [[tokenizer.encode(f"{text}<|im_end|>") for text in script] for script in scripts]

    def reward(completions, **_):
        return [len(messages) + ("42" in messages[-1]["content"]) for messages in completions]

    # Another reference, so that the KL term counts.
    reference = shutil.copytree(model, tmp_path / "reference")
    tiny.save_model(tmp_path / "other", seed=5, vocab_size=len(tokenizer))
    shutil.copy(tmp_path / "other" / "model.safetensors", reference)
    sizes = {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 512}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}
    trainer = trl.GRPOTrainer(
        load(model),
        reward,
        trl.GRPOConfig(str(tmp_path / "trl"), beta=0.2, loss_type="bnpo", **sizes, **plain),
        datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        tools=[multiply],
    )
    rounds = ([script[n] for script in scripts if n < len(script)] for n in range(3))
    monkeypatch.setattr(trainer, "_generate_single_turn", lambda *_, **__: (copy.deepcopy(next(rounds)), None, None))
    trainer.ref_model.load_state_dict(load(reference).state_dict())
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    inputs = trainer._generate_and_score_completions(copy.deepcopy(rows * 4))
    expected = trainer.compute_loss(trainer.model, inputs)
    expected.backward()

    algorithm = "algorithm={name: grpo, group_size: 4, beta: 0.2, average: token}"
    models = f"model.path={model}", f"model.reference={reference}", "model.lora=null"
    config = configure(algorithm, *models, "data.max_prompt_tokens=1000", "rollout.max_new_tokens=512")
    job = tiny.loaded_job(with_arguments(with_episodes(config, [multiply], None), rows, None, [reward]))
    scripted.answer_with(monkeypatch, lambda x: scripts[int(x.key.purpose[len("sample ")])][scripted.turn_of(x)])
    (objective,) = job.algorithm.collect(job.train.examples, job.clock(1)).objectives

    ids = torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], 1).numpy()
    is_real = torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], 1).bool().numpy()
    is_trained = torch.cat([0 * inputs["prompt_mask"], inputs["tool_mask"]], 1).bool().numpy()
    assert objective.batch.ids.tolist() == ids[is_real].tolist()
    assert objective.batch.loss_mask.tolist() == is_trained[is_real].tolist()
    theirs = {f"policy/{name}": weight.grad.numpy() for name, weight in trainer.model.named_parameters()}
    tiny.assert_same_tensors(job.engine.gradients(objective), theirs, 1e-4)
    found = job.engine.update(objective, 0)["loss"]
    print(f"ours {found:.7f}, TRL's {expected.item():.7f}")
    assert found == pytest.approx(expected.item(), abs=1e-6)


class Tally:
    def reset(self, **row):
        self.count, self.target = 0, row.get("target")
        return "Count to 3."

    def add(self, amount: int) -> int:
        """Adds to the count.

        Args:
            amount: What to add.
        """
        if amount < 0:
            raise ValueError("It only goes up.")
        self.count += amount
        return self.count

    def get_reward(self):
        return float(self.count == 3)


@pytest.mark.long
@pytest.mark.parametrize("rows", [[{"prompt": turn("user", "Go. "), "target": 3}], [{"target": 3}], None])
def test_a_reward_reads_the_episodes_of_an_environment_as_in_trl(configure, tmp_path, monkeypatch, rows):
    import datasets
    import transformers
    import trl

    model, seen = scripted.save_agent(tmp_path, "qwen2_5"), []
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model, pad_token="<|endoftext|>")
    add = partial(scripted.call, "add")
    scripts = [[add(amount=1), add(amount=2), "Done."], [add(amount=-1), "No."], ["3"]]
    scripts = [[tokenizer.encode(f"{text}<|im_end|>") for text in script] for script in scripts]

    def reward(prompts, completions, completion_ids, environments, **_):
        seen.append(copy.deepcopy([prompts, completions, completion_ids, list(map(vars, environments))]))
        return [0.0] * len(prompts)

    sizes = {"num_generations": 3, "per_device_train_batch_size": 3, "max_completion_length": 512, "max_steps": 1}
    trainer = trl.GRPOTrainer(
        load(model),
        reward,
        trl.GRPOConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, report_to="none", **sizes),
        rows and datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        environment_factory=Tally,
    )
    rounds = ([script[n] for script in scripts if n < len(script)] for n in range(3))
    monkeypatch.setattr(trainer, "_generate_single_turn", lambda *_, **__: (copy.deepcopy(next(rounds)), None, None))
    trainer.model.train()
    inputs = trainer._generate_and_score_completions([trainer.train_dataset[0] for _ in scripts])

    settings = ("algorithm={name: grpo, group_size: 3}", "data={max_prompt_tokens: 1000}", "rollout.max_new_tokens=512")
    config = jaxrl.load_config(configure(f"model.path={model}"), ["rollout.environment=a.py:Replaced", *settings])
    job = tiny.loaded_job(with_arguments(with_episodes(config, None, Tally), rows, None, [reward]))
    scripted.answer_with(monkeypatch, lambda x: scripts[int(x.key.purpose[len("sample ")])][scripted.turn_of(x)])
    (objective,) = job.algorithm.collect(job.train.examples[:1], job.clock(1)).objectives

    theirs, ours = seen
    assert ours == theirs
    assert [x.ids[: inputs["prompt_ids"].shape[1]].tolist() for x in objective.batch] == inputs["prompt_ids"].tolist()
