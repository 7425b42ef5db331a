"""Sampling and scoring answers: the first half of every online algorithm, and of evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from jaxrl.config import Config
from jaxrl.config.roles import POLICY
from jaxrl.config.schedules import Clock
from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Bools, Floats, Metrics
from jaxrl.engine.protocol import Engine
from jaxrl.engine.randomness import token_uniforms
from jaxrl.engine.requests import Samples
from jaxrl.engine.sequences import Batch
from jaxrl.rewards.base import Completion, Feedback, Reward, total_reward


@dataclass(frozen=True)
class Rollout:
    """Scored answers, [prompts, samples]. The policy's come first, and sample 0 is the one that is logged."""

    batch: Batch
    completions: Sequence[Completion]  # flattened
    stopped: Bools
    sampler_logprobs: Floats
    rewards: Floats  # the weighted sum of the rewards
    scores: Floats  # less the missing-EOS penalty
    feedback: Feedback
    own: int  # how many of each prompt's answers are the policy's

    @property
    def tied(self) -> Bools:
        """The prompts whose answers all have one score, and so teach nothing."""
        return np.ptp(self.scores, axis=-1) == 0

    @property
    def tied_share(self) -> float:
        return float(self.tied.mean())

    def metrics(self) -> Metrics:
        metrics = {
            "reward": self.rewards[:, : self.own].mean(),
            "reward_std": self.rewards[:, : self.own].std(),
            "length": self.batch.lengths[:, : self.own].mean(),
            "eos_rate": self.stopped[:, : self.own].mean(),
        }
        for name, rewards in self.feedback.rewards.items():
            own = rewards.reshape(self.rewards.shape)[:, : self.own]
            if not np.isnan(own).all():
                metrics[f"rewards/{name}"] = np.nanmean(own)
        for name, logged in self.feedback.metrics.items():
            metrics[f"logged/{name}"] = np.mean(logged)
        return {name: float(value) for name, value in metrics.items()}

    def records(self) -> list[dict[str, Any]]:
        records = []
        record: dict[str, Any]
        for index in range(0, len(self.completions), self.rewards.shape[1]):
            answer = self.completions[index]
            record = {"prompt": answer.example.prompt, "completion": answer.text, "reward": self.rewards.flat[index]}
            if images := answer.example.dialogue.images:
                record |= {"images": [image.name for image in images], "thumbnails": images}
            records.append(record | {f"logged/{name}": values[index] for name, values in self.feedback.columns.items()})
        return records


@dataclass(frozen=True)
class Sampler:
    config: Config
    engine: Engine
    encoder: PolicyEncoder
    rewards: Sequence[Reward]
    heeds_stops: bool = True  # a rehearsal takes every answer to its full length

    def sample(self, examples: Sequence[Example], roles: Sequence[str], clock: Clock) -> Rollout:
        """An answer from each role to each example."""
        rows = range(len(examples))
        draws = [(role, self.uniforms(f"sample {index}", clock.step, rows)) for index, role in enumerate(roles)]
        return self.sample_with(examples, draws, clock)

    def uniforms(self, purpose: str, step: int, rows: range) -> Floats:
        return token_uniforms(self.config.train.seed, purpose, step, rows, self.config.rollout.max_new_tokens)

    def sample_with(self, examples: Sequence[Example], draws: Sequence[tuple[str, Floats]], clock: Clock) -> Rollout:
        """An answer to each example for each pair of a role and its uniforms."""
        by_role = [self._generate(role, examples, [x for _, x in own]) for role, own in groupby(draws, itemgetter(0))]
        samples = Samples(*(np.concatenate(arrays, axis=1) for arrays in zip(*by_role, strict=True)))
        answers = []
        for index in np.ndindex(samples.lengths.shape):
            ids = samples.tokens[index][: samples.lengths[index]].tolist()
            text = self.encoder.completion_text(
                examples[index[0]].dialogue, ids[:-1] if samples.stopped[index] else ids
            )
            answers.append(Completion(examples[index[0]], ids, text))
        feedback = Feedback(clock)
        rewards = total_reward(self.rewards, answers, feedback).reshape(samples.lengths.shape)
        scores = rewards - self.config.rollout.missing_eos_penalty * ~samples.stopped
        batch = Batch(
            [x.ids for x in examples],
            samples.tokens,
            samples.lengths,
            prompt_images=[x.prompt_images for x in examples],
        )
        own = sum(role == POLICY for role, _ in draws)
        return Rollout(batch, answers, samples.stopped, samples.logprobs, rewards, scores, feedback, own)

    def _generate(self, role: str, examples: Sequence[Example], uniforms: Sequence[Floats]) -> Samples:
        """[prompts, samples] in one call. A prompt's copies lie side by side, so an engine reads it once."""
        prompts, prompt_images = zip(
            *((example.ids, example.prompt_images) for example in examples for _ in uniforms), strict=True
        )
        draws = np.concatenate(np.stack(uniforms, axis=1))
        stop_ids = [each if self.heeds_stops else -1 for each in self.encoder.stop_ids]
        flat: Any = self.engine.generate(role, prompts, draws, stop_ids, prompt_images)
        return Samples(*(array.reshape(len(examples), len(uniforms), *array.shape[1:]) for array in flat))
