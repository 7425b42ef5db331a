"""An episode: the model takes a turn, a tool or an environment answers it, and so on until one of them ends it."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

from jaxrl.config import Config, RolloutConfig
from jaxrl.config.data import DataConfig
from jaxrl.data.chat.calls import CallParser
from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.data.chat.messages import assistant, user
from jaxrl.data.chat.turns import TurnEncoder
from jaxrl.data.examples import Example, token_limit
from jaxrl.engine.requests import Request, Sample
from jaxrl.errors import InputError, as_input_error, log, warn_once
from jaxrl.rewards.base import Completion
from jaxrl.rollout.environments.base import Environment, EnvironmentFault, Environments, Observation
from jaxrl.rollout.interleaving import Play
from jaxrl.rollout.trajectory import Trajectory
from jaxrl.rollout.transcript import EndReason, Episode, Turn, transcript_of


def single_turn(encoder: PolicyEncoder, example: Example, request: Request) -> Play[Episode]:
    """The episode of a job that has no tools and no environment."""
    sample = yield request
    trajectory = Trajectory.of(example.ids, example.prompt_images, request.max_tokens)
    trajectory.add_sample(sample)
    return Episode(completion_of(encoder, example, sample), trajectory, sample.stop_reason == "stop")


def completion_of(encoder: PolicyEncoder, example: Example, sample: Sample) -> Completion:
    ids = sample.ids.tolist()
    text = encoder.completion_text(example.dialogue, ids[:-1] if ids[-1] in encoder.stop_ids else ids)
    return Completion(example, ids, text)


@dataclass(frozen=True)
class Player:
    """Plays the episodes of a job that has tools or an environment."""

    encoder: PolicyEncoder
    turns: TurnEncoder
    parser: CallParser | None  # None where there are no tools
    environments: Environments
    data: DataConfig

    @classmethod
    def of(cls, encoder: PolicyEncoder, environments: Environments, config: Config) -> "Player":
        """Refuses a chat template that cannot write the episodes, and warns of one that would mislead the model."""
        settings, turns, has_tools = config.rollout, TurnEncoder(encoder), environments.has_tools
        has_observations = settings.has_observations
        parser = CallParser.of(encoder, settings.tool_call_parser) if has_tools else None
        turns.check(has_tools, has_observations, rerenders=settings.history == "rerender")
        if has_tools and turns.hides_tools:
            log.warning(
                "the chat template does not show the tools to the model. Describe them in the system prompt, or set "
                "data.chat_template to a template that writes `tools`."
            )
        rewrites = (has_tools and turns.rewrites_after_tool) or (has_observations and turns.rewrites_after_user)
        if rewrites and settings.history == "auto":
            log.warning(
                "the chat template rewrites earlier turns, as one does that drops their thoughts. Episodes keep them "
                "as they were sampled. Set rollout.history=rerender to train on what a server would show the model, "
                "or rollout.history=append to go on without this warning."
            )
        return cls(encoder, turns, parser, environments, config.data)

    def play(
        self, settings: RolloutConfig, example: Example, request: Request, environment: Environment
    ) -> Play[Episode]:
        """`request` is the one that the example would make alone. Each turn's is derived from it."""
        example = self._with_first_observation(example, (yield environment.reset()))
        trajectory, turns = self._start(example, request.max_tokens), list[Turn]()
        end_reason: EndReason | None = None
        while not end_reason:
            sample = yield _next_request(request, trajectory, settings)
            turns.append(turn := self._read(example, trajectory, sample))
            trajectory.add_sample(sample)
            end_reason = yield from _answer(turn, environment, _limit_reached(trajectory, settings))
            if not end_reason and not self._add_reply(settings, example, trajectory, turns):
                end_reason = "max_new_tokens"
        if (reward := (yield environment.final_reward())) is not None:
            turn.reward = reward
        messages, images = transcript_of(turns[:-1])  # the model never read a reply to its last turn
        ids, rewards = trajectory.after_prompt, [turn.reward for turn in turns]
        messages, last_start = [*messages, turn.message], len(ids) - len(sample.ids)
        completion = Completion(example, ids, turn.text, messages, images, environment.instance, rewards, last_start)
        return Episode(completion, trajectory, not turn.is_cut and end_reason != "max_new_tokens", turns, end_reason)

    def _with_first_observation(self, example: Example, observation: Observation) -> Example:
        """As in TRL, its text joins the prompt's last message with nothing between them."""
        if not observation.text:
            return example
        *earlier, last = example.dialogue.prompt
        prompt = [*earlier, last | {"content": last["content"] + observation.text}]
        dialogue = replace(example.dialogue, prompt=prompt, images=example.dialogue.images + observation.images)
        with _naming(example, "what the environment's `reset` returned"):
            ids, images = self.encoder.prompt_ids(dialogue), self.encoder.prompt_images(dialogue)
        return replace(example, dialogue=dialogue, ids=ids, prompt_images=images)

    def _start(self, example: Example, max_new_tokens: int) -> Trajectory:
        """A prompt that `reset` has made too long takes from its episode's tokens, so that the run need not stop."""
        if example.dialogue.prompt == [user("")]:
            raise EnvironmentFault(f"{example.row} has no prompt, and the environment's `reset` returned no text.")
        limit = token_limit(self.data, "max_prompt_tokens", example.prompt_images.tokens)
        excess, problem = max(len(example.ids) - limit, 0), "the environment's `reset` makes"
        if excess >= max_new_tokens:
            raise EnvironmentFault(
                f"For {example.row}, {problem} a prompt of {len(example.ids)} tokens, which leaves no room for a turn "
                f"within data.max_prompt_tokens ({limit}) and rollout.max_new_tokens ({max_new_tokens})."
            )
        if excess:
            warn_once(f"{problem} some prompts longer than data.max_prompt_tokens. Their episodes get fewer tokens.")
        return Trajectory.of(example.ids, example.prompt_images, max_new_tokens - excess)

    def _read(self, example: Example, trajectory: Trajectory, sample: Sample) -> Turn:
        text, is_cut = completion_of(self.encoder, example, sample).text, sample.stop_reason == "length"
        if not (self.parser and (tools := example.dialogue.tools)):
            return Turn(assistant(text), text, is_cut)
        message, problem = self.parser.parse(trajectory.context.ids, sample.ids, tools)
        # A reward that looks for an answer in the text must not find a call's arguments.
        return Turn(message, message["content"] if "tool_calls" in message else text, is_cut, problem)

    def _add_reply(self, settings: RolloutConfig, example: Example, trajectory: Trajectory, turns: list[Turn]) -> bool:
        """Adds the reply to the last of the turns, and returns whether it fits."""
        dialogue, turn, shown = example.dialogue, turns[-1], trajectory.context.prompt_images
        with _naming(example, f"the reply to turn {len(turns)}"):
            reply = self.turns.between(dialogue, trajectory.samples[-1].ids, turn.message, turn.replies, turn.images)
            rerenders = settings.history == "rerender" and self.encoder.is_chat(dialogue)
            whole = self.turns.rerendered(dialogue, *transcript_of(turns)) if rerenders else None
            if processor := self.encoder.processor:
                shown = shown._replace(images=(*shown.images, *map(processor.image, turn.images)))
        return trajectory.add_reply(reply, shown, whole)


