"""What was said in an episode, turn by turn, and how it is counted and logged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np

from jaxrl.data.chat.messages import Message, user
from jaxrl.data.chat.tools import Call
from jaxrl.data.images.files import ImageFile
from jaxrl.engine.arrays import Floats, Metrics
from jaxrl.rewards.base import Completion
from jaxrl.rollout.environments.base import Observation
from jaxrl.rollout.trajectory import Trajectory

EndReason = Literal["stop", "done", "max_turns", "max_new_tokens", "max_turn_tokens"]
UNKNOWN_TOOL = "unknown"  # the name on the error that answers a broken call


@dataclass
class Turn:
    """One turn of the model, and what answered it."""

    message: Message
    text: str  # as a reward or a gym environment reads it
    is_cut: bool  # by a limit on its tokens
    problem: str | None = None  # with a call that could not be parsed
    results: Sequence[Observation] = ()  # of its calls
    observation: Observation | None = None  # of a gym environment
    reward: float | None = None

    @property
    def calls(self) -> list[Call]:
        return self.message.get("tool_calls", [])

    @property
    def replies(self) -> list[Message]:
        if self.observation is not None:
            return [user(self.observation.text)]
        names = [call["function"]["name"] for call in self.calls] or [UNKNOWN_TOOL]
        return [{"role": "tool", "name": name, "content": x.text} for name, x in zip(names, self.results, strict=False)]

    @property
    def images(self) -> tuple[ImageFile, ...]:
        """Those of the replies."""
        return (
            self.observation.images if self.observation else tuple(x for result in self.results for x in result.images)
        )

    def logged(self, with_replies: bool) -> list[Message]:
        """Its messages, with its reward and a flag on each error."""
        errors = [{"error": True} if result.is_error else {} for result in self.results] or [{}]
        replies = [reply | error for reply, error in zip(self.replies, errors, strict=False)] if with_replies else []
        return [self.message | ({} if self.reward is None else {"reward": self.reward}), *replies]


def transcript_of(turns: Sequence[Turn]) -> tuple[list[Message], tuple[ImageFile, ...]]:
    """The messages of the turns and of their replies, and the images in those."""
    messages = [message for turn in turns for message in (turn.message, *turn.replies)]
    return messages, tuple(image for turn in turns for image in turn.images)


@dataclass(frozen=True)
class Episode:
    """All that one role made of one prompt."""

    completion: Completion
    trajectory: Trajectory
    stopped: bool  # whether the model ended its last turn itself, and the episode did not run out of tokens
    turns: Sequence[Turn] = ()  # none in a job without tools or an environment
    end_reason: EndReason | None = None

    @property
    def counts(self) -> dict[str, int]:
        results = [result for turn in self.turns for result in turn.results]
        return {"turns": len(self.turns), "tool_calls": len(results), "tool_errors": sum(x.is_error for x in results)}

    @property
    def early_rewards(self) -> Floats:
        """For each sampled token, the reward of the turn that it ends, unless that is the last."""
        ends = np.cumsum([len(sample.ids) for sample in self.trajectory.samples])
        rewards = np.zeros(ends[-1])
        rewards[ends[:-1] - 1] = [turn.reward or 0 for turn in self.turns[:-1]]
        return rewards

    def record(self) -> dict[str, Any]:
        """What an episode adds to a line of samples.jsonl."""
        played = (message for turn in self.turns for message in turn.logged(with_replies=turn is not self.turns[-1]))
        messages = [*self.completion.example.dialogue.prompt, *played]
        return {"messages": messages, "end_reason": self.end_reason, **self.counts}


def episode_metrics(episodes: Sequence[Episode]) -> Metrics:
    """The mean counts, and the share of the episodes that ended in each way."""
    if not any(episode.turns for episode in episodes):
        return {}
    figures = [x.counts | {f"end_reason/{why}": x.end_reason == why for why in get_args(EndReason)} for x in episodes]
    return {name: float(np.mean([of_episode[name] for of_episode in figures])) for name in figures[0]}
