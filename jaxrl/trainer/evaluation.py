"""The held-out rows: the reward of the policy's answers, or the loss on the answers in the data."""

from collections.abc import Sequence

import numpy as np

from jaxrl.algorithms.base import rows_of
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.data.examples import Example
from jaxrl.data.prefetch import finish_decoding, start_decoding
from jaxrl.engine.arrays import Metrics
from jaxrl.engine.objective import TokenOutputs
from jaxrl.run.logs import Record
from jaxrl.run.summary import HEADLINES, mean_and_error
from jaxrl.trainer.job import Job

NOT_AVERAGED = ("prompt", "completion", "images", "thumbnails", "weight")


def evaluate(job: Job, step: int) -> tuple[Metrics, list[Record]]:
    examples = job.eval.examples
    # As many answers at a time as a step has.
    size = job.config.train.batch_size * getattr(job.config.algorithm, "group_size", 1)
    records: list[Record] = []
    for start in range(0, len(examples), size):
        part = finish_decoding(start_decoding(examples[start : start + size]))
        records += _sampled(job, part, start, step) if job.config.is_online else _given(job, part, step)

    metrics = {}
    for field in (name for name in records[0] if name not in NOT_AVERAGED and not name.startswith("logged/")):
        name = f"eval/{'eos_rate' if field == 'eos' else field}"
        metrics[name], error = mean_and_error(records, field)
        if field in HEADLINES:
            metrics[f"{name}_stderr"] = error
    return metrics, [{"step": step, **record} for record in records]


def _sampled(job: Job, examples: Sequence[Example], first_row: int, step: int) -> list[Record]:
    """Each evaluation samples with the same uniforms, so that two of them differ by the policy alone."""
    uniforms = job.sampler.uniforms("evaluation", 0, range(first_row, first_row + len(examples)))
    rollout = job.sampler.sample_with(examples, [(POLICY, uniforms)], job.clock(step))
    batch, kl = rollout.batch, np.zeros(len(examples))
    if step:  # before step 1 the policy is the reference
        kl = (rollout.sampler_logprobs - job.engine.forward(REFERENCE, batch).logprobs).sum(-1)[:, 0]
    return [
        record | {"kl": kl[row], "length": batch.lengths[row, 0], "eos": rollout.stopped[row, 0]}
        for row, record in enumerate(rollout.records())
    ]


def _given(job: Job, examples: Sequence[Example], step: int) -> list[Record]:
    """The algorithm's own loss, in NumPy and a row at a time. A row's `weight` is its number of terms in that."""
    (objective,) = job.algorithm.collect(examples, job.clock(max(step, 1))).objectives
    outputs, records = job.engine.forward(POLICY, objective.batch), []
    for row, example in enumerate(examples):
        own = TokenOutputs(*(None if array is None else array[[row]] for array in outputs))
        targets = rows_of(objective.targets, np.array([row]))
        loss, metrics = objective.loss(
            np, own, targets._replace(weight=targets.weight / targets.weight.sum()), objective.scalars
        )
        records.append({"prompt": example.prompt, "weight": np.count_nonzero(targets.weight), "loss": loss, **metrics})
    return records
