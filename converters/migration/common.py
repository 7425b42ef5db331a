"""What both tools share: the flags of transformers' Trainer, and the reasons for what works differently here."""

import math

from converters.migration import placement
from converters.migration.translator import NOTHING, OFF, TRUTH, Fixed, FlagTable, FlagTranslator, lacks, off
from jaxrl.errors import InputError

ENGINE_CHOOSES = "the engine picks its own kernels and micro-batches"
RECOMPUTED = "layers are recomputed when memory demands it"
KV_CACHE = "rollouts always use a KV cache"
NF4_SCALES = "NF4's scales are always quantised too"
REFERENCE = "the reference is the starting policy"
READS_TEXT = "A reward model reads text, through its own tokenizer."
TEMPERATURE = "Log-probs use the sampling temperature, so that they are those of what was sampled."
UNUSED_FEATURE = "it tunes a feature that is off"

NO_PACKING = off(
    "jaxrl does not have batches of packed blocks. It computes without padding, but counts a batch in rows"
)
NO_BALANCING = off("routers stay frozen, and jaxrl does not have their auxiliary loss")
ROUTERS = "Routers stay frozen, with no auxiliary loss. Routed experts get LoRA only where model.lora names them."
MERGED_AS_IT_LOADS = "An adapter that was trained so is merged as it loads"
ONLY_NF4 = Fixed(("nf4",), "4 bits are NF4")
PLAIN_SAMPLING = Fixed(("1",), "completions are sampled from the policy as it is")

