"""Before its first step, all that a run will do later, at the largest shapes that it can meet. It changes nothing."""

import shutil
from dataclasses import replace

from jaxrl.data.prefetch import finish_decoding, start_decoding
from jaxrl.run.folder import RunFolder
from jaxrl.run.report.page import write_report
from jaxrl.trainer.job import Job
from jaxrl.trainer.step import take_step


def rehearse(job: Job, folder: RunFolder) -> None:
    """It writes inside the run folder, to try that disk."""
    scratch = RunFolder(str(folder.path / ".rehearsal"))
    shutil.rmtree(scratch.path, ignore_errors=True)
    sampler = replace(job.sampler, heeds_stops=False)
    stand_in = replace(job, sampler=sampler, algorithm=type(job.algorithm)(job.algorithm.settings, sampler, job.train))
    try:
        with scratch.claim(job.identity, job.steps):
            scratch.save(0, job.identity, job.policy, job.engine, job.algorithm.state).result()
            examples = finish_decoding(start_decoding(job.train.longest(job.config.train.batch_size)))
            one_epoch = getattr(job.config.algorithm, "minibatches", 1)
            metrics, samples, _ = take_step(stand_in, 1, examples, most_updates=one_epoch)
            scratch.record_step(metrics, samples)
            scratch.checkpoints.at(0).restore(job.engine)  # which undoes the update
            scratch.export(0, job.policy.base)
            write_report([scratch.path], scratch.report)
    finally:
        shutil.rmtree(scratch.path, ignore_errors=True)
