"""The tokens that a reward model reads. Its training, every reward and `jaxrl score` get them here."""

import numpy as np

from jaxrl.config.rewards import LearnedReward
from jaxrl.data.chat.dialogue import Dialogue
from jaxrl.data.chat.encoding import Text
from jaxrl.data.chat.fixed_templates import FIXED_TEMPLATES
from jaxrl.data.chat.messages import Message, without_marks
from jaxrl.data.chat.rendering import Renderer
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.data.images.processors import open_processor
from jaxrl.engine.arrays import Ints
from jaxrl.engine.sequences import PromptImages, common_prefix
from jaxrl.errors import InputError
from jaxrl.models.model import Model


class ScoreEncoder:
    def __init__(self, model: Model, tokenizer: Tokenizer, settings: LearnedReward, chat_template: str) -> None:
        """The job's `chat_template` says whether its text is raw. What the model was trained with wins over that."""
        # LLaMA-Factory's reward models do not record their template, and share the policy's.
        is_shared = chat_template == "none" or (chat_template in FIXED_TEMPLATES and model.has_value_head)
        chat_template = model.chat_template or (chat_template if is_shared else "auto")
        has_template = tokenizer.has_template or chat_template in FIXED_TEMPLATES
        self._tokenizer, self._is_raw, self._score_at = tokenizer, chat_template == "none", settings.score_at
        self.reads: str = settings.reads
        if self.reads == "auto":
            self.reads = "chat" if has_template and not self._is_raw else "plain"
        if self.reads == "chat" and not has_template:
            raise InputError(f"{model} has no chat template. Set its `reads` to plain.")
        template = tokenizer.template("auto" if self._is_raw else chat_template) if self.reads == "chat" else None
        self._renderer = Renderer(tokenizer, template, open_processor(model) if self.reads != "completion" else None)
        self._stop_ids, self._needs_ending = (
            tokenizer.stop_ids((), template),
            model.has_value_head or settings.score_at == "eos",
        )
        # transformers trains and reads a head at the last token that is not the pad id. LLaMA-Factory does not.
        self._skipped_id = None if model.has_value_head else model.base.config.get("pad_token_id")

    @property
    def takes_images(self) -> bool:
        return self._renderer.processor is not None

    def prompt_images(self, dialogue: Dialogue) -> PromptImages:
        return self._renderer.prompt_images(dialogue)

    def texts(self, dialogue: Dialogue, answer: list[Message]) -> list[str]:
        """For a model that reads no template: one text, or with `pair` two."""
        joint = "" if self._is_raw or dialogue.is_raw else "\n\n"
        asked = dialogue.prompt if self.takes_images else without_marks(dialogue.prompt, len(dialogue.images))
        prompt, reply = ("\n\n".join(turn["content"] for turn in turns) for turns in (asked, answer))
        return {"pair": [prompt, reply], "completion": [reply]}.get(self.reads, [prompt + joint + reply])

    def has_controls(self, dialogue: Dialogue) -> bool:
        """Whether a control token that is typed in the text counts as one."""
        return self._is_raw or dialogue.is_raw

    def ids(self, dialogue: Dialogue, answer: list[Message]) -> Ints:
        """For a decoder, whose score is its head's value at the last of them."""
        tokenizer = self._tokenizer
        if self._renderer.is_chat(dialogue):
            ids = self._renderer.chat(dialogue, [*dialogue.prompt, *answer])
            # GLM's template ends no turn. Its stop token is then the user's header, in the prompt.
            asked = self._renderer.chat(dialogue, dialogue.prompt, True) if self._needs_ending else None
            if asked is not None and not np.isin(ids[common_prefix(asked, ids) :], self._stop_ids).any():
                ids = ids if tokenizer.eos_id is None else np.append(ids, np.int32(tokenizer.eos_id))
        else:
            ids = self._renderer.raw(dialogue, "\n\n".join(self.texts(dialogue, answer)), self.has_controls(dialogue))
            # TRL's reward training ends every plain text with EOS.
            if tokenizer.eos_id is not None and tokenizer.eos_id not in ids[-1:]:
                ids = np.append(ids, np.int32(tokenizer.eos_id))
        ends = np.flatnonzero(np.isin(ids, self._stop_ids) if self._score_at == "eos" else ids != self._skipped_id)
        return ids[: ends[-1] + 1] if ends.size else ids

    def sequence(self, dialogue: Dialogue, answer: list[Message]) -> Text:
        """For training. The value at the last token is the output for the token that would follow."""
        ids = np.append(self.ids(dialogue, answer), np.int32(0))
        return Text(ids, np.arange(len(ids)) == len(ids) - 1)
