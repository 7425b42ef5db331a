"""Renders a conversation as one model's tokens, those of its images included."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import takewhile

import numpy as np

from jaxrl.data.chat.fixed_templates import TEXT, FixedTemplate
from jaxrl.data.chat.messages import MARK, Dialogue, Message, as_parts, assistant, user, without_marks
from jaxrl.data.chat.tokenizer import TEMPLATE_ERRORS, Tokenizer
from jaxrl.data.images.processors import Processor
from jaxrl.engine.arrays import Ints
from jaxrl.engine.sequences import PromptImages
from jaxrl.errors import InputError

log = logging.getLogger(__name__)

# What a template does is found by trying it on these.
SYSTEM, QUESTION, REPLY = {"role": "system", "content": "INSTRUCTIONS"}, user("QUESTION"), assistant("REPLY")


@dataclass
class Renderer:
    """A tokenizer with a chat template and an image processor. With no processor, the images are left out."""

    tokenizer: Tokenizer
    template: str | FixedTemplate | None
    stop_ids: Sequence[int]
    processor: Processor | None = None
    enable_thinking: bool | None = None

    @cached_property
    def completion_start(self) -> str:
        """The space that the template puts before a completion, and leaves to the model. GLM's is a line break."""
        if not isinstance(self.template, str):
            return self.template.assistant.partition(TEXT)[0] if self.template else ""
        try:
            prompt, whole = self._probe([QUESTION], add_generation_prompt=True), self._probe([QUESTION, REPLY])
        except TEMPLATE_ERRORS as error:
            self._warn(f"refuses a plain question and reply ({error}), so completions keep any space at their start")
            return ""
        between = whole.removeprefix(prompt).partition(REPLY["content"])[0]
        return between if between.isspace() else ""

    @cached_property
    def _keeps_system(self) -> bool:
        """Whether the template writes a system turn. Gemma's refuses one. Mistral's drops it once a reply follows."""
        try:
            if not isinstance(self.template, str) or SYSTEM["content"] in self._probe([SYSTEM, QUESTION, REPLY]):
                return True
            problem = "leaves out a system turn"
        except TEMPLATE_ERRORS as error:
            problem = f"refuses a system turn ({error})"
        self._warn(f"{problem}, so its text goes at the start of the first user turn")
        return False

    @cached_property
    def _tool_renderer(self) -> "Renderer":
        template = self.tokenizer.template()
        self._warn("is used for rows with tools, since the one that data.chat_template names cannot write them")
        return Renderer(self.tokenizer, template, self.stop_ids, self.processor, self.enable_thinking)

    def _probe(self, turns: list[Message], **options: bool) -> str:
        turns = as_parts(turns, 0) if self.processor else turns
        return self.tokenizer.inner.apply_chat_template(turns, chat_template=self.template, tokenize=False, **options)

    def _warn(self, message: str) -> None:
        log.warning(f"the chat template of {self.tokenizer.model} {message}.")

    def is_chat(self, dialogue: Dialogue) -> bool:
        return bool(self.template) and not dialogue.is_raw

    def chat(self, dialogue: Dialogue, turns: Sequence[Message], add_generation_prompt: bool = False) -> Ints:
        """The ids of `turns` in the template. They begin the dialogue, and may end before some of its images."""
        assert self.template
        if isinstance(self.template, FixedTemplate) and dialogue.has_tools:
            return self._tool_renderer.chat(dialogue, turns, add_generation_prompt)
        turns, count = list(turns), len(dialogue.images)
        if [turn["role"] for turn in turns[:2]] == ["system", "user"] and not self._keeps_system:
            turns[:2] = [turns[1] | {"content": "\n\n".join(turn["content"] for turn in turns[:2])}]
        if self.processor and self.processor.vision.has_prefix:  # there all images lead, wherever they stood
            first, *rest = without_marks(turns, count)
            turns = [first | {"content": MARK * count + first["content"]}, *rest]
        turns = as_parts(turns, count) if self.processor else without_marks(turns, count)
        thinking = self.enable_thinking if dialogue.enable_thinking is None else dialogue.enable_thinking
        variables = {"tools": dialogue.tools} | ({} if thinking is None else {"enable_thinking": thinking})
        if isinstance(self.template, FixedTemplate):
            mark = self.processor.mark if self.processor else ""
            ids = self.tokenizer.encode_pieces(self.template.pieces(turns, mark))
        else:
            ids = self.tokenizer.encode_chat(turns, self.template, add_generation_prompt, variables)
        parts = [part for turn in turns for part in turn["content"]] if self.processor else []
        return self._with_images(ids, dialogue, parts.count({"type": "image"}))

    def raw(self, dialogue: Dialogue, text: str, controls: bool = True) -> Ints:
        count, mark = len(dialogue.images), self.processor.mark if self.processor else ""
        if self.processor and count and not controls:
            raise InputError("a vision model reads images in its chat template. Set its `reads` to chat")
        ids = self.tokenizer.encode_raw(text.replace(MARK, mark, count), controls)
        return self._with_images(ids, dialogue, count)

    def prompt_ids(self, dialogue: Dialogue) -> Ints:
        if self.is_chat(dialogue):
            return self.chat(dialogue, dialogue.prompt, add_generation_prompt=True)
        return self.raw(dialogue, raw_text(dialogue.prompt))

    def prompt_images(self, dialogue: Dialogue) -> PromptImages:
        if not self.processor:
            return PromptImages()
        images = tuple(map(self.processor.image, dialogue.images))
        if not self.processor.vision.has_prefix:
            return PromptImages(images)
        # The prefix ends before the assistant's first turn, so that no token attends to one that it must predict.
        first = list(takewhile(lambda turn: turn["role"] != "assistant", dialogue.prompt))
        ids = self.chat(dialogue, first, True) if self.is_chat(dialogue) else self.raw(dialogue, first[0]["content"])
        return PromptImages(images, len(ids))

    def _with_images(self, ids: Ints, dialogue: Dialogue, count: int) -> Ints:
        """Replaces each of the `count` placeholders in `ids` with all the tokens of its image."""
        if not self.processor:
            return ids
        places = np.flatnonzero(np.isin(ids, self.processor.vision.token_ids))
        if len(places) != count:
            raise InputError(f"its tokens hold {len(places)} placeholders for {count} images. Check the chat template")
        encode = partial(self.tokenizer.inner.encode, add_special_tokens=False, verbose=False)
        pieces = np.split(ids, places)
        for number, image in enumerate(dialogue.images[:count], 1):
            pieces[number] = np.concatenate([self.processor.ids(image, encode), pieces[number][1:]])
        return np.concatenate(pieces, dtype=np.int32)


def raw_text(turns: list[Message]) -> str:
    if len(turns) > 1:
        raise InputError("it has several messages, but data.chat_template is none")
    return turns[0]["content"]
