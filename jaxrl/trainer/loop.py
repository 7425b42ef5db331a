"""The one training loop, and what it does about faults and signals."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import closing, suppress

from jaxrl.config import Config
from jaxrl.data.sources.row import Row
from jaxrl.distributed import stopping
from jaxrl.engine.arrays import Metrics
from jaxrl.engine.protocol import Engine
from jaxrl.engine.setup import Setup
from jaxrl.errors import InputError, StepError, log
from jaxrl.run.folder import RunFolder
from jaxrl.run.monitor import Monitor
from jaxrl.run.progress import progress
from jaxrl.run.row_record import recording_rows
from jaxrl.run.summary import HEADLINES, summarise
from jaxrl.trainer.evaluation import evaluate
from jaxrl.trainer.job import Job, prepare
from jaxrl.trainer.resuming import fit_to_folder
from jaxrl.trainer.saver import Saver
from jaxrl.trainer.startup import dry_run, log_startup_summary
from jaxrl.trainer.step import take_step

MOST_LOST_STEPS = 3  # in a row


def run(config: Config, build_engine: Callable[[Setup], Engine]) -> None:
    """Trains the job in its output_dir, from the start or from the newest checkpoint, and exports the result."""
    folder = RunFolder(config.output_dir)
    job = prepare(folder.overwriting(config) if config.overwrite else folder.continuing(config), build_engine)
    job = fit_to_folder(job, folder, config.overwrite)  # once the new job is known to be sound
    with (
        folder.claim(job.identity, job.steps) as done,
        recording_rows(job.data, folder.path),
        closing(Monitor(job.config, folder)) as monitor,
    ):
        log_startup_summary(job, folder)
        job.engine.load()
        if done:
            resuming = f"Resuming from the checkpoint of step {done}."
            log.info(resuming if done < job.steps else f"All {done} steps are done already.")
            job.algorithm.state = folder.checkpoint(done).restore(job.engine)
        if job.config.train.rehearse and done < job.steps:  # a resume too, which may be on other devices
            log.info("Dry run: trying the longest rows, a checkpoint and the export.")
            dry_run(job, folder)
        if not folder.is_evaluated(done) and (evaluation := _evaluate_if_due(job, folder, done)):
            monitor.track({"step": done} | evaluation)
        with stopping.handled(_ask_to_stop()):
            _train(job, folder, monitor, done)
        folder.export(job.steps, job.policy.base)
        monitor.conclude()
        log.result(summarise(folder.eval_samples.read()))
        log.result(f"The trained model is in {folder.final}\nIts report is {folder.report}")


def _train(job: Job, folder: RunFolder, monitor: Monitor, done: int) -> None:
    lost = 0  # steps in a row whose every update was skipped
    with closing(Saver(job, folder, done)) as saver, progress(done, job.steps) as show:
        try:
            while done < job.steps and not stopping.requested():
                metrics, samples, is_lost = take_step(job, done + 1)
                folder.record_step(metrics, samples)
                done, lost = done + 1, lost + 1 if is_lost else 0
                show(metrics)
                _report_skipped(metrics, lost)
                _report_bad_rows(job.train.bad_rows, folder)
                saver.check()
                # After a lost step the weights are suspect, and must not push out a good checkpoint.
                if done == job.steps or (job.is_due(job.config.train.save_every, done) and not lost):
                    saver.start(done)
                monitor.observe(metrics | ({} if stopping.requested() else _evaluate_if_due(job, folder, done)))
        except StepError:
            saver.secure(0 if lost else done)
            raise
        saver.secure(0 if lost and done < job.steps else done)
    if number := stopping.requested():
        saved = "which is saved" if saver.saved == done else f"which was lost; step {saver.saved} is the last one saved"
        log.info(f"Stopped by {signal.Signals(number).name} after step {done}, {saved}. The same command resumes.")
        raise stopping.as_exception(number)


def _ask_to_stop() -> Callable[[int], None]:
    received: list[int] = []

    def handle(number: int) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        stopping.request(number)
        again = " Ctrl-C again stops without saving." if number == signal.SIGINT else ""
        with suppress(OSError):  # not through the log, since a signal may have interrupted another write
            os.write(2, f"\nSaving and stopping after this step.{again}\n".encode())

    return handle


def _report_bad_rows(met: list[Row], folder: RunFolder) -> None:
    if new := folder.record_bad_rows(met):
        log.warning(f"skipped {new} more of the rows. One is {met[-1]}: {met[-1].problem}.")
    met.clear()


def _report_skipped(metrics: Metrics, lost: int) -> None:
    if skipped := metrics.get("skipped_updates"):
        log.warning(f"step {metrics['step']} skipped {skipped} of its updates: a loss or gradient was not finite.")
    if lost == MOST_LOST_STEPS:
        raise InputError(
            f"For {lost} steps in a row, no loss or gradient was finite, and those steps were not saved. "
            "Start again in another output_dir, with a lower train.learning_rate or smaller rewards."
        )


def _evaluate_if_due(job: Job, folder: RunFolder, step: int) -> Metrics:
    if not job.eval.examples or not job.is_due(job.config.train.eval_every, step):
        return {}
    started = time.perf_counter()
    metrics, samples = evaluate(job, step)
    metrics["seconds/evaluation"] = time.perf_counter() - started
    folder.record_evaluation(step, metrics, samples)
    when = f"at step {step}" if step else "before training"
    for name in (name for name in HEADLINES if f"eval/{name}" in metrics):
        log.info(f"Held-out {name} {when}: {metrics[f'eval/{name}']:.3f} +/- {metrics[f'eval/{name}_stderr']:.3f}")
    return metrics
