import contextlib
import json
import re

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl
from converters.command_line import parse_flags, read_command_line
from converters.migration import llama_factory, trl
from jaxrl.cli import main
from jaxrl.engine import machine
from jaxrl.errors import InputError
from jaxrl.run.identity import flatten
from tests import tiny

FACTORY = "--model_name_or_path m --dataset d"
PPO = f"{FACTORY} --stage ppo --reward_model r"
TRL = "--model_name_or_path m --dataset_name d --reward_model_path r"


def translated(words, devices=2):
    config, explanation = read_command_line(words.split(), devices)
    return dict(flatten(config.model_dump(mode="json"))), explanation


def test_flags_are_written_as_people_write_them():
    words = "--a 1 --bare --b=x=y --c-d 5e-05 --list p q --neg -1 --url http://h/?k=v --a 2 --last train.steps=3 x=1"
    flags = {
        "a": "2",
        "bare": "true",
        "b": "x=y",
        "c_d": "5e-05",
        "list": ["p", "q"],
        "neg": "-1",
        "url": "http://h/?k=v",
    }
    assert parse_flags(words.split()) == (flags | {"last": "true"}, ["train.steps=3", "x=1"])


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (
            FACTORY,
            "algorithm.name=sft train.batch_size=16 train.epochs=3 train.schedule=linear model.lora.rank=8 "
            "model.lora.alpha=16 model.dtype=float32 data.max_tokens=2048",
        ),
        (
            PPO,
            "algorithm.beta=0.2 algorithm.target_kl=6 algorithm.epochs=4 rollout.temperature=0.95 "
            "rollout.top_k=50 rollout.top_p=0.7 rewards.0.adapter=r",
        ),
        (
            f"{PPO} --ppo_buffer_size 3 --gradient_accumulation_steps 4 --num_gpus 8",
            "train.batch_size=768 algorithm.minibatches=3",
        ),
        (
            f"{PPO} --reward_model_type full --reward_model_adapters a --reward_model_quantization_bit 8",
            "rewards.0.model=a rewards.0.base=r rewards.0.quantization=int8",
        ),
        (
            f"{FACTORY} --stage dpo --pref_loss ipo --lora_target q_proj,v_proj --lora_rank 4",
            "algorithm.loss=ipo model.lora.alpha=8",
        ),
        (
            f"{FACTORY},e --mix_strategy interleave_over --interleave_probs 0.2,0.8 --max_samples 9",
            "data.train.1.weight=0.8 data.train.0.max_rows=9",
        ),
        (
            f"{FACTORY} --finetuning_type full --freeze_vision_tower False --max_grad_norm 0",
            "model.lora=null model.vision_tower=full model.projector=auto train.max_grad_norm=null",
        ),
        (f"{FACTORY} --lr_scheduler_type constant --warmup_steps 5 train.seed=7", "train.warmup_steps=0 train.seed=7"),
        (
            f"xpo {TRL} --beta 0.1 0.2 --use_peft",
            "algorithm.labels=hard rollout.temperature=0.9 train.learning_rate=5.0e-7 "
            "model.lora.alpha=32 data.raw_strings=true",
        ),
        (
            f"ppo {TRL} --total_episodes 100 --kl_coef 0.1",
            "train.steps=7 algorithm.beta=0.1 algorithm.critic_from=r rollout.max_new_tokens=53 model.lora=null",
        ),
        (
            f"grpo {TRL} --num_generations 4 --num_iterations 2 --max_steps 10",
            "train.batch_size=4 train.steps=5 algorithm.average=token algorithm.beta=0 algorithm.reference=false",
        ),
        (f"grpo {TRL} algorithm.beta=0.1", "algorithm.beta=0.1 algorithm.reference=true"),
        (
            f"sft {TRL} --use_peft --lora_target_modules all-linear --lora_target_parameters gate_up_proj down_proj",
            "model.lora.targets=all model.lora.experts=true",
        ),
        (
            f"sft {TRL} --use_peft --lora_target_parameters mlp.experts.down_proj --router_aux_loss_coef 0.0",
            "model.lora.targets=[experts.down_proj]",
        ),
        (f"rloo {TRL} --beta 0", "algorithm.reference=false"),
        (f"ppo {TRL} --kl_coef 0", "algorithm.reference=true"),
        (
            f"rloo {TRL} --reward_funcs accuracy_reward my.pkg.f --reward_weights 1 2 3",
            "rewards.1.function=accuracy_reward rewards.2.weight=3 algorithm.group_size=2",
        ),
        (
            f"dpo {TRL} --no_bf16 --max_length None --save_strategy epoch --eval_strategy steps --logging_steps 0.1",
            "model.dtype=float32 data.max_tokens=8192 train.save_every=epoch train.eval_every=0.1",
        ),
        (f"sft {TRL} --dataset_text_field body", "data.train.0.layout=text data.train.0.columns.response=body"),
        (
            f"reward {TRL} --eval_strategy steps --eval_steps 9",
            "data.eval.0.split=test train.eval_every=9 algorithm.centering=0 data.max_tokens=1024",
        ),
    ],
)
def test_a_translation_keeps_the_tools_meaning_and_defaults(words, expected):
    expected = {key: yaml.safe_load(value) for key, _, value in (pair.partition("=") for pair in expected.split())}
    found = translated(words)[0]
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{FACTORY} --packing true", "packing would change the result"),
        (f"{FACTORY} --optim adafactor --use_dora", "optim would change the result.*\n.*use_dora"),
        (f"{FACTORY} --additional_target lm_head", "An adapter that was trained so is merged as it loads"),
        (f"{FACTORY} --moe_aux_loss_coef 0.01", "routers stay frozen"),
        (f"sft {TRL} --use_peft --lora_target_parameters 7.mlp.experts.down_proj", "in every layer"),
        (f"sft {TRL} --use_peft --lora_target_modules all-linear --lora_target_parameters down_proj", "needs both"),
        (f"{FACTORY} --learning_rat 1", "Did you mean learning_rate"),
        (f"{FACTORY} --learning_rate fast", "learning_rate should be a number"),
        (f"{FACTORY} --stage grpo", "stage is grpo, and jaxrl has sft, rm, dpo, kto, ppo"),
        (f"{FACTORY} --template vicuna", "Remove it to use the tokenizer's own"),
        (f"{FACTORY} --adapter_name_or_path a,b", "Merge all but the last"),
        (f"{FACTORY} --num_processes 6 --sequence_parallel_size 4", "4 devices share each sequence"),
        (f"{FACTORY} --deepspeed missing.json", "missing.json"),
        (TRL, "Put the algorithm before them"),
        (f"grpo {TRL} --num_generations 5", "must divide the 16 completions"),
        ("demo --learning_rate 1", "A setting looks like"),
    ],
)
def test_what_would_change_the_result_is_refused(words, message):
    with pytest.raises(InputError, match=message):
        translated(words)