TRACKERS = ("tensorboard", "wandb")
OWN_METRICS = {  # by algorithm, and then by the name in either tool
    "sft": {"loss": "loss"},
    "reward": {"loss": "loss", "accuracy": "accuracy"},
    **{name: {"loss": "loss", "rewards/accuracies": "accuracy"} for name in ("dpo", "orpo", "simpo")},
    "kto": {"loss": "loss"},
    "distill": {"loss": "teacher_kl"},
}
NEVER = 10**9  # steps
ADAMW = "adamw_torch adamw_torch_fused adamw_hf adamw_torch_npu_fused adamw_apex_fused paged_adamw_32bit"
ADAMW += " adamw_torch_xla adamw_8bit adamw_bnb_8bit paged_adamw_8bit adamw_torch_8bit"
FLOAT32_ADAMW = "the optimiser is AdamW with float32 state"
TRAINER_FLAGS = placement.FLAGS | FlagTable(
    mapped={
        "model_name_or_path": "`model.path`",
        "model_revision": "`model.revision`",
        "output_dir": "`output_dir`",
        "overwrite_output_dir": "`overwrite`: the old run is moved aside, unless it is this very job, unfinished",
        "per_device_train_batch_size gradient_accumulation_steps": "`train.batch_size`, times the devices",
        "num_train_epochs max_steps": "`train.epochs` or `train.steps`",
        "learning_rate": "`train.learning_rate`",
        "lr_scheduler_type": "`train.schedule`: linear, cosine, constant or constant_with_warmup",
        "warmup_steps warmup_ratio": "`train.warmup_steps`",
        "weight_decay": "`train.weight_decay`",
        "adam_epsilon": "`train.adam_eps`",
        "max_grad_norm": "`train.max_grad_norm`",
        "seed": "`train.seed`",
        "save_strategy save_steps": "`train.save_every`. The last step is always saved",
        "save_total_limit": "`train.keep_checkpoints`, beside the best",
        "eval_strategy evaluation_strategy eval_steps": "`train.eval_every`",
        "metric_for_best_model greater_is_better": (
            "`eval.metric`, for the reward, a reward function's mean, the loss or the accuracy, each in its usual "
            "direction. Any other leaves its default"
        ),
        "logging_steps": "The default of `eval_steps`. Every step is logged",
        "bf16 fp16": "`model.dtype: auto`, which is bfloat16 where the device has it",
        "use_cpu": "`device`",
        "report_to": "`report_to`",
    },
    ignored={
        "logging_strategy logging_first_step logging_dir log_level disable_tqdm": "every step is logged",
        "include_num_input_tokens_seen include_tokens_per_second": "tokens are always counted",
        "run_name project": "a run is named after its folder, or by WANDB_NAME and WANDB_PROJECT",
        "do_eval eval_on_start per_device_eval_batch_size eval_accumulation_steps": (
            "held-out rows are evaluated at the start and the end too, in training's batches"
        ),
        "gradient_checkpointing gradient_checkpointing_kwargs": RECOMPUTED,
        "use_liger_kernel torch_compile tf32 attn_implementation": ENGINE_CHOOSES,
        "auto_find_batch_size torch_empty_cache_steps": ENGINE_CHOOSES,
        "logging_steps": "every step is logged",
        "use_cache": KV_CACHE,
        "dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor dataloader_persistent_workers": (
            "there is no data loader"
        ),
        "remove_unused_columns label_names": "every column is kept",
        "dataloader_drop_last group_by_length": "every batch is full, and padding takes next to no work",
        "data_seed": "train.seed orders the data",
        "load_best_model_at_end": "best/ always holds the best model, and final/ the last",
        "bf16_full_eval fp16_full_eval eval_delay prediction_loss_only eval_do_concat_batches eval_use_gather_object "
        "include_for_metrics batch_eval_metrics": "evaluation computes training's metrics, in training's type",
        "torch_compile_backend torch_compile_mode liger_kernel_config dynamo_backend": ENGINE_CHOOSES,
        "activation_checkpointing activation_checkpointing_kwargs": RECOMPUTED,
        "log_on_each_node log_level_replica logging_nan_inf_filter skip_memory_metrics debug": "every step is logged",
        "trackio_space_id trackio_bucket_id trackio_static_space_id": f"the trackers are {' and '.join(TRACKERS)}",
        "dataloader_multiprocessing_context dataloader_in_order": "there is no data loader",
        "length_column_name": "every batch is full, and padding takes next to no work",
        "full_determinism": "every random number follows from train.seed",
        "save_on_each_node enable_jit_checkpoint restore_callback_states_from_checkpoint": (
            "a checkpoint always holds all that a resume needs"
        ),
        "save_only_model save_safetensors": "a checkpoint always holds all that a resume needs",
        "trust_remote_code": "no remote code is run, and the families that need it elsewhere are built in",
        "push_to_hub hub_model_id hub_private_repo hub_strategy hub_always_push hub_revision": (
            "nothing is uploaded. Use `hf upload` on final/"
        ),
        "hub_token": "set HF_TOKEN instead",
    },
    fixed={
        "do_train": Fixed(("true",), "this command only trains"),
        "do_predict predict_with_generate": off("use `jaxrl generate` or `jaxrl score`"),
        "optim": Fixed(ADAMW.split(), FLOAT32_ADAMW, note=FLOAT32_ADAMW),
        "adam_beta1": Fixed(("0.9",), "Adam's betas are 0.9 and 0.999"),
        "adam_beta2": Fixed(("0.999",), "Adam's betas are 0.9 and 0.999"),
        "resume_from_checkpoint": Fixed(
            ("true", "false", *NOTHING),
            "a run resumes by itself. Give another tool's checkpoint as the model or adapter",
        ),
        "use_dora": lacks(f"DoRA for a new adapter. {MERGED_AS_IT_LOADS}"),
        "use_rslora": lacks("rsLoRA for a new adapter. Its scale is that of an alpha times the root of the rank"),
        "neftune_noise_alpha": lacks("NEFTune"),
        "label_smoothing_factor": lacks("label smoothing over the vocabulary"),
        "lr_scheduler_kwargs": lacks("further settings for a schedule"),
        "optim_args optim_target_modules": lacks("optimisers other than AdamW"),
        "ignore_data_skip": off("a resume goes on with the next batch"),
        "average_tokens_across_devices": Fixed(("true",), "a loss is averaged over the whole batch"),
        "train_sampling_strategy": Fixed(("random", "group_by_length"), "rows are always shuffled"),
        "repetition_penalty": PLAIN_SAMPLING,
    },
)


def rows_per_update(flags: FlagTranslator) -> tuple[int, str]:
    """Returns the rows of one update over all devices, and the arithmetic behind that number."""
    devices = placement.devices_of(flags)
    factors = flags.count("per_device_train_batch_size", 8), flags.count("gradient_accumulation_steps", 1), devices
    return math.prod(factors), "{} a device x {} accumulated x {} devices".format(*factors)


