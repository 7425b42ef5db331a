"""Health checks: the ways in which a run fails quietly, as its metrics show them."""

import math
from collections import deque
from contextlib import suppress
from statistics import fmean
from typing import NamedTuple

from jaxrl.config import Config
from jaxrl.config.roles import REFERENCE
from jaxrl.formats.files import Record

ADVICE = {
    "at_ln_2": "The loss stays at ln 2, so the model prefers neither completion of a pair and is learning nothing. "
    "Try a train.learning_rate ten times as high.",
    "no_eos": "No completion reaches EOS within {rollout.max_new_tokens} tokens, so every one is cut. "
    "Raise rollout.max_new_tokens, or add the model's stop token to rollout.stop_ids.",
    "solved": "Every completion now gets the highest reward so far, so these prompts have no more to teach. "
    "Lower train.steps, or add harder ones to data.train.",
    "one_reward": "The rewards do not vary between completions, so nothing is being learnt. "
    "Read samples.jsonl to check the reward, or raise rollout.temperature.",
    "high_kl": "The KL from the reference is running away, which often means that the reward is being gamed. "
    "Raise algorithm.beta, or lower train.learning_rate.",
    "low_entropy": "The entropy has collapsed to under a tenth of its start, so the policy no longer explores. "
    "Raise algorithm.beta{with_reference}, or lower train.learning_rate.",
    "sampler_gap": "The sampler and the trainer disagree on the log-probs by over 0.1 a token, so the updates are "
    "off-policy. Run `jaxrl doctor`, and try model.fused_attention=false or model.dtype=float32.",
}
FEWEST_STEPS = 3
STEPS = dict.fromkeys(ADVICE, FEWEST_STEPS) | {"at_ln_2": 20, "low_entropy": 5}  # in a row, that must show a fault


class Finding(NamedTuple):
    step: int
    text: str


class HealthChecks:
    """Follows a run's metrics, and names each fault once, at the step where it first shows."""

    def __init__(self, config: Config) -> None:
        self._config, self._first_entropies = config, list[float]()
        self._waiting = list(ADVICE) if config.algorithm.is_online else ["at_ln_2"]
        self._lowest_reward, self._highest_reward = math.inf, -math.inf
        self._recent: deque[Record] = deque(maxlen=max(STEPS.values()))

    def observe(self, row: Record) -> list[Finding]:
        if "loss" in row and not row.get("skipped_updates"):  # a step with no scored completion has no loss
            self._recent.append(row)
            reward = row.get("reward") or 0
            self._lowest_reward = min(self._lowest_reward, reward)
            self._highest_reward = max(self._highest_reward, reward)
            if len(self._first_entropies) < FEWEST_STEPS and row.get("entropy"):
                self._first_entropies.append(row["entropy"])
        return self._findings([fault for fault in self._waiting if STEPS[fault] <= len(self._recent)])

    def conclude(self) -> list[Finding]:
        """Judges a short run on the steps that it had."""
        return self._findings(self._waiting if len(self._recent) >= FEWEST_STEPS else [])

    def _findings(self, faults: list[str]) -> list[Finding]:
        rows, found = list(self._recent), []
        for fault in faults:
            with suppress(KeyError, TypeError):  # a damaged line may lack a figure
                found += [fault] * all(self._shows(fault, row) for row in rows[-STEPS[fault] :])
        self._waiting = [fault for fault in self._waiting if fault not in found]
        with_reference = "" if REFERENCE in self._config.algorithm.roles else " with algorithm.reference=true"
        texts = (ADVICE[fault].format(rollout=self._config.rollout, with_reference=with_reference) for fault in found)
        return [Finding(rows[-1]["step"], text) for text in texts]

    def _shows(self, fault: str, row: Record) -> bool:
        algorithm, latest = self._config.algorithm, self._recent[-1]
        if fault == "at_ln_2":
            is_warm = latest["learning_rate"] <= self._recent[len(self._recent) // 2]["learning_rate"]
            loss = row["preference_loss" if "preference_loss" in row else "loss"]
            return algorithm.couples_groups and is_warm and abs(loss - math.log(2)) < 0.005
        rewards = {row["reward"], row.get("reference_reward", row["reward"]), latest["reward"]}
        has_one_reward = row.get("tied_groups") == 1 or (row["reward_std"] == 0 and len(rewards) == 1)
        is_solved = row["reward_std"] == 0 and self._lowest_reward < row["reward"] == self._highest_reward
        highest_kl = min(2 * row["length"], max(50, 10 * algorithm.expected_kl, row["length"] / 5))
        return {
            "no_eos": row["eos_rate"] == 0 and self._config.rollout.max_new_tokens > 1,
            "solved": has_one_reward and is_solved,
            "one_reward": has_one_reward and not is_solved,
            "high_kl": (row.get("kl") or 0) > highest_kl,
            "low_entropy": (row.get("entropy") or 0) < fmean(self._first_entropies or [0]) / 10,
            "sampler_gap": (row.get("sampler_gap") or 0) > 0.1,
        }[fault]
