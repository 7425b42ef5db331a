"""Writes the rows and the reward model that all sides use for SmolLM2."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from workload import MAX_COMPLETION_TOKENS, MAX_PROMPT_TOKENS, Workload, write_rows


def main(data: Path, folder: Path, has_reward_model: bool) -> None:
    work = Workload.load(folder)
    tokenizer = AutoTokenizer.from_pretrained(work.model)
    prompts, demonstrations = [], []
    for row in json.loads(data.read_bytes()):
        prompt = f"{row['instruction']}\n{row.get('input', '')}".strip()
        chat = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        if len(chat["input_ids"]) <= MAX_PROMPT_TOKENS:
            prompts.append(prompt)
            if len(tokenizer.encode(row["output"])) <= MAX_COMPLETION_TOKENS:
                demonstrations.append((prompt, row["output"]))
    write_rows(folder, work, prompts, demonstrations)

    tokenizer.pad_token = "<|endoftext|>"  # with the model's own, which is its EOS, TRL leaves EOS out of the loss
    tokenizer.save_pretrained(folder / "reward")
    if has_reward_model:
        torch.manual_seed(0)  # the head is random: the work does not depend on what it has learnt
        head = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id}
        AutoModelForSequenceClassification.from_pretrained(work.model, **head).save_pretrained(folder / "reward")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), bool(int(sys.argv[3])))
