"""The `word-problems` recipe, and TRL's GRPO with the same settings, each on three seeds."""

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
STYLES = {"jaxrl": {"color": "C0"}, "TRL": {"color": "C1", "linestyle": "--"}}


def plot(runs: dict[tuple[str, int], list[Record]], path: Path) -> None:
    accuracy = f"accuracy of the samples, over {WINDOW} steps"
    figure, row = subplots(("sampled tokens", accuracy), ("seconds of training", accuracy))
    for axes, spent in zip(row, ("tokens", "seconds"), strict=True):
        for (trainer, seed), steps in runs.items():
            x = np.cumsum([step[spent] for step in steps])[WINDOW - 1 :]
            y = sliding_window_view([step["reward"] for step in steps], WINDOW).mean(-1)
            axes.plot(x, y, label=trainer if seed == SEEDS[0] else None, **STYLES[trainer])
        axes.set_xlim(left=0)
    row[0].legend(frameon=False, loc="upper left")
    figure.savefig(path)


def main() -> None:
    folder, shared = parse_arguments(__doc__, "runs/reasoning")
    steps, held_out, shared = {}, {}, [*shared, "model.dtype=float32"]  # as TRL's side is
    for seed in SEEDS:
        name, run = ("jaxrl", seed), folder / f"seed-{seed}"
        command("train", RECIPE, f"train.seed={seed}", *shared, f"output_dir={run}")
        steps[name], held_out[name] = read_rows(run / "metrics.jsonl"), evaluations(run / "eval_samples.jsonl")

    before = held_out["jaxrl", SEEDS[0]][0]  # greedy, so the same for every seed
    for seed in SEEDS:
        name, run = ("TRL", seed), folder / f"trl-seed-{seed}"
        if not (run / "metrics.jsonl").exists():
            line = [sys.executable, HERE / "reasoning_in_trl.py", RECIPE, str(seed), run]
            subprocess.run(line, check=True, env=os.environ | KEEP_FREED_MEMORY | QUIET)
        after = evaluated(run / "held-out.jsonl", RECIPE, f"model.path={run / 'final'}", *shared)
        steps[name], held_out[name] = read_rows(run / "metrics.jsonl"), [before, after]
    plot(steps, folder / "reasoning.png")

    for (trainer, seed), (before, *_, after) in held_out.items():
        tokens, seconds = (sum(step[key] for step in steps[trainer, seed]) for key in ("tokens", "seconds"))
        gain = change(before, after, "reward")
        print(f"{trainer}, seed {seed}: {gain}, from {tokens:,} tokens in {seconds:.0f} seconds.")
    print(f"The plot is {folder / 'reasoning.png'}.")


if __name__ == "__main__":
    main()
