"""Writes the rows, the tokenizer and any other model that all sides of a work on real weights use."""

import json
import runpy
import shutil
import subprocess
import sys
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedTokenizerBase
from workload import (
    ALL_ROWS,
    CALCULATOR,
    MAX_COMPLETION_TOKENS,
    MAX_PROMPT_TOKENS,
    Row,
    Workload,
    rows_of,
    turn,
    write_rows,
)

IMAGES = 32


def alpaca_rows(data: Path, work: Workload, tokenizer: PreTrainedTokenizerBase) -> list[Row]:
    texts, reads_completions = [], work.algorithm in ("sft", "dpo")
    for row in json.loads(data.read_bytes()):
        prompt = f"{row['instruction']}\n{row.get('input', '')}".strip()
        ids = tokenizer.apply_chat_template(turn("user", prompt), add_generation_prompt=True)["input_ids"]
        is_long = reads_completions and len(tokenizer.encode(row["output"])) > MAX_COMPLETION_TOKENS
        if len(ids) <= MAX_PROMPT_TOKENS and not is_long:
            texts.append((prompt, row["output"]))
    return rows_of(work, texts)


def image_rows(folder: Path) -> list[Row]:
    """The vision demo's images."""
    drawn, rows = runpy.run_path(str(CALCULATOR.parent / "demo-vision" / "shapes.py"))["training_rows"](), []
    for number, row in enumerate(islice(drawn, IMAGES)):
        row["image"].save(file := folder / f"{number}.png")
        rows.append({"prompt": turn("user", "Describe this image."), "image": str(file)})
    return rows


def teach_tool_calls(model: Path) -> None:
    """SmolLM2 makes no calls until the recipe `calculator-sft` has shown it some."""
    run = model.with_name("calculator-sft")
    subprocess.run([sys.executable, "-m", "jaxrl.launch", run.name, "backend=torch", f"output_dir={run}"], check=True)
    subprocess.run([sys.executable, "-m", "converters", "to-hf", run, model, "--merge"], check=True)
    shutil.copy(CALCULATOR / "chat_template.jinja", model)


def main(data: Path, folder: Path) -> None:
    work = Workload.load(folder)
    if work.has_images:
        write_rows(folder / ALL_ROWS, image_rows(folder))
        return
    if work.has_tools:
        teach_tool_calls(Path(work.model))
    tokenizer = AutoTokenizer.from_pretrained(work.model)
    if work.has_tools:
        problems = runpy.run_path(str(CALCULATOR / "arithmetic.py"))["training_rows"]()
        write_rows(folder / ALL_ROWS, [{"prompt": turn("user", row["prompt"])} for row in problems])
    else:
        write_rows(folder / ALL_ROWS, alpaca_rows(data, work, tokenizer))

    tokenizer.pad_token = "<|endoftext|>"  # with the model's own, which is its EOS, TRL leaves EOS out of the loss
    tokenizer.save_pretrained(folder / "reward")
    if work.has_reward_model:
        torch.manual_seed(0)  # the head is random: the work does not depend on what it has learnt
        head = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id}
        AutoModelForSequenceClassification.from_pretrained(work.model, **head).save_pretrained(folder / "reward")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
