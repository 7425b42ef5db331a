"""The flags of TRL's scripts, with its defaults. No flag names the algorithm, so the user puts that first."""

from collections.abc import Mapping
from typing import Any

from converters.migration import common
from converters.migration.translator import NOTHING, OFF, Fixed, FlagTable, FlagTranslator, off
from jaxrl.errors import InputError

OFFLINE_RATES = {"sft": 2e-5, "reward": 1e-4, "dpo": 1e-6}
LEARNING_RATES = OFFLINE_RATES | {"online_dpo": 5e-7, "xpo": 5e-7, "ppo": 3e-6, "grpo": 1e-6, "rloo": 1e-6}
NO_LIMIT = 8192  # tokens
AVERAGES = {"grpo": "sequence", "dapo": "token", "dr_grpo": "constant"}
PPO_KEYS = {
    "kl_coef": "beta",
    "cliprange": "clip_range",
    "cliprange_value": "value_clip_range",
    "vf_coef": "value_weight",
    "gamma": "gamma",
    "lam": "gae_lambda",
    "num_mini_batches": "minibatches",
}
FLAGS = common.TRAINER_FLAGS | FlagTable(
    mapped={
        "dataset_name dataset_config dataset_train_split dataset_test_split": (
            "`data.train`, and with an `eval_strategy` `data.eval`"
        ),
        "dataset_streaming": "`data.streaming`",
        "max_length max_seq_length": (
            "`data.max_tokens`, or in online DPO and XPO `data.max_prompt_tokens`. `None` is 8,192"
        ),
        "dataset_text_field": "The set's `layout: text`, and that column",
        "max_prompt_length": "`data.max_prompt_tokens`",
        "use_peft lora_r lora_alpha lora_target_modules": "`model.lora`",
        "lora_dropout": "Nothing: there is no dropout",
        "load_in_4bit load_in_8bit": "`model.quantization`, and that of the reward model",
        "reward_model_path reward_model_name_or_path reward_funcs reward_weights": (
            "`rewards`. A function is one of `trl.rewards`, or a dotted path"
        ),
        "max_new_tokens max_completion_length response_length": "`rollout.max_new_tokens`",
        "temperature top_k top_p missing_eos_penalty": "The same keys of `rollout`",
        "beta alpha label_smoothing": (
            "The same keys of `algorithm`. In GRPO and RLOO, a beta of 0 also sets `algorithm.reference: false`"
        ),
        "loss_type": "`algorithm.loss`, or in GRPO `algorithm.average`: grpo, dapo or dr_grpo",
        "center_rewards_coefficient": "`algorithm.centering`",
        "num_generations": "`algorithm.group_size`. It divides `train.batch_size`",
        "num_iterations num_ppo_epochs": "`algorithm.epochs`",
        "epsilon epsilon_high": "`algorithm.clip_range` and `clip_range_high`",
        "scale_rewards": "`algorithm.scale_advantages`: group or none",
        "importance_sampling_level": "`algorithm.ratio`",
        "mask_truncated_completions": "GRPO's `algorithm.skip_truncated`",
        "use_bias_correction_kl": "`algorithm.kl_correction`",
        **{flag: f"PPO's `algorithm.{key}`" for flag, key in PPO_KEYS.items()},
        "whiten_rewards": "PPO's `algorithm.whiten_rewards`",
        "total_episodes": "PPO's `train.steps`",
        "sft_model_path": "Nothing, and it must be the policy, which is the reference",
    },
    ignored={
        "dtype torch_dtype": "`bf16` decides the type, and trained weights are float32",
        "use_bnb_nested_quant bnb_4bit_quant_storage": common.NF4_SCALES,
        "lora_task_type": "the algorithm decides it",
        "dataset_num_proc shuffle_dataset": "rows are read anew in each run, and always shuffled",
        "padding_free pad_to_multiple_of pad_token activation_offloading local_rollout_forward_batch_size": (
            common.ENGINE_CHOOSES
        ),
        "precompute_ref_log_probs precompute_ref_batch_size": "the reference runs in each step, with the same result",
        "use_vllm vllm_mode vllm_gpu_memory_utilization vllm_tensor_parallel_size vllm_max_model_length "
        "vllm_server_host vllm_server_port vllm_server_base_url vllm_enable_sleep_mode ds3_gather_for_generation": (
            "the engine samples by itself"
        ),
        "log_completions num_completions_to_print num_sample_generations": (
            "samples.jsonl has completions from every step"
        ),
        "disable_dropout": "there is no dropout",
    },
    fixed={
        "packing": common.NO_PACKING,
        "assistant_only_loss completion_only_loss": Fixed(("true", *NOTHING), "only completions are trained"),
        "eos_token": off("the model's own EOS ids end a completion, and rollout.stop_ids adds more"),
        "bnb_4bit_quant_type": common.ONLY_NF4,
        "stop_token": Fixed(("eos",), "completions end at EOS"),
        "kl_estimator": Fixed(("k1",), "PPO's KL is the log-ratio"),
        "generation_batch_size steps_per_generation": off("a rollout is one update's batch"),
        "judge": off("give a reward model, or a function as rewards=[{function: file.py:name}]"),
        "sync_ref_model": off(common.REFERENCE),
        "lora_modules_to_save chat_template_path min_p delta ld_alpha use_weighting normalize_advantages": off(),
    },
)


