"""Checks the `eval` section against the job's rewards and held-out rows, before any weights load."""

from jaxrl.config.roles import REFERENCE
from jaxrl.errors import InputError, log
from jaxrl.run.eval_history import followed_metric
from jaxrl.run.logs import COUNTS
from jaxrl.trainer.job import Job


def check_eval_settings(job: Job) -> None:
    check_pass_reward(job)
    metric, patience = job.config.eval.metric, job.config.eval.patience
    if not job.eval.examples and (patience or metric != "reward"):
        key = "eval.patience" if patience else "eval.metric"
        raise InputError(f"{key} needs held-out rows. Set data.eval or data.eval_size.")
    if not job.eval.examples and (idle := [x.name for x in job.worker.rewards if x.is_held_out_only]):
        raise InputError(f"The pairwise reward {idle[0]} needs held-out rows. Set data.eval or data.eval_size.")
    if metric != "reward" and metric not in (names := metric_names(job)):
        advice = " For pass@k, set eval.samples to k." if metric.startswith("pass") else ""
        raise InputError(f"eval.metric: this job has no {metric}. It has {', '.join(names)}.{advice}")
    followed, _ = followed_metric(job.config, job.worker.has_reward)
    if followed == "teacher_kl" and job.config.held_out_rollout.temperature != job.config.rollout.temperature:
        log.warning(
            f"best/ and eval.patience follow {followed}, which is a KL only at rollout.temperature. Remove "
            "eval.temperature, or set eval.metric to another, such as a rewards/<name>."
        )
    if patience and sum(job.is_due(job.config.train.eval_every, step) for step in range(1, job.steps)) < patience:
        log.warning(f"eval.patience cannot end these {job.steps} steps early. Lower it, or train.eval_every.")


def check_pass_reward(job: Job) -> None:
    name, names = job.config.eval.pass_reward, [reward.name for reward in job.worker.rewards]
    if name and name not in names:
        raise InputError(f"eval.pass_reward: no reward is named {name}. The rewards are {', '.join(names)}.")


def metric_names(job: Job) -> list[str]:
    """The figures that an evaluation gives."""
    if not job.config.algorithm.is_online:
        return ["loss", *job.config.algorithm.eval_metrics]
    names = ["reward"] * job.worker.has_reward + [f"rewards/{reward.name}" for reward in job.worker.rewards]
    if job.worker.has_reward or job.config.eval.pass_reward:
        names += [f"pass@{k}" for k in job.config.eval.pass_sizes]
    names += job.config.algorithm.eval_metrics
    if job.worker.pairwise_rewards:
        names.append("win_rate")
    if REFERENCE in job.config.algorithm.roles:
        names.append("kl")
    if job.worker.player:
        names += COUNTS
    return [*names, "length", "eos_rate"]
