"""A model's tokenizer and chat template."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from jaxrl.config.data import is_template_file
from jaxrl.data.chat.fixed_templates import BOS, EOS, FIXED_TEMPLATES, Control, FixedTemplate
from jaxrl.data.chat.messages import MARK, as_parts, assistant, user
from jaxrl.data.chat.template_file import TEMPLATE_ERRORS, TemplateFile
from jaxrl.data.chat.wrapping import END, WrappedEncoder
from jaxrl.data.images.base import Processor
from jaxrl.data.images.processors import PROCESSORS
from jaxrl.engine.arrays import Ints
from jaxrl.errors import InputError, as_input_error, log
from jaxrl.formats.files import read_json_object
from jaxrl.formats.huggingface import TEMPLATE_FILE
from jaxrl.formats.tiktoken import RANKS_FILE, read_glm_tokenizer, tokenizer_file
from jaxrl.models.model import Model
from jaxrl.models.vision import Vision

Template = str | TemplateFile | FixedTemplate  # the tokenizer's Jinja text, the user's, or one of LLaMA-Factory's
# PaliGemma ships no template. It was trained on the images, BOS, the prompt and a line break.
PALIGEMMA_TEMPLATE = (
    "{% for m in messages %}{% for part in m.content if part.type == 'image' %}<image>{% endfor %}{% endfor %}"
    "{{ bos_token }}{% for m in messages %}{% for part in m.content if part.type == 'text' %}{{ part.text }}"
    "{% endfor %}{{ eos_token if m.role == 'assistant' else '\\n' }}{% endfor %}"
)


class Tokenizer:
    """Wraps `inner`, a tokenizer of transformers, with what the model's own files say of its tokens."""

    def __init__(self, model: Model, loader: Any = None) -> None:
        """`loader` is the tokenizer's class. The default is not AutoTokenizer, which imports torch and may override
        the model's tokenizer.json."""
        folder, config = model.tokenizer_folder, model.base.config
        file = tokenizer_file(folder, config)
        if not loader and not file:
            raise InputError(f"{model} has no tokenizer.json. Save its tokenizer there with transformers.")
        from transformers import PreTrainedTokenizerFast  # here, so that `import jaxrl` stays quick

        with as_input_error(f"{model}: its tokenizer files are damaged", Exception):  # the Rust parser's only kind
            if file == RANKS_FILE:
                self.inner = PreTrainedTokenizerFast(**_glm_arguments(folder))
            else:
                self.inner = (loader or PreTrainedTokenizerFast).from_pretrained(folder, trust_remote_code=False)
        if (vision := model.base.vision) and not self.inner.init_kwargs.get("was_trained_with_template"):
            self.inner.chat_template = _image_template(model, vision, self.inner)
        added = self.inner.added_tokens_decoder
        self.added = {token.content: token.special for token in added.values() if token.content.strip()}  # if special
        # Rows have limits of their own, and transformers would warn of each that is longer than this one.
        self.model, self.max_length, self.inner.model_max_length = model, self.inner.model_max_length, sys.maxsize
        embedded = (config.get("text_config") or config).get("vocab_size", len(self.inner))
        self.size = min(len(self.inner), embedded)
        # Gemma 3's text models have no place for their tokenizer's image token.
        if not all(number in added and added[number].special for number in range(self.size, len(self.inner))):
            raise InputError(f"{model} embeds {embedded} ids, which does not match its tokenizer's {len(self.inner)}.")
        self.eos_id: int | None = self.inner.eos_token_id

    def template(self, name: str = "auto", trains_history: bool = False) -> Template | None:
        """The template that a value of data.chat_template names, or None for raw text."""
        if "{{" in name or "{%" in name:
            raise InputError(
                "data.chat_template holds a template's text. Save that in a .jinja file, and name the file."
            )
        if is_template_file(name):
            return TemplateFile.read(Path(name), self.inner)
        if fixed := FIXED_TEMPLATES.get(name):
            for piece in fixed.pieces([user(""), assistant("")], ""):
                if isinstance(piece, Control) and self.control_id(piece) is None:
                    raise InputError(f"data.chat_template: {name} needs the token {piece}, which {self.model} lacks.")
            return replace(fixed, trains_history=trains_history)
        if name == "none":
            return None
        found = self.inner.chat_template
        templates = found if isinstance(found, dict) else {"default": found} if found else {}
        if not templates:
            advice = "Set data.chat_template=none to train on raw text, or give it the path of a .jinja file."
            raise InputError(f"{self.model} has no chat template. {advice}")
        template = templates.get("default" if name == "auto" else name)
        if template is None:
            choices = ", ".join("auto" if known == "default" else known for known in (*templates, *FIXED_TEMPLATES))
            advice = f"Use none or {choices}. For a file of that name, write ./{name}."
            raise InputError(f"data.chat_template: {self.model} has no template {name}. {advice}")
        return template

    def stop_ids(self, extra: Sequence[int] = (), template: object = None) -> tuple[int, ...]:
        """The ids that end a completion: the model's EOS ids, the `extra` ones, and a fixed template's."""
        if max(extra, default=0) >= self.size:
            raise InputError(f"rollout.stop_ids: {max(extra)} is not among the {self.size} ids of {self.model}.")
        template_ids = map(self.control_id, template.stops if isinstance(template, FixedTemplate) else ())
        ids = {*self.model.base.eos_ids(), self.eos_id, *extra, *template_ids}
        return tuple(sorted(token for token in ids if token is not None))

    def encode_raw(self, text: str, controls: bool = True, with_start: bool = True) -> Ints:
        """The ids of a text, with any BOS and EOS that it lacks. Without `controls`, a control token stays text."""
        if controls and self.start and text.lstrip().startswith(self.start):
            text = text.lstrip()
        ids = self.inner.encode(text, add_special_tokens=False, split_special_tokens=not controls)
        start, end = self._frame
        start = start if with_start and ids[: len(start)] != start else []
        ids = np.array(start + ids + (end if ids[-len(end) :] != end else []), np.int32)
        if ids.max(initial=0) >= self.size:
            token = self.inner.convert_ids_to_tokens(int(ids.max()))
            raise InputError(f"it holds {token}, which the model cannot read")
        return ids

    def encode_continuation(self, text: str) -> Ints:
        """The ids of a text that follows others, so with no BOS, EOS or leading space added."""
        return np.array(self.encode_wrapped(END + text), np.int32)

    @cached_property
    def encode_wrapped(self) -> WrappedEncoder:
        return WrappedEncoder(self.inner)

    @cached_property
    def start(self) -> str:
        """The BOS that the tokenizer puts before a text, or else empty text."""
        return "".join(self.inner.convert_ids_to_tokens(self._frame[0]))

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before a text, and after it."""
        encoded = self.inner("a", return_special_tokens_mask=True)
        ids, is_added = encoded["input_ids"], encoded["special_tokens_mask"]
        first = [*is_added, 0].index(0)
        return ids[:first], [token for token, added in zip(ids[first:], is_added[first:], strict=True) if added]

    def control_id(self, token: str) -> int | None:
        """The id of a fixed template's control token, if the tokenizer has it."""
        named = {BOS: self.inner.bos_token_id, EOS: self.eos_id}
        return named[token] if token in named else self.inner.backend_tokenizer.token_to_id(token)

    def decode(self, ids: Sequence[int] | Ints, controls: bool = False) -> str:
        return self.inner.decode(ids, skip_special_tokens=not controls, clean_up_tokenization_spaces=False)


