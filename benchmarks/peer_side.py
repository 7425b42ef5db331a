"""The workload in TRL, and decoding in transformers. PPO and XPO need trl==1.12.0, the last release with both."""

import json
import math
import time
from collections import Counter
from collections.abc import Callable
from importlib.metadata import version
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
    GenerationConfig,
    PreTrainedTokenizerFast,
    TrainerCallback,
)

PAGE_TOKENS = 16  # for `generate_batch` on a CPU


class Meter(TrainerCallback):
    """Times each step and its sampling, and counts the tokens that the model samples up to and including EOS."""

    def __init__(self, model: Any, eos_id: int | None) -> None:
        self.steps: list[dict[str, float]] = []
        self._step, self._started = Counter[str](), 0.0
        generate, generate_batch = (self.timed("rollout", getattr(model, name)) for name in workload.SAMPLERS)

        def counting(*args: Any, **kwargs: Any) -> Any:
            output = generate(*args, **kwargs)
            is_eos = getattr(output, "sequences", output)[:, kwargs["input_ids"].shape[1] :] == eos_id
            self._step["tokens"] += int((is_eos.cumsum(-1) - is_eos.int() == 0).sum())
            return output

        def counting_batch(prompts: list[list[int]], **kwargs: Any) -> Any:
            outputs = generate_batch(prompts, **kwargs)
            if sum(output.error is None for output in outputs.values()) != len(prompts):  # it only logs a failure
                raise RuntimeError("generate_batch did not finish every request.")
            self._step["tokens"] += sum(len(output.generated_tokens) for output in outputs.values())
            return outputs

        model.generate, model.generate_batch = counting, counting_batch

    def timed(self, phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            started, result = now(), function(*args, **kwargs)
            self._step[f"seconds/{phase}"] += now() - started
            return result

        return call

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._step, self._started = Counter(), now()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.steps.append({**self._step, "seconds": now() - self._started})
        self.on_train_begin()


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def lora(task: str) -> LoraConfig:
    """On the modules that jaxrl adapts. PEFT's `all-linear` would add routers and experts, which is more work."""
    projections = r".*\.(self_attn|linear_attn|mlp)\.\w*proj\w*"
    return LoraConfig(r=workload.LORA_RANK, lora_alpha=workload.LORA_ALPHA, target_modules=projections, task_type=task)


class Peer:
    """A method for each work."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.work = folder, (work := workload.Workload.load(folder))
        self.device = work.device.replace("gpu", "cuda")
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
        trl.GRPOTrainer(args=self._grpo_config(), **self._scoring(), **self.parts).train()

    def long(self) -> None:
        def length(completion_ids: list[list[int]], **_: Any) -> list[float]:
            return [-abs(len(ids) - workload.REWARDED_LENGTH) / workload.REWARDED_LENGTH for ids in completion_ids]

        config = self._grpo_config(
            use_transformers_continuous_batching=self.work.trl_sampler == "generate_batch",
            transformers_continuous_batching_config=self._paging(),
        )
        trainer = trl.GRPOTrainer(args=config, reward_funcs=length, **self.parts)
        trainer._generate_and_score_completions = self.meter.timed("collect", trainer._generate_and_score_completions)
        trainer.train()
        for step in self.meter.steps:
            collect = step.pop("seconds/collect")
            step |= {"seconds/forward": collect - step["seconds/rollout"], "seconds/update": step["seconds"] - collect}

    def dpo(self) -> None:
        trl.DPOTrainer(args=trl.DPOConfig(**self._settings()), **self.parts).train()
        self._count_rows("chosen", "rejected")

    def sft(self) -> None:
        trl.SFTTrainer(args=trl.SFTConfig(**self._settings()), **self.parts).train()
        self._count_rows("completion")

    def decoding(self) -> None:
        """Every completion runs to its full length."""
        size, new = self.work.prompts_per_step, self.work.new_tokens
        self.policy.to(self.device)
        self.meter.on_train_begin()
        for start in range(0, len(self.rows), size):
            ids = [self._ids(row["prompt"], True) for row in self.rows[start : start + size]]
            inputs = self.tokenizer.pad({"input_ids": ids}, return_tensors="pt").to(self.device)
            self.policy.generate(**inputs, do_sample=True, top_k=0, min_new_tokens=new, max_new_tokens=new)
            self.meter.on_step_end()

    def generate(self) -> None:
        inputs = self.tokenizer.pad({"input_ids": self._group_prompts()}, return_tensors="pt").to(self.device)
        self._roll_out(lambda config: self.policy.generate(**inputs, generation_config=config))

    def generate_batch(self) -> None:
        from transformers.generation import ContinuousBatchingConfig

        def sample(config: GenerationConfig) -> None:
            paging = ContinuousBatchingConfig(**self._paging())
            self.policy.generate_batch(prompts, generation_config=config, continuous_batching_config=paging)

        prompts = self._group_prompts()
        self._roll_out(sample)

    def _roll_out(self, sample: Callable[[GenerationConfig], object]) -> None:
        """The long workload's rollout alone. The model has no adapter, and so is as fast as a merged one."""
        ids = {"eos_token_id": self.tokenizer.eos_token_id, "pad_token_id": self.tokenizer.pad_token_id}
        self.policy.to(self.device)
        torch.manual_seed(0)
        self.meter.on_train_begin()
        for _ in range(self.work.steps):
            sample(GenerationConfig(do_sample=True, top_k=0, max_new_tokens=self.work.new_tokens, **ids))
            self.meter.on_step_end()

    def _group_prompts(self) -> list[list[int]]:
        return [self._ids(row["prompt"], True) for row in self.rows for _ in range(workload.GROUP_SIZE)]

    def _paging(self) -> dict[str, int]:
        """On a CPU: pages short enough to share a prompt, small batches, and a cache that just holds every request.

        The defaults are slower there. Their cache takes half of the free memory, and is allocated for each rollout.
        """
        pages = math.ceil((workload.MAX_PROMPT_TOKENS + self.work.new_tokens) / PAGE_TOKENS)
        requests = self.work.groups * workload.GROUP_SIZE
        sizes = {"page_size": PAGE_TOKENS, "num_blocks": (pages + 4) * requests, "max_batch_tokens": 2 * requests}
        return {"seed": 0} | (sizes if self.work.device == "cpu" else {})

    def _grpo_config(self, **changes: Any) -> Any:
        batches = self.work.groups * workload.GROUP_SIZE // self.work.trl_micro_batch
        sampling = {"num_generations": workload.GROUP_SIZE, "max_completion_length": self.work.new_tokens}
        settings = self._settings(gradient_accumulation_steps=batches, loss_type="grpo", beta=workload.GRPO_BETA)
        return trl.GRPOConfig(**sampling, **settings, **changes)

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
        for step in self.meter.steps:
            step["tokens"] = tokens


def main() -> None:
    arguments = workload.side_arguments()
    peer, name = Peer(arguments.folder, arguments.work), arguments.work
    getattr(peer, name)()
    library = "transformers" if name in ("decoding", *workload.SAMPLERS) else "trl"
    settings = dict.fromkeys(workload.SAMPLERS, f", {name}")
    settings["long"] = f", {peer.work.trl_sampler}, micro-batches of {peer.work.trl_micro_batch}"
    workload.report(arguments, f"{library} {version(library)}{settings.get(name, '')}", steps=peer.meter.steps)


if __name__ == "__main__":
    main()
