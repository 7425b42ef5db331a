"""A model as a reward. It reads text, through its own tokenizer and template."""

from collections.abc import Sequence
from typing import Any, Protocol

from jaxrl.config.rewards import LearnedReward, ModelReward
from jaxrl.data.chat.messages import Dialogue, Message, assistant
from jaxrl.data.chat.score_encoding import ScoreEncoder
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.data.examples import Example
from jaxrl.engine.arrays import Floats
from jaxrl.engine.protocol import Engine
from jaxrl.engine.sequences import Batch, TokenSequence
from jaxrl.engine.setup import Setup
from jaxrl.errors import InputError
from jaxrl.models.torch_import import import_torch
from jaxrl.rewards.base import Completion, Feedback, RewardError


class Scorer(Protocol):
    """A model that gives a completion one score."""

    takes_images: bool

    def encode(self, dialogue: Dialogue, completion: list[Message]) -> Any: ...

    def scores(self, encoded: Sequence[Any]) -> Floats: ...

    def fingerprint(self) -> str:
        """Returns a hash of the model, and fetches its weights to do so."""


class EngineScorer:
    """A model that is one of the engine's roles."""

    def __init__(self, setup: Setup, role: str, settings: LearnedReward, engine: Engine) -> None:
        self._engine, self._role, self._model = engine, role, setup.models[role]
        if (isinstance(settings, ModelReward) and settings.label) or settings.reads == "pair":
            raise InputError(f"{self._model} is a decoder with one score, so it takes no `label` and reads no pair.")
        self._encoder = ScoreEncoder(self._model, Tokenizer(self._model), settings, setup.config.data.chat_template)
        self.takes_images = self._encoder.processor is not None

    def encode(self, dialogue: Dialogue, completion: list[Message]) -> TokenSequence:
        sequence = self._encoder.sequence(dialogue, completion)
        return sequence._replace(prompt_images=self._encoder.prompt_images(dialogue))

    def scores(self, encoded: Sequence[TokenSequence]) -> Floats:
        # Equal texts are scored once, or rounding would break their tie and pass for an advantage.
        keys = [(x.ids.tobytes(), x.loss_mask.tobytes(), x.prompt_images) for x in encoded]
        distinct = dict(zip(keys, encoded, strict=True))
        values = self._engine.forward(self._role, Batch.of([sequence] for sequence in distinct.values())).values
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
        return self.scorer.scores([self.encode(completion.example, completion.text) for completion in completions])

    def encode(self, example: Example, text: str) -> Any:
        try:
            return self.scorer.encode(example.dialogue, [assistant(text)])
        except InputError as error:
            raise RewardError(f"The reward {self._name} cannot read {example.row}: {error}.") from error
