"""How many more steps a second rollout.max_staleness gives, where sampling takes as long as training.

The server is paced_server.py, in a process of its own. All else is a real run with LoRA on a model with random weights.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
from runner import HERE, ONE_DEVICE, positive
from shapes import decoder
from tables import table
from workload import ENGINES, GROUP_SIZE

import jaxrl
from jaxrl.cli.doctor.random_model import CONTROLS, write_random_model

COMPLETIONS, PROMPT_TOKENS, NEW_TOKENS, VOCABULARY = 16, 16, 96, 1024
MODEL = decoder("Llama", VOCABULARY, 256, 768, 4, 4, 2)
GROUP_SIZES = {"ppo": 1, "grpo": GROUP_SIZE}
STALENESSES, WARM_UP = (0, 1, 2), 3  # steps, in which JAX compiles and the rollouts get ahead
COLUMNS = ("Engine", "Algorithm", "Staleness", "Sampling, s", "Training, s", "Waiting, s", "Steps/s", "Against 0")


class Timed(NamedTuple):
    """The seconds of a mean step: all of it, and its wait for the rollout."""

    step: float
    waiting: float

    @property
    def training(self) -> float:
        return self.step - self.waiting


@contextmanager
def paced_server(model: Path, rollout_seconds: float) -> Iterator[str]:
    command = [sys.executable, HERE / "paced_server.py", model, str(rollout_seconds / (COMPLETIONS * NEW_TOKENS))]
    variables = os.environ | {"PYTHONPATH": str(HERE.parent), "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        yield server.stdout.readline().strip()


def ones(completions: list[str]) -> list[int]:
    return [text.count("1") for text in completions]


def time_steps(arguments: argparse.Namespace, model: Path, algorithm: str, staleness: int, sampling: float) -> Timed:
    ends, waits, steps = [], [], WARM_UP + arguments.steps

    def note(row: dict[str, Any]) -> bool:
        ends.append(time.perf_counter())
        waits.append(row["seconds/rollout"])
        return row["step"] == steps

    words = np.random.default_rng(0).integers(len(CONTROLS), VOCABULARY, (256, PROMPT_TOKENS))
    group = GROUP_SIZES[algorithm]
    with paced_server(model, sampling) as url, tempfile.TemporaryDirectory() as folder:
        job = {
            "algorithm": {"name": algorithm} | ({"group_size": group} if group > 1 else {}),
            "backend": arguments.sides[0],
            "device": arguments.device,
            "model": {"path": str(model), "dtype": "float32", "lora": {"rank": 8}},
            "rollout": {"server": url, "max_staleness": staleness, "max_new_tokens": NEW_TOKENS},
            # It is stopped early, since a run's last steps start no rollouts.
            "train": {
                "steps": 2 * steps,
                "save_every": 2 * steps,
                "batch_size": COMPLETIONS // group,
                "rehearse": False,
            },
            "output_dir": f"{folder}/run",
        }
        jaxrl.train(job, data=[{"prompt": " ".join(map(str, x))} for x in words], rewards=[ones], callbacks=[note])
    return Timed((ends[-1] - ends[WARM_UP - 1]) / arguments.steps, mean(waits[WARM_UP:]))


def measure(arguments: argparse.Namespace, model: Path) -> None:
    write_random_model(model, MODEL)
    rows = []
    for algorithm in arguments.algorithms:
        timed = partial(time_steps, arguments, model, algorithm)
        sampling = timed(0, sampling=0).training
        runs = {staleness: timed(staleness, sampling) for staleness in STALENESSES}
        for staleness, run in runs.items():
            figures = (f"{x:.2f}" for x in (sampling, run.training, run.waiting, 1 / run.step))
            rows.append((arguments.sides[0], algorithm, str(staleness), *figures, f"{runs[0].step / run.step:.2f}x"))
    print(table(COLUMNS, rows), end="\n\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", choices=ENGINES, default=ENGINES, help="each runs in its own process")
    parser.add_argument("--algorithms", nargs="+", choices=GROUP_SIZES, default=list(GROUP_SIZES))
    parser.add_argument("--steps", type=positive, default=8, help="that are timed in each run (default: 8)")
    parser.add_argument("--device", choices=["cpu", "gpu", "tpu"], default="cpu", help="one device of this kind")
    arguments = parser.parse_args()
    os.environ.update(ONE_DEVICE)
    if len(arguments.sides) == 1:
        with tempfile.TemporaryDirectory() as folder:
            measure(arguments, Path(folder, "model"))
    else:
        for side in arguments.sides:
            subprocess.run([sys.executable, *sys.argv, "--sides", side], check=True)


if __name__ == "__main__":
    main()
