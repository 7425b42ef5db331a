"""The one training loop: rows -> examples -> collect -> update -> metrics."""

import math
import time
from collections.abc import Callable

import numpy as np

from converters.errors import InputError, StepError
from jaxrl.config import Config
from jaxrl.engine import Engine, Metrics, Setup
from jaxrl.evaluation import evaluate
from jaxrl.job import Job, prepare
from jaxrl.run.folder import RunFolder
from jaxrl.run.logs import Record
from jaxrl.run.summary import HEADLINES, summarise
from jaxrl.run.terminal import progress, say
from jaxrl.schedules import learning_rate

SAMPLES_LOGGED = 4


def run(config: Config, build_engine: Callable[[Setup], Engine]) -> None:
    folder = RunFolder(config.output_dir)
    job = prepare(folder.continuing(config), build_engine)
    with folder.claim(job.identity, job.steps) as done:
        _report_input(job, folder)
        job.engine.load()
        if done:
            is_finished = done == job.steps
            say(
                f"All {done} steps are done already."
                if is_finished
                else f"Resuming from the checkpoint of step {done}."
            )
            job.algorithm.state = folder.checkpoints.at(done).restore(job.engine)
        if not folder.is_evaluated(done):
            _evaluate_if_due(job, folder, done)
        _train(job, folder, done)
        folder.export(job.steps, job.policy.base)
        print(f"{summarise(folder.eval_samples.read())}\nThe trained model is in {folder.final}")


def take_step(job: Job, step: int) -> tuple[Metrics, list[Record]]:
    """Returns the step's metrics, and the policy's scored answers if it sampled any."""
    started, clock = time.perf_counter(), job.clock(step)
    experience = job.algorithm.collect(job.examples(step), clock)
    rate = learning_rate(job.config.train, clock)
    updates = [job.engine.update(objective, rate) for objective in (*experience.objectives, *experience.replays)]
    if not all(math.isfinite(update[name]) for update in updates for name in ("loss", "grad_norm")):
        raise InputError(
            f"Step {step} gave a loss or gradient that is not finite, and was not saved. "
            "Start again in another output_dir, with a lower train.learning_rate or smaller rewards."
        )
    fresh, rollout = updates[: len(experience.objectives)], experience.rollout
    batch = (rollout or experience.objectives[0]).batch
    tokens = int(batch.lengths.sum()) + (0 if rollout else sum(map(len, batch.prompts)))
    seconds = time.perf_counter() - started
    metrics = {
        "step": step,
        **(rollout.metrics() if rollout else {}),
        **experience.metrics,
        **{name: float(np.mean([update[name] for update in fresh])) for name in fresh[0]},
        "learning_rate": rate,
        "tokens": tokens,
        "tokens_per_second": tokens / seconds,
        "seconds": seconds,
    }
    return metrics, rollout.records() if rollout else []


def _train(job: Job, folder: RunFolder, done: int) -> None:
    saved = done
    try:
        with progress(done, job.steps) as show:
            for step in range(done + 1, job.steps + 1):
                metrics, samples = take_step(job, step)
                folder.samples.append({"step": step, **sample} for sample in samples[:SAMPLES_LOGGED])
                folder.metrics.append([metrics])
                done = step
                show(metrics)
                if step == job.steps or step % job.config.train.save_every == 0:
                    folder.save(step, job.identity, job.policy, job.engine, job.algorithm.state)
                    saved = step
                _evaluate_if_due(job, folder, step)
    except StepError:
        if done > saved:
            folder.save(done, job.identity, job.policy, job.engine, job.algorithm.state)
        raise


def _evaluate_if_due(job: Job, folder: RunFolder, step: int) -> None:
    if job.eval.examples and (step == job.steps or step % job.config.train.eval_every == 0):
        metrics, samples = evaluate(job, step)
        folder.record_evaluation(step, metrics, samples)
        when = f"at step {step}" if step else "before training"
        for name in (name for name in HEADLINES if f"eval/{name}" in metrics):
            say(f"Held-out {name} {when}: {metrics[f'eval/{name}']:.3f} +/- {metrics[f'eval/{name}_stderr']:.3f}")


def _report_input(job: Job, folder: RunFolder) -> None:
    config, bad_rows = job.config, job.train.bad_rows + job.eval.bad_rows
    folder.bad_rows.replace({"file": row.file, "row": row.number, "reason": row.problem} for row in bad_rows)
    say(
        f"{config.algorithm.name.upper()} on {config.model.path}: {job.steps} steps of {config.train.batch_size} "
        f"rows, out of {len(job.train.examples):,}.\n{job.engine.describe()}"
    )
    if config.model.adapter:
        how = "goes on training, with its own rank, alpha and targets" if config.model.lora else "is merged in first"
        say(f"The adapter {config.model.adapter} {how}.")
    if bad_rows:
        say(
            f"warning: skipped {len(bad_rows)} of the rows, all listed in {folder.bad_rows.path}. "
            f"The first is {bad_rows[0]}: {bad_rows[0].problem}."
        )
    if animated := [x for example in job.train.examples for x in example.dialogue.images if x.is_animated]:
        say(f"warning: only the first frame of an animated picture is read. One is {animated[0].name}.")
    if config.rollout.top_k or config.rollout.top_p < 1:
        say("warning: top_k and top_p narrow what is sampled but not the log-probs, so the KL estimate is biased.")
