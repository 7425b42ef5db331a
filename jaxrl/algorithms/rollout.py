"""Sampling and scoring answers: the first half of every online algorithm, and of evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from jaxrl.config import Config
from jaxrl.data.examples import Example
from jaxrl.data.tokenizer import Tokenizer
from jaxrl.engine import AlgorithmState, Batch, Bools, Engine, Floats, Metrics, Objective, Samples
from jaxrl.randomness import token_uniforms
from jaxrl.rewards.base import Answer, Feedback, Reward, total_reward
from jaxrl.schedules import Clock


@dataclass(frozen=True)
class Rollout:
    """Scored answers, [prompts, samples]. Sample 0 is the policy's, and is the one that is logged."""

    batch: Batch
    answers: Sequence[Answer]  # flattened
    stopped: Bools
    sampler_logprobs: Floats
    rewards: Floats  # the weighted sum of the rewards
    scores: Floats  # less the missing-EOS penalty
    feedback: Feedback

    def metrics(self) -> Metrics:
        metrics = {
            "reward": self.rewards[:, 0].mean(),
            "reward_std": self.rewards[:, 0].std(),
            "length": self.batch.lengths[:, 0].mean(),
            "eos_rate": self.stopped[:, 0].mean(),
        }
        for name, rewards in self.feedback.rewards.items():
            own = rewards.reshape(self.rewards.shape)[:, 0]
            if not np.isnan(own).all():
                metrics[f"rewards/{name}"] = np.nanmean(own)
        for name, logged in self.feedback.metrics.items():
            metrics[f"logged/{name}"] = np.mean(logged)
        return {name: float(value) for name, value in metrics.items()}

    def records(self) -> list[dict[str, Any]]:
        records = []
        for index in range(0, len(self.answers), self.rewards.shape[1]):
            answer = self.answers[index]
            record = {"prompt": answer.example.prompt, "completion": answer.text, "reward": self.rewards.flat[index]}
            records.append(record | {f"logged/{name}": values[index] for name, values in self.feedback.columns.items()})
        return records


@dataclass(frozen=True)
class Sampler:
    config: Config
    engine: Engine
    tokenizer: Tokenizer
    rewards: Sequence[Reward]
    stop_ids: Sequence[int]

    def sample(self, examples: Sequence[Example], roles: Sequence[str], clock: Clock) -> Rollout:
        """An answer from each role to each example."""
        rows = range(len(examples))
        draws = [(role, self.uniforms(f"sample {index}", clock.step, rows)) for index, role in enumerate(roles)]
        return self.sample_with(examples, draws, clock)

    def uniforms(self, purpose: str, step: int, rows: range) -> Floats:
        return token_uniforms(self.config.train.seed, purpose, step, rows, self.config.rollout.max_new_tokens)

    def sample_with(self, examples: Sequence[Example], draws: Sequence[tuple[str, Floats]], clock: Clock) -> Rollout:
        """An answer to each example for each pair of a role and its uniforms."""
        prompts = [example.ids for example in examples]
        by_role = [self.engine.generate(role, prompts, uniforms, self.stop_ids) for role, uniforms in draws]
        samples = Samples(*(np.stack(arrays, axis=1) for arrays in zip(*by_role, strict=True)))
        answers = []
        for index in np.ndindex(samples.lengths.shape):
            ids = samples.tokens[index][: samples.lengths[index]].tolist()
            text = self.tokenizer.decode(ids[:-1] if samples.stopped[index] else ids)
            answers.append(Answer(examples[index[0]], ids, text))
        feedback = Feedback(clock)
        rewards = total_reward(self.rewards, answers, feedback).reshape(samples.lengths.shape)
        scores = rewards - self.config.rollout.missing_eos_penalty * ~samples.stopped
        batch = Batch(prompts, samples.tokens, samples.lengths)
        return Rollout(batch, answers, samples.stopped, samples.logprobs, rewards, scores, feedback)


@dataclass(frozen=True)
class Experience:
    """What `collect` hands the loop."""

    rollout: Rollout
    objectives: Sequence[Objective]  # an optimiser step each; the step's metrics are their mean
    metrics: Metrics
    replays: Sequence[Objective] = ()  # further optimiser steps on old data, which the metrics leave out


class Algorithm(Protocol):
    state: AlgorithmState

    def collect(self, examples: Sequence[Example], clock: Clock) -> Experience: ...
