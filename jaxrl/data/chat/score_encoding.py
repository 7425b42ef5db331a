"""Turns a dialogue into the tokens that a reward model reads: in its training, as a reward and in `jaxrl score`."""

import numpy as np

from jaxrl.config.rewards import LearnedReward
from jaxrl.data.chat.dialogue import Dialogue
from jaxrl.data.chat.fixed_templates import FIXED_TEMPLATES
from jaxrl.data.chat.messages import Message, without_marks
from jaxrl.data.chat.rendering import Renderer
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.data.images.processors import open_processor
from jaxrl.engine.arrays import Ints
from jaxrl.engine.sequences import PromptImages, TokenSequence, common_prefix
from jaxrl.errors import InputError
from jaxrl.models.model import Model


class ScoreEncoder:
    def __init__(self, model: Model, tokenizer: Tokenizer, settings: LearnedReward, chat_template: str) -> None:
        """`chat_template` is the job's, which says whether text is raw. The one that trained the model wins over it."""
        # LLaMA-Factory's reward models do not record their template, and share the policy's.
        is_shared = chat_template == "none" or (chat_template in FIXED_TEMPLATES and model.has_value_head)
        chat_template = model.chat_template or (chat_template if is_shared else "auto")
        has_template = tokenizer.has_template or chat_template in FIXED_TEMPLATES
        self._eos_id, self._is_raw, self._score_at = tokenizer.eos_id, chat_template == "none", settings.score_at
        self.reads: str = settings.reads
        if self.reads == "auto":
            self.reads = "chat" if has_template and not self._is_raw else "plain"
        if self.reads == "chat" and not has_template:
            raise InputError(f"{model} has no chat template. Set its `reads` to plain.")
        template = tokenizer.template("auto" if self._is_raw else chat_template) if self.reads == "chat" else None
        self._renderer = Renderer(tokenizer, template, open_processor(model) if self.reads != "completion" else None)
        self._stop_ids = tokenizer.stop_ids((), template)
        self._needs_ending = model.has_value_head or settings.score_at == "eos"
        # transformers trains and reads a head at the last token that is not the pad id. LLaMA-Factory does not.
        self._skipped_id = None if model.has_value_head else model.base.config.get("pad_token_id")

    @property
    def takes_images(self) -> bool:
        return self._renderer.processor is not None

    def prompt_images(self, dialogue: Dialogue) -> PromptImages:
        return self._renderer.prompt_images(dialogue)

    def texts(self, dialogue: Dialogue, completion: list[Message]) -> list[str]:
        """The text for a model that reads no template, or with `reads: pair` its two texts."""
        joint = "" if self._is_raw or dialogue.is_raw else "\n\n"
        asked = dialogue.prompt if self.takes_images else without_marks(dialogue.prompt, len(dialogue.images))
        prompt, reply = ("\n\n".join(turn["content"] for turn in turns) for turns in (asked, completion))
        return {"pair": [prompt, reply], "completion": [reply]}.get(self.reads, [prompt + joint + reply])

    def has_controls(self, dialogue: Dialogue) -> bool:
        """Whether a control token that is typed in the text counts as one."""
        return self._is_raw or dialogue.is_raw

    def ids(self, dialogue: Dialogue, completion: list[Message]) -> Ints:
        """The ids that a decoder reads. Its score is its head's value at the last of them."""
        if self._renderer.is_chat(dialogue):
            ids = self._renderer.chat(dialogue, [*dialogue.prompt, *completion])
            adds_eos = self._needs_ending and not self._has_ending(dialogue, ids)
        else:
            text = "\n\n".join(self.texts(dialogue, completion))
            ids = self._renderer.raw(dialogue, text, self.has_controls(dialogue))
            adds_eos = self._eos_id not in ids[-1:]  # TRL's reward training ends every plain text with EOS
        if adds_eos and self._eos_id is not None:
            ids = np.append(ids, np.int32(self._eos_id))
        ends = np.flatnonzero(np.isin(ids, self._stop_ids) if self._score_at == "eos" else ids != self._skipped_id)
        return ids[: ends[-1] + 1] if ends.size else ids

    def sequence(self, dialogue: Dialogue, completion: list[Message]) -> TokenSequence:
        """The sequence to train on. It ends with a dummy token, whose output is the value at the last real one."""
        ids = np.append(self.ids(dialogue, completion), np.int32(0))
        return TokenSequence(ids, np.arange(len(ids)) == len(ids) - 1)

    def _has_ending(self, dialogue: Dialogue, ids: Ints) -> bool:
        """Whether a stop token follows the prompt. GLM ends no turn: its stop token is the user's header."""
        prompt = self._renderer.chat(dialogue, dialogue.prompt, add_generation_prompt=True)
        return bool(np.isin(ids[common_prefix(prompt, ids) :], self._stop_ids).any())
