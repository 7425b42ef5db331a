"""`jaxrl report`."""

from pathlib import Path

from jaxrl.errors import InputError
from jaxrl.run.report.page import write_report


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
