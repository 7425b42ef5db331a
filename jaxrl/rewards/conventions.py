"""The ways in which verl, EasyR1 and OpenRLHF call a reward function, and how to tell which one a function expects."""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from itertools import groupby
from types import ModuleType
from typing import Any, Literal, NamedTuple, Self

from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.rewards.base import Completion

VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class Signature:
    """What a function declares, less the parameters that the config's `args` fill."""

    name: str
    parameters: list[str]  # the named ones, in order
    required: list[str]
    positions: int  # how many of them can be given by position
    takes_all: bool  # whether it has **kwargs
    reward_type: str | None  # EasyR1's REWARD_TYPE, if its file sets that

    @classmethod
    def of(cls, function: Callable[..., Any], name: str, module: ModuleType | None, args: Collection[str]) -> Self:
        declared = inspect.signature(function).parameters.values()
        named = [x for x in declared if x.kind not in VARIADIC and x.name not in args]
        return cls(
            name,
            parameters=[x.name for x in named],
            required=[x.name for x in named if x.default is x.empty],
            positions=sum(x.kind is not x.KEYWORD_ONLY for x in named),
            takes_all=any(x.kind is x.VAR_KEYWORD for x in declared),
            reward_type=getattr(module, "REWARD_TYPE", None),
        )

    @property
    def easyr1_form(self) -> str | None:
        """`sequential` or `batch`, if it takes EasyR1's one argument."""
        by_name = {"reward_input": "sequential", "reward_inputs": "batch"}.get("".join(self.parameters[:1]))
        takes_one = len(self.required) == 1 and (self.reward_type or self.name == "compute_score")
        return (self.reward_type or by_name or "batch") if by_name or takes_one else None


class Case(NamedTuple):
    """A completion, with each thing that a tool may pass for it."""

    completion: Completion
    expected: Any
    tokenizer: Tokenizer

    def text(self) -> str:
        return self.completion.text

    def solution_str(self) -> str:
        """Of an episode, verl decodes all that follows the prompt, with the results of tools."""
        return self.tokenizer.decode(self.completion.ids) if self.completion.messages else self.text()

    def ground_truth(self) -> Any:
        return copy.deepcopy(self.expected)

    def data_source(self) -> Any:
        return self.completion.example.columns.get("data_source")

    def extra_info(self) -> Any:
        """The row's, with the keys that verl adds to it."""
        given = copy.deepcopy(self.completion.example.columns.get("extra_info")) or {}
        if not isinstance(given, dict):
            return given
        return {"num_turns": None, "rollout_reward_scores": {}} | given | self._episode_info()

    def reward_input(self) -> dict[str, Any]:
        length = self.completion.last_turn_length
        return {"response": self.text(), "response_length": length, "ground_truth": self.ground_truth()}

    def rendered_prompt(self) -> str:
        return self.tokenizer.decode(self.completion.example.ids, controls=True)

    def query(self) -> str:
        return self.tokenizer.decode([*self.completion.example.ids, *self.completion.ids], controls=True)

    def label(self) -> Any:
        return "" if self.expected is None else self.ground_truth()

    def _episode_info(self) -> dict[str, Any]:
        """verl counts the prompt as a turn, and all the results of one turn's calls as one."""
        if not (roles := [message["role"] for message in self.completion.messages]):
            return {}
        turns = 1 + roles.count("assistant") + sum(role != "assistant" for role, _ in groupby(roles))
        scores = [reward for reward in self.completion.turn_rewards if reward is not None]
        return {"num_turns": turns, "turn_scores": scores, "tool_rewards": []}


class Tool(NamedTuple):
    name: str
    is_positional: bool  # whether it passes its arguments by position, so that a function may name them as it likes
    score_keys: tuple[str, ...]  # under which a dict holds the score
    truth_columns: tuple[str, ...]  # a row's ground truth is in the first of these that it has


class Convention(NamedTuple):
    tool: Tool
    fits: Callable[[Signature], bool]
    arguments: Mapping[str, Callable[[Case], Any]]
    takes: Literal["values", "lists of one", "lists"]  # one call has one completion, or with `lists` all of them


VERL = Tool("verl", False, ("score",), ("reward_model.ground_truth", "ground_truth", "answer"))
EASYR1 = Tool("EasyR1", True, ("overall", "score"), ("answer", "ground_truth", "reward_model.ground_truth"))
OPENRLHF = Tool("OpenRLHF", True, ("rewards",), ("label", "labels", *EASYR1.truth_columns))

# A function is called by the first of these that fits it.
CONVENTIONS = (
    Convention(
        VERL,
        lambda function: "solution_str" in function.parameters,
        {
            "data_source": Case.data_source,
            "solution_str": Case.solution_str,
            "ground_truth": Case.ground_truth,
            "extra_info": Case.extra_info,
        },
        "values",
    ),
    Convention(
        VERL,
        lambda function: "solution_strs" in function.parameters,
        {
            "data_sources": Case.data_source,
            "solution_strs": Case.solution_str,
            "ground_truths": Case.ground_truth,
            "extra_infos": Case.extra_info,
        },
        "lists",
    ),
    Convention(
        OPENRLHF,
        lambda function: (
            "queries" in function.parameters or (function.name, len(function.required)) == ("reward_func", 3)
        ),
        {"queries": Case.query, "prompts": Case.rendered_prompt, "labels": Case.label},
        "lists of one",
    ),
    # EasyR1's earlier releases, and the scorers that verl ships, take the text and the ground truth.
    Convention(
        EASYR1,
        lambda function: function.parameters[1:2] == ["ground_truth"],
        {"predict": Case.text, "ground_truth": Case.ground_truth},
        "values",
    ),
    Convention(
        EASYR1,
        lambda function: function.parameters[1:2] == ["ground_truths"],
        {"predicts": Case.text, "ground_truths": Case.ground_truth},
        "lists",
    ),
    Convention(
        EASYR1, lambda function: function.easyr1_form == "sequential", {"reward_input": Case.reward_input}, "values"
    ),
    Convention(EASYR1, lambda function: function.easyr1_form == "batch", {"reward_inputs": Case.reward_input}, "lists"),
)


def convention_of(function: Signature, offered: Collection[str]) -> Convention | None:
    """How to call a function, or None for TRL's way, in which it can take the `offered` arguments."""
    # Many of verl's functions give every parameter a default.
    needed = {*function.required, *{"solution_str", "solution_strs"}.intersection(function.parameters)}
    if needed.issubset(offered) or {"completions", "completion_ids"}.intersection(function.parameters):
        return None
    return next((convention for convention in CONVENTIONS if convention.fits(function)), None)
