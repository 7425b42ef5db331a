"""Random weights in the shape of a real model, and random prompts. They need no download."""

import shutil
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file
from shapes import CLASSIFIER, SHAPES, decoder
from workload import ALL_ROWS, Workload, rows_of, write_rows

from jaxrl.cli.doctor.random_model import CONTROLS, write_random_model
from jaxrl.formats.names import EMBEDDING, HEAD
from jaxrl.formats.tensors import MODEL_FILE, write_tensors

BATCHES = 32
MEAN_LENGTH = 64  # of completions that end early, before any limit cuts them
EXPERTS = {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 384, "norm_topk_prob": True}
DELTA = {
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
# No maker has these. They keep their families' proportions, at a size that two cores can train.
MID_SIZED = {
    "mid-qwen3-moe": decoder("Qwen3Moe", 32768, 768, 2304, 8, 12, 2, head_dim=128, model_type="qwen3_moe", **EXPERTS),
    "mid-qwen3.5": decoder("Qwen3_5", 32768, 768, 2688, 12, 4, 1, head_dim=256, model_type="qwen3_5_text", **DELTA),
    "small": decoder("Qwen2", 4096, 256, 1024, 4, 4, 2),
}


def main(shape: str, folder: Path) -> None:
    """The prompts share no prefix, and a completion hardly ever ends early unless the workload asks for it."""
    config, work = (SHAPES | MID_SIZED)[shape], Workload.load(folder)
    write_random_model(Path(work.model), config, dtype="bfloat16")
    if work.ends_early:
        _end_early(Path(work.model, MODEL_FILE))
    if work.has_reward_model:
        write_random_model(folder / "reward", config | CLASSIFIER, head="score", dtype="bfloat16")
    else:  # the peers read their tokenizer there
        shutil.copytree(work.model, folder / "reward", ignore=shutil.ignore_patterns("model*", "config.json"))

    random = np.random.default_rng(0)
    lengths = random.integers(16, 96, (BATCHES * work.prompts, 2))
    texts = [
        tuple(" ".join(map(str, random.integers(len(CONTROLS), config["vocab_size"], n))) for n in x) for x in lengths
    ]
    write_rows(folder / ALL_ROWS, rows_of(work, texts))


def _end_early(file: Path) -> None:
    """Has EOS follow one token in MEAN_LENGTH. Those swamp a channel of the hidden state, which EOS's logit reads."""
    tensors = load_file(file)
    tensors[EMBEDDING][len(CONTROLS) :: MEAN_LENGTH, 0] = 1e4
    tensors[HEAD][CONTROLS.index("<end>"), 0] = 1
    write_tensors(file, tensors)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
