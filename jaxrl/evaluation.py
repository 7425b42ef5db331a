"""The policy's answers to the held-out prompts."""

import numpy as np

from jaxrl.engine import POLICY, REFERENCE, Metrics
from jaxrl.job import Job
from jaxrl.run.logs import Record
from jaxrl.run.summary import standard_error


def evaluate(job: Job, step: int) -> tuple[Metrics, list[Record]]:
    """Each evaluation samples with the same uniforms, so that two of them differ by the policy alone."""
    examples, size = job.eval.examples, job.config.train.batch_size
    records: list[Record] = []
    for start in range(0, len(examples), size):
        part = examples[start : start + size]
        uniforms = job.sampler.uniforms("evaluation", 0, range(start, start + len(part)))
        rollout = job.sampler.sample_with(part, [(POLICY, uniforms)], job.clock(step))
        batch, kl = rollout.batch, np.zeros(len(part))
        if step:  # before step 1 the policy is the reference
            kl = (rollout.sampler_logprobs - job.engine.forward(REFERENCE, batch).logprobs).sum(-1)[:, 0]
        records += [
            {"step": step, **record, "kl": kl[row], "length": batch.lengths[row, 0], "eos": rollout.stopped[row, 0]}
            for row, record in enumerate(rollout.records())
        ]

    means = {"eval/reward": "reward", "eval/kl": "kl", "eval/length": "length", "eval/eos_rate": "eos"}
    metrics = {name: float(np.mean([record[field] for record in records])) for name, field in means.items()}
    return metrics | {"eval/reward_stderr": standard_error([record["reward"] for record in records])}, records
