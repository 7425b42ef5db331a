"""The reference workload, as both sides of the benchmark see it. It imports nothing that either side lacks."""

import argparse
import json
import resource
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS_PER_STEP = 16
MAX_PROMPT_TOKENS = 128
MAX_NEW_TOKENS = 64
LORA_RANK, LORA_ALPHA = 16, 32
LEARNING_RATE = 1e-5
PPO_EPOCHS = 2


def side_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("algorithm", choices=["ppo", "xpo"])
    parser.add_argument("folder", type=Path, help="holds prompts.jsonl and reward/, and takes the result")
    parser.add_argument("steps", type=int)
    return parser.parse_args()


def report(arguments: argparse.Namespace, side: str, seconds: list[float], tokens: list[int]) -> None:
    """`tokens` are those sampled in each step, without padding."""
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    result = {"seconds": seconds, "tokens": tokens, "peak_gib": peak_gib}
    (arguments.folder / f"{side}-{arguments.algorithm}.json").write_text(json.dumps(result))
