"""The one training loop, and what it does about faults and signals."""

import math
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import cast

from jaxrl.config import Config
from jaxrl.data.sources.row import Row
from jaxrl.distributed import stopping
from jaxrl.distributed.leader import BuildEngine
from jaxrl.engine.arrays import Metrics
from jaxrl.engine.protocol import Engine
from jaxrl.errors import log
from jaxrl.run.best import BestModel
from jaxrl.run.eval_history import EvalHistory
from jaxrl.run.figures import shown_fields
from jaxrl.run.folder import RunFolder
from jaxrl.run.monitor import Monitor
from jaxrl.run.progress import progress
from jaxrl.run.row_record import recording_rows
from jaxrl.run.stored_folder import open_run
from jaxrl.run.summary import conditions_of, summarise
from jaxrl.trainer.early_stopping import Callback, EarlyStopping
from jaxrl.trainer.eval_settings import check_eval_settings
from jaxrl.trainer.evaluation import evaluate
from jaxrl.trainer.finished_step import FinishedStep, require_updates
from jaxrl.trainer.job import Job, prepare
from jaxrl.trainer.resuming import fit_to_folder, resumes_as_first_release, resumes_tied
from jaxrl.trainer.saver import Saver, WriteFailed
from jaxrl.trainer.serving import serving
from jaxrl.trainer.startup import dry_run, log_startup_summary
from jaxrl.trainer.step import Step, take_step


def run(config: Config, build_engine: BuildEngine, callbacks: Sequence[Callback] = ()) -> None:
    """Trains the job in its output_dir, from the start or from the newest checkpoint, and exports the result.

    Each of the `callbacks` gets every step's row of metrics.jsonl, and ends the run there by returning true.
    """
    with open_run(config.output_dir) as folder:
        _run_in(folder, config, build_engine, callbacks)


def _run_in(folder: RunFolder, config: Config, build_engine: BuildEngine, callbacks: Sequence[Callback]) -> None:
    recorded = folder.overwriting(config) if config.overwrite else folder.continuing(config)
    keeps_tied, as_first = (ask(recorded, folder, config.overwrite) for ask in (resumes_tied, resumes_as_first_release))
    job = prepare(recorded, lambda setup: cast(Engine, stopping.Shielded(build_engine(setup))), keeps_tied, as_first)
    check_eval_settings(job)
    folder.share_work(job.engine.on_ranks)
    job = fit_to_folder(job, folder, config.overwrite)  # once the new job is known to be sound
    with (
        folder.claim(job.identity, job.steps) as done,
        recording_rows(job.data, folder.path),
        closing(Monitor(job.config, folder)) as monitor,
        closing(
            Saver(job, folder, history := EvalHistory.read(folder, job.config, job.worker.has_reward), done)
        ) as saver,
    ):
        log_startup_summary(job, folder)
        folder.sync()
        with serving(job, folder, done):
            job.engine.load()
            best, early_stopping = BestModel(folder, history, done), EarlyStopping(job, folder, history, callbacks)
            training = _Training(job, folder, monitor, saver, history, best, early_stopping)
            training.start(done)
            with stopping.handled(_ask_to_stop()):
                last = training.take_steps(done)
        if last < job.steps:
            log.info(f"The run has ended at step {last} of {job.steps}, since {early_stopping.reason}.")
        folder.export(last, job.policy.base)
        best.update(last, saver.export)
        folder.sync()
        monitor.conclude()
        log.result(summarise(folder.eval_samples.read()))
        final, report = folder.shown(folder.final), folder.shown(folder.report)
        log.result(f"{best.describe()}The trained model is in {final}\nIts report is {report}")


