"""What a run does before step 1: the start-up summary, and the dry run."""

import math
from dataclasses import replace

from jaxrl.config.roles import POLICY
from jaxrl.data.datasets import LargeDataset
from jaxrl.data.examples import await_images, prefetch_images
from jaxrl.engine.estimate import Estimate, Sizes, estimate
from jaxrl.engine.memory import GIB
from jaxrl.engine.rollout_sizes import RolloutSizes
from jaxrl.errors import log
from jaxrl.rollout.dry_run import DryRunSampler
from jaxrl.run.folder import RunFolder
from jaxrl.run.report.page import write_report
from jaxrl.trainer.job import Job
from jaxrl.trainer.models import describe_reference
from jaxrl.trainer.saver import write_checkpoint
from jaxrl.trainer.step import take_step

AMPLE_SHARE = 1 / 3  # of a CPU's memory. Below it, full micro-batches are not worth their time in a dry run
FEWEST_ROWS = 2  # that such a dry run takes


def log_startup_summary(job: Job, folder: RunFolder) -> None:
    """Says what the run makes of its input, and what memory it needs, before any weight loads."""
    config, bad_rows = job.config, job.train.bad_rows + job.eval.bad_rows
    folder.record_bad_rows(bad_rows)
    source = "from a stream" if config.data.train else "from the environment alone"
    size = f"out of {job.train.size:,}" if job.train.size else source
    steps = f"{job.steps} steps of {config.train.batch_size} rows"
    log.info(f"{config.algorithm.name.upper()} on {config.model.path}: {steps}, {size}.")
    log.info(f"{job.engine.describe()}\n{_memory(job)}")
    if isinstance(job.train, LargeDataset):
        log.info("Only a sample of the rows was checked. Bad ones are skipped as they come. `jaxrl check` reads all.")
    if config.model.adapter and (job.policy.adapter or not config.model.lora):  # any other merge has said why
        how = "goes on training, with its own rank, alpha and targets" if config.model.lora else "is merged in first"
        log.info(f"The adapter {config.model.adapter} {how}.")
    if config.model.reference:
        log.info(describe_reference(config.model, job.engine.budget.footprint.specs))
    if bad_rows:
        log.warning(
            f"skipped {len(bad_rows)} of the rows, all listed in {folder.shown(folder.bad_rows.path)}. "
            f"The first is {bad_rows[0]}: {bad_rows[0].problem}."
        )
    if animated := [x for example in job.train.examples for x in example.dialogue.images if x.is_animated]:
        log.warning(f"only the first frame of an animated image is read. One is {animated[0].name}.")
    if config.rollout.top_k or config.rollout.top_p < 1:
        gap = " A server's log-probs are narrowed, which adds to sampler_gap." * bool(config.rollout.server)
        log.warning(f"top_k and top_p narrow what is sampled but not the log-probs, so the KL estimate is biased.{gap}")


def _estimate(job: Job) -> Estimate:
    config, longest = job.config, job.train.longest(2)
    tile = max((example.largest_tile for example in longest), key=math.prod)
    completion = config.rollout.max_new_tokens * config.algorithm.is_online
    sizes = Sizes(max(example.tokens for example in longest), completion, tile if all(tile) else None)
    return estimate(job.engine.budget, sizes)


def _memory(job: Job) -> str:
    needed = _estimate(job)
    amount = f"{needed.peak / GIB:.1f} of each device's {needed.budget.capacity / GIB:.1f} GiB"
    line = f"longest rows need about {amount}, in the {needed.largest.name} phase."
    return f"The {line}" if needed.fits else f"warning: the {line} `jaxrl plan` names a change that fits."


def _dry_run_sampler(job: Job, is_ample: bool) -> DryRunSampler:
    budget, algorithm = job.engine.budget, job.config.algorithm
    longest = job.train.longest(1)[0].tokens + job.config.rollout.max_new_tokens
    # Enough for each device to get a full micro-batch in each update of an epoch.
    limits = (budget.limits(role, longest).tokens for role in (POLICY, *algorithm.frozen_roles))
    each = max(*limits, algorithm.sequences_per_row * longest)
    tokens = 2 * each * budget.pass_shards * algorithm.updates_per_epoch
    tokens = FEWEST_ROWS * job.config.rollout.max_new_tokens if is_ample else tokens
    if job.config.rollout.server:
        return DryRunSampler(job.worker.sampler, tokens)
    sizes = RolloutSizes.of(budget, budget.footprint.specs.roles[POLICY].network)
    at_once = sizes.slots * budget.row_shards * len(set(algorithm.sampled_roles))
    return DryRunSampler(job.worker.sampler, tokens, long_prompts=0 if sizes.is_paged else at_once)


def dry_run(job: Job, folder: RunFolder) -> None:
    """Steps, saves, exports and reports at the largest shapes, so that a lack of memory shows at once.

    It changes no weights, and writes in the run folder to try its disk. A CPU with ample memory takes only a few rows.
    """
    needed, one_epoch, rows = _estimate(job), job.config.algorithm.updates_per_epoch, job.config.train.batch_size
    is_ample = needed.budget.footprint.platform == "cpu" and needed.peak < AMPLE_SHARE * needed.budget.capacity
    rows = min(rows, max(FEWEST_ROWS, one_epoch)) if is_ample else rows
    log.info(f"Dry run: trying the longest {rows} of the rows, a checkpoint and the export.")
    one_long_turn = job.config.rollout.model_copy(update={"max_turn_tokens": None})
    worker = replace(job.worker, settings=one_long_turn, sampler=_dry_run_sampler(job, is_ample), scores_all=True)
    stand_in = replace(job, worker=worker, algorithm=job.algorithm.for_dry_run(worker))
    with folder.scratch_run(".dry-run") as scratch, scratch.claim(job.identity, job.steps):
        write_checkpoint(job, scratch, 0).result()
        examples = await_images(prefetch_images(job.train.longest(rows)))
        metrics, samples, _ = take_step(stand_in, 1, examples, most_updates=one_epoch)
        scratch.record_step(metrics, samples)
        scratch.restore(0, job.engine)  # which undoes the update
        scratch.export(0, job.policy.base)
        write_report([scratch.path], scratch.report)
