"""Health checks: the ways in which a run fails quietly, as its metrics show them."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean
from typing import NamedTuple

from jaxrl.config import Config
from jaxrl.run.logs import Record

FEWEST_STEPS = 3


class Finding(NamedTuple):
    step: int
    text: str


class Check(NamedTuple):
    steps: int  # in a row, that must all show it
    shows: Callable[[Record], bool]
    text: str


class HealthChecks:
    """Follows a run's metrics, and names each fault once, at the step where it first shows."""

    def __init__(self, config: Config) -> None:
        self._config, self._first_entropies = config, list[float]()
        self._waiting, self._rewards = list(self._checks()), set[float]()
        self._recent: deque[Record] = deque(maxlen=max(check.steps for check in self._waiting))

    def observe(self, row: Record) -> list[Finding]:
        if not row.get("skipped_updates"):
            self._recent.append(row)
            self._rewards.add(row.get("reward", 0))
            if len(self._first_entropies) < FEWEST_STEPS and row.get("entropy"):
                self._first_entropies.append(row["entropy"])
        return self._findings([check for check in self._waiting if check.steps <= len(self._recent)])

    def conclude(self) -> list[Finding]:
        """Judges a short run on the steps that it had."""
        return self._findings(self._waiting if len(self._recent) >= FEWEST_STEPS else [])

    def _findings(self, checks: Sequence[Check]) -> list[Finding]:
        found = [check for check in checks if all(map(check.shows, list(self._recent)[-check.steps :]))]
        self._waiting = [check for check in self._waiting if check not in found]
        return [Finding(self._recent[-1]["step"], check.text) for check in found]

    def _checks(self) -> Iterator[Check]:
        config = self._config
        yield Check(
            20,
            self._is_at_ln_2,
            "The loss stays at ln 2, so the model prefers neither completion of a pair and is learning nothing. "
            "Try a train.learning_rate ten times as high.",
        )
        if not config.algorithm.is_online:
            return
        yield Check(
            3,
            lambda row: row["eos_rate"] == 0 and config.rollout.max_new_tokens > 1,
            f"No completion reaches EOS within {config.rollout.max_new_tokens} tokens, so every one is cut. "
            "Raise rollout.max_new_tokens, or add the model's stop token to rollout.stop_ids.",
        )
        yield Check(
            3,
            lambda row: self._has_one_reward(row) and self._is_solved(row),
            "Every completion now gets the highest reward so far, so these prompts have no more to teach. "
            "Lower train.steps, or add harder ones to data.train.",
        )
        yield Check(
            3,
            lambda row: self._has_one_reward(row) and not self._is_solved(row),
            "The rewards do not vary between completions, so nothing is being learnt. "
            "Read samples.jsonl to check the reward, or raise rollout.temperature.",
        )
        yield Check(
            3,
            self._has_run_away,
            "The KL from the reference is running away, which often means that the reward is being gamed. "
            "Raise algorithm.beta, or lower train.learning_rate.",
        )
        yield Check(
            5,
            lambda row: (row.get("entropy") or 0) < fmean(self._first_entropies or [0]) / 10,
            "The entropy has collapsed to under a tenth of its start, so the policy no longer explores. "
            "Raise algorithm.beta, or lower train.learning_rate.",
        )
        yield Check(
            3,
            lambda row: (row.get("sampler_gap") or 0) > 0.1,
            "The sampler and the trainer disagree on the log-probs by over 0.1 a token, so the updates are off-policy. "
            "Run `jaxrl doctor`, and try model.fused_attention=false or model.dtype=float32.",
        )

    def _is_at_ln_2(self, row: Record) -> bool:
        loss = row.get("preference_loss", row["loss"])
        is_warm = self._recent[-1]["learning_rate"] <= self._recent[len(self._recent) // 2]["learning_rate"]
        return self._config.algorithm.couples_groups and is_warm and abs(loss - math.log(2)) < 0.005

    def _has_one_reward(self, row: Record) -> bool:
        rewards = {row["reward"], row.get("reference_reward", row["reward"]), self._recent[-1]["reward"]}
        return row.get("tied_groups") == 1 or (row["reward_std"] == 0 and len(rewards) == 1)

    def _is_solved(self, row: Record) -> bool:
        return row["reward_std"] == 0 and min(self._rewards) < row["reward"] == max(self._rewards)

    def _has_run_away(self, row: Record) -> bool:
        kl, target = row.get("kl") or 0, self._config.algorithm.expected_kl
        return kl > min(2 * row["length"], max(50, 10 * target, row["length"] / 5))
