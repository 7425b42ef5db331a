"""`jaxrl report`."""

from pathlib import Path

from converters.commands.dispatch import Commands, add_command
from jaxrl.errors import InputError
from jaxrl.run.report.page import write_report


def register(commands: Commands) -> None:
    command = add_command(commands, report)
    command.add_argument("runs", nargs="+", metavar="RUN", help="a run folder")
    command.add_argument("-o", "--output", help="default: the run's report.html, or for several comparison.html")


def report(runs: list[str], output: str | None) -> None:
    """Write the HTML report of a run, or of several laid over each other."""
    folders = [Path(run).expanduser() for run in runs]
    default = folders[0] / "report.html" if len(runs) == 1 else "comparison.html"
    path = Path(output or default).expanduser()
    try:
        write_report(folders, path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    print(path)
