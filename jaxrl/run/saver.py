"""The checkpoints of a run that is under way: one is written at a time, and only then are old ones removed."""

import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, wait
from statistics import fmean

from jaxrl.run.checkpoints import WriteFailed
from jaxrl.run.folder import RunFolder
from jaxrl.run.logs import Record

log = logging.getLogger(__name__)

# The best checkpoint is chosen by the first of these that a run logs. 1 means that higher is better.
MEASURES = {"eval/reward": 1, "eval/loss": -1, "reward": 1, "loss": -1}
AVERAGED_STEPS = 10  # for a training metric, which is noisy


class Saver:
    """Starts each checkpoint, and sees it through.

    One failed write is a warning, since the disk may be cleared in time. A second in a row ends the run.
    """

    def __init__(self, folder: RunFolder, save: Callable[[int], Future[None]], saved: int, keep: int | str) -> None:
        self._folder, self._save, self.saved, self._keep = folder, save, saved, keep
        self._pending: tuple[int, Future[None]] | None = None
        self._has_failed = False

    def start(self, step: int) -> None:
        self._finish()
        try:
            written = self._save(step)
        except WriteFailed as error:
            (written := Future[None]()).set_exception(error)
        written.add_done_callback(_warn_of_failure)
        self._pending = step, written

    def check(self) -> None:
        if self._pending and self._pending[1].done():
            self._finish()

    def secure(self, step: int) -> None:
        """Returns once `step` is on the disk."""
        self._finish()
        while self.saved < step:
            self.start(step)
            self._finish()

    def close(self) -> None:
        if self._pending:
            wait([self._pending[1]])

    def _finish(self) -> None:
        if not self._pending:
            return
        (step, written), self._pending = self._pending, None
        try:
            written.result()
        except WriteFailed as error:
            if self._has_failed:
                kept = f"from step {self.saved}" if self.saved else "from the start"
                raise WriteFailed(f"{error} Make room there. The same command then goes on {kept}.") from None
            self._has_failed = True
        else:
            self.saved, self._has_failed = step, False
            self._remove_old()

    def _remove_old(self) -> None:
        checkpoints = self._folder.checkpoints
        steps = [step for step in checkpoints.steps() if step <= self.saved]  # any later ones are damaged
        if isinstance(self._keep, int) and len(steps) > self._keep:
            for step in set(steps[: -self._keep]) - {best_step(self._folder.metrics.read(), steps)}:
                checkpoints.remove(step)


def _warn_of_failure(written: Future[None]) -> None:
    if error := written.exception():
        log.warning(f"{error}")


def best_step(metrics: Iterable[Record], steps: Sequence[int]) -> int | None:
    rows = {row["step"]: row for row in metrics if any(0 <= step - row["step"] < AVERAGED_STEPS for step in steps)}
    for name, sign in MEASURES.items():
        span = 1 if name.startswith("eval/") else AVERAGED_STEPS
        recent = {step: [rows.get(step - back, {}).get(name) for back in range(span)] for step in steps}
        if logged := [step for step in steps if recent[step][0] is not None]:
            return max((sign * fmean(value for value in recent[step] if value is not None), step) for step in logged)[1]
    return None
