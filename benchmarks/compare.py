"""Runs the reference workload in TRL and in jaxrl, one process after another, and prints their ratios."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

HERE = Path(__file__).parent
# jaxrl has glibc keep freed memory when it runs on a CPU. These give TRL the same.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_ARENA_MAX": "1"}


def run(python: str, script: str, *arguments: object, **variables: str) -> None:
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
    command = [python, str(HERE / script), *map(str, arguments)]
    subprocess.run(command, env=os.environ | quiet | variables, stdout=sys.stderr, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a JSON array of rows with `instruction` and `input` (alpaca)")
    parser.add_argument("--trl-python", required=True, help="the Python of an environment with trl==1.12.0")
    parser.add_argument("--steps", type=int, default=4, help="the first is reported apart (default: 4)")
    parser.add_argument("--tune-trl-malloc", action="store_true", help="give TRL jaxrl's glibc settings")
    arguments = parser.parse_args()
    if arguments.steps < 2 or not arguments.data.is_file():
        parser.error("give an existing data file, and at least 2 steps")

    lines = ["| Work | Trainer | First step, s | Later steps, s | Tokens a step | Peak memory, GiB |", "|---" * 6 + "|"]
    with tempfile.TemporaryDirectory() as folder:
        run(arguments.trl_python, "make_inputs.py", arguments.data, folder, arguments.steps)
        for algorithm in ("ppo", "xpo"):
            job = (algorithm, folder, arguments.steps)
            run(arguments.trl_python, "trl_side.py", *job, **(KEEP_FREED_MEMORY if arguments.tune_trl_malloc else {}))
            # An empty compile cache, so that compiling is in the figures.
            run(sys.executable, "jaxrl_side.py", *job, JAX_COMPILATION_CACHE_DIR=f"{folder}/compiled-{algorithm}")
            lines += table_rows(Path(folder), algorithm)
    print("\n".join(lines))


def table_rows(folder: Path, algorithm: str) -> list[str]:
    rows, figures = [], []
    for side in ("trl", "jaxrl"):
        result = json.loads((folder / f"{side}-{algorithm}.json").read_text())
        first, later, peak = result["seconds"][0], mean(result["seconds"][1:]), result["peak_gib"]
        tokens = mean(result["tokens"][1:])
        rows.append(f"| {algorithm.upper()} | {side} | {first:.1f} | {later:.1f} | {tokens:.0f} | {peak:.2f} |")
        figures.append((first, later, tokens, peak))
    first, later, tokens, peak = (ours / theirs for theirs, ours in zip(*figures, strict=True))
    return [*rows, f"| | ratio | {1 / first:.1f}x as fast | {1 / later:.1f}x as fast | {tokens:.0%} | {peak:.0%} |"]


if __name__ == "__main__":
    main()
