"""Runs one workload in TRL and in each of jaxrl's engines, one process after another, and prints their ratios."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import mean
from typing import Any

from random_inputs import write_inputs
from workload import Workload

SHAPES = ("qwen2.5-0.5b", "qwen2.5-7b")
HERE = Path(__file__).parent
# jaxrl has glibc keep freed memory when it runs on a CPU. These give TRL the same.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_ARENA_MAX": "1"}
COLUMNS = ("Work", "Trainer", "Step, s", "Tokens a step", "Peak GiB", "Speed", "Memory", "Compiling, s")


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
    parser.add_argument("--steps", type=int, default=4, help="the first is a warm-up (default: 4)")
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
    lines, notes = [row(*COLUMNS), row(*["---"] * len(COLUMNS))], []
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
                cache = f"{folder}/compiled-{algorithm}"  # an empty one, so that compiling is measured
                run(sys.executable, "jaxrl_side.py", engine, algorithm, folder, JAX_COMPILATION_CACHE_DIR=cache)
            lines += table_rows(folder, algorithm, ["trl", *arguments.engines])
            if len(arguments.engines) == 2 and work.dtype == "float32":
                notes.append(agreement(folder, algorithm))
    print("\n".join([*lines, "", *notes]))


def agreement(folder: Path, algorithm: str) -> str:
    """Both engines ran one config from one seed."""

    def rows(log: str) -> list[tuple[dict[str, Any], ...]]:
        texts = [(folder / f"{engine}-{algorithm}" / log).read_text() for engine in ("jax", "torch")]
        return list(zip(*(map(json.loads, text.splitlines()) for text in texts), strict=True))

    same = [ours["completion"] == theirs["completion"] for ours, theirs in rows("samples.jsonl")]
    gap, name = max(
        (abs(ours[name] - theirs[name]), name)
        for ours, theirs in rows("metrics.jsonl")
        for name in ours
        if "second" not in name
    )
    answers = f"{sum(same)} of {len(same)} logged answers are the same"
    return f"{algorithm.upper()} on the two engines: {answers}, and metrics differ by at most {gap:.1e} ({name})."


def table_rows(folder: Path, algorithm: str, sides: list[str]) -> list[str]:
    """The ratios are to the first side."""
    results = [json.loads((folder / f"{side}-{algorithm}.json").read_text()) for side in sides]
    rows, peer = [], results[0]
    for side, result in zip(sides, results, strict=True):
        later, peak = mean(result["seconds"][1:]), result["peak_gib"]
        figures = (f"{later:.3g}", f"{mean(result['tokens'][1:]):.0f}", f"{peak:.1f}")
        ratios = (f"{mean(peer['seconds'][1:]) / later:.1f}x", f"{peak / peer['peak_gib']:.0%}")
        compiling = f"{result['compiling']:.0f}" if side == "jax" else ""
        rows.append(row(algorithm.upper(), "TRL" if side == "trl" else f"jaxrl, {side}", *figures, *ratios, compiling))
    return rows


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    main()
