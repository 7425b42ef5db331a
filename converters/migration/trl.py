"""The flags of TRL's scripts, with its defaults. No flag names the algorithm, so the user puts that first."""

from collections.abc import Mapping
from typing import Any

from converters.migration import common, trl_rewards
from converters.migration.translator import OFF, FlagTranslator
from converters.migration.trl_data import translate_data
from converters.migration.trl_flags import FLAGS, KTO_FLAGS, PPO_KEYS
from jaxrl.errors import InputError

OFFLINE_RATES = {"sft": 2e-5, "reward": 1e-4} | dict.fromkeys(("dpo", "kto", "orpo", "simpo"), 1e-6)
ONLINE_RATES = {"online_dpo": 5e-7, "xpo": 5e-7, "ppo": 3e-6} | dict.fromkeys(("grpo", "rloo", "distill"), 1e-6)
LEARNING_RATES = OFFLINE_RATES | ONLINE_RATES
ALGORITHMS = {name: name for name in LEARNING_RATES} | {"cpo": "simpo", "distillation": "distill"}  # by TRL's names too
LACKING = {name: name.upper() for name in ("bco", "prm", "gkd", "gold")} | {"nash_md": "Nash-MD"}  # its other trainers
HARMLESS_MODEL_ARGUMENTS = {
    "dtype",
    "torch_dtype",
    "attn_implementation",
    "trust_remote_code",
    "use_cache",
    "device_map",
}
EXPERTS = ("experts.gate_up_proj", "experts.down_proj")
AVERAGES = {"grpo": "sequence", "dapo": "token", "dr_grpo": "constant", "cispo": "token"}


def translate(trainer: str, given: Mapping[str, Any], devices: int) -> FlagTranslator:
    name = ALGORITHMS[trainer]
    flags, updates = FlagTranslator("TRL", KTO_FLAGS if name == "kto" else FLAGS, given, devices), 1
    if name == "simpo":
        _require_simpo(flags, is_default=trainer == "simpo")
    flags.put("algorithm.name", name)
    rows, how = common.rows_per_update(flags)
    if name in ("grpo", "rloo"):
        updates = _rollout(flags, name, rows, how)
    else:
        flags.put("train.batch_size", rows, how)
    has_eval = translate_data(flags, name, name in OFFLINE_RATES)
    common.translate_trainer(flags, LEARNING_RATES[name], True, has_eval, updates)
    _model(flags, name)
    if name in OFFLINE_RATES:
        _offline(flags, name)
    else:
        _online(flags, name, has_eval)
    common.translate_best_metric(flags, has_eval)
    return flags


def _require_simpo(flags: FlagTranslator, is_default: bool) -> None:
    """SimPO is two settings of TRL's CPO trainer, whose own defaults are others."""
    loss, sft_weight = ("simpo", 0) if is_default else ("sigmoid", 1)
    if flags.text("loss_type", loss) != "simpo" or flags.number("cpo_alpha", sft_weight):
        raise InputError("Of CPO's losses, jaxrl has only SimPO with no SFT term: --loss_type simpo --cpo_alpha 0.")
    if flags.number("alpha"):
        raise InputError("alpha would change the result: jaxrl does not have AlphaPO. Remove it.")


def _online(flags: FlagTranslator, name: str, has_eval: bool) -> None:
    _rewards(flags)
    by_name = {"ppo": ("response_length", 53, 0.7)} | dict.fromkeys(("online_dpo", "xpo"), ("max_new_tokens", 64, 0.9))
    length, default, temperature = by_name.get(name, ("max_completion_length", 512, 1))
    flags.put("rollout.max_new_tokens", flags.count(length, default))
    flags.put("rollout.temperature", flags.number("temperature", temperature))
    if has_eval and flags.settings["rollout.temperature"]:  # at 0, a prompt's samples would all be the same
        samples = ",".join(flags.texts("num_generations_eval"))
        flags.put("eval.samples", int(samples) if samples.isdecimal() and int(samples) else None)
    for flag in ("top_k", "top_p", "missing_eos_penalty"):
        flags.put(f"rollout.{flag}", flags.number(flag))
    if name == "distill":
        _distill(flags)
        return
    {"ppo": _ppo, "grpo": _groups, "rloo": _groups}.get(name, _pairs)(flags, name)
    flags.differ(common.TEMPERATURE, "The reference is the policy as the run finds it.", common.READS_TEXT)


