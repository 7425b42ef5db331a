"""A model as a reward. It reads text, through its own tokenizer and template."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any, Protocol

from jaxrl.config import RolloutConfig
from jaxrl.config.rewards import LearnedReward, ModelReward
from jaxrl.data.chat.messages import Dialogue, Message, assistant, user
from jaxrl.data.chat.score_encoding import ScoreEncoder
from jaxrl.data.chat.thoughts import in_content
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Floats
from jaxrl.engine.protocol import Engine
from jaxrl.engine.sequences import Batch, TokenSequence
from jaxrl.engine.setup import Setup
from jaxrl.errors import InputError
from jaxrl.models.torch_import import import_torch
from jaxrl.rewards.base import Completion, Feedback, RewardError
from jaxrl.rewards.transcripts import plain_transcript, warn_of_unseen_images, without_controls

# Templates refuse text beside a call, several calls in a turn, or the error that answers a call which did not parse.
CALL = {"type": "function", "function": {"name": "lookup", "arguments": {"key": "a"}}}
RESULT = {"role": "tool", "name": "lookup", "content": "A result"}
TURN = assistant("A turn")
TOOL_TURNS = [TURN, RESULT, TURN | {"tool_calls": [CALL, CALL]}, RESULT, RESULT, TURN]


class Scorer(Protocol):
    """A model that gives a completion one score."""

    encoder: ScoreEncoder
    takes_images: bool

    def encode(self, dialogue: Dialogue, completion: list[Message]) -> Any: ...

    def scores(self, encoded: Sequence[Any], prompts: Sequence[int] = ()) -> Floats:
        """`prompts` may number each text's prompt, so that neighbours with the same one compute it once."""

    def fingerprint(self) -> str:
        """Returns a hash of the model, and fetches its weights to do so."""


class EngineScorer:
    """A model that is one of the engine's roles."""

    def __init__(self, setup: Setup, role: str, settings: LearnedReward, engine: Engine) -> None:
        self._engine, self._role, self._model = engine, role, setup.models[role]
        if (isinstance(settings, ModelReward) and settings.label) or settings.reads == "pair":
            raise InputError(f"{self._model} is a decoder with one score, so it takes no `label` and reads no pair.")
        self.encoder = ScoreEncoder(self._model, Tokenizer(self._model), settings, setup.config.data.chat_template)
        self.takes_images = self.encoder.processor is not None

    def encode(self, dialogue: Dialogue, completion: list[Message]) -> TokenSequence:
        sequence = self.encoder.sequence(dialogue, completion)
        return sequence._replace(prompt_images=self.encoder.prompt_images(dialogue))

    def scores(self, encoded: Sequence[TokenSequence], prompts: Sequence[int] = ()) -> Floats:
        # Equal texts are scored once, or rounding would break their tie and pass for an advantage.
        keys = [(x.ids.tobytes(), x.loss_mask.tobytes(), x.prompt_images) for x in encoded]
        distinct = dict(zip(keys, zip(prompts or range(len(keys)), encoded, strict=True), strict=True))
        groups = ([sequence for _, sequence in group] for _, group in groupby(distinct.values(), itemgetter(0)))
        values = self._engine.forward(self._role, Batch.of(groups)).values
        places = {key: place for place, key in enumerate(distinct)}
        return values[[places[key] for key in keys]]

    def fingerprint(self) -> str:
        return self._model.fingerprint()


def open_scorer(setup: Setup, role: str, settings: LearnedReward, engine: Engine | None) -> Scorer:
    if model := setup.foreign.get(role):
        import_torch(f"{model} is a {model.base.config.get('model_type')} classifier that runs through torch.")
        from jaxrl.rewards.classifier import Classifier

        return Classifier(model, settings, setup.config)
    assert engine
    return EngineScorer(setup, role, settings, engine)


class RewardModel:
    def __init__(self, name: str, scorer: Scorer) -> None:
        self._name, self.scorer = name, scorer

    def __call__(self, completions: Sequence[Completion], feedback: Feedback) -> Floats:
        if not all(self.scorer.takes_images and self._reads_turns(x.example.dialogue) for x in completions):
            warn_of_unseen_images(self._name, completions)
        return self.scorer.scores(list(map(self.encode, completions)), [id(x.example) for x in completions])

    def check(self, examples: Sequence[Example], rollout: RolloutConfig) -> None:
        """Its template may refuse a row that the policy's takes, or the turns of an episode."""
        for example in examples:
            self.encode(Completion(example, [], "A completion"))
        with_tools = [example for example in examples if example.dialogue.tools and rollout.has_episodes]
        if with_tools:
            self.encode(Completion(with_tools[0], [], "", TOOL_TURNS))
        if rollout.has_observations:
            self.encode(Completion(examples[0], [], "", [TURN, user("A reply"), TURN]))

    def encode(self, completion: Completion) -> Any:
        try:
            return self.scorer.encode(*self._conversation(completion))
        except InputError as error:
            has_turns = completion.messages or completion.example.dialogue.tools
            advice = " With `reads: plain` it needs no template." if has_turns else ""
            problem = f"cannot read {'an episode of ' if completion.messages else ''}{completion.example.row}"
            raise RewardError(f"The reward {self._name} {problem}: {error}.{advice}") from error

    def _conversation(self, completion: Completion) -> tuple[Dialogue, list[Message]]:
        dialogue, messages, encoder = completion.example.dialogue, list(completion.messages), self.scorer.encoder
        if not messages:
            return dialogue, [assistant(completion.text)]
        if self._reads_turns(dialogue):
            return replace(dialogue, images=dialogue.images + completion.images), messages
        if not encoder.has_controls(dialogue):
            shown = [in_content(message) if message["role"] == "assistant" else message for message in messages]
            return dialogue, [assistant(plain_transcript(shown))]
        # Raw text has no turns, and a control token that is typed in it would count as one.
        text = "".join(message["content"] for message in messages)
        return dialogue, [assistant(without_controls(encoder.tokenizer, text))]

    def _reads_turns(self, dialogue: Dialogue) -> bool:
        return self.scorer.encoder.is_chat(dialogue)
