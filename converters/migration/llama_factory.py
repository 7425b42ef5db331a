"""LLaMA-Factory's flags for its stages pt, sft, rm, dpo, kto and ppo, with its defaults."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from converters.migration import common
from converters.migration.translator import NOTHING, OFF, Fixed, FlagTable, FlagTranslator, lacks, off
from jaxrl.config.data import Source
from jaxrl.data.chat.fixed_templates import FIXED_TEMPLATES
from jaxrl.data.sources.dataset_info import DATASET_INFO, registered_source
from jaxrl.errors import InputError
from jaxrl.models.hub import download

STAGES = {"sft": "sft", "rm": "reward", "dpo": "dpo", "kto": "kto", "ppo": "ppo", "pt": "sft"}
PREFERENCE_LOSSES = dict.fromkeys(("sigmoid", "hinge", "ipo"), "dpo") | {"orpo": "orpo", "simpo": "simpo"}
THEIR_NAMES = {"plain_chatml": "chatml", "human_assistant": "default"}
TEMPLATES = {THEIR_NAMES.get(name, name): name for name in FIXED_TEMPLATES}
BITS = {"4": "nf4", "8": "int8"}
MIXES = {"concat": "join", "interleave_under": "interleave_under", "interleave_over": "interleave_over"}
FLAGS = common.TRAINER_FLAGS | FlagTable(
    mapped={
        "stage": "`algorithm.name`: sft, rm, dpo, kto or ppo. pt is SFT on raw text",
        "finetuning_type": "`model.lora`: lora or full",
        "adapter_name_or_path": "`model.adapter`. One adapter, which goes on training",
        "lora_rank lora_alpha lora_target": "`model.lora`",
        "lora_dropout": "Nothing: there is no dropout",
        "quantization_bit": "`model.quantization`: 4 or 8",
        "pure_bf16": "`model.dtype: auto`. Trained weights stay float32",
        "freeze_vision_tower": "`model.vision_tower`",
        "freeze_multi_modal_projector": "`model.projector`, in full tuning",
        "dataset eval_dataset dataset_dir": (
            "`data.train`, `data.eval` and `data.dataset_info`, which `REMOTE:` fetches from the hub"
        ),
        "max_samples": "Each set's `max_rows`",
        "mix_strategy interleave_probs": "`data.mix`, and each set's `weight`",
        "val_size": "`data.eval_size`",
        "early_stopping_steps": "`eval.patience`, which counts evaluations as that flag does",
        "streaming": "`data.streaming`",
        "template": "`data.chat_template`: one of [these](#templates). Without it, the tokenizer's own",
        "default_system": "`data.system`",
        "enable_thinking": "`data.enable_thinking`",
        "cutoff_len": "`data.max_tokens`, or in PPO `data.max_prompt_tokens`",
        "media_dir image_dir": "`data.image_dir`",
        "image_max_pixels": "`data.max_image_pixels`",
        "pref_loss": "DPO's `algorithm.loss`. With orpo or simpo it is `algorithm.name`",
        "pref_beta dpo_beta": "`algorithm.beta`",
        "dpo_label_smoothing": "DPO's `algorithm.label_smoothing`",
        "simpo_gamma": "SimPO's `algorithm.gamma`",
        "kto_chosen_weight kto_rejected_weight": "KTO's `algorithm.desirable_weight` and `undesirable_weight`",
        "reward_model reward_model_type reward_model_adapters reward_model_quantization_bit": (
            "`rewards`: an adapter, a model or a url"
        ),
        "ref_model ref_model_adapters": "`model.reference` and `model.reference_adapter`. One adapter",
        "ref_model_quantization_bit": "Nothing: `model.quantization` applies to the reference too",
        "ppo_epochs": "`algorithm.epochs`",
        "ppo_buffer_size": "`algorithm.minibatches`, and a factor of `train.batch_size`",
        "ppo_target": "`algorithm.target_kl`, with `beta` from 0.2",
        "ppo_score_norm": "`algorithm.normalize_scores`",
        "ppo_whiten_rewards": "`algorithm.whiten_rewards`",
        "max_new_tokens temperature top_k top_p": "The same keys of `rollout`",
    },
    ignored={
        "flash_attn enable_liger_kernel use_unsloth use_v1_kernels": common.ENGINE_CHOOSES,
        "use_unsloth_gc disable_gradient_checkpointing use_reentrant_gc": common.RECOMPUTED,
        "use_kv_cache": common.KV_CACHE,
        "overwrite_cache preprocessing_num_workers preprocessing_batch_size data_shared_file_system tokenized_path": (
            "rows are read anew in each run, and nothing is cached"
        ),
        "buffer_size": "a stream is shuffled in blocks of 1,024 rows",
        "plot_loss compute_accuracy include_effective_tokens_per_second print_param_status": (
            "report.html has the curves"
        ),
        "double_quantization": common.NF4_SCALES,
        "upcast_layernorm upcast_lmhead_output": "norms and log-probs are always computed in float32",
        "low_cpu_mem_usage use_fast_tokenizer visual_inputs": "it is always so",
        "fp8 fp8_backend fp8_enable_fsdp_float8_all_gather": "`bf16` decides the type",
        "use_kt kt_weight_path use_mca use_hyper_parallel hyper_parallel_args quantization_device_map offload_folder": (
            "`mesh` places the model"
        ),
        "enable_torch_profiler profiler_output_dir profiler_wait_steps profiler_warmup_steps profiler_active_steps "
        "profiler_repeat profiler_record_shapes profiler_profile_memory profiler_with_stack profile_modules": (
            "metrics.jsonl has the time of each phase"
        ),
        "use_swanlab swanlab_project swanlab_workspace swanlab_run_name swanlab_mode swanlab_api_key swanlab_logdir": (
            f"the trackers are {' and '.join(common.TRACKERS)}"
        ),
        "eval_on_each_dataset": "the held-out sets are evaluated together",
        "asft_alpha eaft_alpha pissa_iter pissa_convert "
        "loraplus_lr_embedding freeze_trainable_layers freeze_trainable_modules freeze_extra_modules oft_rank "
        "oft_block_size oft_target galore_target galore_rank galore_update_interval galore_scale galore_proj_type "
        "galore_layerwise apollo_target apollo_rank apollo_update_interval apollo_scale apollo_scale_type "
        "apollo_layerwise badam_mode badam_switch_mode badam_switch_interval badam_verbose": common.UNUSED_FEATURE,
        "cache_dir": "set HF_HOME instead",
        "hf_hub_token ms_hub_token": "set HF_TOKEN or MODELSCOPE_API_TOKEN instead",
        "video_max_pixels video_min_pixels video_fps video_maxlen": "a row with a video is skipped",
    },
    fixed={
        "packing neat_packing": common.NO_PACKING,
        "train_on_prompt mask_history": off("every turn of the assistant is trained, and nothing else"),
        "create_new_adapter": off("merge the old one first, with `jaxrl convert to-hf --merge`"),
        "quantization_method": Fixed(("bnb", "bitsandbytes"), "weights are quantised as bitsandbytes does it"),
        "quantization_type": common.ONLY_NF4,
        "image_min_pixels": Fixed(("1024",), "an image is scaled up to 32 x 32 pixels"),
        "rope_scaling": Fixed(NOTHING, "the model's config.json sets it"),
        "do_sample": Fixed(("true",), "PPO samples"),
        "num_beams length_penalty": common.PLAIN_SAMPLING,
        "additional_target": lacks(f"whole modules that train beside an adapter. {common.MERGED_AS_IT_LOADS}"),
        "loraplus_lr_ratio": lacks("LoRA+"),
        "pissa_init": lacks("PiSSA"),
        "pref_ftx pref_bco_weight": lacks("a mix of losses"),
        "ld_alpha": lacks("LD-DPO"),
        "resize_vocab add_tokens add_special_tokens new_special_tokens_config": lacks("new tokens for a model"),
        "shift_attn": lacks("LongLoRA's attention"),
        "mixture_of_depths": lacks("Mixture-of-Depths"),
        "moe_aux_loss_coef": common.NO_BALANCING,
        "use_galore use_apollo use_badam use_adam_mini use_muon": lacks("optimisers other than AdamW"),
        "use_dft_loss use_asft_loss use_eaft_loss": lacks("SFT losses other than cross-entropy"),
        "use_llama_pro": lacks("LLaMA Pro"),
        "train_from_scratch": lacks("training from random weights"),
        "freeze_language_model train_mm_proj_only": lacks("training with a frozen language model"),
        "disable_shuffling": off("rows are always shuffled"),
        "preserve_thinking": lacks("earlier thoughts in a prompt, outside SFT"),
    },
)


def translate(given: Mapping[str, Any], devices: int) -> FlagTranslator:
    flags = FlagTranslator("LLaMA-Factory", FLAGS, given, devices)
    name = flags.choice("stage", STAGES, "sft")
    is_raw = flags.text("stage") == "pt"
    if name == "dpo":
        name = flags.choice("pref_loss", PREFERENCE_LOSSES, "sigmoid")
    flags.put("algorithm.name", name)
    rows, how = common.rows_per_update(flags)
    buffer = flags.count("ppo_buffer_size", 1) if name == "ppo" else 1
    flags.put("train.batch_size", rows * buffer, f"{how} x {buffer} in the buffer" if buffer > 1 else how)
    has_eval = _data(flags, name, is_raw)
    is_mixed = flags.switch("pure_bf16")
    flags.note("trained weights stay float32")
    common.translate_trainer(flags, 5e-5, is_mixed, has_eval)
    common.translate_best_metric(flags, has_eval)
    flags.put("eval.patience", flags.number("early_stopping_steps") or None)
    _model(flags)
    if name == "ppo":
        _ppo(flags, buffer)
    elif name == "reward":
        flags.put("algorithm.centering", 0)
    elif name != "sft":
        _preferences(flags, name)
    if name in ("ppo", "dpo", "kto"):
        _reference(flags)
    return flags


def _preferences(flags: FlagTranslator, name: str) -> None:
    beta = flags.number("pref_beta", flags.number("dpo_beta", 0.1))
    if name == "dpo":
        common.translate_dpo(flags, beta, "pref_loss", "dpo_label_smoothing")
    elif name == "kto":
        common.translate_kto(flags, beta, "kto_chosen_weight", "kto_rejected_weight")
    else:
        flags.put("algorithm.beta", beta)
    if name == "orpo":
        flags.put("algorithm.train_on_prompt", False, "its SFT loss covers the completion alone")
    elif name == "simpo":
        flags.put("algorithm.gamma", flags.number("simpo_gamma"))


def _data(flags: FlagTranslator, name: str, is_raw: bool) -> bool:
    """Translates the data's flags, and returns whether any rows are held out."""
    folder = flags.text("dataset_dir", "data")
    is_online, repository = folder == "ONLINE", folder.removeprefix("REMOTE:")
    if repository != folder:
        folder = str(download("dataset_dir", repository, None, [DATASET_INFO], "dataset"))
    registry = None if is_online else Path(folder, DATASET_INFO)
    flags.put("data.dataset_info", registry and str(registry))
    is_local = not is_online and repository == folder
    flags.put("data.image_dir", flags.text("media_dir") or flags.text("image_dir") or (folder if is_local else None))
    mix = flags.choice("mix_strategy", MIXES)
    flags.put("data.mix", mix)
    for key, flag in (("data.train", "dataset"), ("data.eval", "eval_dataset")):
        names = flags.texts(flag)
        cap = {"max_rows": most} if names and (most := flags.count("max_samples")) else {}
        weights = flags.texts("interleave_probs") if flag == "dataset" and mix not in (None, "join") else []
        if flag == "dataset" and (not names or len(weights) not in (0, len(names))):
            raise InputError("dataset is required, and interleave_probs must have a number for each set in it.")
        shares = [{"weight": weight} for weight in weights] or [{}] * len(names)
        sets = [{"path": name} | (_as_text(registry, name) if is_raw else {}) for name in names]
        flags.put(key, [one | cap | share for one, share in zip(sets, shares, strict=True)] or None)
    flags.put("data.eval_size", flags.number("val_size") or None)
    flags.put("data.streaming", flags.switch("streaming") or None)
    flags.put("data.max_prompt_tokens" if name == "ppo" else "data.max_tokens", flags.count("cutoff_len", 2048))
    if is_raw:
        flags.put("data.chat_template", "none", "pretraining reads raw text")
        flags.differ("Each document is a row, as with packing: false. They are not joined into blocks of cutoff_len.")
    else:
        _chat(flags)
    return bool(flags.settings.keys() & {"data.eval", "data.eval_size"})


