"""The tokens that a reward model reads. Its training, every reward and `jaxrl score` get them here."""

import numpy as np

from converters.errors import InputError
from jaxrl.config.rewards import LearnedReward
from jaxrl.data.encoding import Text
from jaxrl.data.layouts import Dialogue
from jaxrl.data.messages import Message
from jaxrl.data.tokenizer import Tokenizer
from jaxrl.engine import Ints
from jaxrl.hub import Model


class ScoreEncoder:
    def __init__(self, model: Model, tokenizer: Tokenizer, settings: LearnedReward, chat_template: str) -> None:
        """The job's `chat_template` says whether its text is raw. What the model was trained with wins over that."""
        chat_template = model.chat_template or ("none" if chat_template == "none" else "auto")
        self._tokenizer, self._is_raw, self._score_at = tokenizer, chat_template == "none", settings.score_at
        self.reads: str = settings.reads
        if self.reads == "auto":
            self.reads = "chat" if tokenizer.has_template and not self._is_raw else "plain"
        if self.reads == "chat" and not tokenizer.has_template:
            raise InputError(f"{model} has no chat template. Set its `reads` to plain.")
        self._template = tokenizer.template("auto" if self._is_raw else chat_template) if self.reads == "chat" else None
        self._stop_ids = tokenizer.stop_ids()
        # transformers trains and reads a head at the last token that is not the pad id. LLaMA-Factory does not.
        self._skipped_id = None if model.has_value_head else model.base.config.get("pad_token_id")

    def texts(self, dialogue: Dialogue, answer: list[Message]) -> list[str]:
        """For a model that reads no template: one text, or with `pair` two."""
        joint = "" if self._is_raw or dialogue.is_raw else "\n\n"
        prompt, reply = ("\n\n".join(turn["content"] for turn in turns) for turns in (dialogue.prompt, answer))
        return {"pair": [prompt, reply], "completion": [reply]}.get(self.reads, [prompt + joint + reply])

    def has_controls(self, dialogue: Dialogue) -> bool:
        """Whether a control token that is typed in the text counts as one."""
        return self._is_raw or dialogue.is_raw

    def ids(self, dialogue: Dialogue, answer: list[Message]) -> Ints:
        """For a decoder, whose score is its head's value at the last of them."""
        tokenizer = self._tokenizer
        if self._template and not dialogue.is_raw:
            ids = tokenizer.encode_chat([*dialogue.prompt, *answer], self._template, False, dialogue.tools)
        else:
            ids = tokenizer.encode_raw("\n\n".join(self.texts(dialogue, answer)), self.has_controls(dialogue))
            # TRL's reward training ends every plain text with EOS.
            if tokenizer.eos_id is not None and tokenizer.eos_id not in ids[-1:]:
                ids = np.append(ids, np.int32(tokenizer.eos_id))
        ends = np.flatnonzero(np.isin(ids, self._stop_ids) if self._score_at == "eos" else ids != self._skipped_id)
        return ids[: ends[-1] + 1] if ends.size else ids

    def for_training(self, dialogue: Dialogue, answer: list[Message]) -> Text:
        """The value at the last token is the output for the token that would follow."""
        ids = np.append(self.ids(dialogue, answer), np.int32(0))
        return Text(ids, np.arange(len(ids)) == len(ids) - 1)
