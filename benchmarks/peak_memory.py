"""The peak memory of a real run on the CPU, on random weights, against `jaxrl plan`. Each run has its own process."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from shapes import CLASSIFIER, SHAPES

import jaxrl
from jaxrl.cli.doctor.random_model import CONTROLS, write_random_model
from jaxrl.engine.hardware import read_devices
from jaxrl.trainer.planner import Plan

GIB = 2**30
TEMPLATE_TOKENS = 3


class Case(NamedTuple):
    shape: str
    prompt: int
    settings: str
    has_reward_model: bool = False


CASES = {
    "ppo-0.5b": Case("qwen2.5-0.5b", 112, "train.batch_size=8 rollout.max_new_tokens=16 algorithm.epochs=1", True),
    "xpo-7b-nf4": Case(
        "qwen2.5-7b", 6, "algorithm.name=xpo model.quantization=nf4 train.batch_size=1 rollout.max_new_tokens=2"
    ),
}


def write_job(folder: Path, case: Case) -> Path:
    """Every prompt is as long as the config allows, and a random model does not stop."""
    config = SHAPES[case.shape]
    write_random_model(folder / "policy", config, dtype="bfloat16")
    if case.has_reward_model:
        write_random_model(folder / "reward", config | CLASSIFIER, head="score", dtype="bfloat16")
    words = np.random.default_rng(0).integers(len(CONTROLS), config["vocab_size"], (16, case.prompt - TEMPLATE_TOKENS))
    (folder / "prompts.json").write_text(json.dumps([{"prompt": " ".join(map(str, row))} for row in words]))
    job = {
        "device": "cpu",
        "model": {"path": "policy"},
        "data": {"train": "prompts.json", "max_prompt_tokens": case.prompt},
        "rewards": [{"model": "reward"} if case.has_reward_model else {"builtin": "regex", "pattern": "^1"}],
        "train": {"steps": 1, "rehearse": False},
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=list(CASES))
    parser.add_argument("--engines", nargs="+", choices=["jax", "torch"], default=["jax", "torch"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        job = write_job(Path(folder), CASES[arguments.case])
        for engine in arguments.engines:
            settings = [*CASES[arguments.case].settings.split(), f"backend={engine}", f"output_dir={folder}/{engine}"]
            planned = Plan.of(jaxrl.load_config(job, settings), read_devices("cpu")).estimate().peak
            run = subprocess.Popen([sys.executable, "-m", "jaxrl.launch", job, *settings], stdout=sys.stderr)
            _, status, usage = os.wait4(run.pid, 0)
            if status:
                sys.exit(f"The run on {engine} failed.")
            peak = usage.ru_maxrss * 1024
            print(
                f"| {arguments.case} | {engine} | {peak / GIB:.2f} | {planned / GIB:.2f} | {planned / peak:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
