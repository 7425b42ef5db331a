"""The built-in rewards. Each scores a completion, or gives None where its row has nothing to compare with."""

import re
from collections.abc import Collection, Sequence
from functools import partial

from jaxrl.config.rewards import BuiltinReward
from jaxrl.rewards.base import Completion, Feedback, RewardError
from jaxrl.rewards.columns import accepted_answers, require_column
from jaxrl.rewards.deadline import Overdue, call_within
from jaxrl.rewards.numbers import final_number

MATCH_SECONDS = 60


class Builtin:
    def __init__(self, key: str, settings: BuiltinReward, columns: Collection[str]) -> None:
        self._settings, self._column = settings, settings.column or "answer"
        compares = settings.builtin in ("exact_match", "final_number")
        self.columns = frozenset([require_column(key, settings.builtin, self._column, columns)] if compares else [])

    def __call__(self, completions: Sequence[Completion], feedback: Feedback) -> list[float | None]:
        """Scores with the method that has the built-in's name."""
        return list(map(getattr(self, self._settings.builtin), completions))

    def exact_match(self, completion: Completion) -> float | None:
        accepted = accepted_answers(completion.example, self._column)
        return None if accepted is None else completion.text.strip() in [str(value).strip() for value in accepted]

    def final_number(self, completion: Completion) -> float | None:
        numbers = set(map(final_number, accepted_answers(completion.example, self._column) or ())) - {None}
        return final_number(completion.text) in numbers if numbers else None

    def regex(self, completion: Completion) -> float:
        try:
            return bool(call_within(MATCH_SECONDS, partial(re.search, self._settings.pattern or "", completion.text)))
        except Overdue:
            problem = f"took over {MATCH_SECONDS} s on a completion to {completion.example.row}"
            raise RewardError(f"The reward regex {problem}. Its pattern backtracks too much.") from None

    def length(self, completion: Completion) -> float:
        assert self._settings.tokens
        return -abs(completion.last_turn_length - self._settings.tokens) / self._settings.tokens


def environment_scores(completions: Sequence[Completion], feedback: Feedback) -> list[float | None]:
    """The sum of each episode's rewards for its turns, or None where its environment gave none."""
    given = ([reward for reward in completion.turn_rewards if reward is not None] for completion in completions)
    return [sum(rewards) if rewards else None for rewards in given]