def _glm_arguments(folder: Path) -> dict[str, Any]:
    settings, file = read_json_object(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
    return {
        "tokenizer_object": read_glm_tokenizer(folder, settings),
        "eos_token": settings.get("eos_token"),
        "chat_template": file.read_text(encoding="utf-8") if file.is_file() else settings.get("chat_template"),
    }


def _image_template(model: Model, vision: Vision, inner: Any) -> Any:
    """The first of the model's templates that writes an image's placeholder. A trainer may have saved one for text.

    If none does, it is the tokenizer's, and every row with an image is refused when it is rendered.
    """
    found = [*_templates_in(model.template_folder), ("the tokenizer's template", inner.chat_template)]
    found += _templates_in(model.base.folder)
    found += [("PaliGemma's own format", PALIGEMMA_TEMPLATE)] if vision.family == "paligemma" else []
    placeholder, rejection = inner.convert_ids_to_tokens(vision.token_ids[0]), ""
    for origin, template in found:
        if not isinstance(template, str):
            continue
        try:
            text = inner.apply_chat_template(as_parts([user(MARK)], 1), chat_template=template, tokenize=False)
        except TEMPLATE_ERRORS as error:
            rejection = rejection or f"{origin} refuses an image ({error})"
            continue
        if PROCESSORS.get(vision.family, Processor).mark in text or (placeholder and placeholder in text):
            if rejection:
                log.warning(f"{model}: {rejection}, so {origin} takes its place as the model's chat template.")
            return template
        rejection = rejection or f"{origin} leaves images out"
    return inner.chat_template


def _templates_in(folder: Path) -> Iterator[tuple[str, object]]:
    if (file := folder / TEMPLATE_FILE).is_file():
        yield str(file), read_json_object(file).get("chat_template")
    if (file := folder / "chat_template.jinja").is_file():
        yield str(file), file.read_text(encoding="utf-8")
