"""Follows a run step by step: it warns, feeds the trackers, and keeps report.html fresh."""

import time
from collections.abc import Callable, Iterable
from functools import partial

from jaxrl.config import Config
from jaxrl.errors import log
from jaxrl.formats.files import Record
from jaxrl.run.folder import RunFolder
from jaxrl.run.health import Finding, HealthChecks
from jaxrl.run.report.page import write_report
from jaxrl.run.trackers import start_trackers

REFRESH_SECONDS = 30
TIME_SHARE = 0.02  # the most of a long run's time that goes to its report


class Monitor:
    """Passes each row of metrics to the health checks, the trackers and the report. Their failures only warn."""

    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._folder, self._checks, self._due = folder, HealthChecks(config), 0.0
        settings, earlier = config.model_dump(mode="json"), list(folder.metrics.read())
        self._trackers = start_trackers(config.report_to, folder.path, settings, earlier)
        self._has_ended = False
        for row in earlier:
            self._checks.observe(row)
        _warn(finding for finding in self._checks.findings if not finding.ended)

    def observe(self, row: Record) -> None:
        _warn(self._checks.observe(row))
        self.track(row)
        if time.monotonic() >= self._due:
            self._refresh()

    def track(self, row: Record) -> None:
        for name, tracker in list(self._trackers.items()):
            if not _attempt(f"{name} is off for the rest of this run", partial(tracker.log, row)):
                del self._trackers[name]

    def conclude(self) -> None:
        """Marks the run's proper end. Without it, the trackers show the run as failed."""
        self._has_ended = True
        _warn(self._checks.conclude())

    def close(self) -> None:
        if self._due or any(self._folder.metrics.read()):
            self._refresh()
        for name, tracker in self._trackers.items():
            _attempt(f"{name} did not close", partial(tracker.close, self._has_ended))

    def _refresh(self) -> None:
        started = time.monotonic()
        _attempt("report.html is not up to date", partial(write_report, [self._folder.path], self._folder.report))
        self._due = started + max(REFRESH_SECONDS, (time.monotonic() - started) / TIME_SHARE)


def _warn(findings: Iterable[Finding]) -> None:
    for step, text, is_fault, _ in findings:
        if is_fault:
            log.warning(f"at step {step}: {text}")
        else:
            log.info(f"At step {step}: {text}")


def _attempt(outcome: str, action: Callable[[], object]) -> bool:
    """Whether `action` succeeded. If not, it warns of the `outcome`."""
    try:
        action()
    except Exception as error:
        log.warning(f"{outcome} ({type(error).__name__}: {error}).")
        return False
    return True
