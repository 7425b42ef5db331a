"""The keys that the two tools' own examples use, and the native YAML that is printed for a job."""

import dataclasses
import importlib
import json
import shlex

import pytest
import yaml

import jaxrl
from converters.command_line import read_command_line
from converters.migration import trl, trl_rewards
from jaxrl.algorithms.grpo import VARIANTS, GrpoConfig
from jaxrl.cli import main
from jaxrl.errors import InputError
from jaxrl.run.identity import flatten
from tests import tiny

FACTORY = "--model_name_or_path m --dataset d"
TRL = "--model_name_or_path m --dataset_name d"
GRPO = f"grpo {TRL} --reward_funcs accuracy_reward"
EVALUATED = f"{GRPO} --eval_strategy steps"
BY_ACCURACY = "--metric_for_best_model eval_rewards/accuracy_reward/mean"
FILES = {
    "zero.yaml": "distributed_type: DEEPSPEED\nnum_processes: 3\ndeepspeed_config: {zero_stage: 3}",
    "long.yaml": "distributed_type: FSDP\nnum_processes: 8\nfsdp_config: {fsdp_offload_params: false}\n"
    "deepspeed_config: {offload_param_device: cpu}\nparallelism_config: {parallelism_config_cp_size: 4}",
    "mix.yaml": "model_name_or_path: m\ntest_split_size: 0.1\nenv: {A: b}\ndatasets:\n"
    "- {path: o/a, name: en, fraction: 3}\n- {path: json, data_files: b.jsonl, fraction: 1}",
    "variables.yaml": "chat_template_kwargs: {enable_thinking: false, effort: low, budget: 5}",
}