def _as_text(registry: Path | None, name: str) -> dict[str, Any]:
    """The settings that read a set as raw text, which LLaMA-Factory's pretraining takes from the prompt's column."""
    column = registered_source(registry, Source(path=name)).columns.get("prompt") if registry else None
    return {"layout": "text", "columns": {"response": column or "text"}}


def _chat(flags: FlagTranslator) -> None:
    template = flags.text("template")
    if template not in (None, *TEMPLATES):
        known = ", ".join(TEMPLATES)
        raise InputError(f"template is {template}, and jaxrl has {known}. Remove it to use the tokenizer's own.")
    flags.put("data.chat_template", TEMPLATES.get(template))
    if flags.given.get("default_system") == "":
        raise InputError("default_system is empty, and a template's own system turn cannot be removed. Give a text.")
    flags.put("data.system", flags.text("default_system"))
    if not template or FIXED_TEMPLATES[TEMPLATES[template]].reasons:
        flags.put("data.enable_thinking", flags.switch("enable_thinking", True))
    flags.put("data.max_image_pixels", flags.count("image_max_pixels", 768 * 768))
    flags.differ("Images are turned upright. A row with tools is written in the model's own template.")
    if template == "paligemma":
        flags.differ("The prompt's tokens all see each other, as the image's do. Its makers trained it so.")


