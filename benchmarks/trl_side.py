"""The workload in trl==1.12.0, the last release with both PPO and XPO."""

import json
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import workload
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback
from trl.experimental.ppo import PPOConfig, PPOTrainer
from trl.experimental.xpo import XPOConfig, XPOTrainer


class Meter(TrainerCallback):
    """Notes when each step ends, and counts the tokens that the model samples up to and including EOS."""

    def __init__(self, model: Any, eos_id: int) -> None:
        self.times: list[float] = []
        self.totals: list[int] = []
        self._tokens = 0
        generate = model.generate

        def counting(*args: Any, **kwargs: Any) -> Any:
            output = generate(*args, **kwargs)
            is_eos = getattr(output, "sequences", output)[:, kwargs["input_ids"].shape[1] :] == eos_id
            self._tokens += int((is_eos.cumsum(-1) - is_eos.int() == 0).sum())
            return output

        model.generate = counting

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        self.totals.append(self._tokens)

    on_train_begin = on_step_end


def lora(task: str) -> LoraConfig:
    return LoraConfig(r=workload.LORA_RANK, lora_alpha=workload.LORA_ALPHA, target_modules="all-linear", task_type=task)


def scorer(folder: Path, dtype: str) -> Any:
    return AutoModelForSequenceClassification.from_pretrained(folder / "reward", dtype=dtype)


def main() -> None:
    arguments = workload.side_arguments()
    folder, work = arguments.folder, workload.Workload.load(arguments.folder)
    rows = [json.loads(line) for line in (folder / "prompts.jsonl").read_text().splitlines()]
    tokenizer = AutoTokenizer.from_pretrained(folder / "reward", padding_side="left")
    policy = AutoModelForCausalLM.from_pretrained(work.model, dtype=work.dtype)
    meter = Meter(policy, tokenizer.eos_token_id)
    parts = {"model": policy, "processing_class": tokenizer, "peft_config": lora("CAUSAL_LM"), "callbacks": [meter]}
    settings = {
        "output_dir": str(folder / "trl"),
        "use_cpu": work.device == "cpu",
        "bf16": work.dtype == "bfloat16",
        "gradient_checkpointing": False,  # on by default, and slower
        "per_device_train_batch_size": work.trl_micro_batch,
        "gradient_accumulation_steps": work.prompts_per_step // work.trl_micro_batch,
        "learning_rate": workload.LEARNING_RATE,
        "temperature": 1.0,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if arguments.algorithm == "ppo":
        encoded = [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True) for row in rows]
        prompts = Dataset.from_dict({"input_ids": [each["input_ids"] for each in encoded]})
        config = PPOConfig(
            total_episodes=len(rows),
            num_ppo_epochs=workload.PPO_EPOCHS,
            response_length=work.new_tokens,
            local_rollout_forward_batch_size=work.prompts_per_step,
            stop_token="eos",
            num_sample_generations=0,
            **settings,
        )
        critic = get_peft_model(scorer(folder, work.dtype), lora("SEQ_CLS")).base_model.model
        models = {"ref_model": None, "reward_model": scorer(folder, work.dtype), "value_model": critic}
        PPOTrainer(args=config, train_dataset=prompts, eval_dataset=prompts, **models, **parts).train()
    else:
        config = XPOConfig(max_steps=work.steps, max_new_tokens=work.new_tokens, **settings)
        XPOTrainer(
            args=config, train_dataset=Dataset.from_list(rows), reward_funcs=scorer(folder, work.dtype), **parts
        ).train()
    seconds, tokens = ([end - start for start, end in pairwise(marks)] for marks in (meter.times, meter.totals))
    workload.report(arguments, seconds, tokens)


if __name__ == "__main__":
    main()
