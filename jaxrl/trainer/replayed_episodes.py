"""Gives the logged turns of an evaluation to the tools and environments again, to see whether they answer alike."""

from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from jaxrl.data.chat.messages import Message
from jaxrl.formats.files import Record
from jaxrl.rewards.base import Completion
from jaxrl.rollout.environments.base import Environment, Environments, Observation
from jaxrl.rollout.transcript import UNKNOWN_TOOL

Replay = Generator[Future[Any], Any, Completion | None]


@contextmanager
def replayed(
    environments: Environments, last_turns: Sequence[Completion], records: Sequence[Record], seeds: Sequence[int]
) -> Iterator[list[Completion] | None]:
    """Yields the whole episodes while their environments are open, or None if a reply or a reward is not as logged."""
    opened = [environments.open(turn.example, seed) for turn, seed in zip(last_turns, seeds, strict=True)]
    try:
        yield _side_by_side(list(map(_replay, opened, last_turns, records)))
    finally:
        environments.release(opened)


def _side_by_side(replays: list[Replay]) -> list[Completion] | None:
    awaited, episodes = dict(enumerate(map(next, replays))), dict[int, Completion]()
    while awaited:
        for index in list(awaited):
            try:
                awaited[index] = replays[index].send(awaited.pop(index).result())
            except StopIteration as end:
                if end.value is None:
                    return None
                episodes[index] = end.value
    return [episodes[index] for index in range(len(replays))]


def _replay(environment: Environment, last_turn: Completion, record: Record) -> Replay:
    dialogue = last_turn.example.dialogue
    logged: list[Message] = record["messages"]
    prompt, played = logged[: len(dialogue.prompt)], logged[len(dialogue.prompt) :]
    first = yield environment.reset()
    if prompt[-1]["content"] != dialogue.prompt[-1]["content"] + first.text:
        return None
    replies, rewards = list[Observation](), list[float | None]()
    for message, following in zip(played, [*played[1:], {}], strict=True):
        if message["role"] != "assistant":
            continue
        rewards.append(None)
        if "tool_calls" in message:
            replies += (yield environment.call(message["tool_calls"])) if following else []
        elif following.get("name") == UNKNOWN_TOOL:  # the call was broken, and reached no tool
            replies.append(Observation(following["content"]))
        elif transition := (yield environment.step(message["content"])):
            if transition.done != (not following and record["end_reason"] == "done"):
                return None
            replies, rewards[-1] = replies + [transition.observation] * bool(following), transition.reward
    if (reward := (yield environment.final_reward())) is not None:
        rewards[-1] = reward
    if [x.text for x in replies] != [x["content"] for x in played if x["role"] != "assistant"]:
        return None
    if rewards != [x.get("reward") for x in played if x["role"] == "assistant"]:
        return None
    example = replace(
        last_turn.example, dialogue=replace(dialogue, prompt=prompt, images=dialogue.images + first.images)
    )
    messages, images = list(map(_unmarked, played)), tuple(image for reply in replies for image in reply.images)
    return replace(last_turn, example=example, messages=messages, images=images, environment=environment.instance)


def _unmarked(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in ("reward", "error")}
