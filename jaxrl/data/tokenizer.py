"""A model's tokenizer and chat template."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

from converters.errors import InputError
from converters.files import read_json_object
from converters.huggingface import TEMPLATE_FILE
from converters.tiktoken import RANKS_FILE, read_glm_tokenizer
from jaxrl.data.messages import Message, as_parts, assistant, user
from jaxrl.engine import Ints
from jaxrl.hub import Model

# Llama 3.2's template writes today's date unless it is given one, so no run would resume after midnight.
# This is the date that Llama 3.1's has.
TEMPLATE_DATE = "26 Jul 2024"
# It ships none. The pictures, BOS, the prompt and a line break are what it was trained on.
PALIGEMMA_TEMPLATE = (
    "{% for m in messages %}{% for part in m.content if part.type == 'image' %}<image>{% endfor %}{% endfor %}"
    "{{ bos_token }}{% for m in messages %}{% for part in m.content if part.type == 'text' %}{{ part.text }}"
    "{% endfor %}{{ eos_token if m.role == 'assistant' else '\\n' }}{% endfor %}"
)


class Tokenizer:
    def __init__(self, model: Model, loader: Any = PreTrainedTokenizerFast) -> None:
        """The `loader` is not AutoTokenizer: that imports torch, and may override the model's own tokenizer.json."""
        folder, config = model.tokenizer_folder, model.base.config
        is_glm = config.get("model_type") == "chatglm" and not (folder / "tokenizer.json").exists()
        if loader is PreTrainedTokenizerFast and not (folder / (RANKS_FILE if is_glm else "tokenizer.json")).exists():
            raise InputError(f"{model} has no tokenizer.json. Save its tokenizer there with transformers.")
        try:
            self.inner = _open_glm(folder) if is_glm else loader.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # the Rust parser raises nothing narrower
            raise InputError(f"{model}: its tokenizer files are damaged ({error}).") from error
        if vision := model.base.vision:
            # The tokenizer's own template may know text only.
            file = model.template_folder / TEMPLATE_FILE
            own = read_json_object(file).get("chat_template") if file.is_file() else self.inner.chat_template
            self.inner.chat_template = own or (PALIGEMMA_TEMPLATE if vision.family == "paligemma" else None)
        self._model = model
        self.size = len(self.inner)
        embedded = (config.get("text_config") or config).get("vocab_size", self.size)
        if self.size > embedded:
            raise InputError(f"{model} embeds {embedded} ids, but its tokenizer has {self.size}. They do not match.")
        self.eos_id: int | None = self.inner.eos_token_id

    @property
    def has_template(self) -> bool:
        return bool(self.inner.chat_template)

    def template(self, name: str = "auto") -> str | None:
        """The text of the tokenizer's chat template, or of one of its named ones."""
        if name == "none":
            return None
        found = self.inner.chat_template
        templates = found if isinstance(found, dict) else {"default": found} if found else {}
        if not templates:
            raise InputError(f"{self._model} has no chat template. Set data.chat_template=none to train on raw text.")
        template = templates.get("default" if name == "auto" else name)
        if template is None:
            choices = ", ".join("auto" if known == "default" else known for known in templates)
            raise InputError(f"data.chat_template: {self._model} has no template {name}. Use none or {choices}.")
        return template

    def stop_ids(self, extra: Sequence[int] = ()) -> tuple[int, ...]:
        if max(extra, default=0) >= self.size:
            raise InputError(f"rollout.stop_ids: {max(extra)} is not among the {self.size} ids of {self._model}.")
        return tuple(sorted(each for each in {*self._model.base.eos_ids(), self.eos_id, *extra} if each is not None))

    def encode_raw(self, text: str, controls: bool = True) -> Ints:
        """With whatever the tokenizer puts around a text. Without `controls`, a typed control token stays text."""
        return np.array(self.inner.encode(text, split_special_tokens=not controls, verbose=False), np.int32)

    def encode_chat(
        self, messages: Sequence[Message], template: str, add_generation_prompt: bool, tools: list[Any] | None = None
    ) -> Ints:
        """Only the template makes control tokens: one that is typed in a message stays text."""
        ids = self._apply(messages, template, add_generation_prompt, tools)
        if (tools and np.array_equal(ids, self._apply(messages, template, add_generation_prompt, None))) or (
            any(x.get("tool_calls") for x in messages) and "tool_calls" not in template
        ):
            raise InputError(f"the chat template of {self._model} would leave out its tools")
        return ids

    def answer_start(self, template: str) -> str:
        """The space that a template puts before an answer, and leaves to the model to write. GLM's is a line break."""
        turns = [user("Question"), assistant("Answer")]
        turns = as_parts(turns, 0) if self._model.base.vision else turns
        render = partial(self.inner.apply_chat_template, chat_template=template, tokenize=False)
        try:
            between = render(turns).removeprefix(render(turns[:1], add_generation_prompt=True)).partition("Answer")[0]
        except (TemplateError, TypeError, ValueError):
            return ""
        return between if between.isspace() else ""

    def _apply(
        self, messages: Sequence[Message], template: str, add_generation_prompt: bool, tools: list[Any] | None
    ) -> Ints:
        try:
            ids = self.inner.apply_chat_template(
                list(messages),
                tools=tools,
                chat_template=template,
                add_generation_prompt=add_generation_prompt,
                sanitize_control_tokens=True,
                return_dict=False,
                date_string=TEMPLATE_DATE,
                tokenizer_kwargs={"verbose": False},
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(f"the chat template of {self._model} refuses it: {error}") from error
        return np.array(ids, np.int32)

    def decode(self, ids: Sequence[int], controls: bool = False) -> str:
        return self.inner.decode(ids, skip_special_tokens=not controls, clean_up_tokenization_spaces=False)


def _open_glm(folder: Path) -> Any:
    settings, template = read_json_object(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
    return PreTrainedTokenizerFast(
        tokenizer_object=read_glm_tokenizer(folder, settings),
        eos_token=settings.get("eos_token"),
        chat_template=template.read_text(encoding="utf-8") if template.is_file() else settings.get("chat_template"),
    )
