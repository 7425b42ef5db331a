"""What the experiments on real weights share. Each runs jaxrl's own commands, and reuses those that have finished."""

import argparse
import runpy
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from workload import read_rows

from jaxrl.formats.files import Record, as_lines
from jaxrl.run.figures import mean_and_error, paired_changes
from jaxrl.run.summary import whole_evaluations

JAXRL = (sys.executable, "-c", "import sys, jaxrl.cli; sys.exit(jaxrl.cli.main())")


def parse_arguments(description: str | None, output: str) -> tuple[Path, list[str]]:
    """The experiment's folder, and the settings for each of its commands."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--output", type=Path, default=Path(output))
    parser.add_argument("--backend", default="auto")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    return arguments.output, [f"backend={arguments.backend}"]


def command(*arguments: object, output: Path | None = None) -> None:
    """Runs a jaxrl command. With an `output`, that file gets what it prints, and it is skipped if the file exists."""
    if output and output.exists():
        return
    started, words = time.monotonic(), list(map(str, arguments))
    printed = subprocess.run([*JAXRL, *words], check=True, stdout=subprocess.PIPE if output else None).stdout
    if output:
        output.write_bytes(printed)
    print(f"`jaxrl {' '.join(words[:2])}` took {time.monotonic() - started:.0f} seconds.", flush=True)


def rows_of(sets: list[Any]) -> list[Record]:
    """The rows of a recipe's data.train or data.eval, which names one function."""
    file, _, function = sets[0].rpartition(":")
    return runpy.run_path(file)[function]()


def write_rows(path: Path, rows: Iterable[Record]) -> Path:
    path.write_text(as_lines(rows), encoding="utf-8")
    return path


def evaluations(path: Path) -> list[list[Record]]:
    """The records of each evaluation in a file like a run's eval_samples.jsonl."""
    return [evaluation.records for evaluation in whole_evaluations(read_rows(path))]


def evaluated(output: Path, *job: object) -> list[Record]:
    """The records of `jaxrl eval`, which `output` keeps."""
    command("eval", *job, "--completions", output, output=output.with_suffix(".json"))
    return read_rows(output)


def figure(records: list[Record], field: str) -> str:
    return "{:.3f} +/- {:.3f}".format(*mean_and_error(records, field))


def change(before: list[Record], after: list[Record], field: str) -> str:
    paired = figure(paired_changes(before, after, field), field)
    return f"{figure(before, field)} to {figure(after, field)}, a paired change of {paired}"


def subplots(*labels: tuple[str, str]) -> tuple[Any, Any]:
    """A figure, and its axes side by side, each with these labels for x and y."""
    import matplotlib.pyplot as plt

    size = (4 + 3 * len(labels), 4.2)
    plot, (row,) = plt.subplots(1, len(labels), figsize=size, dpi=110, layout="constrained", squeeze=False)
    for axes, (x, y) in zip(row, labels, strict=True):
        axes.set(xlabel=x, ylabel=y)
        axes.spines[["top", "right"]].set_visible(False)
    return plot, row
