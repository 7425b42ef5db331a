"""Random weights in the shape of a real model, and random prompts. They need no download."""

import json
from pathlib import Path

import numpy as np
from workload import Workload

from jaxrl.doctor.random_model import CONTROLS, write_random_model

QWEN2 = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "rope_theta": 1e6, "rms_norm_eps": 1e-6}
KEYS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {
    "qwen2.5-0.5b": dict(
        zip(KEYS, (151936, 896, 4864, 24, 14), strict=True), num_key_value_heads=2, tie_word_embeddings=True
    ),
    "qwen2.5-7b": dict(zip(KEYS, (152064, 3584, 18944, 28, 28), strict=True), num_key_value_heads=4),
}


def write_inputs(shape: str, work: Workload, folder: Path) -> None:
    """The prompts share no prefix, and an answer hardly ever ends early."""
    config = QWEN2 | SHAPES[shape]
    write_random_model(Path(work.model), config, dtype="bfloat16")
    classifier = {"architectures": ["Qwen2ForSequenceClassification"], "id2label": {"0": "score"}}
    write_random_model(folder / "reward", config | classifier, head="score", dtype="bfloat16")

    random, lines = np.random.default_rng(0), []
    for length in random.integers(16, 96, work.steps * work.prompts_per_step):
        words = random.integers(len(CONTROLS), config["vocab_size"], length)
        lines.append(json.dumps({"prompt": [{"role": "user", "content": " ".join(map(str, words))}]}) + "\n")
    (folder / "prompts.jsonl").write_text("".join(lines))
