"""Random weights in the shape of a real model, and random prompts. They need no download."""

import json
from pathlib import Path

import numpy as np
from shapes import CLASSIFIER, SHAPES
from workload import Workload

from jaxrl.doctor.random_model import CONTROLS, write_random_model


def write_inputs(shape: str, work: Workload, folder: Path) -> None:
    """The prompts share no prefix, and an answer hardly ever ends early."""
    config = SHAPES[shape]
    write_random_model(Path(work.model), config, dtype="bfloat16")
    write_random_model(folder / "reward", config | CLASSIFIER, head="score", dtype="bfloat16")

    random, lines = np.random.default_rng(0), []
    for length in random.integers(16, 96, work.steps * work.prompts_per_step):
        words = random.integers(len(CONTROLS), config["vocab_size"], length)
        lines.append(json.dumps({"prompt": [{"role": "user", "content": " ".join(map(str, words))}]}) + "\n")
    (folder / "prompts.jsonl").write_text("".join(lines))