@dataclass(frozen=True)
class _Training:
    """A job at work in its run folder."""

    job: Job
    folder: RunFolder
    monitor: Monitor
    saver: Saver
    history: EvalHistory
    best: BestModel
    early_stopping: EarlyStopping

    def start(self, done: int) -> None:
        """Restores step `done`, and does what comes before the next: the dry run, and any evaluation that is owed."""
        job, folder = self.job, self.folder
        self.early_stopping.resume(done)
        goes_on = done < job.steps and not self.early_stopping.reason
        folder.take_edits(job.identity, goes_on)
        if done:
            outcome = f"All {done} steps are done already." if done == job.steps else "The run has ended already."
            log.info(f"Resuming from the checkpoint of step {done}." if goes_on else outcome)
            job.algorithm.state = folder.restore(done, job.engine)
            self.best.update(done, self.saver.export)
        if job.config.train.rehearse and goes_on:  # a resume too, which may be on other devices
            dry_run(job, folder)
        if job.eval.examples and (self._is_evaluation_due(done) or not goes_on) and not folder.is_evaluated(done):
            self.monitor.track({"step": done} | self._evaluate(done))
            if not self.early_stopping.reason:  # the step was stopped before any callback had its row
                self.early_stopping.observe_logged(done)

    def take_steps(self, done: int) -> int:
        """Trains to the run's end, and returns that step once it is saved."""
        job, saver, last = self.job, self.saver, FinishedStep(self.job, done)
        with progress(done, job.steps) as show:
            try:
                while last.step < job.steps and not self.early_stopping.reason and not stopping.requested():
                    with stopping.abandonable(last.is_current):
                        taken = take_step(job, last.step + 1)
                    last = last.after(taken)
                    _record(self.folder, taken, self._is_evaluation_due(last.step))
                    show(taken.metrics)
                    self._finish_step(taken.metrics, last)
            except stopping.Abandoned:
                pass
            except BaseException as error:
                if not (isinstance(error, KeyboardInterrupt) and stopping.requested()):  # a second Ctrl-C
                    is_savable = last.is_current() and not isinstance(error, WriteFailed)
                    _rescue(self.folder, saver, last if is_savable else None)
                raise
            self.folder.forgo_evaluation()
            last.save(saver)
        if number := stopping.requested():
            self.folder.sync(is_needed=False)
            unsaved = "No step had made an update" if last.step else "No step had finished"
            saved = f"Step {saver.saved} is saved" if saver.saved else unsaved
            log.info(f"Stopped by {signal.Signals(number).name}. {saved}. The same command resumes.")
            raise stopping.as_exception(number)
        return last.step

    def _finish_step(self, metrics: Metrics, last: FinishedStep) -> None:
        """Checks, saves and evaluates a step that has been logged, and asks whether the run ends with it."""
        job, step = self.job, last.step
        if skipped := metrics.get("skipped_updates"):
            log.warning(f"step {step} skipped {skipped} of its updates: a loss or gradient was not finite.")
        _report_bad_rows(job.train.bad_rows, self.folder)
        require_updates(last, job.steps)
        self.saver.check()
        if job.is_due(job.config.train.save_every, step) and last.is_trained and not last.lost:
            self.saver.start(step)
        row = metrics | (self._evaluate(step, last.is_trained) if self._is_evaluation_due(step) else {})
        self.monitor.observe(row)
        self.early_stopping.observe(row)
        if self.early_stopping.reason:  # which makes this the last step
            require_updates(last, step)
            if job.eval.examples and not self._is_evaluation_due(step):
                self.monitor.track({"step": step} | self._evaluate(step))
            self.folder.sync(is_needed=False)
        self.folder.sync_if_due()

    def _is_evaluation_due(self, step: int) -> bool:
        return bool(self.job.eval.examples) and self.job.is_due(self.job.config.train.eval_every, step)

    def _evaluate(self, step: int, is_trained: bool = True) -> Metrics:
        started = time.perf_counter()
        with stopping.abandonable(lambda: True):  # a resume makes up for it
            metrics, samples = evaluate(self.job, step)
        metrics["seconds/evaluation"] = time.perf_counter() - started
        self.folder.record_evaluation(step, metrics, samples)
        _log_evaluation(step, metrics, shown_fields(samples[0]))
        self.history.add(step, metrics, conditions_of(samples[0]))
        if is_trained:
            self.best.update(step, self.saver.export)
        return metrics


def _record(folder: RunFolder, taken: Step, awaits_evaluation: bool) -> None:
    try:
        folder.record_step(taken.metrics, taken.samples, awaits_evaluation)
    except Exception:
        with suppress(Exception):  # the step will be saved, so it gets its metrics if only its samples failed
            folder.record_step(taken.metrics, [])
        raise


def _rescue(folder: RunFolder, saver: Saver, last: FinishedStep | None) -> None:
    """Keeps what it can after an error, which a failure here must not hide."""
    with suppress(Exception):  # the line then waits for the resume
        folder.forgo_evaluation()
    try:
        if last:
            last.save(saver)
    except Exception as error:
        log.warning(f"the steps after step {saver.saved} could not be saved: {error}")


def _ask_to_stop() -> Callable[[int], None]:
    received: list[int] = []

    def handle(number: int) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        stopping.request(number)
        again = " Ctrl-C again stops without saving." if number == signal.SIGINT else ""
        with suppress(OSError):  # not through the log, since a signal may have interrupted another write
            os.write(2, f"\nSaving and stopping.{again}\n".encode())
        if len(received) == 1:  # a later one would cut the clean-up short
            stopping.interrupt()

    return handle


def _report_bad_rows(met: list[Row], folder: RunFolder) -> None:
    if new := folder.record_bad_rows(met):
        log.warning(f"skipped {new} more of the rows. One is {met[-1]}: {met[-1].problem}.")
    met.clear()


def _log_evaluation(step: int, metrics: Metrics, names: Sequence[str]) -> None:
    when = f"at step {step}" if step else "before training"
    for name in names:
        mean, error = metrics[f"eval/{name}"], metrics[f"eval/{name}_stderr"]
        if name == "reward" and math.isnan(mean):
            log.warning(f"no reward scored any held-out completion {when}.")
        else:
            log.info(f"Held-out {name} {when}: {mean:.3f} +/- {error:.3f}")
    if (unscored := metrics.get("eval/unscored")) and not math.isnan(metrics["eval/reward"]):
        log.info(f"That reward leaves out the completions that got no score, which are {unscored}.")
