"""Evaluates the held-out rows: the reward of the policy's completions, or the loss on the completions in the data.

Each completion or row gets a record of figures, and each metric is the mean of one of them (`run/figures.py`).
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxrl.algorithms.advantages import win_probabilities
from jaxrl.config.evaluation import EvalConfig
from jaxrl.config.rewards import FunctionReward
from jaxrl.config.roles import POLICY, REFERENCE
from jaxrl.data.examples import Example, await_images, prefetch_images
from jaxrl.engine.arrays import Array, Floats, Metrics
from jaxrl.engine.objective import TokenOutputs
from jaxrl.engine.sequences import spans
from jaxrl.formats.files import Record
from jaxrl.rewards.base import FAILURE, Reward, RewardError
from jaxrl.rollout.rollout import Rollout
from jaxrl.run.figures import metrics_of
from jaxrl.run.progress import progress_bar
from jaxrl.run.summary import CHANGED_SET, SETTINGS
from jaxrl.trainer.job import Job

ROUNDING = 1e-6  # by which a sum of weighted rewards may miss the threshold, as 0.7 + 0.2 + 0.1 misses 1


def evaluate(job: Job, step: int) -> tuple[Metrics, list[Record]]:
    config, examples = job.config, job.eval.examples
    # As many completions at a time as the policy writes in a step, but no fewer prompts than a step has.
    size = config.train.batch_size * max(config.algorithm.sampled_roles.count(POLICY) // config.eval.samples, 1)
    records: list[Record] = []
    layout = "evaluating |{bar}| {remaining} left"
    for start in progress_bar(iterable=range(0, len(examples), size), bar_format=layout, leave=False, delay=2):
        part = await_images(prefetch_images(examples[start : start + size]))
        records += _sampled(job, part, start, step) if config.algorithm.is_online else _given(job, part, step)
    conditions = {name: x for name, x in zip((CHANGED_SET, SETTINGS), job.eval_conditions, strict=True) if x}
    metrics = metrics_of(records) | _failure_counts(records)
    return metrics, [{"step": step, **conditions, **record} for record in records]


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The chance that k of a prompt's samples, drawn without replacement, hold one that passed (Chen et al. 2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def _sampled(job: Job, examples: Sequence[Example], first_row: int, step: int) -> list[Record]:
    """A record for each sample of each prompt."""
    settings, rollout = job.config.eval, _rollout(job, examples, first_row, step)
    by_policy = slice(None, None, len(rollout.roles))
    columns: dict[str, Array] = {}
    if settings.samples > 1:
        columns["sample"] = np.tile(np.arange(settings.samples), len(examples))
    columns |= {f"rewards/{name}": rewards[by_policy] for name, rewards in rollout.feedback.rewards.items()}
    columns |= _against_reference(rollout, job.worker.pairwise_rewards)
    if rollout.has_reward or settings.pass_reward:
        columns |= _pass_rates(rollout, settings)
    if job.config.algorithm.eval_metrics:
        columns |= job.algorithm.eval_figures(rollout.batch, _logprobs(job, rollout))
    if REFERENCE in job.config.algorithm.roles:
        columns["kl"] = _kl(job, rollout, step)[by_policy]
    columns |= {"length": rollout.lengths[:, 0], "eos": rollout.stopped[:, 0]}
    return [record | {name: x[row] for name, x in columns.items()} for row, record in enumerate(rollout.records())]


def _rollout(job: Job, examples: Sequence[Example], first_row: int, step: int) -> Rollout:
    config, worker = job.config, replace(job.worker, settings=job.config.held_out_rollout)
    try:
        return worker.roll_out_held_out(examples, first_row, config.eval.samples, job.clock(step))
    except RewardError as error:
        has_function = any(isinstance(reward, FunctionReward) for reward in config.rewards)
        if config.algorithm.couples_groups and has_function and not worker.pairwise_rewards:
            advice = "A function that compares a pair needs `pairwise: true`, or evaluation gives it single completions"
            error.args = (f"{error} {advice}.",)
        raise


def _against_reference(rollout: Rollout, pairwise: Sequence[Reward]) -> dict[str, Array]:
    """Whether the pairwise rewards prefer the policy's completion. Those of weight 0 count only if all have it."""
    if not pairwise:
        return {}
    weights = {x.name: x.weight for x in pairwise if x.weight} or {x.name: 1 for x in pairwise}
    scores = np.sum([weight * rollout.feedback.rewards[name] for name, weight in weights.items()], axis=0)
    texts = [completion.text for completion in rollout.completions[1::2]]
    return {"win_rate": win_probabilities(scores.reshape(-1, 2), "hard")[:, 0], "reference_completion": texts}


def _failure_counts(records: Sequence[Record]) -> Metrics:
    start = f"logged/{FAILURE}"
    failed = (name for record in records for name, reason in record.items() if name.startswith(start) and reason)
    return dict(Counter(f"eval/reward_failures/{name.removeprefix(start)}" for name in failed))


def _pass_rates(rollout: Rollout, settings: EvalConfig) -> dict[str, Floats]:
    """The pass@k of each sample's prompt. A sample with no score fails, and a prompt with none has no figure."""
    deciding = rollout.feedback.rewards[settings.pass_reward] if settings.pass_reward else rollout.rewards
    rewards = deciding.reshape(-1, count := settings.samples, len(rollout.roles))[..., 0]
    passed, is_unscored = (rewards >= settings.pass_threshold - ROUNDING).sum(-1), np.isnan(rewards).all(-1)
    rates = {k: [pass_at_k(count, number, k) for number in passed] for k in settings.pass_sizes}
    return {f"pass@{k}": np.where(is_unscored, np.nan, rate).repeat(count) for k, rate in rates.items()}


def _kl(job: Job, rollout: Rollout, step: int) -> Floats:
    if not job.config.model.reference and not (step and job.identity.shapes):  # untrained, the policy is the reference
        return np.zeros(len(rollout.batch))
    return rollout.batch.sum(_logprobs(job, rollout) - job.engine.forward(REFERENCE, rollout.batch).logprobs)


def _logprobs(job: Job, rollout: Rollout) -> Floats:
    """The policy's, at rollout.temperature. A server's are at the temperature that picked the tokens."""
    return job.engine.forward(POLICY, rollout.batch).logprobs if job.config.rollout.server else rollout.sampler_logprobs


def _given(job: Job, examples: Sequence[Example], step: int) -> list[Record]:
    """The algorithm's own loss and metrics for each row."""
    (objective,) = job.algorithm.collect(examples, job.clock(max(step, 1))).objectives
    batch, records = objective.batch, []
    outputs = job.engine.forward(POLICY, batch)
    for group, example in enumerate(examples):
        row, tokens = objective.take([group]), spans(batch.loss_offsets, batch.members[group])
        metrics = row.evaluate(TokenOutputs(*(None if output is None else output[tokens] for output in outputs)))
        records.append({"prompt": example.prompt, "weight": job.algorithm.eval_weight(row.batch), **metrics})
    return records
