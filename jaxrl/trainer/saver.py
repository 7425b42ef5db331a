"""The checkpoints of a run that is under way: one is written at a time, and only then are old ones removed."""

import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from statistics import fmean

from safetensors import SafetensorError

from jaxrl.engine.arrays import AlgorithmState
from jaxrl.engine.pools import writer
from jaxrl.errors import InputError, log
from jaxrl.formats.files import Record
from jaxrl.run.checkpoints import Checkpoint
from jaxrl.run.checksums import Checksums
from jaxrl.run.eval_history import EvalHistory
from jaxrl.run.folder import RunFolder
from jaxrl.trainer.job import Job

TRAINING_MEASURES = {"reward": 1, "loss": -1}  # the first that is logged counts. 1 means higher is better
AVERAGED_STEPS = 10  # since a training metric is noisy


class WriteFailed(InputError):
    pass


def write_checkpoint(job: Job, folder: RunFolder, step: int) -> Future[None]:
    """Starts to write in the background. The checkpoint's folder gets its name only when all of it is on the disk."""

    @contextmanager
    def as_write_failure() -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:  # Orbax's store raises ValueError
            cause = getattr(error, "strerror", None) or re.sub(r" \[\w[\w ]*=.*", "", str(error), flags=re.DOTALL)
            place = folder.shown(folder.checkpoints)
            raise WriteFailed(f"The checkpoint of step {step} could not be written to {place} ({cause}).") from error

    def complete(
        unfinished: ExitStack, written: Future[None], checksummed: Future[list[Checksums]], state: AlgorithmState
    ) -> None:
        with as_write_failure(), unfinished:
            written.result()
            shards = {name: checksum for own in checksummed.result() for name, checksum in own.items()}
            Checkpoint(scratch).complete(step, job.identity, job.policy, state, shards)

    with as_write_failure(), ExitStack() as unfinished:
        scratch = unfinished.enter_context(folder.new_checkpoint(step))
        written, checksummed = folder.save_shards(step, scratch, job.engine)
        return writer.submit(complete, unfinished.pop_all(), written, checksummed, dict(job.algorithm.state))


class Saver:
    """One failed write is a warning, since the disk may be cleared in time. A second in a row ends the run."""

    def __init__(self, job: Job, folder: RunFolder, history: EvalHistory, saved: int) -> None:
        self._job, self._folder, self._history, self.saved = job, folder, history, saved
        self._pending: tuple[int, Future[None]] | None = None
        self._has_failed = self._is_suspect = False
        self._read_new_metrics, self._metrics = folder.metrics.follow(), list[Record]()

    def start(self, step: int, is_suspect: bool = False) -> None:
        """A checkpoint whose weights may have diverged is suspect, and pushes out no older one."""
        self._finish()
        self._is_suspect = is_suspect
        try:
            written = write_checkpoint(self._job, self._folder, step)
        except WriteFailed as error:
            (written := Future[None]()).set_exception(error)
        written.add_done_callback(lambda done: log.warning(str(done.exception())) if done.exception() else None)
        self._pending = step, written

    def check(self) -> None:
        if self._pending and self._pending[1].done():
            self._finish()

    def secure(self, step: int, is_suspect: bool = False) -> None:
        """Returns once `step` is on the disk."""
        self._finish()
        while self.saved < step:
            self.start(step, is_suspect)
            self._finish()

    def export(self, step: int, into: Path) -> None:
        """Writes the model of a saved step, or else of the engine's present one, through a passing checkpoint."""
        self._finish()
        if step <= self.saved and step in self._folder.saved_steps():
            self._folder.write_model(step, self._job.policy.base, into)
            return
        with self._folder.scratch_run(f".{step}.fresh") as scratch:
            try:
                write_checkpoint(self._job, scratch, step).result()
            except WriteFailed as error:  # it is not one of the run's checkpoints, and must not count as one
                raise OSError(error) from error
            scratch.write_model(step, self._job.policy.base, into)

    def close(self) -> None:
        if self._pending:
            wait([self._pending[1]])

    def _finish(self) -> None:
        """Waits for the write that is under way. If that succeeds, it removes old checkpoints."""
        if not self._pending:
            return
        (step, written), self._pending = self._pending, None
        try:
            written.result()
        except WriteFailed as error:
            if self._has_failed:
                kept = f"from step {self.saved}" if self.saved else "from the start"
                raise WriteFailed(f"{error} {self._folder.remedy}. The same command then goes on {kept}.") from None
            self._has_failed = True
            return
        self.saved, self._has_failed = step, False
        if isinstance(keep := self._job.config.train.keep_checkpoints, int) and not self._is_suspect:
            self._remove_old(keep)

    def _remove_old(self, keep: int) -> None:
        """Leaves the newest `keep` checkpoints, and the best."""
        folder = self._folder
        steps = [step for step in folder.saved_steps() if step <= self.saved]  # any later ones are damaged
        rows = chain(self._metrics, self._read_new_metrics())
        self._metrics = [row for row in rows if row["step"] > self.saved or _bears_on(row, steps)]
        for step in set(steps[:-keep]) - {best_step(self._history, self._metrics, steps)}:
            folder.remove_checkpoint(step)


def _bears_on(row: Record, steps: Sequence[int]) -> bool:
    return any(0 <= step - row["step"] < AVERAGED_STEPS for step in steps)


def best_step(history: EvalHistory, metrics: Iterable[Record], steps: Sequence[int]) -> int | None:
    """The best of the `steps` by eval.metric, or if none has it by a training metric. Of equals the latest wins."""
    if evaluated := history.ranked(steps):
        return max((history.sign * history.values[step], step) for step in evaluated)[1]
    rows = {row["step"]: row for row in metrics}
    for name, sign in TRAINING_MEASURES.items():
        recent = {step: [rows.get(step - back, {}).get(name) for back in range(AVERAGED_STEPS)] for step in steps}
        if logged := [step for step in steps if recent[step][0] is not None]:
            return max((sign * fmean(value for value in recent[step] if value is not None), step) for step in logged)[1]
    return None