@pytest.mark.parametrize("start", [PPO, f"{FACTORY} --stage rm", *(f"{name} {TRL}" for name in trl.LEARNING_RATES)])
def test_no_flag_is_dropped_in_silence(start):
    known = (llama_factory if start.startswith("--") else trl).FLAGS
    for flag in (*known.mapped, *known.ignored, *known.fixed):
        for value in known.fixed[flag].values[:1] if flag in known.fixed else ("2", "false", "None"):
            with contextlib.suppress(InputError):
                assert re.search(rf"(<-  |, |^  ){flag}\b", translated(f"{start} --{flag} {value}")[1], re.MULTILINE), (
                    flag
                )


def test_an_8_bit_optimiser_is_accepted_with_a_note():
    assert "optim: the optimiser is AdamW with float32 state" in translated(f"{PPO} --optim paged_adamw_8bit")[1]
    assert not trl.FLAGS.ignored.keys() & trl.FLAGS.fixed.keys()


@pytest.mark.parametrize(("stage", "mesh"), [(0, ("auto", 1)), (2, ("auto", "auto")), (3, (1, "auto"))])
def test_a_deepspeed_file_sets_the_mesh(tmp_path, stage, mesh):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": stage}}))
    found = translated(f"{FACTORY} --deepspeed {tmp_path / 'ds.json'}")[0]
    assert (found["mesh.data"], found["mesh.fsdp"]) == mesh


EVERYTHING = ["optimizer", "policy", "critic", "reference", "rewards"]


@pytest.mark.parametrize(
    ("flags", "text", "offloaded"),
    [
        ("--deepspeed", '{"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}', ["optimizer"]),
        ("--deepspeed", '{"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}', EVERYTHING),
        ("--deepspeed", '{"zero_optimization": {"stage": 3, "offload_param": {"device": "none"}}}', "auto"),
        ("--config_file", "{distributed_type: DEEPSPEED, deepspeed_config: {offload_param_device: cpu}}", EVERYTHING),
        ("--config_file", "{distributed_type: FSDP, fsdp_config: {fsdp_offload_params: true}}", EVERYTHING),
        ("--offload_optimizer_device cpu --config_file", "{distributed_type: DEEPSPEED}", ["optimizer"]),
        ("--fsdp full_shard --fsdp_config", '{"cpu_offload": true}', EVERYTHING),
        ("--fsdp full_shard --fsdp_config", '{"cpu_offload": "false"}', "auto"),
        ("--fsdp full_shard offload --fsdp_config", "{}", EVERYTHING),
    ],
)
def test_offloading_is_taken_from_deepspeed_and_fsdp(tmp_path, flags, text, offloaded):
    (file := tmp_path / "settings").write_text(text)
    assert read_command_line([*FACTORY.split(), *flags.split(), str(file)], 2)[0].train.offload == offloaded


