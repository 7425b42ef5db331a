"""Runs one workload in TRL and in each of jaxrl's engines, one process after another, and prints their ratios."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean

from random_inputs import SHAPES, write_inputs
from workload import Workload

HERE = Path(__file__).parent
# jaxrl has glibc keep freed memory when it runs on a CPU. These give TRL the same.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_ARENA_MAX": "1"}
COLUMNS = ("Work", "Trainer", "First step, s", "Later steps, s", "Tokens a step", "Peak GiB", "Speed", "Memory")


def run(python: str, script: str, *arguments: object, **variables: str) -> None:
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}
    command = [python, str(HERE / script), *map(str, arguments)]
    subprocess.run(command, env=os.environ | quiet | variables, stdout=sys.stderr, check=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    shapes = " or ".join(SHAPES)
    parser.add_argument("data", help=f"a JSON array of alpaca rows for SmolLM2, or {shapes} for random weights")
    parser.add_argument("--trl-python", required=True, help="the Python of an environment with trl==1.12.0")
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu", help="one device of this kind")
    parser.add_argument("--engines", nargs="+", choices=["jax", "torch"], default=["jax", "torch"])
    parser.add_argument("--algorithms", nargs="+", choices=["ppo", "xpo"], default=["ppo", "xpo"])
    parser.add_argument("--steps", type=int, default=4, help="the first is reported apart (default: 4)")
    parser.add_argument("--prompts", type=int, default=Workload.prompts_per_step, help="in each step")
    parser.add_argument("--new-tokens", type=int, default=Workload.new_tokens)
    parser.add_argument("--trl-micro-batch", type=int, default=Workload.trl_micro_batch)
    parser.add_argument("--tune-trl-malloc", action="store_true", help="give TRL jaxrl's glibc settings")
    arguments = parser.parse_args()
    if arguments.steps < 2 or not (arguments.data in SHAPES or Path(arguments.data).is_file()):
        parser.error("give an existing data file or a known shape, and at least 2 steps")
    if arguments.prompts % arguments.trl_micro_batch:
        parser.error("--trl-micro-batch must divide --prompts")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    lines = [row(*COLUMNS), row(*["---"] * len(COLUMNS))]
    with tempfile.TemporaryDirectory() as name:
        folder, is_random = Path(name), arguments.data in SHAPES
        sizes = (arguments.prompts, arguments.new_tokens, arguments.trl_micro_batch)
        work = Workload(arguments.steps, arguments.device, f"{folder}/policy" if is_random else Workload.model, *sizes)
        work.save(folder)
        if is_random:
            write_inputs(arguments.data, work, folder)
        else:
            run(arguments.trl_python, "make_inputs.py", arguments.data, folder)
        for algorithm in arguments.algorithms:
            malloc = KEEP_FREED_MEMORY if arguments.tune_trl_malloc else {}
            run(arguments.trl_python, "trl_side.py", "trl", algorithm, folder, **malloc)
            for engine in arguments.engines:
                cache = f"{folder}/compiled-{algorithm}"  # an empty one, so that compiling is in the figures
                run(sys.executable, "jaxrl_side.py", engine, algorithm, folder, JAX_COMPILATION_CACHE_DIR=cache)
            lines += table_rows(folder, algorithm, ["trl", *arguments.engines])
    print("\n".join(lines))


def table_rows(folder: Path, algorithm: str, sides: list[str]) -> list[str]:
    """The ratios are to the first side."""
    results = [json.loads((folder / f"{side}-{algorithm}.json").read_text()) for side in sides]
    rows, peer = [], results[0]
    for side, result in zip(sides, results, strict=True):
        later, peak = mean(result["seconds"][1:]), result["peak_gib"]
        figures = (f"{result['seconds'][0]:.1f}", f"{later:.3g}", f"{mean(result['tokens'][1:]):.0f}", f"{peak:.1f}")
        ratios = (f"{mean(peer['seconds'][1:]) / later:.1f}x", f"{peak / peer['peak_gib']:.0%}")
        rows.append(row(algorithm.upper(), "TRL" if side == "trl" else f"jaxrl, {side}", *figures, *ratios))
    return rows


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
