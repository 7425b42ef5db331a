"""Rows whose text is in the chat format already, in whole or in part. They get no control token twice."""

import re
from collections.abc import Callable
from dataclasses import replace

from jaxrl.data.chat.messages import MARK, Dialogue, Message, assistant, user
from jaxrl.data.chat.template import ChatTemplate
from jaxrl.data.chat.thoughts import OPEN

Warn = Callable[[str], None]


def is_rendered(template: ChatTemplate, text: str) -> bool:
    """Whether a text starts as the template starts a conversation, and has a turn of the assistant."""
    header, *openings = (template.plain(x).strip() for x in (template.traits.header, *template.traits.openings))
    start = text.lstrip().removeprefix(template.traits.start).lstrip()
    return bool(header) and header in text and start.startswith(tuple(filter(None, openings)))


def without_second_template(template: ChatTemplate, dialogue: Dialogue, warn: Warn) -> Dialogue:
    """The dialogue as raw text if its strings are rendered, and otherwise without the tokens that the template adds."""
    if dialogue.is_raw:
        return dialogue
    if rendered := _as_rendered(template, dialogue):
        left_out = " A system prompt is not added to it." * (len(dialogue.prompt) > 1)
        warn(f"a prompt is in the chat format already, so it is read as it stands, with no chat_template.{left_out}")
        return rendered
    *context, question = dialogue.prompt
    if dialogue.is_text and (start := template.traits.start) and question["content"].startswith(start):
        warn(f"a prompt starts with the control token {start}, which the chat template writes. It is written once.")
        question = question | {"content": question["content"].removeprefix(start)}
    conversations = ([*context, question], *dialogue.completions)
    prompt, *completions = ([_without_end(template, turn, warn) for turn in turns] for turns in conversations)
    return replace(dialogue, prompt=prompt, completions=tuple(completions))


def with_template_ending(template: ChatTemplate, text: str) -> str:
    """A rendered conversation that ends just as the template would end it."""
    end, ending = template.traits.end or "", template.plain(template.traits.after_last_turn)
    return (text.rstrip().removesuffix(end) if end and text.rstrip().endswith(end) else text) + ending


def _as_rendered(template: ChatTemplate, dialogue: Dialogue) -> Dialogue | None:
    *context, question = dialogue.prompt
    completions = [turn["content"] for turns in dialogue.completions for turn in turns]
    is_one_turn = all(turn["role"] == "system" for turn in context) and len(completions) == len(dialogue.completions)
    if not dialogue.is_text or not is_one_turn:
        return None
    prompt, header = question["content"], template.plain(template.traits.header)
    if (processor := template.processor) and processor.mark != MARK and processor.mark in prompt:
        prompt = prompt.removeprefix(MARK * len(dialogue.images)).replace(processor.mark, MARK)
    # Each part may have been rendered on its own.
    completions = [text.removeprefix(prompt).removeprefix(template.traits.start) for text in completions]
    opened = template.plain(template.traits.generation_prompt)
    if completions and all(text.startswith(header) for text in completions):
        prompt = prompt.removesuffix(opened).removesuffix(header) + header
        completions = [text.removeprefix(header) for text in completions]
    elif header not in prompt and (end := template.traits.end) and prompt.rstrip().endswith(end):
        prompt += opened
    # A question may well quote a chat whose headers are plain words.
    has_marker = any(marker in header for marker in template.traits.markers)
    if not is_rendered(template, prompt) or not (has_marker or prompt.rstrip().endswith(header.strip())):
        return None
    if prompt.rstrip().endswith(OPEN):
        completions = [re.sub(rf"\A\s*{OPEN}\n?", "", text) for text in completions]
    turns = tuple([assistant(text)] for text in completions)
    return replace(dialogue, prompt=[user(prompt)], completions=turns, is_raw=True, is_rendered=True)


def _without_end(template: ChatTemplate, turn: Message, warn: Warn) -> Message:
    end, text = template.traits.end, turn["content"].rstrip()
    if turn["role"] != "assistant" or not end or not text.endswith(end):
        return turn
    warn(f"a completion ends with the control token {end}, which the chat template writes too. It is written once.")
    return turn | {"content": text.removesuffix(end)}
