"""The start-up summary: what a run says about its input and its memory, before any weight loads."""

import logging
import math

from jaxrl.data.datasets import LargeDataset
from jaxrl.engine.estimate import Sizes, estimate
from jaxrl.engine.memory import GIB
from jaxrl.run.folder import RunFolder
from jaxrl.trainer.job import Job

log = logging.getLogger(__name__)


def log_startup_summary(job: Job, folder: RunFolder) -> None:
    config, bad_rows = job.config, job.train.bad_rows + job.eval.bad_rows
    folder.record_bad_rows(bad_rows)
    size = f"out of {job.train.size:,}" if job.train.size else "from a stream"
    steps = f"{job.steps} steps of {config.train.batch_size} rows"
    log.info(f"{config.algorithm.name.upper()} on {config.model.path}: {steps}, {size}.")
    log.info(f"{job.engine.describe()}\n{_memory(job)}")
    if isinstance(job.train, LargeDataset):
        log.info("Only a sample of the rows was checked. Bad ones are skipped as they come. `jaxrl check` reads all.")
    if config.model.adapter:
        how = "goes on training, with its own rank, alpha and targets" if config.model.lora else "is merged in first"
        log.info(f"The adapter {config.model.adapter} {how}.")
    if bad_rows:
        log.warning(
            f"skipped {len(bad_rows)} of the rows, all listed in {folder.bad_rows.path}. "
            f"The first is {bad_rows[0]}: {bad_rows[0].problem}."
        )
    if animated := [x for example in job.train.examples for x in example.dialogue.images if x.is_animated]:
        log.warning(f"only the first frame of an animated image is read. One is {animated[0].name}.")
    if config.rollout.top_k or config.rollout.top_p < 1:
        log.warning("top_k and top_p narrow what is sampled but not the log-probs, so the KL estimate is biased.")


def _memory(job: Job) -> str:
    config, longest = job.config, job.train.longest(2)
    tile = max((example.largest_tile for example in longest), key=math.prod)
    completion = config.rollout.max_new_tokens * config.algorithm.is_online
    sizes = Sizes(max(example.tokens for example in longest), completion, tile if all(tile) else None)
    needed = estimate(job.engine.budget, sizes)
    amount = f"{needed.peak / GIB:.1f} of each device's {needed.budget.capacity / GIB:.1f} GiB"
    line = f"longest rows need about {amount}, in the {needed.largest.name} phase."
    return f"The {line}" if needed.fits else f"warning: the {line} `jaxrl plan` names a change that fits."
