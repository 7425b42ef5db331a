"""Every flag of TRL's scripts that jaxrl knows, and what becomes of it."""

from converters.migration import common
from converters.migration.translator import NOTHING, Fixed, FlagTable, lacks, off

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
        "datasets test_split_size": "`data.train` and `data.eval_size`. A `fraction` is the set's `weight`",
        "dataset_streaming streaming": "`data.streaming`",
        "chat_template_path": "`data.chat_template`: a `.jinja` or `.j2` file, and not another model",
        "chat_template_kwargs": "`data.chat_template_kwargs`",
        "eos_token": "Nothing: the template's end of turn ends a turn, in training and in the exported model",
        "model_init_kwargs": "Its `revision` is `model.revision`. Its type, attention and placement have no effect",
        "max_length max_seq_length": (
            "`data.max_tokens`, or in online DPO and XPO `data.max_prompt_tokens`. `None` is 8,192"
        ),
        "dataset_text_field": "The set's `layout: text`, and that column",
        "max_prompt_length": "`data.max_prompt_tokens`",
        "use_peft lora_r lora_alpha lora_target_modules": "`model.lora`",
        "lora_target_parameters": "`model.lora`: the experts' `gate_up_proj` and `down_proj`, in every layer",
        "lora_dropout": "Nothing: there is no dropout",
        "load_in_4bit load_in_8bit": "`model.quantization`, and that of the reward model",
        "reward_model_path reward_model_name_or_path reward_funcs reward_weights": (
            "`rewards`. A function is one of `trl.rewards`, or a dotted path"
        ),
        "max_new_tokens max_completion_length response_length": "`rollout.max_new_tokens`",
        "temperature top_k top_p missing_eos_penalty": "The same keys of `rollout`",
        "beta alpha label_smoothing": (
            "The same keys of `algorithm`. In GRPO and RLOO, a beta of 0 also sets `algorithm.reference: false`. "
            "Distillation's beta must be 1, and SimPO's alpha 0"
        ),
        "loss_type": (
            "`algorithm.loss`, or in GRPO `algorithm.average`: grpo, dapo, dr_grpo or cispo, which also sets "
            "`algorithm.policy_loss`"
        ),
        "desirable_weight undesirable_weight": "The same keys of KTO's `algorithm`",
        "simpo_gamma": "SimPO's `algorithm.gamma`",
        "cpo_alpha": "Nothing: it must be 0, with a `loss_type` of simpo",
        "teacher_model_name_or_path teacher_model_revision teacher_model_init_kwargs": "`algorithm.teacher`",
        "center_rewards_coefficient": "`algorithm.centering`",
        "num_generations": "`algorithm.group_size`. It divides `train.batch_size`",
        "num_generations_eval": "`eval.samples`. Without it, each held-out prompt gets one completion",
        "generation_batch_size steps_per_generation": "`train.batch_size`, and the `algorithm.minibatches` in it",
        "num_iterations num_ppo_epochs": "`algorithm.epochs`",
        "epsilon epsilon_high": "`algorithm.clip_range` and `clip_range_high`, which with cispo is 1 less",
        "entropy_coef": "`algorithm.entropy_bonus`",
        "scale_rewards": "`algorithm.scale_advantages`: group or none",
        "importance_sampling_level": "`algorithm.ratio`",
        "mask_truncated_completions": "GRPO's `algorithm.skip_truncated`",
        "use_bias_correction_kl": "`algorithm.kl_correction`",
        "max_tool_calling_iterations": (
            "`rollout.max_turns`, which is 1 more, where an override gives `rollout.tools` or "
            "`rollout.environment`. Without the flag, an episode has at most 8 turns"
        ),
        **{flag: f"PPO's `algorithm.{key}`" for flag, key in PPO_KEYS.items()},
        "whiten_rewards": "PPO's `algorithm.whiten_rewards`",
        "total_episodes": "PPO's `train.steps`",
        "sft_model_path": "PPO's `model.path`: the policy and the reference start from it",
    },
    ignored={
        "dtype torch_dtype": "`bf16` decides the type, and trained weights are float32",
        "use_bnb_nested_quant bnb_4bit_quant_storage": common.NF4_SCALES,
        "lora_task_type": "the algorithm decides it",
        "dataset_num_proc shuffle_dataset": "rows are read anew in each run, and always shuffled",
        "padding_free pad_to_multiple_of pad_token padding_value activation_offloading "
        "local_rollout_forward_batch_size": (common.ENGINE_CHOOSES),
        "precompute_ref_log_probs precompute_ref_batch_size": "the reference runs in each step, with the same result",
        "use_vllm vllm_mode vllm_gpu_memory_utilization vllm_tensor_parallel_size vllm_max_model_length "
        "vllm_server_host vllm_server_port vllm_server_base_url vllm_enable_sleep_mode ds3_gather_for_generation "
        "vllm_model_impl vllm_server_timeout vllm_group_port vllm_importance_sampling_correction "
        "vllm_importance_sampling_mode vllm_importance_sampling_cap vllm_importance_sampling_clip_max "
        "vllm_importance_sampling_clip_min cache_implementation use_transformers_paged "
        "use_transformers_continuous_batching transformers_continuous_batching_config": (
            "the engine samples by itself, unless rollout.server=URL names a vLLM server"
        ),
        "log_completions num_completions_to_print num_sample_generations log_multimodal log_unique_prompts "
        "log_completions_hub_repo": ("samples.jsonl has completions from every step"),
        "generate_during_eval": "held-out pairs get their loss alone. `jaxrl generate` samples from any checkpoint",
        "cast_lm_head_to_fp32": "log-probs are always computed in float32",
        "truncation_mode": "no row is cut",
        "ignore_bias_buffers": "ranks take one path, and cluster.timeout ends a stall",
        "mixed_precision": "`bf16` decides the type, and trained weights are float32",
        "env": "set these variables in the shell instead",
        "packing_strategy eval_packing f_alpha_divergence_coef discopop_tau ref_model_mixup_alpha ref_model_sync_steps "
        "sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos vespo_k_neg vespo_lambda_neg "
        "entropy_coef_min entropy_coef_max entropy_coef_delta entropy_target": (common.UNUSED_FEATURE),
        "disable_dropout": "there is no dropout",
    },
    fixed={
        "packing": common.NO_PACKING,
        "assistant_only_loss completion_only_loss": Fixed(("true", *NOTHING), "only completions are trained"),
        "bnb_4bit_quant_type": common.ONLY_NF4,
        "stop_token": Fixed(("eos",), "completions end at EOS"),
        "kl_estimator": Fixed(("k1",), "PPO's KL is the log-ratio"),
        "judge": lacks(
            "TRL's judge classes. Give rewards=[{judge: {url: URL, model: NAME, prompt: FILE, pairwise: true}}]"
        ),
        "sync_ref_model": off(
            "the reference stays as it is. `model.reference` names one other than the policy's start"
        ),
        "lora_modules_to_save": lacks(
            f"whole modules that train beside an adapter, but for the score head. {common.MERGED_AS_IT_LOADS}", "score"
        ),
        "dataset_kwargs": lacks("rows that are tokenised already"),
        "router_aux_loss_coef": common.NO_BALANCING,
        "loss_weights": lacks("a mix of losses", "1"),
        "f_divergence_type": lacks("divergences other than the reverse KL", "reverse_kl"),
        "ld_alpha": lacks("LD-DPO"),
        "is_encoder_decoder": lacks("encoder-decoder models"),
        "use_weighting": lacks("WPO"),
        "min_p": lacks("min-p sampling"),
        "generation_kwargs": lacks("sampling settings beyond temperature, top_k and top_p"),
        "vllm_structured_outputs_regex": lacks("constrained sampling"),
        "delta": lacks("two-sided clipping"),
        "normalize_advantages": lacks("normalised advantages in RLOO"),
        "reward_clip_range": lacks("clipped rewards"),
        "multi_objective_aggregation": lacks("rewards that are normalised one by one", "sum_then_normalize"),
        "top_entropy_quantile": lacks("a mask on tokens of low entropy", "1"),
        "use_adaptive_entropy": lacks("an entropy bonus that adapts"),
        "off_policy_mask_threshold": lacks("a mask on sequences that are far off the policy"),
    },
)
_ORDERS = Fixed(("sequential", "random"), "rows are always shuffled", note="rows are shuffled anew in each epoch")
KTO_FLAGS = FLAGS | FlagTable(fixed={"train_sampling_strategy": _ORDERS})  # its trainer shuffles them itself, once