def translate_trainer(
    flags: FlagTranslator, rate: float, is_mixed: bool, has_eval: bool, updates_per_step: int = 1
) -> None:
    """Translates the Trainer's flags. `rate` and `is_mixed` (precision) are the tool's own defaults.

    Where the tool counts updates, one of our steps may hold several.
    """

    def in_steps(count: float | None) -> float | None:
        return math.ceil(count / updates_per_step) if count and count >= 1 else count

    flags.put("model.path", flags.required("model_name_or_path"))
    flags.put("model.revision", flags.text("model_revision"))
    is_mixed = any([flags.switch("bf16", is_mixed), flags.switch("fp16")])
    flags.put("model.dtype", "auto" if is_mixed else "float32", "bfloat16 where the device has it" if is_mixed else "")
    flags.put("device", "cpu" if flags.switch("use_cpu") else None)
    if (steps := flags.number("max_steps", -1)) > 0:
        flags.put("train.steps", in_steps(steps))
    else:
        flags.put("train.epochs", flags.number("num_train_epochs", 3))
    flags.put("train.learning_rate", flags.number("learning_rate", rate))
    schedule = flags.choice("lr_scheduler_type", ("linear", "cosine", "constant", "constant_with_warmup"), "linear")
    flags.put("train.schedule", schedule.removesuffix("_with_warmup"))
    if schedule != "constant":  # which ignores a warm-up there too
        flags.put("train.warmup_steps", in_steps(flags.number("warmup_steps")) or flags.number("warmup_ratio"))
    flags.put("train.weight_decay", flags.number("weight_decay"))
    flags.put("train.adam_eps", flags.number("adam_epsilon"))
    flags.put("train.max_grad_norm", flags.number("max_grad_norm", 1) or OFF)
    flags.put("train.seed", flags.number("seed", 42))

    def every(strategy: str, *intervals: str) -> float | str | None:
        if strategy != "steps":
            return NEVER if strategy == "no" else strategy
        return in_steps(next(filter(None, map(flags.number, intervals)), 500))

    strategies = ("no", "steps", "epoch")
    flags.put("train.save_every", every(flags.choice("save_strategy", strategies, "steps"), "save_steps"))
    flags.put("train.keep_checkpoints", max(flags.number("save_total_limit", 0), 0) or "all")
    if has_eval:
        strategy = flags.choice("eval_strategy", strategies) or flags.choice("evaluation_strategy", strategies, "no")
        flags.put("train.eval_every", every(strategy, "eval_steps", "logging_steps"))
    flags.put("output_dir", flags.text("output_dir", "trainer_output"))
    how = "the old run is moved aside, or resumed if unfinished and the same"
    flags.put("overwrite", flags.switch("overwrite_output_dir") or None, how)
    trackers = [name for name in flags.texts("report_to") if name in TRACKERS]
    flags.put("report_to", trackers or None, f"jaxrl has {' and '.join(TRACKERS)}")
    placement.translate_mesh(flags)
    flags.differ("A row that is too long is skipped and listed, and never cut. No batch is short or dropped.")


def translate_best_metric(flags: FlagTranslator, has_eval: bool) -> None:
    """Translates the metric of the best model, once the algorithm and its rewards are known. It refuses none."""
    if not has_eval or not (given := ",".join(flags.texts("metric_for_best_model")).removeprefix("eval_")):
        flags.note("best/ goes by the held-out reward or loss")
        return
    functions = [x["function"].rpartition(":")[2] for x in flags.settings.get("rewards", ()) if "function" in x]
    of_rewards = {"reward": "reward"} | {f"rewards/{name}/mean": f"rewards/{name}" for name in functions}
    metric = OWN_METRICS.get(flags.settings["algorithm.name"], of_rewards).get(given)
    is_greater = given != "loss"
    if metric and TRUTH.get("".join(flags.texts("greater_is_better")).lower(), is_greater) == is_greater:
        flags.put("eval.metric", metric)
    else:
        flags.put("eval.metric", None, "jaxrl cannot rank as these say, so best/ goes by the held-out reward or loss")


def translate_dpo(flags: FlagTranslator, beta: float, loss_flag: str, smoothing_flag: str) -> None:
    flags.put("algorithm.beta", beta)
    if len(losses := flags.texts(loss_flag)) > 1:
        raise InputError(f"{loss_flag} is {', '.join(losses)}, and jaxrl does not have a mix of losses. Give one.")
    flags.put("algorithm.loss", flags.choice(loss_flag, ("sigmoid", "hinge", "ipo")))
    flags.put("algorithm.label_smoothing", flags.number(smoothing_flag))


def translate_kto(flags: FlagTranslator, beta: float, desirable_flag: str, undesirable_flag: str) -> None:
    flags.put("algorithm.beta", beta)
    flags.put("algorithm.desirable_weight", flags.number(desirable_flag))
    flags.put("algorithm.undesirable_weight", flags.number(undesirable_flag))
    flags.differ("KTO's baseline is a mean over the whole step, so it does not depend on the micro-batches.")


def note_dropout(flags: FlagTranslator, default: float) -> None:
    if flags.number("lora_dropout", default):
        flags.differ("There is no dropout, so that the sampler and the trainer agree and a resume is exact.")
    flags.note("there is no dropout")
