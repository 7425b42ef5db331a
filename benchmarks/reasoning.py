"""The `word-problems` recipe on three seeds, and TRL's GRPO with the same settings on the first of them."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from experiments import change, command, evaluated, evaluations, parse_arguments, read_rows, subplots
from numpy.lib.stride_tricks import sliding_window_view
from runner import HERE, KEEP_FREED_MEMORY, QUIET

from jaxrl.formats.files import Record

RECIPE, SEEDS = "word-problems", (0, 1, 2)
WINDOW = 4  # steps in each point of the plot


def plot(runs: dict[str, list[Record]], path: Path) -> None:
    accuracy = f"accuracy of the samples, over {WINDOW} steps"
    figure, row = subplots(("sampled tokens", accuracy), ("seconds of training", accuracy))
    for axes, spent in zip(row, ("tokens", "seconds"), strict=True):
        for name, steps in runs.items():
            x = np.cumsum([step[spent] for step in steps])[WINDOW - 1 :]
            y = sliding_window_view([step["reward"] for step in steps], WINDOW).mean(-1)
            axes.plot(x, y, label=name, **{"color": "black", "linestyle": "--"} if "TRL" in name else {})
        axes.set_xlim(left=0)
    row[0].legend(frameon=False, loc="lower right")
    figure.savefig(path)


def main() -> None:
    folder, shared = parse_arguments(__doc__, "runs/reasoning")
    steps, held_out, shared = {}, {}, [*shared, "model.dtype=float32"]  # as TRL's side is
    for seed in SEEDS:
        name, run = f"jaxrl, seed {seed}", folder / f"seed-{seed}"
        command("train", RECIPE, f"train.seed={seed}", *shared, f"output_dir={run}")
        steps[name], held_out[name] = read_rows(run / "metrics.jsonl"), evaluations(run / "eval_samples.jsonl")

    name, run = f"TRL, seed {SEEDS[0]}", folder / "trl"
    if not (run / "metrics.jsonl").exists():
        line = [sys.executable, HERE / "reasoning_in_trl.py", RECIPE, str(SEEDS[0]), run]
        subprocess.run(line, check=True, env=os.environ | KEEP_FREED_MEMORY | QUIET)
    before = next(iter(held_out.values()))[0]  # greedy, so the same for every seed
    after = evaluated(folder / "trl-held-out.jsonl", RECIPE, f"model.path={run / 'final'}", *shared)
    steps[name], held_out[name] = read_rows(run / "metrics.jsonl"), [before, after]
    plot(steps, folder / "reasoning.png")

    for name, (before, *_, after) in held_out.items():
        tokens, seconds = (sum(step[key] for step in steps[name]) for key in ("tokens", "seconds"))
        print(f"{name}: {change(before, after, 'reward')}, from {tokens:,} tokens in {seconds:.0f} seconds.")
    print(f"The plot is {folder / 'reasoning.png'}.")


if __name__ == "__main__":
    main()
