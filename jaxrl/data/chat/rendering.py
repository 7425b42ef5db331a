"""A conversation as one model's tokens, with its images' among them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from jaxrl.data.chat.dialogue import Dialogue
from jaxrl.data.chat.fixed_templates import FixedTemplate
from jaxrl.data.chat.messages import MARK, Message, as_parts, without_marks
from jaxrl.data.chat.templates import answer_start, keeps_system
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.data.images.processors import Processor
from jaxrl.engine.arrays import Ints
from jaxrl.engine.sequences import PromptImages
from jaxrl.errors import InputError


@dataclass(frozen=True)
class Renderer:
    """With no processor, the images are left out."""

    tokenizer: Tokenizer
    template: str | FixedTemplate | None
    processor: Processor | None = None
    enable_thinking: bool | None = None

    @cached_property
    def answer_start(self) -> str:
        if isinstance(self.template, FixedTemplate):
            return self.template.answer_start
        return answer_start(self.tokenizer.inner, self.template, bool(self.processor)) if self.template else ""

    @cached_property
    def _keeps_system(self) -> bool:
        return not isinstance(self.template, str) or (
            keeps_system(self.tokenizer.inner, self.template, bool(self.processor))
        )

    @cached_property
    def _own(self) -> "Renderer":
        return replace(self, template=self.tokenizer.template())

    def is_chat(self, dialogue: Dialogue) -> bool:
        return bool(self.template) and not dialogue.is_raw

    def chat(self, dialogue: Dialogue, turns: Sequence[Message], add_generation_prompt: bool = False) -> Ints:
        """`turns` are the dialogue's from its start, and may end before some of its images."""
        assert self.template
        if isinstance(self.template, FixedTemplate) and dialogue.has_tools:  # which only the model's own template knows
            return self._own.chat(dialogue, turns, add_generation_prompt)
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
            ids = self.tokenizer.encode_pieces(
                self.template.pieces(turns, self.processor.mark if self.processor else "")
            )
        else:
            ids = self.tokenizer.encode_chat(turns, self.template, add_generation_prompt, variables)
        parts = [part for turn in turns for part in turn["content"]] if self.processor else []
        return self._with_images(ids, dialogue, parts.count({"type": "image"}))

    def raw(self, dialogue: Dialogue, text: str, controls: bool = True) -> Ints:
        count = len(dialogue.images)
        if self.processor and count and not controls:
            raise InputError("a vision model reads images in its chat template. Set its `reads` to chat")
        ids = self.tokenizer.encode_raw(
            text.replace(MARK, self.processor.mark if self.processor else "", count), controls
        )
        return self._with_images(ids, dialogue, count)

    def prompt_images(self, dialogue: Dialogue) -> PromptImages:
        if not self.processor:
            return PromptImages()
        images, turns = tuple(map(self.processor.image, dialogue.images)), dialogue.prompt
        if not self.processor.vision.has_prefix:
            return PromptImages(images)
        # Up to the first answer, in sampling, training and scoring alike. A token that is predicted must not be seen.
        first = turns[: next((n for n, turn in enumerate(turns) if turn["role"] == "assistant"), None)]
        ids = self.chat(dialogue, first, True) if self.is_chat(dialogue) else self.raw(dialogue, first[0]["content"])
        return PromptImages(images, len(ids))

    def _with_images(self, ids: Ints, dialogue: Dialogue, count: int) -> Ints:
        """Each placeholder becomes all of its image's tokens."""
        if not self.processor:
            return ids
        places = np.flatnonzero(np.isin(ids, self.processor.vision.token_ids))
        if len(places) != count:
            raise InputError(f"its tokens hold {len(places)} placeholders for {count} images. Check the chat template")
        encode = partial(self.tokenizer.inner.encode, add_special_tokens=False, verbose=False)
        first, *rest = np.split(ids, places)
        pieces = [
            (self.processor.ids(image, encode), after[1:]) for image, after in zip(dialogue.images, rest, strict=False)
        ]
        return np.concatenate([first, *(piece for pair in pieces for piece in pair)], dtype=np.int32)
