"""Opens and closes what a job that samples on vLLM servers needs."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from jaxrl.rollout.lookahead import Lookahead
from jaxrl.rollout.vllm.sampler import ServerSampler
from jaxrl.run.folder import RunFolder
from jaxrl.trainer.job import Job


@contextmanager
def serving(job: Job, folder: RunFolder, done: int) -> Iterator[None]:
    """Within this block the job's servers sample for it, if it has any. `done` is the step that it resumes from."""
    config, sampler = job.config, job.worker.sampler
    with ExitStack() as resources:
        if isinstance(sampler, ServerSampler):
            scratch = resources.enter_context(folder.scratch_run(".weights"))
            resources.enter_context(sampler.serving(scratch.path, job.train.examples))
            if done < job.steps and not folder.final.exists():  # a finished run may have nothing left to sample
                sampler.connect()
        if config.rollout.max_staleness:
            ahead = Lookahead(job.worker, config.algorithm.sampled_roles, job.train, config.train.batch_size, job.clock)
            job.algorithm.lookahead = resources.enter_context(closing(ahead))
        yield