@pytest.fixture
def translated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    return lambda words: dict(flatten(read_command_line(shlex.split(words), 2)[0].model_dump(mode="json")))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (f"{FACTORY} --template qwen3 --enable_thinking false", "data.chat_template=qwen3 data.enable_thinking=false"),
        (
            f"{FACTORY} --stage kto --pref_beta 0.2 --kto_rejected_weight 2 --ref_model r",
            "algorithm.name=kto algorithm.beta=0.2 algorithm.undesirable_weight=2 model.reference=r",
        ),
        (f"{FACTORY} --stage dpo --pref_loss orpo", "algorithm.name=orpo algorithm.train_on_prompt=false"),
        (f"{FACTORY} --stage dpo --pref_loss simpo --simpo_gamma 1", "algorithm.name=simpo algorithm.gamma=1"),
        (
            f"kto {TRL} --desirable_weight 2 --train_sampling_strategy sequential",
            "algorithm.desirable_weight=2 train.learning_rate=0.000001",
        ),
        (f"orpo {TRL} --beta 0.2", "algorithm.beta=0.2 algorithm.train_on_prompt=true"),
        (f"cpo {TRL} --loss_type simpo --cpo_alpha 0 --simpo_gamma 1", "algorithm.name=simpo algorithm.gamma=1"),
        (
            f"distillation {TRL} --teacher_model_name_or_path o/t --teacher_model_revision v2",
            "algorithm.name=distill algorithm.teacher=o/t@v2 rollout.max_new_tokens=512",
        ),
        (f"{FACTORY} --template default", "data.chat_template=human_assistant"),
        (
            f"{FACTORY} --stage dpo --ref_model r --ref_model_adapters a --ref_model_quantization_bit 4",
            "model.reference=r model.reference_adapter=a",
        ),
        (f"{FACTORY} --stage dpo --ref_model_adapters a", "model.reference=null model.reference_adapter=null"),
        (f"sft {TRL} --chat_template_path mine.jinja", "data.chat_template=mine.jinja"),
        (f"{FACTORY} --val_size 0.1 --early_stopping_steps 3", "eval.patience=3"),
        (f"{EVALUATED} --num_generations_eval 4 --load_best_model_at_end", "eval.samples=4"),
        (f"{EVALUATED} --num_generations_eval 4 --temperature 0.5 rollout.temperature=1", "eval.samples=1"),
        (
            f"{EVALUATED} --num_generations_eval 0 --metric_for_best_model eval_loss",
            "eval.samples=1 eval.metric=reward",
        ),
        (f"{EVALUATED} {BY_ACCURACY}", "eval.metric=rewards/accuracy_reward"),
        (f"{EVALUATED} {BY_ACCURACY} --greater_is_better false", "eval.metric=reward"),
        (f"{EVALUATED} {BY_ACCURACY} 'rewards=[{{builtin: math}}]'", "eval.metric=reward"),
        (f"{GRPO} {BY_ACCURACY}", "eval.metric=reward"),  # it has no held-out rows
        (f"{FACTORY} --stage dpo --val_size 9 --metric_for_best_model rewards/accuracies", "eval.metric=accuracy"),
        (f"{FACTORY} --ray_num_workers 4 --tokenized_path t --ray_run_name r", "train.batch_size=32"),
        (f"{FACTORY} --fsdp 'full_shard auto_wrap' --fsdp_config f.json", "mesh.data=1"),
        (f"sft {TRL} --num_processes 4 --eos_token '<|im_end|>' --optim paged_adamw_8bit", "train.batch_size=32"),
        (f"sft {TRL} --accelerate_config zero2", "train.batch_size=64 mesh.data=auto mesh.fsdp=auto"),
        (f"sft {TRL} --accelerate_config single_gpu", "train.batch_size=8"),
        (f"sft {TRL} --config_file long.yaml", "train.batch_size=16 mesh.data=1 mesh.sequence=4 train.offload=auto"),
        (f"sft {TRL} --config_file long.yaml --parallelism_config_cp_size 8", "train.batch_size=8 mesh.sequence=8"),
        (f"""sft {TRL} --parallelism_config '{{"sp_size": 2}}'""", "train.batch_size=8 mesh.sequence=2"),
        (f"sft {TRL} --parallelism_config_tp_size 2", "train.batch_size=8 mesh.sequence=auto"),
        (f"{FACTORY} --use_hyper_parallel --hyper_parallel_cp_size 2", "train.batch_size=8 mesh.sequence=2"),
        (f"dpo {TRL} --config_file zero.yaml", "train.batch_size=24 mesh.data=1"),
        (f"dpo {TRL} --accelerate_config zero.yaml --num_processes 5", "train.batch_size=40"),
        (f"""dpo {TRL} --model_init_kwargs '{{"revision": "v2", "dtype": "auto"}}'""", "model.revision=v2"),
        (f"reward {TRL} --use_peft --lora_modules_to_save score", "model.lora.rank=16"),
        (
            "sft --config mix.yaml",
            "data.train.0.path=o/a data.train.0.subset=en data.train.0.weight=3 data.train.1.path=b.jsonl "
            "data.mix=interleave_under data.eval_size=0.1",
        ),
        (
            f"""{GRPO} --chat_template_kwargs '{{"enable_thinking": false}}'""",
            'data.chat_template_kwargs={"enable_thinking":false}',
        ),
        (
            f"{GRPO} --config variables.yaml",
            'data.chat_template_kwargs={"enable_thinking":false,"effort":"low","budget":5}',
        ),
        # 8 a device x 2 devices x 8 steps are 128 completions, in updates of 32.
        (
            f"{GRPO} --gradient_accumulation_steps 2 --steps_per_generation 8 --max_steps 40",
            "train.batch_size=16 algorithm.minibatches=4 train.steps=10",
        ),
        (
            f"{GRPO} --generation_batch_size 32 --num_iterations 2 --max_steps 40",
            "train.batch_size=4 algorithm.minibatches=2 algorithm.epochs=2 train.steps=10",
        ),
        (
            f"{GRPO} --gradient_accumulation_steps 4 --steps_per_generation 2",
            "train.batch_size=8 algorithm.minibatches=1",
        ),
        (
            f"{GRPO} --loss_type cispo --epsilon 0.2 --epsilon_high 3 --entropy_coef 0.01",
            "algorithm.policy_loss=cispo algorithm.average=token algorithm.clip_range=1 algorithm.clip_range_high=2 "
            "algorithm.entropy_bonus=0.01",
        ),
        (f"ppo {TRL} --reward_model_path r --sft_model_path tuned", "model.path=tuned"),
        (
            f"grpo {TRL} --reward_funcs get_soft_overlong_punishment",
            "rewards.0.function=soft_overlong_punishment",
        ),
    ],
)
def test_an_examples_keys_keep_their_meaning(translated, words, expected):
    expected = {key: yaml.safe_load(value) for key, _, value in (pair.partition("=") for pair in expected.split())}
    found = translated(words)
    assert {key: found[key] for key in expected} == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{FACTORY} --stage dpo --pref_loss kto_pair", "pref_loss is kto_pair"),
        (f"kto {TRL} --loss_type apo_zero_unpaired", "loss_type is apo_zero_unpaired"),
        (f"cpo {TRL} --loss_type simpo", "--cpo_alpha 0"),
        (f"simpo {TRL} --alpha 0.5", "AlphaPO"),
        (f"distillation {TRL} --teacher_model_name_or_path t --beta 0.5", "the reverse KL alone"),
        (f"{FACTORY} --use_galore --galore_rank 8 --galore_target all", "optimisers other than AdamW"),
        (f"sft {TRL} --chat_template_path Qwen/Qwen3-0.6B", "new tokens for a model"),
        (f"gkd {TRL}", "does not have GKD"),
        (f"sft {TRL} --packing --packing_strategy bfd --eos_token x", "batches of packed blocks"),
        (f"dpo {TRL} --loss_type sigmoid sft", "a mix of losses"),
        (f"{GRPO} --top_entropy_quantile 0.2", "a mask on tokens of low entropy"),
        (f"{GRPO} --gradient_accumulation_steps 2 --steps_per_generation 3", "updates that span rollouts"),
        (f"{GRPO} --chat_template_kwargs nope", "chat_template_kwargs is not JSON"),
        (f"{GRPO} --chat_template_kwargs [1]", "should be a mapping"),
        (f"""{GRPO} --model_init_kwargs '{{"rope_theta": 1}}'""", "does not have rope_theta"),
        (f"{GRPO} --accelerate_config missing.yaml", "missing.yaml cannot be read"),
        ("sft --model_name_or_path m", "If the script loads a set by itself"),
    ],
)
def test_a_refusal_names_the_one_thing_that_is_lacking(translated, words, message):
    with pytest.raises(InputError, match=message) as refusal:
        translated(words)
    assert "\n" not in str(refusal.value)