def _next_request(first: Request, trajectory: Trajectory, settings: RolloutConfig) -> Request:
    """Each turn has random numbers of its own, so neither the other episodes nor a tool's speed changes a token."""
    (ids, _, images, *_), room, key = trajectory.context, trajectory.room, first.key
    if earlier := len(trajectory.samples):
        key = key._replace(purpose=f"{key.purpose}, turn {earlier + 1}")
    most = min(room, settings.max_turn_tokens or room)
    return first._replace(prompt=ids, key=key, max_tokens=most, prompt_images=images)


def _limit_reached(trajectory: Trajectory, settings: RolloutConfig) -> EndReason | None:
    if not trajectory.room:
        return "max_new_tokens"
    return "max_turns" if len(trajectory.samples) == settings.max_turns else None


def _answer(turn: Turn, environment: Environment, limit: EndReason | None) -> Play[EndReason | None]:
    """Gives a turn its tools' results or the environment's observation. Returns why the episode ends here, if so."""
    if turn.problem or turn.calls:
        if not limit:  # or nobody would read the results
            broken = [Observation(str({"error": turn.problem}), is_error=True)]
            turn.results = broken if turn.problem else (yield environment.call(turn.calls))
        return limit
    if transition := (yield environment.step(turn.text)):
        turn.observation, turn.reward = transition.observation, transition.reward
        return "done" if transition.done else limit
    if not turn.is_cut:
        return "stop"
    return "max_new_tokens" if limit == "max_new_tokens" else "max_turn_tokens"


def _naming(example: Example, what: str) -> AbstractContextManager[None]:
    return as_input_error(f"For {example.row}, the model cannot be shown {what}", InputError)
