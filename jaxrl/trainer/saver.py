"""The checkpoints of a run that is under way: one is written at a time, and only then are old ones removed."""

import logging
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, contextmanager
from statistics import fmean

from safetensors import SafetensorError

from jaxrl.engine.arrays import AlgorithmState
from jaxrl.engine.pools import writer
from jaxrl.errors import InputError
from jaxrl.formats.files import Record, flush_to_disk, whole_folder
from jaxrl.run.checkpoints import Checkpoint
from jaxrl.run.folder import RunFolder
from jaxrl.trainer.job import Job

log = logging.getLogger(__name__)

# The best checkpoint is chosen by the first of these that a run logs. 1 means that higher is better.
MEASURES = {"eval/reward": 1, "eval/loss": -1, "reward": 1, "loss": -1}
AVERAGED_STEPS = 10  # for a training metric, which is noisy


class Saver:
    """Writes checkpoints in the background. A checkpoint's folder gets its name only when all of it is on the disk.

    One failed write is a warning, since the disk may be cleared in time. A second in a row ends the run.
    """

    def __init__(self, job: Job, folder: RunFolder, saved: int = -1) -> None:
        self._job, self._folder, self.saved = job, folder, saved
        self._pending: Future[None] | None = None
        self._has_failed = False

    def start(self, step: int) -> None:
        def complete(unfinished: ExitStack, state: AlgorithmState) -> None:
            with self._surviving_one_failure(step):
                with unfinished:
                    written.result()
                    Checkpoint(scratch).complete(step, self._job.identity, self._job.policy, state)
                self.saved, self._has_failed = step, False

        self._finish()
        with self._surviving_one_failure(step), ExitStack() as unfinished:
            for file in self._folder.step_logs:  # first, so that no power cut leaves a checkpoint ahead of them
                flush_to_disk(file.path)
            scratch = unfinished.enter_context(whole_folder(self._folder.checkpoint(step).folder))
            written = self._job.engine.save(scratch)
            self._pending = writer.submit(complete, unfinished.pop_all(), dict(self._job.algorithm.state))

    def check(self) -> None:
        if self._pending and self._pending.done():
            self._finish()

    def secure(self, step: int) -> None:
        """Returns once `step` is on the disk."""
        self._finish()
        while self.saved < step:
            self.start(step)
            self._finish()

    def close(self) -> None:
        if self._pending:
            wait([self._pending])

    @contextmanager
    def _surviving_one_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:  # Orbax's store raises ValueError
            cause = getattr(error, "strerror", None) or re.sub(r" \[\w[\w ]*=.*", "", str(error), flags=re.DOTALL)
            problem = f"The checkpoint of step {step} could not be written to {self._folder.checkpoints} ({cause})."
            log.warning(problem)
            if self._has_failed:
                kept = f"from step {self.saved}" if self.saved > 0 else "from the start"
                raise InputError(f"{problem} Make room there. The same command then goes on {kept}.") from None
            self._has_failed = True

    def _finish(self) -> None:
        """Waits for the write that is under way. If that succeeds, it removes the old checkpoints but the best."""
        if not (pending := self._pending):
            return
        self._pending = None
        pending.result()
        folder, keep = self._folder, self._job.config.train.keep_checkpoints
        steps = [step for step in folder.saved_steps() if step <= self.saved]  # any later ones are damaged
        if not self._has_failed and isinstance(keep, int) and len(steps) > keep:
            for step in set(steps[:-keep]) - {best_step(folder.metrics.read(), steps)}:
                # It is renamed first, so that a kill cannot leave half of it under its name.
                removed = folder.checkpoint(step).folder.rename(folder.checkpoints / f".{step}.removed")
                shutil.rmtree(removed, ignore_errors=True)


def best_step(metrics: Iterable[Record], steps: Sequence[int]) -> int | None:
    rows = {row["step"]: row for row in metrics if any(0 <= step - row["step"] < AVERAGED_STEPS for step in steps)}
    for name, sign in MEASURES.items():
        span = 1 if name.startswith("eval/") else AVERAGED_STEPS
        recent = {step: [rows.get(step - back, {}).get(name) for back in range(span)] for step in steps}
        if logged := [step for step in steps if recent[step][0] is not None]:
            return max((sign * fmean(value for value in recent[step] if value is not None), step) for step in logged)[1]
    return None
