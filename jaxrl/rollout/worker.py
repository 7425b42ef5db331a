"""From prompts to scored completions: the first half of every online algorithm, and of evaluation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jaxrl.config import RolloutConfig
from jaxrl.config.roles import POLICY
from jaxrl.config.schedules import Clock
from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.data.examples import Example
from jaxrl.engine.randomness import RandomKey
from jaxrl.engine.requests import Request
from jaxrl.engine.sequences import Batch, TokenSequence
from jaxrl.rewards.base import Completion, Feedback, Reward, total_reward
from jaxrl.rollout.rollout import Rollout
from jaxrl.rollout.sampler import Sampler


@dataclass(frozen=True)
class RolloutWorker:
    settings: RolloutConfig
    seed: int
    sampler: Sampler
    encoder: PolicyEncoder
    rewards: Sequence[Reward] = ()

    def roll_out(
        self, examples: Sequence[Example], roles: Sequence[str], clock: Clock, coupled: bool = False
    ) -> Rollout:
        """Samples and scores a group for each example, with a completion from each of `roles`."""
        requests = [
            self._request(role, example, RandomKey(self.seed, f"sample {member}", clock.step, row))
            for row, example in enumerate(examples)
            for member, role in enumerate(roles)
        ]
        return self._scored(examples, roles, requests, clock, coupled)

    def roll_out_held_out(self, examples: Sequence[Example], first_row: int, clock: Clock) -> Rollout:
        """Samples with the same random numbers at every step, so that two evaluations differ by the policy alone."""
        keys = (RandomKey(self.seed, "evaluation", 0, first_row + row) for row in range(len(examples)))
        requests = [self._request(POLICY, example, key) for example, key in zip(examples, keys, strict=True)]
        return self._scored(examples, [POLICY], requests, clock)

    def _request(self, role: str, example: Example, key: RandomKey) -> Request:
        stop_ids = tuple(self.encoder.stop_ids)
        return Request(role, example.ids, key, self.settings.max_new_tokens, stop_ids, example.prompt_images)

    def _scored(
        self,
        examples: Sequence[Example],
        roles: Sequence[str],
        requests: list[Request],
        clock: Clock,
        coupled: bool = False,
    ) -> Rollout:
        samples, shape = self.sampler.sample(requests), (len(examples), len(roles))
        completions, groups = [], [list[TokenSequence]() for _ in examples]
        for index, sample in enumerate(samples):
            example, ids = examples[index // len(roles)], sample.ids.tolist()
            text = self.encoder.completion_text(example.dialogue, ids[:-1] if sample.stop_reason == "stop" else ids)
            completions.append(Completion(example, ids, text))
            groups[index // len(roles)].append(TokenSequence.of(example.ids, sample.ids, example.prompt_images))
        stopped = np.reshape([sample.stop_reason == "stop" for sample in samples], shape)
        rewards = total_reward(self.rewards, completions, feedback := Feedback(clock)).reshape(shape)
        return Rollout(
            Batch.of(groups, coupled),
            completions,
            roles,
            sampler_logprobs=np.concatenate([sample.logprobs for sample in samples]),
            stopped=stopped,
            rewards=rewards,
            scores=rewards - self.settings.missing_eos_penalty * ~stopped,
            feedback=feedback,
        )
