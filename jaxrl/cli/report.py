"""`jaxrl report`."""

from pathlib import Path

from jaxrl.errors import as_input_error, log
from jaxrl.run.folder import RunFolder
from jaxrl.run.report.page import write_report


def report(runs: list[str], output: str | None) -> None:
    """Write the HTML report of a run, or of several laid over each other."""
    folders = [Path(run).expanduser() for run in runs]
    default = folders[0] / "report.html" if len(runs) == 1 else "comparison.html"
    path = Path(output or default).expanduser()
    with as_input_error(f"Cannot write {path}", OSError):
        write_report(folders, path)
    for folder in folders:
        for file in RunFolder(str(folder)).logs:
            file.warn_of_damage()
    log.result(str(path))
