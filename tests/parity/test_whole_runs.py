"""From one config and seed, the engines make the same run, and either can finish the other's."""

import json

import pytest

import jaxrl
from jaxrl.cli import main
from tests import tiny

pytestmark = [pytest.mark.torch, pytest.mark.slow]

# The logs hold only a few of the completions. This puts every token of the policy's into a metric.
DIGEST = """
def digest(completion_ids):
    return [hash(tuple(ids)) % 1009 for ids in completion_ids]
"""
WHOLE = ["model.lora=null", "train.learning_rate=1e-3"]
JOBS = {
    "PPO": ["algorithm={critic: separate, target_kl: 0.1, kl_horizon: 16, normalize_scores: true, minibatches: 2}"],
    "XPO": ["algorithm={name: xpo, replay_updates: 1, alpha: 0.01}", "model.lora=null", "train.learning_rate=1e-3"],
}


@pytest.fixture
def train(configure, reward_model, tmp_path):
    (tmp_path / "digest.py").write_text(DIGEST)
    rewards = [
        {"function": f"{tmp_path}/rewards.py:count_a"},
        {"function": f"{tmp_path}/digest.py:digest", "weight": 0},
        {"model": str(reward_model)},
    ]
    shared = [
        f"rewards={json.dumps(rewards)}",
        f"data.eval={tmp_path / 'prompts.jsonl'}",
        "train.eval_every=3",
        "train.adam_eps=1e-4",  # or Adam turns the rounding of a gradient near zero into a whole step
        "rollout.top_k=12",
    ]

    def train(folder, *settings):
        return jaxrl.train(configure(*shared, *settings, f"output_dir={tmp_path / folder}"))

    return train


@pytest.mark.parametrize("job", JOBS)
def test_ten_steps_sample_the_same_tokens_and_give_the_same_metrics(train, job):
    runs = [train(backend, *JOBS[job], f"backend={backend}", "train.steps=10") for backend in ("jax", "torch")]
    assert tiny.metrics_of(runs[0])[-1]["eval/kl"] > 0.05
    tiny.assert_same_run(*runs)
    assert main(["convert", "diff", *map(str, runs), "--tolerance", "1e-3"]) == 0


@pytest.mark.long
@pytest.mark.parametrize("job", ["PPO", "XPO"])
def test_three_steps_in_one_engine_and_three_in_the_other_match_six_in_either(train, job):
    settings = [*JOBS[job], "train.schedule=constant"]
    whole = [train(backend, *settings, f"backend={backend}", "train.steps=6") for backend in ("jax", "torch")]
    for first, second in (("jax", "torch"), ("torch", "jax")):
        run = train(f"from {first}", *settings, f"backend={first}", "train.steps=3")
        before = tiny.snapshot(run / "checkpoints")
        train(f"from {first}", *settings, f"backend={second}", "train.steps=6")
        assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["3", "6"]
        assert (run / "checkpoints" / "6" / second).is_dir() and tiny.snapshot(run / "checkpoints" / "3") == before
        for other in whole:
            tiny.assert_same_run(run, other)


@pytest.mark.parametrize(
    "algorithm",
    [
        tiny.long("sft"),
        tiny.long("reward"),
        "dpo",
        tiny.long("online_dpo"),
        "{name: grpo, variant: dapo, group_size: 2}",
        tiny.long("{name: rloo, group_size: 2}"),
    ],
)
def test_each_other_algorithm_runs_alike_and_changes_engine_midway(train, configure, tmp_path, algorithm):
    rows = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.PAIRS)
    settings = [*configure.using(algorithm), f"data.eval={rows}", "train.schedule=constant", "train.eval_every=5"]
    whole = train("torch", *settings, "backend=torch", "train.steps=10")
    train("mixed", *settings, "backend=jax", "train.steps=5")
    tiny.assert_same_run(train("mixed", *settings, "backend=torch", "train.steps=10"), whole)


@pytest.mark.parametrize(
    ("name", "algorithm", "training"),
    [
        ("chatglm", "ppo", []),
        tiny.long("GLM-4", "online_dpo", WHOLE),
        tiny.long("Qwen2.5-VL", "{name: ppo, critic: separate}", ["model.vision_tower=lora", "model.projector=lora"]),
        tiny.long("Qwen2-VL", "{name: grpo, group_size: 2}", []),
        ("PaliGemma", "{name: xpo, replay_updates: 1}", ["model.projector=full"]),
        tiny.long("PaliGemma 2", "sft", WHOLE),
        tiny.long("Idefics3", "{name: rloo, group_size: 2}", []),
        tiny.long("Idefics3", "reward", ["model.vision_tower=full", "train.learning_rate=1e-3"]),
        tiny.long("Qwen3-MoE", "{name: xpo, replay_updates: 1}", ["model.lora.experts=true"]),
        tiny.long("Qwen3-MoE", "reward", WHOLE),
        tiny.long("Qwen3.5 text", "{name: xpo, replay_updates: 1}", []),
        tiny.long("Qwen3.5 text", "dpo", ["model.lora.targets=[up_proj]"]),
        tiny.long("Qwen3.5-MoE text", "{name: ppo, critic: separate}", ["model.lora.experts=true"]),
        tiny.long("Qwen3.5", "{name: grpo, group_size: 2}", ["model.vision_tower=lora"]),
        tiny.long("Qwen3.5-MoE", "{name: rloo, group_size: 2}", WHOLE),
        tiny.long("Qwen3-VL", "ppo", ["model.projector=full"]),
        tiny.long("Qwen3-VL-MoE", "online_dpo", []),
        tiny.long("Gemma 3 text", "sft", WHOLE),
        tiny.long("Gemma 3", "{name: grpo, group_size: 2}", []),
    ],
)
def test_each_family_runs_alike_and_changes_engine_midway(train, configure, on, tmp_path, name, algorithm, training):
    settings = [*configure.using(algorithm), *on(name), *training, f"data.eval={tmp_path / 'rows.jsonl'}"]
    settings += ["train.schedule=constant"]
    whole = train("torch", *settings, "backend=torch", "train.steps=6")
    train("mixed", *settings, "backend=jax", "train.steps=3")
    mixed = train("mixed", *settings, "backend=torch", "train.steps=6")
    tiny.assert_same_run(mixed, whole)
    assert main(["convert", "diff", str(mixed), str(whole), "--tolerance", "1e-3"]) == 0


@pytest.mark.long
@pytest.mark.parametrize("training", [["model.lora.experts=true", "algorithm={name: xpo}"], WHOLE], ids=["XPO", "PPO"])
@pytest.mark.parametrize("name", ["Qwen3.5-MoE", "Qwen3-VL-MoE"])
def test_a_mesh_runs_layers_of_every_kind_as_one_device_does(train, on, use_devices, tmp_path, name, training):
    settings = [*on(name), *training, f"data.eval={tmp_path / 'rows.jsonl'}", "train.steps=3"]
    expected = train("one", *settings, "backend=torch")
    use_devices(8)
    tiny.assert_same_run(train("eight", *settings, "mesh={data: 2, fsdp: 2, tensor: 2}"), expected)
