"""Runs the sides of a benchmark, each in a process of its own, and keeps each result as it comes."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from workload import OLD, Workload

HERE = Path(__file__).resolve().parent
RANDOM_SHAPES = ("qwen2.5-0.5b", "qwen2.5-7b", "mid-qwen3-moe", "mid-qwen3.5")
# jaxrl has glibc keep freed memory when it runs on a CPU. These give a peer the same.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_ARENA_MAX": "1"}
ONE_DEVICE = {"CUDA_VISIBLE_DEVICES": "0", "TPU_VISIBLE_CHIPS": "0"}
ONE_DEVICE |= dict.fromkeys(("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_PROCESS_BOUNDS"), "1,1,1")
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}

Result = dict[str, Any]


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def parse_arguments(
    parser: argparse.ArgumentParser, sides: Sequence[str], shapes: Sequence[str] = RANDOM_SHAPES
) -> argparse.Namespace:
    """Adds the options that all benchmarks have, and parses the command line."""
    random = f", or {' or '.join(shapes)} for random weights" if shapes else ""
    parser.add_argument("data", help=f"a JSON array of alpaca rows for SmolLM2{random}")
    parser.add_argument("--sides", nargs="*", choices=sides, help="those to run; with none, print the saved results")
    parser.add_argument("--old", type=Path, help="an older checkout of jaxrl, which runs in this one's environment")
    parser.add_argument("--jax-python", default=sys.executable, help="the Python of an environment with a newer JAX")
    parser.add_argument("--device", choices=["cpu", "gpu", "tpu"], default="cpu", help="one device of this kind")
    parser.add_argument("--results", type=Path, default=HERE.parent / "runs" / "benchmarks", help="where to save them")
    arguments = parser.parse_args()
    if arguments.sides is None:
        arguments.sides = [side for side in sides if arguments.old or not side.startswith(OLD)]
    if not (arguments.data in shapes or Path(arguments.data).is_file()):
        parser.error(f"{arguments.data} is not a file{' or a known shape' * bool(shapes)}")
    if any(side.startswith(OLD) for side in arguments.sides) and not arguments.old:
        parser.error("the older checkout's sides need --old")
    if arguments.old and not (arguments.old / "jaxrl" / "__init__.py").is_file():
        parser.error(f"--old: {arguments.old} is not a checkout of jaxrl")
    if arguments.device == "tpu" and not all(side.endswith("jax") for side in arguments.sides):
        parser.error("a TPU needs --sides jax")
    return arguments


class Runner:
    """Results are saved in a folder that is named after the workload, so a later run can add or repeat one side."""

    def __init__(self, arguments: argparse.Namespace, work: Workload, folder: Path) -> None:
        self._arguments, self.folder, self.failed, self._fresh = arguments, folder, list[str](), set[str]()
        self.work = replace(work, model=f"{folder}/policy") if arguments.data in RANDOM_SHAPES else work
        sizes = f"{work.steps}x{work.prompts_per_step}x{work.new_tokens}{'-mixed' * work.ends_early}"
        self._results = arguments.results / f"{Path(arguments.data).name}-{work.device}-{sizes}"

    def write_inputs(self, has_reward_model: bool) -> None:
        self.work.save(self.folder)
        if self._arguments.data in RANDOM_SHAPES:
            from random_inputs import write_inputs

            write_inputs(self._arguments.data, self.work, self.folder)
        elif self._call(sys.executable, "make_inputs.py", self._arguments.data, self.folder, int(has_reward_model)):
            sys.exit(f"The inputs could not be made from {self._arguments.data}.")

    def run_jaxrl(self, side: str, name: str, script: str = "jaxrl_side.py") -> None:
        python = self._arguments.jax_python if side.endswith("jax") else sys.executable
        checkout = self._arguments.old.resolve() if side.startswith(OLD) else HERE.parent
        cache = f"{self.folder}/compiled-{side}-{name}"  # empty, so compiling is measured
        self._run(python, script, side, name, PYTHONPATH=str(checkout), JAX_COMPILATION_CACHE_DIR=cache)

    def run_peer(self, python: str, name: str, tunes_malloc: bool) -> None:
        self._run(python, "peer_side.py", "peer", name, **KEEP_FREED_MEMORY if tunes_malloc else {})

    def result(self, side: str, name: str) -> Result | None:
        """A side's newest result. Its `version` has the date if an earlier run saved it."""
        if not (file := self._results / f"{side}-{name}.json").exists():
            return None
        result = json.loads(file.read_text())
        if file.name not in self._fresh:
            result["version"] += time.strftime(" (saved %Y-%m-%d %H:%M)", time.localtime(file.stat().st_mtime))
        return result

    def _run(self, python: str, script: str, side: str, name: str, **variables: str) -> None:
        """A side that fails does not stop the others."""
        started, file = time.monotonic(), f"{side}-{name}.json"
        if file in self._fresh:
            return
        if self._call(python, script, side, name, self.folder, **variables):
            self.failed.append(f"{side} {name}")
            return
        self._results.mkdir(parents=True, exist_ok=True)
        (self._results / file).write_bytes((self.folder / file).read_bytes())
        self._fresh.add(file)
        print(f"Saved {self._results / file} after {time.monotonic() - started:.0f} s.", file=sys.stderr)

    def _call(self, python: str, script: str, *arguments: object, **variables: str) -> int:
        if self.work.device == "cpu":  # or JAX would also start each accelerator plug-in that is installed
            variables["JAX_PLATFORMS"] = "cpu"
        command, environment = [python, HERE / script, *map(str, arguments)], ONE_DEVICE | dict(os.environ)
        return subprocess.run(command, env=environment | QUIET | variables, stdout=sys.stderr).returncode


@contextmanager
def running(arguments: argparse.Namespace, work: Workload, has_reward_model: bool = False) -> Iterator[Runner]:
    """Writes the inputs to a temporary folder. At the end, it exits with an error if a side failed."""
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(arguments, work, Path(folder))
        if arguments.sides:
            runner.write_inputs(has_reward_model)
        yield runner
    if runner.failed:
        sys.exit(f"These failed: {', '.join(runner.failed)}.")
