"""The last step that finished, and the limits on steps that make no update."""

from jaxrl.errors import InputError
from jaxrl.trainer.job import Job
from jaxrl.trainer.saver import Saver
from jaxrl.trainer.step import Step

MOST_LOST_STEPS = 3  # in a row
MOST_IDLE_STEPS = 10  # in a row. More are allowed, since a reward may not apply to some of the rows


class FinishedStep:
    """The last step that finished. A run can fall back to it until the next one begins to change the weights."""

    def __init__(self, job: Job, step: int, lost: int = 0, idle: int = 0) -> None:
        self.step = step
        self.lost = lost  # steps in a row, up to this one, whose every update was skipped
        self.idle = idle  # steps in a row that made no update: those, and the ones with nothing scored
        self._job, self._optimiser_steps, self._state = job, job.engine.optimiser_steps, dict(job.algorithm.state)

    def after(self, taken: Step) -> "FinishedStep":
        is_idle = taken.is_lost or "loss" not in taken.metrics
        lost, idle = self.lost + 1 if taken.is_lost else 0, self.idle + 1 if is_idle else 0
        finished = FinishedStep(self._job, self.step + 1, lost, idle)
        if lost:  # it is saved as the step before
            finished._state = self._state
        return finished

    @property
    def is_trained(self) -> bool:
        """Whether any step has made an update. Until then nothing is saved, so a mended reward starts from step 1."""
        return self.idle < self.step

    def is_current(self) -> bool:
        return self._job.engine.optimiser_steps == self._optimiser_steps

    def save(self, saver: Saver) -> None:
        """Returns once it is on the disk. Lost steps changed nothing, so it is saved as the step before them."""
        self._job.engine.stop_decoding()
        self._job.algorithm.state = self._state
        saver.secure(self.step - self.lost if self.is_trained else 0, is_suspect=self.lost > 0)


def require_updates(last: FinishedStep, steps: int) -> None:
    """Stops a run that has gone too long without an update, or that would export weights which may have diverged."""
    if last.lost == MOST_LOST_STEPS or (last.lost and last.step == steps):
        when = f"For {last.lost} steps in a row" if last.lost > 1 else "In the last step"
        good = last.step - last.lost if last.is_trained else 0
        kept = f" The weights are those of step {good}, and train.steps={good} exports them." if good else ""
        raise InputError(
            f"{when}, no loss or gradient was finite, so no model is exported.{kept} If they have diverged, "
            "start again in another output_dir, with a lower train.learning_rate or smaller rewards."
        )
    advice = "Mend the reward that returns None, or the column that it reads."
    if not last.is_trained and last.step in (MOST_IDLE_STEPS, steps):
        raise InputError(
            f"No step up to step {last.step} made an update, since the rewards scored too few completions, so no "
            f"model is exported. {advice} The same command then starts again, and other data needs another output_dir."
        )
    if last.idle == MOST_IDLE_STEPS and last.step < steps:
        raise InputError(
            f"For {last.idle} steps in a row, the rewards scored too few completions to make an update. {advice} "
            f"The same command then resumes, and train.steps={last.step - last.lost} exports the weights as they are."
        )