def _rollout(flags: FlagTranslator, name: str, rows: int, how: str) -> int:
    """Translates the size of a rollout, given the `rows` of an update. Returns the updates that are made on it."""
    group, passes = flags.count("num_generations", 8 if name == "grpo" else 2), flags.count("num_iterations", 1)
    accumulated = flags.count("gradient_accumulation_steps", 1)
    sampled = flags.count("generation_batch_size") or rows // accumulated * flags.count(
        "steps_per_generation", accumulated
    )
    if passes == 1 and rows % sampled == 0:  # several rollouts from the same weights are one
        sampled = rows
    if sampled % rows:
        lack = "jaxrl does not have updates that span rollouts"
        raise InputError(
            f"A rollout of {sampled} completions is no multiple of an update's {rows} ({how}), and {lack}."
        )
    if rows % group:
        raise InputError(f"num_generations ({group}) must divide the {rows} completions of an update ({how}).")
    if sampled > rows:
        how += f" x {sampled // rows} updates"
    flags.put("train.batch_size", sampled // group, f"{how} / {group} completions to a prompt")
    flags.put("algorithm.group_size", group)
    flags.put("algorithm.minibatches", sampled // rows if sampled > rows else None)
    flags.put("algorithm.epochs", flags.count("num_iterations", 1))
    return passes * sampled // rows


def _revision_in(flags: FlagTranslator, flag: str) -> str | None:
    """The revision among a flag's arguments for `from_pretrained`. It refuses those that would change the model."""
    arguments = flags.structure(flag, dict)
    if other := arguments.keys() - HARMLESS_MODEL_ARGUMENTS - {"revision"}:
        raise InputError(f"{flag}: jaxrl does not have {min(other)}. The model's config.json sets the model.")
    return arguments.get("revision")


def _model(flags: FlagTranslator, name: str) -> None:
    if revision := _revision_in(flags, "model_init_kwargs"):
        flags.put("model.revision", revision)
    flags.note("`bf16` decides the type, and the engine picks its own kernels and devices")
    if flags.switch("use_peft"):
        lora = {"rank": flags.count("lora_r", 16), "alpha": flags.number("lora_alpha", 32)} | _lora_targets(flags)
        flags.put("model.lora", lora, "in the language model")
        common.note_dropout(flags, 0.05 * (name in ("sft", "grpo", "rloo", "distill")))
    else:
        flags.put("model.lora", OFF)
    kinds = [kind for flag, kind in (("load_in_4bit", "nf4"), ("load_in_8bit", "int8")) if flags.switch(flag)]
    if len(kinds) > 1:
        raise InputError("Give load_in_4bit or load_in_8bit, not both.")
    flags.put("model.quantization", kinds[0] if kinds else None)
    flags.differ("A vision encoder and its projector are frozen, unless model.vision_tower says otherwise.")
    flags.differ(common.ROUTERS)


def _lora_targets(flags: FlagTranslator) -> dict[str, Any]:
    modules, experts = flags.texts("lora_target_modules"), set()
    both = " and ".join(EXPERTS)
    for name in flags.texts("lora_target_parameters"):
        if not (fitting := {target for target in EXPERTS if f".mlp.{target}".endswith(f".{name}")}):
            raise InputError(f"lora_target_parameters has {name}. jaxrl adapts only {both}, in every layer.")
        experts |= fitting
    if modules != ["all-linear"]:
        return {"targets": [*modules, *sorted(experts)] or ["q_proj", "v_proj"]}  # PEFT's, for these families
    if len(experts) == 1:
        raise InputError(f"Beside all-linear, lora_target_parameters needs both {both}.")
    return {"targets": "all"} | ({"experts": True} if experts else {})


def _rewards(flags: FlagTranslator) -> None:
    models = [flags.text(flag) for flag in ("reward_model_path", "reward_model_name_or_path")]
    rewards = [{"model": model, "quantization": flags.settings.get("model.quantization")} for model in models if model]
    for function in flags.texts("reward_funcs"):
        module, _, name = function.rpartition(".")
        if function == "get_soft_overlong_punishment":
            module, name = trl_rewards.__name__, trl_rewards.soft_overlong_punishment.__name__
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
    elif name == "kto":
        flags.choice("loss_type", ("kto",))
        flags.note("that is the loss here")
        common.translate_kto(flags, flags.number("beta", 0.1), "desirable_weight", "undesirable_weight")
        flags.differ("A pair stays one row, so a batch of pairs has twice the completions.")
    elif name == "orpo":
        flags.put("algorithm.beta", flags.number("beta"))
    elif name == "simpo":
        for flag, key in {"beta": "beta", "simpo_gamma": "gamma", "label_smoothing": "label_smoothing"}.items():
            flags.put(f"algorithm.{key}", flags.number(flag))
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
    flags.put("algorithm.entropy_bonus", flags.number("entropy_coef"))
    if name == "grpo" and flags.text("loss_type") == "cispo":
        _cispo(flags)
    else:
        flags.put("algorithm.clip_range", flags.number("epsilon"))
        flags.put("algorithm.clip_range_high", flags.number("epsilon_high"))
    if name == "rloo":
        if flags.switch("mask_truncated_completions"):
            raise InputError("RLOO here has no mask_truncated_completions. Remove it.")
        flags.note("that is how jaxrl works already")
        return
    flags.put("algorithm.average", flags.choice("loss_type", AVERAGES, "dapo"))
    scales = {"group": True, "true": True, "True": True, "none": False, "false": False, "False": False}
    flags.put("algorithm.scale_advantages", flags.choice("scale_rewards", scales))
    flags.put("algorithm.ratio", flags.text("importance_sampling_level"))
    flags.put("algorithm.skip_truncated", flags.switch("mask_truncated_completions"))
    flags.put("algorithm.kl_correction", flags.switch("use_bias_correction_kl", True))
    _turns(flags)


def _turns(flags: FlagTranslator) -> None:
    if (iterations := flags.number("max_tool_calling_iterations")) is not None:
        flags.put("rollout.max_turns", iterations + 1, "plus the last turn, whose calls are not run")


def _distill(flags: FlagTranslator) -> None:
    if (beta := flags.number("beta", 1)) != 1:
        raise InputError(f"beta is {beta}, and jaxrl distils with the reverse KL alone, which is a beta of 1.")
    flags.note("the divergence is the reverse KL")
    if (teacher := flags.required("teacher_model_name_or_path")).startswith("{"):
        raise InputError("teacher_model_name_or_path names several teachers, and jaxrl has one for all rows.")
    if "quantization_config" in flags.structure("teacher_model_init_kwargs", dict):
        raise InputError(
            "In place of the teacher's quantization_config, give algorithm.teacher_quantization=nf4 or int8."
        )
    revision = _revision_in(flags, "teacher_model_init_kwargs") or flags.text("teacher_model_revision")
    flags.put("algorithm.teacher", f"{teacher}@{revision}" if revision else teacher)
    _turns(flags)
    flags.differ(
        "The KL is estimated from the sampled tokens, not summed over the vocabulary. Its gradient is noisier."
    )


def _cispo(flags: FlagTranslator) -> None:
    flags.put("algorithm.policy_loss", "cispo")
    flags.number("epsilon")
    flags.note("CISPO's weight has no lower bound")
    if (bound := flags.number("epsilon_high", 5)) <= 1:
        raise InputError(f"With cispo, epsilon_high ({bound}) bounds the ratio itself, so it should be above 1.")
    flags.put("algorithm.clip_range_high", round(bound - 1, 9), "less 1, since TRL's bounds the ratio itself")


def _ppo(flags: FlagTranslator, _: str) -> None:
    if (start := flags.text("sft_model_path")) not in (None, flags.settings["model.path"]):
        flags.withdraw("model.path")
        flags.put("model.path", start, "with its own tokenizer, where TRL takes that of model_name_or_path")
    flags.note(common.REFERENCE)
    if episodes := flags.count("total_episodes"):
        flags.put("train.steps", -(-episodes // flags.settings["train.batch_size"]))
    flags.put("algorithm.epochs", flags.count("num_ppo_epochs", 4))
    for flag, key in PPO_KEYS.items():
        flags.put(f"algorithm.{key}", flags.number(flag))
    flags.put("algorithm.whiten_rewards", flags.switch("whiten_rewards"))
    flags.put("algorithm.critic", "separate")
    flags.put("algorithm.critic_from", flags.text("reward_model_path"))
