"""A work in TRL, and decoding in transformers. PPO and XPO need trl==1.12.0, the last release with both."""

import math
import runpy
import time
from collections import Counter
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import trl
import workload
from datasets import Dataset, Image
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    GenerationConfig,
    PreTrainedTokenizerFast,
    TrainerCallback,
)
from workload import Workload

PAGE_TOKENS = 16  # for `generate_batch` on a CPU


class Meter(TrainerCallback):
    """Times each step and its sampling, and counts the tokens that the model samples up to and including EOS."""

    def __init__(self, model: Any, eos_id: int | None) -> None:
        self.steps: list[dict[str, float]] = []
        self.first_started: float | None = None  # by the wall clock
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
        self._step, self._started, self.first_started = Counter(), now(), self.first_started or time.time()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.steps.append({**self._step, "seconds": now() - self._started})
        self.on_train_begin()


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def lora(task: str) -> LoraConfig:
    """On the modules that jaxrl adapts. PEFT's `all-linear` would add routers, experts and the vision encoder."""
    projections = r"(?!.*vision_model).*\.(self_attn|linear_attn|mlp)\.\w*proj\w*"
    return LoraConfig(r=workload.LORA_RANK, lora_alpha=workload.LORA_ALPHA, target_modules=projections, task_type=task)


class Peer:
    """A method for each algorithm."""

    def __init__(self, folder: Path, work: Workload) -> None:
        self.folder, self.work, self.rows = folder, work, workload.read_rows(folder / workload.ROWS)
        data = Dataset.from_list(self.rows)
        if work.has_images:
            one_tile = {"do_image_splitting": False, "size": {"longest_edge": workload.IMAGE_SIDE}}
            processor = AutoProcessor.from_pretrained(work.model, padding_side="left", **one_tile)
            self.tokenizer, data = processor.tokenizer, data.cast_column("image", Image())
        else:  # AutoTokenizer would split a random model's words as its family's real tokenizer does
            processor = self.tokenizer = PreTrainedTokenizerFast.from_pretrained(folder / "reward", padding_side="left")
        kind = AutoModelForImageTextToText if work.has_images else AutoModelForCausalLM
        self.policy = kind.from_pretrained(work.model, dtype=work.dtype)
        self.meter = Meter(self.policy, -1 if work.algorithm == "decoding" else self.tokenizer.eos_token_id)
        self.parts = {"model": self.policy, "processing_class": processor, "callbacks": [self.meter]}
        self.parts |= {"peft_config": lora("CAUSAL_LM"), "train_dataset": data}

    def ppo(self) -> None:
        from trl.experimental.ppo import PPOConfig, PPOTrainer

        prompts = Dataset.from_dict({"input_ids": [self._ids(row["prompt"], True) for row in self.rows]})
        config = PPOConfig(
            total_episodes=self.work.steps * self.work.prompts,
            num_ppo_epochs=workload.PPO_EPOCHS,
            response_length=self.work.new_tokens,
            local_rollout_forward_batch_size=self.work.prompts,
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
        XPOTrainer(args=config, **self._rewards(), **self.parts).train()

    def grpo(self) -> None:
        config = trl.GRPOConfig(
            num_generations=workload.GROUP_SIZE,
            max_completion_length=self.work.new_tokens,
            max_tool_calling_iterations=1,
            use_transformers_continuous_batching=self.work.trl_sampler == "generate_batch",
            transformers_continuous_batching_config=self._paging(),
            **self._settings(loss_type="grpo", beta=workload.GRPO_BETA),
        )
        if self.work.has_tools:
            self.tokenizer.response_template = trl.chat_template_utils.qwen3_template  # which reads Hermes' calls
            self.parts["tools"] = [runpy.run_path(str(workload.CALCULATOR / "arithmetic.py"))["calculator"]]
        trl.GRPOTrainer(args=config, **self._rewards(), **self.parts).train()

    def dpo(self) -> None:
        trl.DPOTrainer(args=trl.DPOConfig(**self._settings()), **self.parts).train()
        self._count_rows("chosen", "rejected")

    def sft(self) -> None:
        trl.SFTTrainer(args=trl.SFTConfig(**self._settings()), **self.parts).train()
        self._count_rows("completion")

    def decoding(self) -> None:
        """Every completion runs to its full length. The model has no adapter, and so is as fast as a merged one."""
        from transformers.generation import ContinuousBatchingConfig

        ids, device = [self._ids(row["prompt"], True) for row in self.rows], self.work.device.replace("gpu", "cuda")
        inputs = self.tokenizer.pad({"input_ids": ids}, return_tensors="pt").to(device)
        self.policy.to(device).generation_config.eos_token_id = None
        config = GenerationConfig(do_sample=True, top_k=0, max_new_tokens=self.work.new_tokens)
        self.meter.on_train_begin()
        for _ in range(self.work.steps):
            if self.work.trl_sampler == "generate":
                self.policy.generate(**inputs, generation_config=config)
            else:
                paging = ContinuousBatchingConfig(**self._paging())
                self.policy.generate_batch(ids, generation_config=config, continuous_batching_config=paging)
            self.meter.on_step_end()

    def _paging(self) -> dict[str, int]:
        """On a CPU: pages short enough to share a prompt, small batches, and a cache that just holds every request.

        The defaults are slower there. Their cache takes half of the free memory, and is allocated for each rollout.
        """
        pages = math.ceil((workload.MAX_PROMPT_TOKENS + self.work.new_tokens) / PAGE_TOKENS)
        requests = self.work.rows_per_step
        sizes = {"page_size": PAGE_TOKENS, "num_blocks": (pages + 4) * requests, "max_batch_tokens": 2 * requests}
        return {"seed": 0} | (sizes if self.work.device == "cpu" else {})

    def _settings(self, **changes: Any) -> dict[str, Any]:
        return {
            "output_dir": str(self.folder / "trl"),
            "max_steps": self.work.steps,
            "use_cpu": self.work.device == "cpu",
            "bf16": self.work.dtype == "bfloat16",
            "gradient_checkpointing": False,  # on by default, and slower
            "per_device_train_batch_size": self.work.trl_micro_batch,
            "gradient_accumulation_steps": self.work.rows_per_step // self.work.trl_micro_batch,
            "learning_rate": workload.LEARNING_RATE,
            "save_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        } | changes

    def _scorer(self) -> Any:
        return AutoModelForSequenceClassification.from_pretrained(self.folder / "reward", dtype=self.work.dtype)

    def _rewards(self) -> dict[str, Any]:
        def length(completion_ids: list[list[int]], **_: Any) -> list[float]:
            return [workload.length_reward(len(ids)) for ids in completion_ids]

        if not self.work.has_reward_model:
            return {"reward_funcs": length}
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
    side, folder, work = workload.side_arguments()
    peer = Peer(folder, work)
    getattr(peer, work.algorithm)()
    name = f"transformers {version('transformers')}" if side == "transformers" else f"TRL {version('trl')}"
    workload.report(side, folder, name, steps=peer.meter.steps, started=peer.meter.first_started)


if __name__ == "__main__":
    main()
