"""The checks that say why a run learns nothing."""

import math
from collections.abc import Callable, Iterator
from statistics import fmean

from jaxrl.config import Config
from jaxrl.config.roles import POLICY
from jaxrl.formats.files import Record
from jaxrl.run.health import episodes
from jaxrl.run.health.diagnosis import Diagnosis
from jaxrl.run.health.history import FEWEST_STEPS, MOST_STEPS, History, is_same, rewards_of

ENOUGH_COMPLETIONS = 24  # to tell rewards that never vary from bad luck
STALL_STEPS = 10  # before a run that has had something to learn from is told that it no longer has
NO_GRADIENT = 1e-6  # of a norm. Terms that cancel leave less than this
LOW_ENTROPY = 0.05  # a token, below which the samples of a prompt are mostly the same
MOST_DISAGREEMENT = 0.75  # of a judge with itself. One that tosses a coin has half


class StallChecks:
    """Reads a run's history. `has_said` tells whether the run has been told of a topic, or of it for one reward."""

    def __init__(self, config: Config, history: History, has_said: Callable[..., bool]) -> None:
        self._config, self._algorithm, self._history, self._has_said = config, config.algorithm, history, has_said
        completions = config.train.batch_size * config.algorithm.sequences_per_row
        self._early = min(max(math.ceil(ENOUGH_COMPLETIONS / completions), FEWEST_STEPS), STALL_STEPS)

    def cause(self) -> Diagnosis | None:
        """Why nothing is being learnt. Each reason leads to the next, so only the first that holds is named."""
        if self._algorithm.is_online and not self._algorithm.needs_rewards:  # it learns whatever the rewards do
            return self._zero_rate() or self._zero_gradient()
        return (
            self._zero_rate()
            or self._zero_weights()
            or self._only_biased_judges()
            or self._highest_reward()
            or self._top_k_of_one()
            or self._plateau()
            or self._stalled_by_completions()
            or self._constant_sum()
            or self._tied_groups()
            or self._zero_gradient()
            or self._loss_at_chance()
        )

    def partial_faults(self, cause: Diagnosis | None) -> Iterator[Diagnosis | None]:
        """The faults despite which a run that samples may be learning."""
        for name in rewards_of(self._history.latest):
            yield self._position_bias(name) or self._constant_reward(name, is_explained=cause is not None)
        yield from (fault for fault in self._completion_faults() if not (cause and cause.topic == fault.topic))

    def _zero_rate(self) -> Diagnosis | None:
        if self._config.train.learning_rate:
            return None
        return Diagnosis(
            "settings",
            "train.learning_rate is 0, so no weight changes and nothing is being learnt. "
            "Try 1e-4 under LoRA, and a tenth of that without.",
        )

    def _zero_weights(self) -> Diagnosis | None:
        if self._weights and not any(self._weights):
            return Diagnosis(
                "settings", "Every reward has a weight of 0, so nothing is being learnt. Give one of them a weight."
            )
        return None

    def _only_biased_judges(self) -> Diagnosis | None:
        biases = list(map(self._position_bias, self._weighted_rewards))
        return biases[0] if biases and all(biases) else None

    def _position_bias(self, name: str) -> Diagnosis | None:
        shares = self._history.values(self._stall_steps, f"logged/{name}/disagreement")
        if len(shares) < FEWEST_STEPS or fmean(shares) <= MOST_DISAGREEMENT:
            return None
        return Diagnosis(
            "position bias",
            f"The reward {name} changes its verdict with the order of the answers in {fmean(shares):.0%} of pairs, "
            "and nothing is being learnt from those. Try a stronger model, or a rubric that asks for reasons first.",
            reward=name,
        )

    def _highest_reward(self) -> Diagnosis | None:
        history, reward = self._history, self._history.latest.get("reward")
        is_highest = is_same(reward, history.highest_reward) and not is_same(reward, history.lowest_reward)
        if not (is_highest and self._has_each_reward_moved and history.shows(self._early, self._has_one_reward)):
            return None
        return Diagnosis(
            "solved",
            "Every completion now gets the highest reward so far, so these prompts have no more to teach. "
            "Lower train.steps, or add harder ones to data.train.",
            is_fault=False,
        )

    def _top_k_of_one(self) -> Diagnosis | None:
        return self._tied_groups() if self._config.rollout.top_k == 1 else None

    def _plateau(self) -> Diagnosis | None:
        history, start = self._history, self._history.start("reward")
        has_risen = history.has_had_untied_group and history.shows(self._stall_steps, lambda row: row["reward"] > start)
        if not (has_risen and self._has_each_reward_moved and (self._is_constant or self._is_tied)):
            return None
        return Diagnosis(
            "solved",
            f"The reward has risen from {start:.3g} to {history.latest['reward']:.3g} and every group is now tied, so "
            "these prompts have no more to teach. Lower train.steps, or add others to data.train.",
            is_fault=False,
        )

    def _stalled_by_completions(self) -> Diagnosis | None:
        if self._is_constant or self._is_tied:
            symptom = _same_reward(self._history.latest) if self._is_constant else "Every group is tied"
            consequence = f" {symptom}, so nothing is being learnt from the rewards."
        elif self._zero_gradient():
            consequence = " The gradient is zero, so nothing is being learnt."
        else:
            return None
        return next(self._completion_faults(consequence), None)

    def _completion_faults(self, consequence: str = "") -> Iterator[Diagnosis]:
        """What is wrong with the completions or the episodes themselves, whatever their rewards."""
        if not self._config.rollout.has_episodes:
            return filter(None, [self._all_cut(consequence)])
        checks = (episodes.failing_calls, episodes.at_a_limit, episodes.no_calls, episodes.last_turns_cut)
        return filter(None, (check(self._config.rollout, self._history, self._early, consequence) for check in checks))

    def _all_cut(self, consequence: str) -> Diagnosis | None:
        limit = self._config.rollout.max_new_tokens
        if limit == 1 or not self._history.shows(self._early, lambda row: row["eos_rate"] == 0):
            return None
        return Diagnosis(
            "cut",
            f"No completion reaches EOS within {limit} tokens, so every one is cut.{consequence} "
            "Raise rollout.max_new_tokens, or add the model's stop token to rollout.stop_ids.",
        )

    def _constant_sum(self) -> Diagnosis | None:
        if not self._is_constant:
            return None
        row, start = self._history.latest, self._history.start("reward")
        if row["reward"] < start and not is_same(row["reward"], start):
            return Diagnosis(
                "no variance",
                f"{_same_reward(row)} of the last {self._stall_steps} steps, so nothing is being learnt from the "
                f"rewards. At the start the mean was {start:.3g}. Read samples.jsonl. If the policy has broken down, "
                "lower train.learning_rate. If it is only seldom right, raise train.batch_size or add easier prompts.",
            )
        return Diagnosis(
            "no variance",
            f"{_same_reward(row)}, so nothing is being learnt from the rewards. Read samples.jsonl. If the completions "
            "deserve different scores, mend the reward or the column that it reads. If all are wrong, try easier "
            "prompts, partial credit, SFT first or a higher rollout.temperature. If all are right, these prompts are "
            "too easy.",
        )

    def _tied_groups(self) -> Diagnosis | None:
        if not self._is_tied:
            return None
        consequence = "nothing is being learnt from the rewards"
        if self._history.shows(1, lambda row: row["grad_norm"] >= NO_GRADIENT):
            consequence += ", and the gradient comes from other terms, such as a penalty or an entropy bonus"
        if self._config.rollout.top_k == 1 or self._history.shows(1, lambda row: row["entropy"] < LOW_ENTROPY):
            return Diagnosis(
                "no variance",
                f"Every group is tied, since the completions of a prompt hardly differ, so {consequence}. "
                "Raise rollout.temperature, and remove any rollout.top_k or rollout.top_p.",
            )
        return Diagnosis(
            "no variance",
            "Every group is tied: the rewards differ between prompts but not between the completions of one, so "
            f"{consequence}. Check that the reward reads the completion. If it does, each prompt is too easy or too "
            "hard, so give partial credit, or add to data.train some that the model gets right at times.",
        )

    def _zero_gradient(self) -> Diagnosis | None:
        if self._algorithm.needs_rewards:
            has_learnt = self._has_said("solved")
            text = (
                "The gradient is zero in the policy loss, so nothing is being learnt from the rewards, though they "
                "vary. Check any algorithm.advantages or algorithm.policy_loss of your own, and the settings that "
                "leave completions out."
            )
        else:  # with a fixed target, a gradient that vanishes later means that the target has been learnt
            has_learnt = self._history.start("grad_norm") > NO_GRADIENT
            text = (
                "The gradient is zero, so nothing is being learnt. The model may fit these rows already. Read the "
                "loss, and run `jaxrl check` to see the trained tokens."
            )
        return Diagnosis("no gradient", text) if self._has_no_gradient and not has_learnt else None

    def _loss_at_chance(self) -> Diagnosis | None:
        recent, name, level = self._history.recent, self._algorithm.preference_metric, self._algorithm.loss_at_chance

        def is_at_chance(row: Record) -> bool:
            is_warm = recent[-1]["learning_rate"] <= recent[len(recent) // 2]["learning_rate"]
            return is_warm and abs(row[name] - level) < 0.005

        if not level or self._has_said("solved") or not self._history.shows(MOST_STEPS, is_at_chance):
            return None
        shown = "ln 2" if level == math.log(2) else f"{level:.3g}"
        return Diagnosis(
            "chance",
            f"The loss stays at {shown}, so the model prefers no completion to another and is learning nothing. "
            "Try a train.learning_rate ten times as high.",
        )

    def _constant_reward(self, name: str, is_explained: bool) -> Diagnosis | None:
        """Once it has been named, it holds until that reward moves, whatever else the run is told."""
        history = self._history
        is_constant = name in history.constant_rewards and history.shows(self._early, lambda row: "reward" in row)
        is_worth_saying = self._has_said("constant reward", name) or (self._has_other_signal and not is_explained)
        if not (is_constant and is_worth_saying):
            return None
        return Diagnosis(
            "constant reward",
            f"The reward {name} has been {history.constant_rewards[name]:.3g} for every completion so far, so it adds "
            "nothing to what the others teach. If it should vary, read samples.jsonl, and check that reward and the "
            "column that it reads.",
            reward=name,
        )

    @property
    def _stall_steps(self) -> int:
        """All the steps so far, once there are enough of them, and later only the latest."""
        return max(self._early, min(self._history.count, STALL_STEPS))

    @property
    def _is_constant(self) -> bool:
        return self._history.shows(self._stall_steps, self._has_one_reward)

    @property
    def _is_tied(self) -> bool:
        """Whether every group is tied, where that means that none teaches."""
        is_tied = self._history.shows(self._stall_steps, lambda row: row["tied_groups"] == 1)
        return is_tied and (self._has_no_gradient or not self._algorithm.may_learn_from_ties)

    @property
    def _has_no_gradient(self) -> bool:
        return self._history.shows(
            self._stall_steps, lambda row: "no_policy_gradient" in row or row["grad_norm"] < NO_GRADIENT
        )

    @property
    def _weights(self) -> list[float]:
        """Those of the config's rewards, and last that of the environment's own, if it gives one."""
        has_own = self._config.rollout.environment and "environment" in rewards_of(self._history.latest)
        return [reward.weight for reward in self._config.rewards] + ([1] if has_own else [])

    @property
    def _has_other_signal(self) -> bool:
        """Whether anything teaches beside one reward."""
        return len(self._weights) > 1 or (any(self._weights) and not self._algorithm.needs_rewards)

    @property
    def _weighted_rewards(self) -> list[str]:
        """A step's metrics have the rewards in the config's order. If they lack one, all count as weighted."""
        names, weights = list(rewards_of(self._history.latest)), self._weights
        if len(names) != len(weights):
            return names
        return [name for name, weight in zip(names, weights, strict=True) if weight]

    @property
    def _has_each_reward_moved(self) -> bool:
        return self._history.constant_rewards.keys().isdisjoint(self._weighted_rewards)

    def _has_one_reward(self, row: Record) -> bool:
        # `reward` and its spread are the policy's, whose completions may all differ from another role's.
        is_tied = set(self._algorithm.sampled_roles) == {POLICY} or row.get("tied_groups", 1) == 1
        return is_tied and is_same(row["reward_std"], 0) and is_same(row["reward"], self._history.latest["reward"])


def _same_reward(row: Record) -> str:
    """Names the rewards of a step whose completions all got the same sum."""
    if len(rewards := rewards_of(row)) == 1:
        name, value = rewards.popitem()
        return f"The reward {name} is {value:.3g} for every completion"
    listed = ", ".join(f"{name} {value:.3g}" for name, value in rewards.items())
    return f"The sum of the rewards ({listed}) is {row['reward']:.3g} for every completion"
