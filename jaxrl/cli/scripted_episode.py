"""The episode that `jaxrl check` shows. It goes through the real loop, with a script in place of the model."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from jaxrl.cli.shown_tokens import masked_lines
from jaxrl.config import RolloutConfig
from jaxrl.config.roles import POLICY
from jaxrl.data.chat.messages import Message, assistant, user
from jaxrl.data.chat.tools import Call
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Ints
from jaxrl.engine.randomness import RandomKey
from jaxrl.engine.requests import Request, Sample
from jaxrl.errors import InputError, printable
from jaxrl.rollout.environments.base import Environment, Observation
from jaxrl.rollout.episodes import Player
from jaxrl.rollout.transcript import Episode

PLACEHOLDER = "(the tool's result)"
MADE_UP = {"string": "text", "integer": 1, "number": 1.5, "boolean": True, "array": [], "object": {}, "null": None}
HISTORIES = {
    "append": "so the model reads them as they were sampled, and an episode is one sequence. `rerender` would write "
    "them anew, as a server does, and train a new sequence at each change.",
    "rerender": "so the model reads them as a server would write them, and each change starts a new sequence. `append` "
    "would keep them as they were sampled, in one sequence.",
}


def describe_episode(player: Player, settings: RolloutConfig, example: Example) -> Iterator[str]:
    """Plays the example, and yields the lines that show it. A fault in the environment raises an InputError."""
    call = _call_turn(player, example)
    texts = ["A first turn.", "A second turn."] if settings.has_observations else ["The final answer."]
    script = [*([] if call is None else [call]), *(_written(player, example, assistant(text)) for text in texts)]
    episode = _play(player, settings, example, script)

    yield "\nA scripted episode" + (f", for {printable(str(example.row))}" if player.data.train else "")
    for number, context in enumerate(episode.trajectory.contexts):
        yield from ["  a new sequence, since the template has rewritten an earlier turn:"] * bool(number)
        yield from masked_lines(context, player.encoder.tokenizer)
    yield from _outcome(episode, settings, has_call=call is not None)
    yield from _template_notes(player, settings)


def _play(player: Player, settings: RolloutConfig, example: Example, script: list[Ints]) -> Episode:
    request = Request(POLICY, example.ids, RandomKey(0, "check", 0, 0), settings.max_new_tokens)
    settings = settings.model_copy(update={"max_turns": min(settings.max_turns, len(script))})
    environment, turns = player.environments.open(example, seed=0), iter(script)
    play = player.play(settings, example, request, cast(Environment, _WithoutCalls(environment)))
    try:
        awaited = next(play)
        while True:
            awaited = play.send(_sample(next(turns), awaited) if isinstance(awaited, Request) else awaited.result())
    except StopIteration as end:
        return end.value
    finally:
        player.environments.release([environment])


def _sample(turn: Ints, request: Request) -> Sample:
    ids = turn[: request.max_tokens]
    return Sample(ids, np.zeros(len(ids)), "stop" if len(ids) == len(turn) else "length", 0)


@dataclass
class _WithoutCalls:
    """An environment that runs no tool, since one may have side effects."""

    environment: Environment

    def __getattr__(self, name: str) -> Any:
        return getattr(self.environment, name)

    def call(self, calls: Sequence[Call]) -> Future[list[Observation]]:
        results = Future[list[Observation]]()
        results.set_result([Observation(PLACEHOLDER) for _ in calls])
        return results


def _call_turn(player: Player, example: Example) -> Ints | None:
    """A call of the first tool that the job's parser reads: in the template's own format, or else as JSON."""
    if not (player.parser and (tools := example.dialogue.tools)):
        return None
    schema = tools[0]["function"]
    name, parameters = schema["name"], schema.get("parameters", {})
    arguments = {key: _made_up(parameters["properties"][key]) for key in parameters.get("required", ())}
    function = {"name": name, "arguments": arguments}
    for message in (
        assistant("") | {"tool_calls": [{"type": "function", "function": function}]},
        assistant(f"<tool_call>\n{json.dumps(function)}\n</tool_call>"),
        assistant(json.dumps({"name": name, "parameters": arguments})),
    ):
        with suppress(InputError):  # from a template that writes no calls
            ids = _written(player, example, message)
            if "tool_calls" in player.parser.parse(example.ids, ids, tools).message:
                return ids
    return None


def _made_up(schema: dict[str, Any]) -> Any:
    if choices := schema.get("enum"):
        return choices[0]
    if options := schema.get("anyOf"):
        return _made_up(options[0])
    kind = schema.get("type", "string")
    return MADE_UP.get(kind[0] if isinstance(kind, list) else kind, "text")


def _written(player: Player, example: Example, message: Message) -> Ints:
    """The ids that the model would sample for a turn: those on which SFT would train it."""
    sequence = player.encoder.sequence(replace(example.dialogue, prompt=[user("Go:\n")], images=()), [message])
    return sequence.ids[sequence.loss_mask]


def _outcome(episode: Episode, settings: RolloutConfig, has_call: bool) -> Iterator[str]:
    if episode.counts["tool_calls"]:
        yield "The call's arguments are made up, so the tool was not run, and its result is a placeholder."
    elif episode.completion.example.dialogue.tools and not has_call:
        yield "The script has no call, since rollout.tool_call_parser does not read one as the template writes it."
    if any(rewards := [None if turn.reward is None else f"{turn.reward:g}" for turn in episode.turns]):
        yield f"The environment's rewards for the turns: {', '.join(reward or 'none' for reward in rewards)}."
    if episode.end_reason == "done":
        yield "The environment ended the episode."
    elif episode.end_reason in ("max_new_tokens", "max_turn_tokens"):
        yield f"rollout.{episode.end_reason} ({getattr(settings, episode.end_reason)}) cut even this episode short."
        counted = "It counts every turn, result and observation together. " * (episode.end_reason == "max_new_tokens")
        yield f"{counted}Raise it, or the model will seldom finish an episode."


def _template_notes(player: Player, settings: RolloutConfig) -> Iterator[str]:
    turns, has_tools = player.turns, player.environments.has_tools
    if has_tools and turns.hides_tools:
        yield "The chat template hides the tools. The model knows of them only if the prompt describes them."
    elif has_tools:
        yield "The chat template shows the tools."
    causes = ["a tool's result"] * (has_tools and turns.rewrites_after_tool)
    causes += ["an observation"] * (settings.has_observations and turns.rewrites_after_user)
    if causes:
        yield f"The chat template rewrites earlier turns after {' or '.join(causes)}, as by dropping their thoughts."
        yield f"rollout.history is {settings.history}, {HISTORIES.get(settings.history, HISTORIES['append'])}"
    elif player.encoder.template:
        yield "The chat template keeps earlier turns as they are."