def test_the_overlong_punishment_is_trls():
    lengths = (1, 1024, 1088, 1280, 2000)
    assert trl_rewards.soft_overlong_punishment([[0] * n for n in lengths]) == [0, 0, -0.25, -1, -1]


def test_pretraining_learns_all_of_the_prompts_column(llama, tmp_path):
    tiny.write_rows(tmp_path / "pages.jsonl", [{"body": "a b c"}])
    entry = {"file_name": "pages.jsonl", "columns": {"prompt": "body"}}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"pages": entry}))
    words = f"--model_name_or_path {llama} --stage pt --dataset pages --dataset_dir {tmp_path} train.batch_size=1"
    config, explanation = read_command_line(words.split(), 1)
    (sequence,) = tiny.run_on_backend(config, tiny.prepare).train.examples[0].sequences
    assert (sequence.ids.tolist(), sequence.loss_mask.tolist()) == ([4, 5, 6, tiny.EOS], [False, True, True, True])
    assert "not joined into blocks" in explanation


def test_a_remote_dataset_dir_is_a_set_on_the_hub(translated, tmp_path, monkeypatch):
    def download(key, name, revision, patterns, kind):
        assert (name, kind, patterns) == ("owner/sets", "dataset", ["dataset_info.json"])
        return tmp_path

    monkeypatch.setattr("converters.migration.llama_factory.download", download)
    found = translated(f"{FACTORY} --dataset_dir REMOTE:owner/sets")
    assert (found["data.dataset_info"], found["data.image_dir"]) == (str(tmp_path / "dataset_info.json"), None)


@pytest.mark.parametrize(("variant", "key"), [(variant, key) for variant in VARIANTS for key in VARIANTS[variant]])
def test_a_recipe_keeps_a_value_that_undoes_a_preset(configure, tmp_path, capsys, variant, key):
    value = GrpoConfig.model_fields[key].default
    setting = f"algorithm={json.dumps({'name': 'grpo', 'variant': variant, key: value})}"
    assert main(["convert", "recipe", str(configure.path), setting]) == 0
    (tmp_path / "printed.yaml").write_text(capsys.readouterr().out)
    printed = jaxrl.load_config(tmp_path / "printed.yaml")
    assert getattr(printed.algorithm, key) == value and printed == configure(setting)


def test_a_recipe_keeps_the_types_of_a_templates_variables(tmp_path, capsys):
    variables = {"enable_thinking": False, "budget": 5, "year": "2024"}
    assert main(["convert", "recipe", *GRPO.split(), "--chat_template_kwargs", json.dumps(variables)]) == 0
    (tmp_path / "printed.yaml").write_text(capsys.readouterr().out)
    assert jaxrl.load_config(tmp_path / "printed.yaml").data.chat_template_kwargs == variables


@pytest.mark.long
@pytest.mark.torch
@pytest.mark.parametrize("name", ["SFT", "Reward", "DPO", "GRPO", "RLOO", "KTO", "Distillation", "ORPO", "CPO"])
def test_every_flag_of_the_installed_trl_is_known(name):
    theirs = pytest.importorskip("trl")
    home = importlib.import_module(f"trl.experimental.{name.lower()}") if name in ("ORPO", "CPO") else theirs
    kinds = theirs.ScriptArguments, theirs.DatasetMixtureConfig, theirs.ModelConfig, getattr(home, f"{name}Config")
    flags = {field.name for kind in kinds for field in dataclasses.fields(kind)}
    assert flags - {*trl.FLAGS.mapped, *trl.FLAGS.ignored, *trl.FLAGS.fixed} == set()
