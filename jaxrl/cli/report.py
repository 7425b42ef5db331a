"""`jaxrl report`."""

from jaxrl.errors import InputError, as_input_error, log
from jaxrl.formats.stores import is_url, local_path
from jaxrl.run.folder import IDENTITY_FILE, RunFolder
from jaxrl.run.reading import read_run
from jaxrl.run.report.page import write_report
from jaxrl.run.stored_folder import OUTLINE


def report(runs: list[str], output: str | None) -> None:
    """Write the HTML report of a run, or of several laid over each other."""
    stored = {run: read_run("report", run, OUTLINE.pattern) for run in filter(is_url, runs)}
    if empty := [run for run, folder in stored.items() if not folder.holds_run]:
        raise InputError(f"{empty[0]} is not a run folder: it has no {IDENTITY_FILE}.")
    folders = [stored[run].path if run in stored else local_path("report", run) for run in runs]
    default = "comparison.html" if len(runs) > 1 else "report.html" if stored else folders[0] / "report.html"
    path = local_path("--output", output or default)
    with as_input_error(f"Cannot write {path}", OSError):
        write_report(folders, path)
    for folder in folders:
        for file in RunFolder(str(folder)).logs:
            file.warn_of_damage()
    log.result(str(path))
