"""A model's tokenizer and chat template."""

import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

from converters.errors import InputError
from jaxrl.hub import ModelFiles

Message = dict[str, Any]

# Stands in for a control token that a message only mentions. These two code points are noncharacters: no text has them.
MENTION = "\ufdd0{}\ufdd1"
MENTIONS = re.compile(MENTION.format(r"(\d+)"))


class Tokenizer:
    def __init__(self, model: ModelFiles) -> None:
        if not (model.folder / "tokenizer.json").exists():
            raise InputError(f"{model} has no tokenizer.json. Save its tokenizer there with transformers.")
        try:
            # Not AutoTokenizer: it imports torch, and its classes may override the model's own tokenizer.json.
            self._tokenizer = PreTrainedTokenizerFast.from_pretrained(model.folder)
        except Exception as error:  # the Rust parser raises nothing narrower
            raise InputError(f"{model}: its tokenizer files are damaged ({error}).") from error
        self._model = model
        self.size = len(self._tokenizer)
        embedded = model.config.get("vocab_size", self.size)
        if self.size > embedded:
            raise InputError(f"{model} embeds {embedded} ids, but its tokenizer has {self.size}. They do not match.")
        self.eos_id: int | None = self._tokenizer.eos_token_id
        added = self._tokenizer.added_tokens_decoder
        self._control_ids = {token.content: number for number, token in added.items() if token.special}
        longest_first = sorted(self._control_ids, key=len, reverse=True)
        self._controls = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    @property
    def has_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def template(self, name: str = "auto") -> str:
        """The text of the tokenizer's chat template, or of one of its named ones."""
        found = self._tokenizer.chat_template
        templates = found if isinstance(found, dict) else {"default": found} if found else {}
        if not templates:
            raise InputError(f"{self._model} has no chat template. Set data.chat_template=none to train on raw text.")
        template = templates.get("default" if name == "auto" else name)
        if template is None:
            choices = ", ".join("auto" if known == "default" else known for known in templates)
            raise InputError(f"data.chat_template: {self._model} has no template {name}. Use none or {choices}.")
        return template

    def encode_raw(self, text: str) -> list[int]:
        """Control tokens and all, with whatever the tokenizer puts around a text."""
        return self._tokenizer.encode(text, verbose=False)

    def encode_chat(self, messages: Sequence[Message], template: str, add_generation_prompt: bool) -> list[int]:
        """Only the template makes control tokens: one that is typed in a message stays text."""
        masked = [message | {"content": self._controls.sub(self._mask, message["content"])} for message in messages]
        try:
            text = self._tokenizer.apply_chat_template(
                masked, chat_template=template, add_generation_prompt=add_generation_prompt, tokenize=False
            )
        except (TemplateError, TypeError) as error:
            raise InputError(f"the chat template of {self._model} refuses it: {error}") from error
        if not MENTIONS.search(text):
            return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        ids = []
        for piece in self._controls.split(text):
            if piece in self._control_ids:
                ids.append(self._control_ids[piece])
            else:
                typed = MENTIONS.sub(self._unmask, piece)
                ids += self._tokenizer.encode(typed, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _mask(self, control: re.Match[str]) -> str:
        return MENTION.format(self._control_ids[control[0]])

    def _unmask(self, mention: re.Match[str]) -> str:
        return next((text for text, number in self._control_ids.items() if str(number) == mention[1]), mention[0])
