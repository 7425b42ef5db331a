"""Random weights in the shape of a real model, and random prompts. They need no download."""

from pathlib import Path

import numpy as np
from shapes import CLASSIFIER, SHAPES
from workload import Workload, write_rows

from jaxrl.cli.doctor.random_model import CONTROLS, write_random_model


def write_inputs(shape: str, work: Workload, folder: Path) -> None:
    """The prompts share no prefix, and a completion hardly ever ends early."""
    config = SHAPES[shape]
    write_random_model(Path(work.model), config, dtype="bfloat16")
    write_random_model(folder / "reward", config | CLASSIFIER, head="score", dtype="bfloat16")

    random = np.random.default_rng(0)
    lengths = random.integers(16, 96, (work.steps * work.prompts_per_step, 2))
    texts = [
        tuple(" ".join(map(str, random.integers(len(CONTROLS), config["vocab_size"], n))) for n in x) for x in lengths
    ]
    write_rows(folder, work, [prompt for prompt, _ in texts], texts)
