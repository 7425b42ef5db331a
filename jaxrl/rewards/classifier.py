"""Any sequence classifier that transformers has, as a reward. It runs beside either engine, on one device."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer
from transformers.pytorch_utils import Conv1D
from transformers.utils.logging import disable_progress_bar

from jaxrl.config import Config
from jaxrl.config.rewards import LearnedReward, ModelReward
from jaxrl.data.chat.messages import Dialogue, Message
from jaxrl.data.chat.score_encoding import ScoreEncoder
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.engine.arrays import Floats
from jaxrl.engine.machine import choose_backend, installed_accelerator, is_under_torchrun
from jaxrl.engine.torch_devices import find_kind, has_bfloat16, select
from jaxrl.errors import InputError, as_input_error, log
from jaxrl.formats.huggingface import as_classifier
from jaxrl.formats.merging import merge
from jaxrl.formats.names import HEAD, SCORE, SCORE_BIAS, from_file, module_of
from jaxrl.formats.prequantised import Unreadable, method_of, unquantised
from jaxrl.formats.tensors import as_array, held
from jaxrl.models.model import Model

VOCABULARY_FILES = ("vocab.*", "merges.txt", "*.model", "added_tokens.json")
TEXTS_AT_ONCE = 16
Inputs = dict[str, list[int]]


class Classifier:
    """A `Scorer` that runs its model through transformers and torch."""

    takes_images = False

    def __init__(self, model: Model, settings: LearnedReward, config: Config) -> None:
        self._model, self._warn_once, base = model, cache(log.warning), model.base
        self._label = _label_index(model, settings.label if isinstance(settings, ModelReward) else None)
        base.fetch(VOCABULARY_FILES, may_lack=True)
        self._tokenizer = Tokenizer(model, AutoTokenizer)
        self._tokenizer.inner.truncation_side = "left"
        self.encoder = ScoreEncoder(model, self._tokenizer, settings, config.data.chat_template)
        self._device = torch.device("cpu")
        if choose_backend(config.backend, config.device) == "torch":
            # That of rank 0. Where the ranks are children of this process, nothing has set up a device here yet.
            self._device = select(find_kind(config.device), int(os.environ["LOCAL_RANK"]) if is_under_torchrun() else 0)
        elif config.device != "cpu" and installed_accelerator():
            log.warning(f"{model} runs on the CPU, because JAX takes most of the accelerator's memory.")
        # RoBERTa's table has two entries that no token takes, and its tokenizer knows that.
        self._limit = min(self._tokenizer.max_length, base.config.get("max_position_embeddings") or 2**31)

    def encode(self, dialogue: Dialogue, completion: list[Message]) -> Inputs:
        encoder, inner = self.encoder, self._tokenizer.inner
        # A decoder scores its last token, through `score`. An encoder has a `classifier` instead.
        if encoder.reads == "chat" or (hasattr(self._network, "score") and encoder.reads != "pair"):
            ids = encoder.ids(dialogue, completion).tolist()
            inputs = {"input_ids": ids[-self._limit :]}
        else:
            texts = encoder.texts(dialogue, completion)
            tokenize = partial(inner, *texts, split_special_tokens=not encoder.has_controls(dialogue))
            ids, inputs = tokenize()["input_ids"], dict(tokenize(truncation=True, max_length=self._limit))
        if len(ids) > self._limit:
            self._warn_once(f"{self._model} reads {self._limit} tokens, so longer texts lose their start.")
        return inputs

    @torch.no_grad()
    def scores(self, encoded: Sequence[Inputs], prompts: Sequence[int] = ()) -> Floats:
        """Scores the texts. Only those of one length share a batch, so that no padding can change a score."""
        scores, lengths = np.zeros(len(encoded)), np.array([len(inputs["input_ids"]) for inputs in encoded])
        for length in np.unique(lengths):
            alike = np.flatnonzero(lengths == length)
            for rows in np.split(alike, range(TEXTS_AT_ONCE, len(alike), TEXTS_AT_ONCE)):
                columns = {name: [encoded[row][name] for row in rows] for name in encoded[rows[0]]}
                inputs = {name: torch.tensor(column).to(self._device) for name, column in columns.items()}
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

    @cached_property
    def _network(self) -> Any:
        model, base = self._model, self._model.base
        base.fetch_weights(or_pickles=True)
        disable_progress_bar()
        is_exact = self._device.type == "cpu" or not has_bfloat16(self._device)
        options = {"dtype": torch.float32 if is_exact else "auto"} | ({"num_labels": 1} if model.head else {})
        errors = (OSError, ValueError, RuntimeError, ImportError)
        with as_input_error(f"{base} does not load as a sequence classifier", *errors):
            network, found = _load_dequantised(model, options["dtype"]) or (
                AutoModelForSequenceClassification.from_pretrained(
                    base.folder, output_loading_info=True, trust_remote_code=False, **options
                )
            )
        if missing := set(found["missing_keys"]) - model.head.keys():
            raise InputError(f"{model} has no trained {min(missing)}, so its scores would be noise.")
        _add_trained_parts(network, model)
        if hasattr(network, "score"):
            # No id is this one, so it reads the last token. The encoder has ended the text at the right one.
            network.config.get_text_config().pad_token_id = -1
        return network.to(self._device).eval()


def _load_dequantised(model: Model, dtype: object) -> tuple[Any, dict[str, Any]] | None:
    """Loads a quantised model whose library is not installed, if jaxrl reads its format."""
    base = model.base
    with suppress(Unreadable):
        if (method := method_of(base, base.config)) and not method.has_library:
            from jaxrl.models.any_family import load_model  # which needs accelerate, as other classifiers do not

            log.info(f"{base} is stored in {method.name}, and is held dequantised, since {method.library} is missing.")
            config = unquantised(as_classifier(base.config) if model.head else base.config)
            return load_model(base, config, base.file_tensors(), is_classifier=True, dtype=dtype)
    return None


@torch.no_grad()
def _add_trained_parts(network: Any, model: Model) -> None:
    if model.head:
        shape = tuple(model.head[SCORE].shape)
        if not hasattr(network, "score") or tuple(network.score.weight.shape) != shape:
            raise InputError(f"{model} has a head of shape {shape}, which has no place in {model.base}.")
        network.score = torch.nn.Linear(shape[1], 1, bias=SCORE_BIAS in model.head, dtype=network.dtype)
        head = {name.removeprefix("score."): torch.tensor(weight) for name, weight in model.head.items()}
        network.score.load_state_dict(head)
    if adapter := model.adapter:
        parameters = from_file(model.base.naming, dict(network.named_parameters()))
        weights = {name: held(as_array(x.data)) for name, x in parameters.items() if x.is_floating_point()}
        tensors = {name: held(x) for name, x in adapter.tensors.items() if module_of(name) != module_of(HEAD)}
        flipped = {path for path, module in network.named_modules() if isinstance(module, Conv1D)}
        for name, tensor in merge(model, weights, tensors, adapter.lora, flipped).items():
            if tensor is not weights[name]:
                parameters[name].data = torch.from_numpy(tensor.whole().astype(np.float32)).to(parameters[name])


def _label_index(model: Model, label: str | None) -> int:
    labels = ["score"] if model.head else model.base.labels
    if label is None and len(labels) == 1:
        return 0
    matching = [n for n, name in enumerate(labels) if name == label]
    matching = matching or [n for n, name in enumerate(labels) if name.casefold() == (label or "").casefold()]
    if len(matching) != 1:
        raise InputError(f"{model} has the labels {', '.join(labels)}. Set its `label` to the one to reward.")
    return matching[0]