def _one_adapter(flags: FlagTranslator, flag: str) -> str | None:
    if len(adapters := flags.texts(flag)) > 1:
        raise InputError(f"{flag} has several adapters. Merge all but the last with `jaxrl convert to-hf --merge`.")
    return adapters[0] if adapters else None


def _model(flags: FlagTranslator) -> None:
    adapter = _one_adapter(flags, "adapter_name_or_path")
    flags.put("model.adapter", adapter)
    is_lora = flags.choice("finetuning_type", {"lora": True, "full": False}, "lora")
    if is_lora:
        rank, targets = flags.count("lora_rank", 8), flags.texts("lora_target")
        alpha = flags.number("lora_alpha", 2 * rank)
        lora = {"rank": rank, "alpha": alpha, "targets": "all" if targets in ([], ["all"]) else targets}
        flags.put("model.lora", lora, "the adapter's own settings win" * bool(adapter))
        common.note_dropout(flags, 0)
    else:
        flags.put("model.lora", OFF)
    flags.differ(common.ROUTERS)
    flags.put("model.quantization", flags.choice("quantization_bit", BITS))
    tuning = "lora" if is_lora else "full"
    flags.put("model.vision_tower", None if flags.switch("freeze_vision_tower", True) else tuning)
    if not is_lora:
        flags.put("model.projector", None if flags.switch("freeze_multi_modal_projector", True) else "full")


