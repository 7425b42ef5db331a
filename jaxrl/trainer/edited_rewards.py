"""Tells a reward function, a tool or an environment that was only mended from one that now gives other scores."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from jaxrl.rewards.base import Completion, Feedback, Reward
from jaxrl.run.folder import RunFolder
from jaxrl.run.identity import EPISODE_CODE, Identity, is_among
from jaxrl.run.summary import Evaluation, whole_evaluations
from jaxrl.trainer.job import Job
from jaxrl.trainer.replayed_episodes import replayed


def changed_rewards(job: Job, earlier: Identity, folder: RunFolder) -> dict[str, str]:
    """A digest of each edited function with which the last evaluation's completions would be scored in another way."""
    old, new = earlier.fingerprints, job.identity.fingerprints
    rewards = {f"rewards.{index}.function": reward for index, reward in enumerate(job.worker.rewards)}
    edited = [key for key in new if old.get(key, new[key]) != new[key] and is_among(key, (*rewards, *EPISODE_CODE))]
    if not edited or not (evaluations := whole_evaluations(folder.eval_samples.read())):
        return {}
    with _completions(job, last := evaluations[-1]) as completions:

        def is_mended(key: str) -> bool:
            """An edited environment may change any function's scores, since those may read its state."""
            affected = [rewards[key]] if key in rewards else [x for name, x in rewards.items() if name in new]
            return completions is not None and all(_scores_alike(job, x, last, completions) for x in affected)

        return {key: new[key][-16:] for key in edited if not is_mended(key)}


@contextmanager
def _completions(job: Job, evaluation: Evaluation) -> Iterator[list[Completion] | None]:
    """Yields the evaluation's completions from its records, or None where the job would no longer give them."""
    examples, records, encoder = job.eval.examples, evaluation.records, job.worker.encoder
    if evaluation.changed_set != job.changed_eval_set or not examples:
        yield None
        return
    rows, completions = [index // (len(records) // len(examples)) for index in range(len(records))], []
    for row, record in zip(rows, records, strict=True):  # the log has no ids, so a reward of them may seem to differ
        ids = encoder.tokenizer.inner.encode(record["completion"], add_special_tokens=False)
        ids = [*ids, *encoder.stop_ids[:1]] if record["eos"] else ids
        completions.append(Completion(examples[row], ids, record["completion"]))
    if not (player := job.worker.player):
        yield completions
        return
    seeds = [job.worker.environment_seed(0, row) for row in rows]
    with replayed(player.environments, completions, records, seeds) as episodes:
        yield episodes


def _scores_alike(job: Job, reward: Reward, evaluation: Evaluation, completions: list[Completion]) -> bool:
    records, field = evaluation.records, f"rewards/{reward.name}"
    if reward.is_pairwise or field not in records[0]:
        return False
    scores = reward.checked_scores(completions, Feedback(job.clock(evaluation.step)))
    return np.allclose(scores, np.array([record[field] for record in records], float), equal_nan=True)