def test_the_native_yaml_is_the_same_job_and_holds_no_secret(tmp_path, capsys):
    words = [*PPO.split(), "--hf_hub_token", "hf_SECRET", "--finetuning_type", "full", "--reward_model_type", "full"]
    assert main(["convert", "recipe", *words, "--devices", "4xh100"]) == 0
    printed = capsys.readouterr()
    (tmp_path / "job.yaml").write_text(printed.out)
    assert jaxrl.load_config(tmp_path / "job.yaml") == read_command_line(words, 4)[0]
    assert "hf_SECRET" not in printed.out + printed.err and "hf_hub_token: set HF_TOKEN" in printed.err


def test_yaml_files_of_both_tools_take_their_own_overrides_and_ours(tmp_path):
    (tmp_path / "lf.yaml").write_text(
        "model_name_or_path: m\ndataset: a,b\nlearning_rate: 1.0e-4\nreport_to: none\nadapter_name_or_path: null"
    )
    found = translated(f"{tmp_path / 'lf.yaml'} learning_rate=2e-4 output_dir=o train.seed=1")[0]
    assert [found[key] for key in ("train.learning_rate", "output_dir", "train.seed", "data.train.1.path")] == [
        2e-4,
        "o",
        1,
        "b",
    ]
    (tmp_path / "trl.yaml").write_text(
        "model_name_or_path: m\ndataset_name: d\nuse_peft: true\nlora_target_modules: [k_proj, o_proj]"
    )
    assert translated(f"dpo --config {tmp_path / 'trl.yaml'} --beta 0.3")[0]["model.lora.targets"] == [
        "k_proj",
        "o_proj",
    ]


def test_overwriting_deletes_nothing_and_never_moves_its_own_input(configure, llama, tmp_path):
    before = tiny.snapshot(jaxrl.train(configure(*configure.using("sft"))))
    run = jaxrl.train(configure("overwrite=true"))
    assert list(tiny.snapshot(tmp_path / "run.old-1").values()) == list(before.values())
    assert not jaxrl.load_config(run / "config.yaml").overwrite
    for setting, message in (
        (f"model.adapter={run / 'final'}", "is in use there"),
        ("data.train=missing.json", "does not exist"),
    ):
        with pytest.raises(InputError, match=message):
            jaxrl.train(configure("overwrite=true", setting))
    assert not (tmp_path / "run.old-2").exists()


@pytest.mark.parametrize(
    ("variables", "count"),
    [({}, 3), ({"CUDA_VISIBLE_DEVICES": "0,2"}, 2), ({"WORLD_SIZE": "16"}, 16), ({"SLURM_STEP_NUM_TASKS": "1"}, 3)],
)
def test_the_devices_in_a_batch_size_are_those_of_the_whole_job(tmp_path, monkeypatch, variables, count):
    (tmp_path / "dev").mkdir()
    for name in ("nvidia0", "nvidia1", "nvidia2", "nvidiactl"):
        (tmp_path / "dev" / name).touch()
    monkeypatch.setattr("os.environ", variables)
    assert machine.visible_devices(tmp_path) == count


FLAGS = sorted({*llama_factory.FLAGS.mapped, *trl.FLAGS.mapped, *trl.FLAGS.fixed} - {"deepspeed"})
VALUES = st.sampled_from(
    ["0", "-1", "3", "0.5", "1e999", "nan", "true", "None", "a,b", "ppo", "steps", "", "[", "=", "train=1"]
)
WORDS = st.one_of(st.sampled_from(FLAGS).map("--{}".format), VALUES, st.text(max_size=8))


@settings(max_examples=500, derandomize=True, database=None, deadline=None)
@given(
    st.sampled_from(["", FACTORY, PPO, *(f"{name} {TRL}" for name in trl.LEARNING_RATES)]),
    st.lists(st.tuples(WORDS, WORDS), max_size=3),
)
def test_any_command_line_gives_a_config_or_a_named_error(start, pairs):
    try:
        assert read_command_line([*start.split(), *(word for pair in pairs for word in pair)], 2)[0].model.path
    except InputError as error:
        assert len(str(error)) > 10
