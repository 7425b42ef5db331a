"""`jaxrl eval`."""

import math
from functools import partial

from converters.commands.dispatch import read_job
from jaxrl.api import evaluated_job, run_on_backend
from jaxrl.cli.inference import print_records
from jaxrl.config.arguments import with_evaluated_data
from jaxrl.engine.arrays import Metrics
from jaxrl.errors import log
from jaxrl.formats.stores import local_path
from jaxrl.trainer import standalone_evaluation


def eval(job: list[str], completions: str | None) -> None:
    """Evaluate a job's or run's model, or the one that model.path=... names, and print the figures as JSON."""
    task = partial(standalone_evaluation.run, output=local_path("--completions", completions) if completions else None)
    config = with_evaluated_data(read_job(evaluated_job(job)))
    if metrics := run_on_backend(config, task, "evaluate"):  # only the first rank has them
        log.info(f"\n{_table(metrics)}\n")
        print_records([metrics])


def _table(metrics: Metrics) -> str:
    width, lines = max(len(name.removesuffix("_stderr")) for name in metrics), []
    for name in (name for name in metrics if name.removesuffix("_stderr") not in metrics.keys() - {name}):
        error = metrics.get(f"{name}_stderr", math.nan)
        lines.append(f"{name:{width}} {metrics[name]:8.3f}" + ("" if math.isnan(error) else f" +/- {error:.3f}"))
    return "\n".join(lines)
