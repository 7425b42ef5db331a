"""A GRPO recipe of jaxrl's in TRL, with the recipe's own rows, reward and settings: RECIPE SEED FOLDER."""

import sys
from pathlib import Path
from typing import Any

import trl
from datasets import Dataset
from experiments import rows_of, write_rows
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl_side import Meter

import jaxrl
from jaxrl.rewards.math_answers import MathReward

MICRO_BATCH = 8  # completions


def main(recipe: str, seed: int, folder: Path) -> None:
    config = jaxrl.load_config(recipe)
    algorithm, train, lora = config.algorithm, config.train, config.model.lora
    verifier = MathReward("rewards.0", config.rewards[0], {"answer"}, tokenizer=None)

    def math(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[Any]:
        scores = (verifier.compare([x], turn["content"]) for (turn,), x in zip(completions, answer, strict=True))
        return [score if isinstance(score, int | float) else None for score in scores]

    settings = trl.GRPOConfig(
        str(folder),
        num_generations=algorithm.group_size,
        beta=algorithm.beta,
        loss_type="dapo",  # a mean over the step's tokens
        max_completion_length=config.rollout.max_new_tokens,
        temperature=config.rollout.temperature,
        max_steps=train.steps,
        per_device_train_batch_size=MICRO_BATCH,
        gradient_accumulation_steps=train.batch_size * algorithm.group_size // MICRO_BATCH,
        learning_rate=train.learning_rate,
        lr_scheduler_type=train.schedule,
        seed=seed,
        bf16=False,
        gradient_checkpointing=False,  # on by default, and slower
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    tokenizer = AutoTokenizer.from_pretrained(config.model.path, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(config.model.path, dtype="float32")
    trainer = trl.GRPOTrainer(
        model,
        math,
        settings,
        Dataset.from_list(rows_of(config.data.train)),
        processing_class=tokenizer,
        callbacks=[meter := Meter(model, tokenizer.eos_token_id)],
        peft_config=LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.model.save_pretrained(folder / "final")
    logged = (row for row in trainer.state.log_history if "reward" in row)
    write_rows(folder / "metrics.jsonl", (row | step for row, step in zip(logged, meter.steps, strict=True)))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
