"""The workload in TRL, and decoding in transformers. PPO and XPO need trl==1.12.0, the last release with both."""

import json
import time
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import trl
import workload
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
    TrainerCallback,
)


class Meter(TrainerCallback):
    """Notes when each step ends, and counts the tokens that the model samples up to and including EOS."""

    def __init__(self, model: Any, eos_id: int | None) -> None:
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


class Peer:
    """A method for each work."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.work = folder, (work := workload.Workload.load(folder))
        self.rows = [json.loads(line) for line in workload.rows_file(folder, name).read_text().splitlines()]
        # AutoTokenizer would split a random model's words as its family's real tokenizer does.
        self.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder / "reward", padding_side="left")
        self.policy = AutoModelForCausalLM.from_pretrained(work.model, dtype=work.dtype)
        self.meter = Meter(self.policy, -1 if name == "decoding" else self.tokenizer.eos_token_id)
        self.parts = {"model": self.policy, "processing_class": self.tokenizer, "callbacks": [self.meter]}
        self.parts |= {"peft_config": lora("CAUSAL_LM"), "train_dataset": Dataset.from_list(self.rows)}

    def ppo(self) -> None:
        from trl.experimental.ppo import PPOConfig, PPOTrainer

        prompts = Dataset.from_dict({"input_ids": [self._ids(row["prompt"], True) for row in self.rows]})
        config = PPOConfig(
            total_episodes=len(self.rows),
            num_ppo_epochs=workload.PPO_EPOCHS,
            response_length=self.work.new_tokens,
            local_rollout_forward_batch_size=self.work.prompts_per_step,
            stop_token="eos",
            num_sample_generations=0,
            temperature=1.0,
            **self._settings(max_steps=-1),
        )
        critic = get_peft_model(self._scorer(), lora("SEQ_CLS")).base_model.model
        models = {"ref_model": None, "reward_model": self._scorer(), "value_model": critic}
        PPOTrainer(args=config, **models, **self.parts | {"train_dataset": prompts, "eval_dataset": prompts}).train()

    def xpo(self) -> None:
        from trl.experimental.xpo import XPOConfig, XPOTrainer

        config = XPOConfig(max_new_tokens=self.work.new_tokens, temperature=1.0, **self._settings())
        XPOTrainer(args=config, **self._scoring(), **self.parts).train()

    def grpo(self) -> None:
        batches = self.work.groups * workload.GROUP_SIZE // self.work.trl_micro_batch
        sampling = {"num_generations": workload.GROUP_SIZE, "max_completion_length": self.work.new_tokens}
        settings = self._settings(gradient_accumulation_steps=batches, loss_type="grpo", beta=workload.GRPO_BETA)
        trl.GRPOTrainer(args=trl.GRPOConfig(**sampling, **settings), **self._scoring(), **self.parts).train()

    def dpo(self) -> None:
        trl.DPOTrainer(args=trl.DPOConfig(**self._settings()), **self.parts).train()
        self._count_rows("chosen", "rejected")

    def sft(self) -> None:
        trl.SFTTrainer(args=trl.SFTConfig(**self._settings()), **self.parts).train()
        self._count_rows("completion")

    def decoding(self) -> None:
        """Every completion runs to its full length."""
        size, new, device = self.work.prompts_per_step, self.work.new_tokens, self.work.device.replace("gpu", "cuda")
        self.policy.to(device)
        self.meter.on_train_begin()
        for start in range(0, len(self.rows), size):
            ids = [self._ids(row["prompt"], True) for row in self.rows[start : start + size]]
            inputs = self.tokenizer.pad({"input_ids": ids}, return_tensors="pt").to(device)
            self.policy.generate(**inputs, do_sample=True, top_k=0, min_new_tokens=new, max_new_tokens=new)
            self.meter.on_step_end()

    def _settings(self, **changes: Any) -> dict[str, Any]:
        return {
            "output_dir": str(self.folder / "trl"),
            "max_steps": self.work.steps,
            "use_cpu": self.work.device == "cpu",
            "bf16": self.work.dtype == "bfloat16",
            "gradient_checkpointing": False,  # on by default, and slower
            "per_device_train_batch_size": self.work.trl_micro_batch,
            "gradient_accumulation_steps": self.work.prompts_per_step // self.work.trl_micro_batch,
            "learning_rate": workload.LEARNING_RATE,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        } | changes

    def _scorer(self) -> Any:
        return AutoModelForSequenceClassification.from_pretrained(self.folder / "reward", dtype=self.work.dtype)

    def _scoring(self) -> dict[str, Any]:
        return {"reward_funcs": self._scorer(), "reward_processing_classes": self.tokenizer}

    def _ids(self, chat: list[dict[str, str]], is_prompt: bool = False) -> list[int]:
        return self.tokenizer.apply_chat_template(chat, add_generation_prompt=is_prompt)["input_ids"]

    def _count_rows(self, *columns: str) -> None:
        """A pair's prompt counts once."""
        whole = sum(len(self._ids(row["prompt"] + row[key])) for row in self.rows for key in columns)
        tokens = whole - (len(columns) - 1) * sum(len(self._ids(row["prompt"], True)) for row in self.rows)
        self.meter.totals = [step * tokens for step in range(len(self.meter.times))]


def main() -> None:
    arguments = workload.side_arguments()
    peer, library = Peer(arguments.folder, arguments.work), "transformers" if arguments.work == "decoding" else "trl"
    getattr(peer, arguments.work)()
    seconds, tokens = ([end - start for start, end in pairwise(x)] for x in (peer.meter.times, peer.meter.totals))
    workload.report(arguments, f"{library} {version(library)}", seconds, tokens)


if __name__ == "__main__":
    main()
