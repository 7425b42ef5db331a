"""A conversation as one model's tokens, with its pictures' among them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from converters.errors import InputError
from jaxrl.data.dialogue import Dialogue
from jaxrl.data.fixed_templates import FixedTemplate
from jaxrl.data.messages import MARK, Message, as_parts, without_marks
from jaxrl.data.processors import Processor
from jaxrl.data.templates import answer_start, keeps_system
from jaxrl.data.tokenizer import Tokenizer
from jaxrl.engine import Ints, Scene


@dataclass(frozen=True)
class Renderer:
    """With no processor, the pictures are left out."""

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
        """`turns` are the dialogue's from its start, and may end before some of its pictures."""
        assert self.template
        if isinstance(self.template, FixedTemplate) and dialogue.has_tools:  # which only the model's own template knows
            return self._own.chat(dialogue, turns, add_generation_prompt)
        turns, count = list(turns), len(dialogue.images)
        if [turn["role"] for turn in turns[:2]] == ["system", "user"] and not self._keeps_system:
            turns[:2] = [turns[1] | {"content": "\n\n".join(turn["content"] for turn in turns[:2])}]
        if self.processor and self.processor.vision.has_prefix:  # there all pictures lead, wherever they stood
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
        return self._with_pictures(ids, dialogue, parts.count({"type": "image"}))

    def raw(self, dialogue: Dialogue, text: str, controls: bool = True) -> Ints:
        count = len(dialogue.images)
        if self.processor and count and not controls:
            raise InputError("a vision model reads pictures in its chat template. Set its `reads` to chat")
        ids = self.tokenizer.encode_raw(
            text.replace(MARK, self.processor.mark if self.processor else "", count), controls
        )
        return self._with_pictures(ids, dialogue, count)

    def scene(self, dialogue: Dialogue) -> Scene:
        if not self.processor:
            return Scene()
        pictures, turns = tuple(map(self.processor.picture, dialogue.images)), dialogue.prompt
        if not self.processor.vision.has_prefix:
            return Scene(pictures)
        # Up to the first answer, in sampling, training and scoring alike. A token that is predicted must not be seen.
        first = turns[: next((n for n, turn in enumerate(turns) if turn["role"] == "assistant"), None)]
        ids = self.chat(dialogue, first, True) if self.is_chat(dialogue) else self.raw(dialogue, first[0]["content"])
        return Scene(pictures, len(ids))

    def _with_pictures(self, ids: Ints, dialogue: Dialogue, count: int) -> Ints:
        """Each placeholder becomes all of its picture's tokens."""
        if not self.processor:
            return ids
        places = np.flatnonzero(np.isin(ids, self.processor.vision.token_ids))
        if len(places) != count:
            raise InputError(
                f"its tokens hold {len(places)} placeholders for {count} pictures. Check the chat template"
            )
        encode = partial(self.tokenizer.inner.encode, add_special_tokens=False, verbose=False)
        first, *rest = np.split(ids, places)
        pieces = [
            (self.processor.ids(image, encode), after[1:]) for image, after in zip(dialogue.images, rest, strict=False)
        ]
        return np.concatenate([first, *(piece for pair in pieces for piece in pair)], dtype=np.int32)
