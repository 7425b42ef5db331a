"""A sequence-classification model as a reward. It reads text, through its own tokenizer and template."""

from collections.abc import Sequence

import numpy as np

from converters.errors import InputError
from jaxrl.data.examples import as_messages
from jaxrl.data.tokenizer import Tokenizer
from jaxrl.engine import Batch, Engine, Floats, Ints
from jaxrl.hub import ModelFiles
from jaxrl.rewards.base import Answer, Feedback, RewardError


class RewardModel:
    def __init__(self, engine: Engine, role: str, model: ModelFiles, raw_text: bool) -> None:
        architecture = (model.config.get("architectures") or ["model of no stated kind"])[0]
        if not architecture.endswith("ForSequenceClassification"):
            raise InputError(
                f"{model} is a {architecture}. A reward model is a sequence classifier, with a score head."
            )
        labels = len(model.config.get("id2label") or ()) or model.config.get("num_labels", 2)
        if labels != 1:
            raise InputError(f"{model} has {labels} labels. A reward model has one.")
        self._engine, self._role = engine, role
        self._tokenizer = Tokenizer(model)
        self._template = self._tokenizer.template() if self._tokenizer.has_template and not raw_text else None
        self._pad_id = model.config.get("pad_token_id")

    def __call__(self, answers: Sequence[Answer], feedback: Feedback) -> Floats:
        texts = [self._encode(answer) for answer in answers]
        # A text's score is the value at its last token, which is read for the token that would follow.
        next_token = np.zeros((len(texts), 1, 1), np.int32)
        batch = Batch(texts, next_token, lengths=np.ones((len(texts), 1), np.int32))
        return self._engine.forward(self._role, batch).values[:, 0, 0]

    def _encode(self, answer: Answer) -> Ints:
        prompt, tokenizer = as_messages(answer.example.prompt), self._tokenizer
        if self._template:
            chat = [*prompt, {"role": "assistant", "content": answer.text}]
            try:
                ids = tokenizer.encode_chat(chat, self._template, add_generation_prompt=False)
            except InputError as error:
                raise RewardError(f"{answer.example.row}: {error}.") from error
        else:
            ids = tokenizer.encode_raw("\n\n".join(message["content"] for message in prompt) + answer.text)
            # TRL's reward training ends every plain text with EOS.
            if tokenizer.eos_id is not None and ids[-1:] != [tokenizer.eos_id]:
                ids.append(tokenizer.eos_id)
        # transformers trains and reads the head at the last token that is not the config's pad id.
        while len(ids) > 1 and ids[-1] == self._pad_id:
            ids.pop()
        return np.array(ids, np.int32)
