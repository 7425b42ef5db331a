"""Writes the rows and the reward model that all sides use for SmolLM2. It runs in TRL's environment."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from workload import MAX_COMPLETION_TOKENS, MAX_PROMPT_TOKENS, Workload, write_rows


def main(data: Path, folder: Path) -> None:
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

    # The head is random: the work does not depend on what it has learnt.
    torch.manual_seed(0)
    tokenizer.pad_token = "<|endoftext|>"  # with the model's own, which is its EOS, TRL leaves EOS out of the loss
    reward = AutoModelForSequenceClassification.from_pretrained(
        work.model, num_labels=1, pad_token_id=tokenizer.pad_token_id
    )
    reward.save_pretrained(folder / "reward")
    tokenizer.save_pretrained(folder / "reward")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