def translate(name: str, given: Mapping[str, Any], devices: int) -> FlagTranslator:
    flags, updates = FlagTranslator("TRL", FLAGS, given, devices), 1
    flags.put("algorithm.name", name)
    rows, how = common.rows_per_update(flags)
    if name in ("grpo", "rloo"):
        group = flags.count("num_generations", 8 if name == "grpo" else 2)
        if rows % group:
            raise InputError(f"num_generations ({group}) must divide the {rows} completions of an update ({how}).")
        flags.put("train.batch_size", rows // group, f"{how} / {group} completions to a prompt")
        flags.put("algorithm.group_size", group)
        flags.put("algorithm.epochs", updates := flags.count("num_iterations", 1))
    else:
        flags.put("train.batch_size", rows, how)
    common.translate_trainer(flags, LEARNING_RATES[name], True, _data(flags, name), updates)
    _model(flags, name)
    if name in OFFLINE_RATES:
        _offline(flags, name)
        return flags

    _rewards(flags)
    by_name = {"ppo": ("response_length", 53, 0.7)} | dict.fromkeys(("online_dpo", "xpo"), ("max_new_tokens", 64, 0.9))
    length, default, temperature = by_name.get(name, ("max_completion_length", 512, 1))
    flags.put("rollout.max_new_tokens", flags.count(length, default))
    flags.put("rollout.temperature", flags.number("temperature", temperature))
    for flag in ("top_k", "top_p", "missing_eos_penalty"):
        flags.put(f"rollout.{flag}", flags.number(flag))
    {"ppo": _ppo, "grpo": _groups, "rloo": _groups}.get(name, _pairs)(flags, name)
    flags.differ(common.TEMPERATURE, "The reference is the policy as the run finds it.", common.READS_TEXT)
    return flags


def _data(flags: FlagTranslator, name: str) -> bool:
    """Translates the data's flags, and returns whether any rows are held out."""
    source = {"path": flags.required("dataset_name"), "subset": flags.text("dataset_config")}
    if name == "sft" and (column := flags.text("dataset_text_field")):
        source |= {"layout": "text", "columns": {"response": column}}
    flags.put("data.train", [source | {"split": flags.text("dataset_train_split", "train")}])
    has_eval = any(flags.text(flag, "no") != "no" for flag in ("eval_strategy", "evaluation_strategy"))
    flags.put("data.eval", [source | {"split": flags.text("dataset_test_split", "test")}] if has_eval else None)
    flags.put("data.streaming", flags.switch("dataset_streaming") or None)
    flags.put("data.raw_strings", True, "only messages take the chat template")
    how = "jaxrl plans its memory by a limit, so it always has one"
    if name in OFFLINE_RATES:
        default = NO_LIMIT if flags.is_none("max_length") else 1024
        limit = flags.count("max_seq_length") or flags.count("max_length", default)
        flags.put("data.max_tokens", limit, how * (limit == NO_LIMIT))
        flags.put("data.max_prompt_tokens", flags.count("max_prompt_length"))
    else:
        default = flags.count("max_length", 512) if name in ("online_dpo", "xpo") else NO_LIMIT // 4
        flags.put("data.max_prompt_tokens", flags.count("max_prompt_length", default), how)
    return has_eval


def _model(flags: FlagTranslator, name: str) -> None:
    if flags.switch("use_peft"):
        targets = flags.texts("lora_target_modules") or ["q_proj", "v_proj"]  # PEFT's, for these families
        lora = {"rank": flags.count("lora_r", 16), "alpha": flags.number("lora_alpha", 32)}
        lora["targets"] = "all" if targets == ["all-linear"] else targets
        flags.put("model.lora", lora, "in the language model")
        common.note_dropout(flags, 0.05 * (name in ("sft", "grpo", "rloo")))
    else:
        flags.put("model.lora", OFF)
    kinds = [kind for flag, kind in (("load_in_4bit", "nf4"), ("load_in_8bit", "int8")) if flags.switch(flag)]
    if len(kinds) > 1:
        raise InputError("Give load_in_4bit or load_in_8bit, not both.")
    flags.put("model.quantization", kinds[0] if kinds else None)
    flags.differ("A vision encoder and its projector are frozen, unless model.vision_tower says otherwise.")


def _rewards(flags: FlagTranslator) -> None:
    models = [flags.text(flag) for flag in ("reward_model_path", "reward_model_name_or_path")]
    rewards = [{"model": model, "quantization": flags.settings.get("model.quantization")} for model in models if model]
    for function in flags.texts("reward_funcs"):
        module, _, name = function.rpartition(".")
        if name.startswith("get_") and not module:
            raise InputError(f"reward_funcs: {name} makes a reward. Call it in a file of yours, and name the result.")
        rewards.append({"function": f"{module or 'trl.rewards'}:{name}"})
    if weights := flags.texts("reward_weights"):
        if len(weights) != len(rewards):
            raise InputError(f"reward_weights has {len(weights)} numbers for {len(rewards)} rewards.")
        rewards = [reward | {"weight": weight} for reward, weight in zip(rewards, weights, strict=True)]
    flags.put("rewards", rewards or None)


def _offline(flags: FlagTranslator, name: str) -> None:
    if name == "dpo":
        common.translate_dpo(flags, flags.number("beta", 0.1), "loss_type", "label_smoothing")
    elif name == "reward":
        flags.put("algorithm.centering", flags.number("center_rewards_coefficient", 0))
    else:
        flags.choice("loss_type", ("nll", "chunked_nll"))
        flags.note("that is the loss here")
        flags.differ("A row's prompt and completion come before its `text`, unless dataset_text_field names it.")
        flags.differ("Of a conversation, only the assistant's turns are trained, as with assistant_only_loss.")


def _pairs(flags: FlagTranslator, name: str) -> None:
    for flag in ("beta", "alpha")[: 1 + (name == "xpo")]:
        values = flags.texts(flag)  # one for each epoch
        flags.put(f"algorithm.{flag}", values[0] if len(values) == 1 else values or None)
    flags.put("algorithm.loss", flags.choice("loss_type", ("sigmoid", "ipo")))
    flags.put("algorithm.labels", "hard")
    flags.differ("A tie favours neither completion. The missing-EOS penalty looks at the completion alone.")


def _groups(flags: FlagTranslator, name: str) -> None:
    flags.put("algorithm.beta", beta := flags.number("beta", 0 if name == "grpo" else 0.05))
    if not beta:
        flags.number("beta")
        flags.put("algorithm.reference", False, "with a beta of 0, TRL has no reference and logs no KL")
    flags.put("algorithm.clip_range", flags.number("epsilon"))
    if name == "rloo":
        if flags.number("epsilon_high") or flags.switch("mask_truncated_completions"):
            raise InputError("RLOO here has no epsilon_high or mask_truncated_completions. Remove them.")
        flags.note("that is how jaxrl works already")
        return
    flags.put("algorithm.clip_range_high", flags.number("epsilon_high"))
    flags.put("algorithm.average", flags.choice("loss_type", AVERAGES, "dapo"))
    scales = {"group": True, "true": True, "True": True, "none": False, "false": False, "False": False}
    flags.put("algorithm.scale_advantages", flags.choice("scale_rewards", scales))
    flags.put("algorithm.ratio", flags.text("importance_sampling_level"))
    flags.put("algorithm.skip_truncated", flags.switch("mask_truncated_completions"))
    flags.put("algorithm.kl_correction", flags.switch("use_bias_correction_kl", True))


def _ppo(flags: FlagTranslator, _: str) -> None:
    if flags.text("sft_model_path") not in (None, flags.settings["model.path"]):
        raise InputError("sft_model_path differs from the policy, which is the reference here. Remove it.")
    flags.note(common.REFERENCE)
    if episodes := flags.count("total_episodes"):
        flags.put("train.steps", -(-episodes // flags.settings["train.batch_size"]))
    flags.put("algorithm.epochs", flags.count("num_ppo_epochs", 4))
    for flag, key in PPO_KEYS.items():
        flags.put(f"algorithm.{key}", flags.number(flag))
    flags.put("algorithm.whiten_rewards", flags.switch("whiten_rewards"))
    flags.put("algorithm.critic", "separate")
    flags.put("algorithm.critic_from", flags.text("reward_model_path"))