def _reference(flags: FlagTranslator) -> None:
    flags.put("model.reference", reference := flags.text("ref_model"))
    if not reference:  # LLaMA-Factory then reads neither of the other flags
        flags.differ(
            "The reference is the policy as the run finds it, with its adapter. So the KL starts at 0. "
            "For the bare base, give that as ref_model."
        )
        return
    flags.put("model.reference_adapter", _one_adapter(flags, "ref_model_adapters"))
    if flags.choice("ref_model_quantization_bit", BITS) != flags.settings.get("model.quantization"):
        flags.differ("The reference is quantised as the policy is, whatever ref_model_quantization_bit says.")
    flags.note("model.quantization applies to the reference too")


def _ppo(flags: FlagTranslator, buffer: int) -> None:
    kind = flags.choice("reward_model_type", {"lora": "adapter", "full": "model", "api": "url"}, "lora")
    reward = {kind: flags.required("reward_model")}
    if kind == "model":
        if adapter := _one_adapter(flags, "reward_model_adapters"):
            reward = {"model": adapter, "base": reward["model"]}
        reward |= {"quantization": bits} if (bits := flags.choice("reward_model_quantization_bit", BITS)) else {}
    flags.put("rewards", [reward])
    flags.put("algorithm.beta", 0.2)
    flags.put("algorithm.target_kl", flags.number("ppo_target", 6))
    flags.put("algorithm.epochs", flags.count("ppo_epochs", 4))
    flags.put("algorithm.minibatches", buffer)
    flags.put("algorithm.normalize_scores", flags.switch("ppo_score_norm"))
    flags.put("algorithm.whiten_rewards", flags.switch("ppo_whiten_rewards"))
    for flag, default in {"max_new_tokens": 1024, "temperature": 0.95, "top_k": 50, "top_p": 0.7}.items():
        flags.put(f"rollout.{flag}", flags.number(flag, default))
    flags.differ(common.TEMPERATURE, "The critic's head starts at zero.", common.READS_TEXT)
