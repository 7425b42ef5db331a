"""Any sequence classifier that transformers has, as a reward. It runs beside either engine, on one device."""

import hashlib
import json
import logging
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from jaxrl.config import Config
from jaxrl.config.rewards import LearnedReward, ModelReward
from jaxrl.data.chat.dialogue import Dialogue
from jaxrl.data.chat.messages import Message
from jaxrl.data.chat.score_encoding import ScoreEncoder
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.engine.arrays import Floats
from jaxrl.engine.machine import choose_backend, installed_accelerator
from jaxrl.engine.torch_devices import find_kind, has_bfloat16
from jaxrl.errors import InputError
from jaxrl.formats.names import SCORE, SCORE_BIAS
from jaxrl.models.hub import download
from jaxrl.models.model import Model

log = logging.getLogger(__name__)

VOCABULARY_FILES = ("vocab.*", "merges.txt", "*.model", "added_tokens.json")
TEXTS_AT_ONCE = 16
Inputs = dict[str, list[int]]


class Classifier:
    """A `Scorer` that runs its model through transformers and torch."""

    takes_images = False

    def __init__(self, model: Model, settings: LearnedReward, config: Config) -> None:
        self._model, self._has_warned, base = model, False, model.base
        self._label = _label_index(model, settings.label if isinstance(settings, ModelReward) else None)
        if base.revision:
            download(base.key, base.name, base.revision, VOCABULARY_FILES)
        self._tokenizer = Tokenizer(model, AutoTokenizer)
        self._encoder = ScoreEncoder(model, self._tokenizer, settings, config.data.chat_template)
        self._device = torch.device("cpu")
        if choose_backend(config.backend, config.device) == "torch":
            self._device = torch.device(find_kind(config.device))
        elif config.device != "cpu" and installed_accelerator():
            log.warning(f"{model} runs on the CPU, because JAX takes most of the accelerator's memory.")
        # RoBERTa's table has two entries that no token takes, and its tokenizer knows that.
        self._limit = min(self._tokenizer.inner.model_max_length, base.config.get("max_position_embeddings") or 2**31)

    def encode(self, dialogue: Dialogue, completion: list[Message]) -> Inputs:
        encoder, inner = self._encoder, self._tokenizer.inner
        if encoder.reads == "chat" or (self._is_decoder and encoder.reads != "pair"):
            ids = encoder.ids(dialogue, completion).tolist()
            self._warn_if_cut(len(ids))
            return {"input_ids": ids[-self._limit :]}
        texts = encoder.texts(dialogue, completion)
        options = {"split_special_tokens": not encoder.has_controls(dialogue), "verbose": False}
        self._warn_if_cut(len(inner(*texts, **options)["input_ids"]))
        inner.truncation_side = "left"
        return dict(inner(*texts, truncation=True, max_length=self._limit, **options))

    @torch.no_grad()
    def scores(self, encoded: Sequence[Inputs]) -> Floats:
        """Scores the texts. Only those of one length share a batch, so that no padding can change a score."""

        def length(index: int) -> int:
            return len(encoded[index]["input_ids"])

        scores = np.zeros(len(encoded))
        for _, group in groupby(sorted(range(len(encoded)), key=length), length):
            alike = list(group)
            for rows in (alike[start : start + TEXTS_AT_ONCE] for start in range(0, len(alike), TEXTS_AT_ONCE)):
                inputs = {
                    name: torch.tensor([encoded[row][name] for row in rows]).to(self._device)
                    for name in encoded[rows[0]]
                }
                scores[rows] = self._score_of(self._network(**inputs).logits.float()).cpu().numpy()
        return scores

    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps(self._model.base.config, sort_keys=True).encode())
        for weight in self._network.parameters():
            digest.update(weight.detach().flatten()[:64].bfloat16().float().cpu().numpy().tobytes())
        return digest.hexdigest()

    def _score_of(self, logits: torch.Tensor) -> torch.Tensor:
        if logits.shape[1] == 1 or (kind := self._model.base.config.get("problem_type")) == "regression":
            return logits[:, self._label]
        return (logits.sigmoid() if kind == "multi_label_classification" else logits.softmax(-1))[:, self._label]

    def _warn_if_cut(self, tokens: int) -> None:
        if tokens > self._limit and not self._has_warned:
            self._has_warned = True
            log.warning(f"{self._model} reads {self._limit} tokens, so longer texts lose their start.")

    @property
    def _is_decoder(self) -> bool:
        """Whether it scores the last token, through `score`. An encoder has a `classifier` instead."""
        return hasattr(self._network, "score")

    @cached_property
    def _network(self) -> Any:
        model, base = self._model, self._model.base
        base.fetch_weights(or_pickles=True)
        disable_progress_bar()
        is_exact = self._device.type == "cpu" or not has_bfloat16(self._device)
        options = {"dtype": torch.float32 if is_exact else "auto"} | ({"num_labels": 1} if model.head else {})
        try:
            network, found = AutoModelForSequenceClassification.from_pretrained(
                base.folder, output_loading_info=True, trust_remote_code=False, **options
            )
        except (OSError, ValueError, RuntimeError, ImportError) as error:
            raise InputError(f"{base} does not load as a sequence classifier: {str(error).splitlines()[0]}") from error
        if missing := set(found["missing_keys"]) - model.head.keys():
            raise InputError(f"{model} has no trained {min(missing)}, so its scores would be noise.")
        _add_trained_parts(network, model)
        if hasattr(network, "score"):
            # No id is this one, so it reads the last token. The encoder has ended the text at the right one.
            network.config.get_text_config().pad_token_id = -1
        return network.to(self._device).eval()


@torch.no_grad()
def _add_trained_parts(network: Any, model: Model) -> None:
    if model.head:
        shape = tuple(model.head[SCORE].shape)
        if not hasattr(network, "score") or tuple(network.score.weight.shape) != shape:
            raise InputError(f"{model} has a head of shape {shape}, which has no place in {model.base}.")
        network.score = torch.nn.Linear(shape[1], 1, bias=SCORE_BIAS in model.head, dtype=network.dtype)
        network.score.load_state_dict(
            {name.removeprefix("score."): torch.tensor(weight) for name, weight in model.head.items()}
        )
    if adapter := model.adapter:
        for path in {name.partition(".lora_")[0] for name in adapter.tensors}:
            try:
                layer = network.get_submodule(path)
                a, b = (adapter.tensors[f"{path}.lora_{side}.weight"] for side in "AB")
                change = torch.from_numpy(adapter.alpha / adapter.rank * b @ a)
                layer.weight += change if isinstance(layer, torch.nn.Linear) else change.T  # GPT-2 stores [in, out]
            except (AttributeError, KeyError, RuntimeError, ValueError):
                raise InputError(f"{model} adapts {path}, which has no place in {model.base}.") from None


def _label_index(model: Model, label: str | None) -> int:
    labels = ["score"] if model.head else model.base.labels
    if label is None and len(labels) == 1:
        return 0
    matching = [n for n, name in enumerate(labels) if name == label]
    matching = matching or [n for n, name in enumerate(labels) if name.casefold() == (label or "").casefold()]
    if len(matching) != 1:
        raise InputError(f"{model} has the labels {', '.join(labels)}. Set its `label` to the one to reward.")
    return matching[0]
