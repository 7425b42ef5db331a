"""Runs the sides of a benchmark, each in a process of its own and in its own environment."""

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
from importlib.metadata import version
from pathlib import Path
from typing import Any

from workload import ALL_ROWS, OLD, PEERS, RESULT, ROWS, Workload, read_rows, write_rows

HERE = Path(__file__).resolve().parent
RANDOM_SHAPES = ("qwen2.5-0.5b", "qwen2.5-7b", "mid-qwen3-moe", "mid-qwen3.5", "small")
# jaxrl has glibc keep freed memory when it runs on a CPU. These give a peer the same.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_ARENA_MAX": "1"}
ONE_DEVICE = {name: os.environ.get(name, "0").split(",")[0] for name in ("CUDA_VISIBLE_DEVICES", "TPU_VISIBLE_CHIPS")}
ONE_DEVICE |= dict.fromkeys(("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_PROCESS_BOUNDS"), "1,1,1")
QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1"}

Result = dict[str, Any]


class NoInputs(SystemExit):
    """A work's models or rows could not be written."""


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def parse_arguments(
    parser: argparse.ArgumentParser, sides: Sequence[str], shapes: Sequence[str] = RANDOM_SHAPES
) -> argparse.Namespace:
    """Adds the options that the benchmarks on a data file share, and parses the command line."""
    random = f", or for random weights one of {', '.join(shapes)}" if shapes else ""
    parser.add_argument("data", help=f"a JSON array of alpaca rows{random}")
    parser.add_argument("--sides", nargs="+", choices=sides, help="those to run (default: all that are set up)")
    parser.add_argument("--old", type=Path, help="an older checkout of jaxrl, for the sides that begin with `old-`")
    parser.add_argument(
        "--python", action="append", default=[], metavar="SIDE=PATH", help="a side's Python (default: this one)"
    )
    parser.add_argument("--device", choices=["cpu", "gpu", "tpu"], default="cpu", help="one device of this kind")
    arguments = parser.parse_args()
    arguments.python = dict(setting.partition("=")[::2] for setting in arguments.python)
    arguments.sides = arguments.sides or [side for side in sides if _is_set_up(side, arguments)]
    if not (arguments.data in shapes or Path(arguments.data).is_file()):
        parser.error(f"'{arguments.data}' is not a file{' or a known shape' * bool(shapes)}")
    if missing := [path for side, path in arguments.python.items() if side in sides and not Path(path).is_file()]:
        parser.error(f"--python: '{missing[0]}' is not a program")
    if any(side.startswith(OLD) for side in arguments.sides) and not arguments.old:
        parser.error("the older checkout's sides need --old")
    if arguments.old and not (arguments.old / "jaxrl" / "__init__.py").is_file():
        parser.error(f"--old: {arguments.old} is not a checkout of jaxrl")
    if arguments.device == "tpu" and not all("jax" in side for side in arguments.sides):
        parser.error("a TPU needs --sides jax")
    return arguments


def _is_set_up(side: str, arguments: argparse.Namespace) -> bool:
    if side == "jax-0.10" and side not in arguments.python:  # this environment's, if `jax` has another
        has_other = not Path(arguments.python.get("jax", sys.executable)).absolute().is_relative_to(sys.prefix)
        return has_other and version("jax").startswith("0.10.")
    return side in arguments.python if side == "tunix" else bool(arguments.old) or not side.startswith(OLD)


class Runner:
    """One work, whose inputs are in a folder."""

    def __init__(self, work: Workload, folder: Path, pythons: dict[str, str], old: Path | None) -> None:
        self.work, self.folder, self._pythons, self._old = work, folder, pythons, old
        self.failed: list[str] = []

    def choose_rows(self, batch: int, batches: int = 1) -> None:
        """Has the sides read these batches of the rows. With one, each has the same rows in every step."""
        rows, size = read_rows(self.folder / ALL_ROWS), self.work.prompts
        if len(rows) < (batch + batches) * size:
            sys.exit(f"The data has too few short rows for {batch + batches} batches of {size}.")
        write_rows(self.folder / ROWS, rows[batch * size : (batch + batches) * size])

    def command(self, side: str, *arguments: object) -> dict[str, Any]:
        """The arguments of `subprocess.Popen` that run Python as this side."""
        variables = dict(os.environ) | ONE_DEVICE | QUIET
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # or a start would include compiling the libraries' source
        # Empty before the side's first run, and then as the cache that jaxrl would keep by itself.
        variables["JAX_COMPILATION_CACHE_DIR"] = str(self.folder / f"compiled-{side}")
        variables["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"
        if side not in PEERS:
            variables["PYTHONPATH"] = str(self._old.resolve() if self._old and side.startswith(OLD) else HERE.parent)
        if self.work.device == "cpu":  # or JAX would also start each accelerator plug-in that is installed
            variables |= {"JAX_PLATFORMS": "cpu"} | (KEEP_FREED_MEMORY if side in PEERS else {})
        python = Path(self._pythons.get(side.removeprefix(OLD), sys.executable)).absolute()
        return {"args": [python, *map(str, arguments)], "env": variables, "stdout": sys.stderr, "cwd": self.folder}

    def run(self, side: str, script: str | None = None, timeout: float | None = None) -> Result | None:
        """Returns a side's result. One that fails, or runs out of time, does not stop the others."""
        script = script or {"tunix": "tunix_side.py"}.get(side, "trl_side.py" if side in PEERS else "jaxrl_side.py")
        started = time.monotonic()
        try:
            subprocess.run(**self.command(side, HERE / script, side, self.folder), timeout=timeout, check=True)
        except subprocess.SubprocessError as error:
            self.failed.append(side + " ran out of time" * isinstance(error, subprocess.TimeoutExpired))
            return None
        print(f"{side} took {time.monotonic() - started:.0f} s.", file=sys.stderr)
        return json.loads((self.folder / RESULT).read_text())


@contextmanager
def running(
    data: str,
    work: Workload,
    pythons: dict[str, str] | None = None,
    old: Path | None = None,
    timeout: float | None = None,
) -> Iterator[Runner]:
    """Writes a work's inputs to a temporary folder, from a data file or the name of a shape."""
    with tempfile.TemporaryDirectory() as name:
        folder, is_random = Path(name), data in RANDOM_SHAPES
        if is_random or work.has_tools:
            work = replace(work, model=str(folder / "policy"))
        work.save(folder)
        runner = Runner(work, folder, pythons or {}, old)
        script, source = ("random_inputs.py", data) if is_random else ("make_inputs.py", Path(data).resolve())
        try:
            subprocess.run(**runner.command("torch", HERE / script, source, folder), timeout=timeout, check=True)
        except subprocess.SubprocessError:
            raise NoInputs(f"The inputs could not be made from {data}.") from None
        runner.choose_rows(0)
        yield runner
