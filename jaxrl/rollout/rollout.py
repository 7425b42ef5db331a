"""The scored completions of a step, and what the logs say of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxrl.config.roles import POLICY
from jaxrl.engine.arrays import Bools, Floats, Indices, Metrics
from jaxrl.engine.sequences import Batch
from jaxrl.rewards.base import Completion, Feedback


@dataclass(frozen=True)
class Rollout:
    batch: Batch
    completions: Sequence[Completion]  # one for each sequence
    roles: Sequence[str]  # that wrote the members of each group
    sampler_logprobs: Floats  # one for each loss token
    stopped: Bools  # [prompts, group]: true for a stop token, and false for the length limit
    rewards: Floats  # [prompts, group]: the weighted sum of the rewards
    scores: Floats  # [prompts, group]: that less the missing-EOS penalty
    feedback: Feedback

    @property
    def lengths(self) -> Indices:
        """The tokens that were sampled, [prompts, group]."""
        return self.batch.loss_lengths.reshape(self.scores.shape)

    @property
    def tied(self) -> Bools:
        """The groups whose completions all have the same score, and so teach nothing."""
        return np.ptp(self.scores, axis=-1) == 0

    @property
    def tied_share(self) -> float:
        return float(self.tied.mean())

    def metrics(self) -> Metrics:
        """The means over the policy's completions."""
        by_policy = np.array(self.roles) == POLICY
        metrics = {
            "reward": self.rewards[:, by_policy].mean(),
            "reward_std": self.rewards[:, by_policy].std(),
            "length": self.lengths[:, by_policy].mean(),
            "eos_rate": self.stopped[:, by_policy].mean(),
        }
        for name, rewards in self.feedback.rewards.items():
            rewards = rewards.reshape(self.rewards.shape)[:, by_policy]
            if not np.isnan(rewards).all():
                metrics[f"rewards/{name}"] = np.nanmean(rewards)
        for name, logged in self.feedback.metrics.items():
            metrics[f"logged/{name}"] = np.mean(logged)
        return {name: float(value) for name, value in metrics.items()}

    def records(self) -> list[dict[str, Any]]:
        """The first completion of each group, for the log of samples."""
        records = []
        record: dict[str, Any]
        for index in range(0, len(self.completions), len(self.roles)):
            example, text = self.completions[index].example, self.completions[index].text
            record = {"prompt": example.prompt, "completion": text, "reward": self.rewards.flat[index]}
            if images := example.dialogue.images:
                record |= {"images": [image.name for image in images], "thumbnails": images}
            records.append(record | {f"logged/{name}": values[index] for name, values in self.feedback.columns.items()})
        return records
