"""A model's tokenizer and chat template."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

from converters.errors import InputError
from jaxrl.hub import ModelFiles

Message = dict[str, Any]

# Llama 3.2's template writes today's date unless it is given one, so no run would resume after midnight.
# This is the date that Llama 3.1's has.
TEMPLATE_DATE = "26 Jul 2024"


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
        try:
            return self._tokenizer.apply_chat_template(
                list(messages),
                chat_template=template,
                add_generation_prompt=add_generation_prompt,
                sanitize_control_tokens=True,
                return_dict=False,
                date_string=TEMPLATE_DATE,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the chat template of {self._model} refuses it: {error}") from error

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
