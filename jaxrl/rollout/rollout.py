"""The scored completions of a step: which of them are trained, their metrics, and their lines in the logs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress, cycle
from typing import Any

import numpy as np

from jaxrl.config.roles import POLICY
from jaxrl.data.images.files import ImageFile
from jaxrl.engine.arrays import Bools, Floats, Indices, Ints, Metrics
from jaxrl.engine.sequences import Batch
from jaxrl.rewards.base import Completion, Feedback
from jaxrl.rollout.transcript import Episode, episode_metrics
from jaxrl.run.logs import shortened

SAMPLES_LOGGED = 4  # of each step


@dataclass(frozen=True)
class Rollout:
    """The scored completions of a step."""

    batch: Batch
    completions: Sequence[Completion]  # one for each sequence
    roles: Sequence[str]  # that wrote the members of each group
    sampler_logprobs: Floats  # one for each loss token
    stopped: Bools  # [prompts, group]: true for a stop token or string, and false for the length limit
    rewards: Floats  # [prompts, group]: the weighted sum of the rewards, and NaN where none scored the completion
    scores: Floats  # [prompts, group]: that less the missing-EOS and overlong penalties
    feedback: Feedback
    is_pairwise: bool = False  # whether the sum has a pairwise reward, whose scores are probabilities
    surplus: Indices = field(default_factory=lambda: np.zeros(0, int))  # groups that the metrics count, and no update
    episodes: Sequence[Episode] = ()  # one for each sequence, where the job has tools or an environment
    versions: Ints = field(default_factory=lambda: np.zeros(0, np.int32))  # of the weights that wrote each loss token
    has_reward: bool = True  # without one, `rewards` is all zeros, and is not logged

    @staticmethod
    def joined(parts: Sequence["Rollout"]) -> "Rollout":
        """The groups of several rollouts by the same roles, in their order."""
        groups = (map(part.batch.__getitem__, group) for part in parts for group in part.batch.members)
        names = ("sampler_logprobs", "versions", "stopped", "rewards", "scores")
        arrays: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        return replace(
            parts[0],
            batch=Batch.of(groups, parts[0].batch.coupled),
            completions=[completion for part in parts for completion in part.completions],
            episodes=[episode for part in parts for episode in part.episodes],
            feedback=Feedback.joined([part.feedback for part in parts], [len(part.completions) for part in parts]),
            **arrays,
        )

    def part(self, groups: slice) -> "Rollout":
        first, last, _ = groups.indices(len(self.scores))
        sequences = slice(first * len(self.roles), last * len(self.roles))
        tokens = slice(*self.batch.loss_offsets[[sequences.start, sequences.stop]])
        return replace(
            self,
            batch=self.batch.take(np.arange(len(self.batch))[sequences]),
            completions=self.completions[sequences],
            episodes=self.episodes[sequences],
            feedback=self.feedback.part(sequences),
            sampler_logprobs=self.sampler_logprobs[tokens],
            versions=self.versions[tokens],
            **{name: getattr(self, name)[groups] for name in ("stopped", "rewards", "scores")},
        )

    def staleness(self, updates: int, updates_per_step: int) -> Metrics:
        """The steps by which the weights that wrote the policy's tokens lag behind those that have had `updates`."""
        by_policy = self.batch.broadcast(np.tile(np.array(self.roles) == POLICY, len(self.scores)))
        steps = (updates - self.versions[by_policy]) / updates_per_step
        return {"staleness": float(steps.mean()), "staleness_max": float(steps.max())}

    @property
    def lengths(self) -> Indices:
        """The tokens that were sampled, [prompts, group]."""
        return self.batch.loss_lengths.reshape(self.scores.shape)

    @property
    def trained_tokens(self) -> int:
        return int(np.delete(self.lengths, self.surplus, axis=0).sum())

    @cached_property
    def kept(self) -> Bools:
        """The completions to train on, [prompts, group]: those with a score, and of coupled groups the whole ones."""
        kept = ~np.isnan(self.scores)
        kept[self.surplus] = False
        return kept & kept.all(-1, keepdims=True) if self.batch.coupled else kept

    @cached_property
    def kept_batch(self) -> Batch:
        return self.batch.only(self.kept.ravel())

    @property
    def kept_logprobs(self) -> Floats:
        """The sampler's log-probs for the loss tokens of `kept_batch`."""
        return self.sampler_logprobs[self.batch.broadcast(self.kept)]

    def token_rewards(self, scores: Floats, scale: float = 1) -> Floats:
        """Places the `scores` of `kept_batch` on its loss tokens.

        Each turn's own reward, times `scale`, goes on the turn's last token, and what is left on the episode's.
        """
        batch = self.kept_batch
        early = [episode.early_rewards for episode in compress(self.episodes, self.kept.ravel())]
        rewards = scale * np.concatenate(early) if early else np.zeros(batch.loss_offsets[-1])
        rewards[batch.loss_offsets[1:] - 1] += scores - batch.sum(rewards)
        return rewards

    @property
    def tied(self) -> Bools:
        """The groups whose scores are all the same, and so teach nothing. A group with only one score is tied."""
        return np.fmax.reduce(self.scores, axis=-1) == np.fmin.reduce(self.scores, axis=-1)

    @property
    def tied_share(self) -> float:
        return float(self.tied[self.kept.any(-1)].mean())

    def metrics(self) -> Metrics:
        """The means over the policy's completions. Those of rewards leave out the completions without one."""
        by_policy, is_scored = np.array(self.roles) == POLICY, ~np.isnan(self.rewards)
        metrics: dict[str, Any] = {}
        if self.has_reward and (scored := self.rewards[is_scored & by_policy]).size:
            metrics |= {"reward": scored.mean(), "reward_std": scored.std()}
        metrics |= {"length": self.lengths[:, by_policy].mean(), "eos_rate": self.stopped[:, by_policy].mean()}
        metrics |= episode_metrics(list(compress(self.episodes, cycle(by_policy))))
        if not is_scored.all():
            metrics["unscored"] = np.sum(~is_scored)
        for name, rewards in self.feedback.rewards.items():
            if not np.isnan(of_policy := rewards.reshape(self.rewards.shape)[:, by_policy]).all():
                metrics |= {f"rewards/{name}": np.nanmean(of_policy), f"reward_std/{name}": np.nanstd(rewards)}
        for name, reasons in self.feedback.failures.items():
            metrics[f"reward_failures/{name}"] = sum(map(bool, reasons))
        for name, logged in self.feedback.metrics.items():
            metrics[f"logged/{name}"] = np.mean(logged)
        return {name: float(value) for name, value in metrics.items()}

    def records(self) -> list[dict[str, Any]]:
        """The first completion of each group."""
        records = []
        record: dict[str, Any]
        for index in range(0, len(self.completions), len(self.roles)):
            example, text = self.completions[index].example, self.completions[index].text
            record = {"prompt": example.prompt, "completion": text}
            record |= {"reward": self.rewards.flat[index]} if self.has_reward else {}
            record |= self.episodes[index].record() if self.episodes else {}
            if images := self._images(index):
                record |= {"images": [image.name for image in images], "thumbnails": images}
            records.append(record | {f"logged/{name}": values[index] for name, values in self.feedback.columns.items()})
        return records

    def samples(self) -> list[dict[str, Any]]:
        """The records for samples.jsonl: those of the step's first groups, and of any that holds its extremes."""
        size, extremes = len(self.roles), self._extremes() if self.has_reward else []
        records = [record | self._each_reward(group * size) for group, record in enumerate(self.records())]
        if extremes and size > 1:
            best, worst = extremes
            records[best // size] |= {"best": self._extreme(best), "worst": self._extreme(worst)}
        groups = dict.fromkeys([*(index // size for index in extremes), *range(len(records))])
        return [records[group] for group in sorted(list(groups)[:SAMPLES_LOGGED])]

    def _extremes(self) -> list[int]:
        """The best and the worst completion of the trained group with the widest gap. Without groups, of the step."""
        trained = np.flatnonzero(self.kept)
        rivals = np.split(trained, self.kept.sum(-1).cumsum()) if len(self.roles) > 1 else [trained]
        ranked = [x[np.argsort(-self.scores.flat[x], kind="stable")] for x in rivals if len(x) > 1]
        pairs = ([int(x[0]), int(x[-1])] for x in ranked)
        return max(pairs, key=lambda pair: np.ptp(self.scores.flat[pair]), default=[])

    def _extreme(self, index: int) -> dict[str, Any]:
        return {
            "completion": shortened(self.completions[index].text),
            "role": self.roles[index % len(self.roles)],
            "eos": bool(self.stopped.flat[index]),
            "score": float(self.scores.flat[index]),
            "reward": float(self.rewards.flat[index]),
            **self._each_reward(index),
            **(self.episodes[index].record() | {"thumbnails": self._images(index)} if self.episodes else {}),
        }

    def _images(self, index: int) -> tuple[ImageFile, ...]:
        return self.completions[index].example.dialogue.images + self.completions[index].images

    def _each_reward(self, index: int) -> dict[str, float | None]:
        rewards = self.feedback.rewards.items()
        return {f"rewards/{name}": None if np.isnan(x[index]) else float(x[index]) for name, x in rewards}
