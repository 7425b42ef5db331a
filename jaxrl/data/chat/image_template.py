"""Finds the chat template of a vision model that can place images."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from jaxrl.data.chat.messages import MARK, as_parts, user
from jaxrl.formats.files import read_json_object
from jaxrl.formats.huggingface import TEMPLATE_FILE
from jaxrl.models.model import Model

log = logging.getLogger(__name__)

TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError)  # how a template refuses a conversation
# PaliGemma ships no template. It was trained on the images, BOS, the prompt and a line break.
PALIGEMMA_TEMPLATE = (
    "{% for m in messages %}{% for part in m.content if part.type == 'image' %}<image>{% endfor %}{% endfor %}"
    "{{ bos_token }}{% for m in messages %}{% for part in m.content if part.type == 'text' %}{{ part.text }}"
    "{% endfor %}{{ eos_token if m.role == 'assistant' else '\\n' }}{% endfor %}"
)


def image_template(model: Model, inner: Any) -> Any:
    """The first of the model's templates that writes an image's placeholder. A trainer may have saved one for text.

    If none does, it is the tokenizer's, and every row with an image is refused when it is rendered.
    """
    vision = model.base.vision
    assert vision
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
        if placeholder and placeholder in text:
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
