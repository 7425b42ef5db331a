"""A dry run before step 1, which tries each stage at its largest shapes so that a lack of memory shows at once."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxrl.data.examples import await_images, prefetch_images
from jaxrl.engine.requests import Request, Sample
from jaxrl.rollout.sampler import Sampler
from jaxrl.run.folder import RunFolder
from jaxrl.run.report.page import write_report
from jaxrl.trainer.job import Job
from jaxrl.trainer.saver import Saver
from jaxrl.trainer.step import take_step


@dataclass(frozen=True)
class _NeverStopping:
    """Takes every completion to its full length. It keeps the number of stop ids, which is a compiled shape."""

    sampler: Sampler

    def sample(self, requests: Sequence[Request]) -> list[Sample]:
        return self.sampler.sample([request._replace(stop_ids=(-1,) * len(request.stop_ids)) for request in requests])


def dry_run(job: Job, folder: RunFolder) -> None:
    """Steps, saves, exports and reports. It changes no weights, and writes in the run folder to try its disk."""
    scratch = RunFolder(str(folder.path / ".dry-run"))
    shutil.rmtree(scratch.path, ignore_errors=True)
    worker = replace(job.worker, sampler=_NeverStopping(job.worker.sampler))
    stand_in = replace(job, worker=worker, algorithm=replace(job.algorithm, worker=worker, state={}))
    try:
        with scratch.claim(job.identity, job.steps):
            Saver(job, scratch).secure(0)
            examples = await_images(prefetch_images(job.train.longest(job.config.train.batch_size)))
            one_epoch = job.config.algorithm.updates_per_epoch
            metrics, samples, _ = take_step(stand_in, 1, examples, most_updates=one_epoch)
            scratch.record_step(metrics, samples)
            scratch.checkpoint(0).restore(job.engine)  # which undoes the update
            scratch.export(0, job.policy.base)
            write_report([scratch.path], scratch.report)
    finally:
        shutil.rmtree(scratch.path, ignore_errors=True)
