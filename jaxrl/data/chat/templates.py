"""What a chat template does with a conversation, found by trying it on a small one."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from jaxrl.data.chat.messages import MARK, Message, as_parts, assistant, user
from jaxrl.formats.files import read_json_object
from jaxrl.formats.huggingface import TEMPLATE_FILE
from jaxrl.models.model import Model

# It ships none. The images, BOS, the prompt and a line break are what it was trained on.
PALIGEMMA_TEMPLATE = (
    "{% for m in messages %}{% for part in m.content if part.type == 'image' %}<image>{% endfor %}{% endfor %}"
    "{{ bos_token }}{% for m in messages %}{% for part in m.content if part.type == 'text' %}{{ part.text }}"
    "{% endfor %}{{ eos_token if m.role == 'assistant' else '\\n' }}{% endfor %}"
)
QUESTION, ANSWER, SYSTEM = user("QUESTION"), assistant("ANSWER"), {"role": "system", "content": "INSTRUCTIONS"}


def image_template(model: Model, inner: Any) -> Any:
    """The first that writes a placeholder. One that a trainer saved with the tokenizer may know text only."""
    vision = model.base.vision
    assert vision
    folders = (model.template_folder, model.base.folder)
    first, last = (list(_templates_in(folder)) for folder in folders)
    placeholder, turns = inner.convert_ids_to_tokens(vision.token_ids[0]), as_parts([user(MARK)], 1)
    for template in (*first, inner.chat_template, *last, *[PALIGEMMA_TEMPLATE] * (vision.family == "paligemma")):
        if isinstance(template, str) and placeholder and placeholder in _render(inner, template, turns):
            return template
    return inner.chat_template


def answer_start(inner: Any, template: str, takes_images: bool) -> str:
    """The space that a template puts before an answer, and leaves to the model to write. GLM's is a line break."""
    turns = as_parts([QUESTION, ANSWER], 0) if takes_images else [QUESTION, ANSWER]
    prompt = _render(inner, template, turns[:1], add_generation_prompt=True)
    between = _render(inner, template, turns).removeprefix(prompt).partition(ANSWER["content"])[0]
    return between if between.isspace() else ""


def keeps_system(inner: Any, template: str, takes_images: bool) -> bool:
    """Gemma's refuses a system turn. Mistral's leaves it out once an answer follows."""
    turns = [SYSTEM, QUESTION, ANSWER]
    return SYSTEM["content"] in _render(inner, template, as_parts(turns, 0) if takes_images else turns)


def _templates_in(folder: Path) -> Iterator[object]:
    if (folder / TEMPLATE_FILE).is_file():
        yield read_json_object(folder / TEMPLATE_FILE).get("chat_template")
    if (folder / "chat_template.jinja").is_file():
        yield (folder / "chat_template.jinja").read_text(encoding="utf-8")


def _render(inner: Any, template: str, turns: list[Message], **options: bool) -> str:
    try:
        return inner.apply_chat_template(turns, chat_template=template, tokenize=False, **options)
    except (TemplateError, TypeError, ValueError):
        return ""
