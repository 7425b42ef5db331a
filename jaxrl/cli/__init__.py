"""The `jaxrl` command, and the arguments of its subcommands."""

from argparse import ArgumentParser
from collections.abc import Sequence

from converters.commands.dispatch import add_command, add_job_command, dispatch, read_job
from converters.commands.parser import SUMMARY, add_converter
from jaxrl import api
from jaxrl.cli import check, evaluate, generate, plan, report, score
from jaxrl.cli.doctor.checks import CHECKS
from jaxrl.cli.doctor.command import doctor
from jaxrl.engine.hardware import KINDS


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser("jaxrl", description="RLHF for language models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    add_job_command(commands, train)
    add_job_command(commands, check.check)

    command = add_job_command(commands, evaluate.eval)
    command.add_argument("--completions", metavar="FILE", help="write each completion and its figures as JSON lines")

    command = add_job_command(commands, plan.plan)
    command.add_argument("--devices", help=f"such as 8xa100-80gb, or 8x48gb. The kinds are {', '.join(KINDS)} and cpu")

    for function, keys in ((generate.generate, generate.KEYS), (score.score, score.KEYS)):
        command = add_command(commands, function)
        command.add_argument("model", help="a hub id or folder, an adapter, or a run's final folder or checkpoint")
        command.add_argument("data", help="a data file, or - for standard input")
        command.add_argument("overrides", nargs="*", default=[], metavar="key.sub=value", help=", ".join(keys))

    command = add_command(commands, report.report)
    command.add_argument("runs", nargs="+", metavar="RUN", help="a run folder")
    command.add_argument("-o", "--output", help="default: the run's report.html, or for several comparison.html")

    command = add_command(commands, doctor)
    command.add_argument("--backend", choices=["jax", "torch"], help="test one engine (default: both)")
    command.add_argument("--device", choices=["auto", "cpu", "gpu", "tpu", "npu"], default="auto")
    command.add_argument("--only", action="append", choices=CHECKS, help="run this check alone. It may be repeated")
    command.add_argument("overrides", nargs="*", default=[], metavar="cluster.key=value", help="as for a job")

    add_converter(commands.add_parser("convert", help=SUMMARY))
    return dispatch(parser, argv)


def train(job: list[str]) -> None:
    """Train a model. The same command run again resumes from the newest checkpoint."""
    api.train(read_job(job))
