"""A chat template on a tokenizer: from messages to text, and from that text to ids.

A token that marks turns stays text where a message holds it. It is wrapped in private characters for that.
"""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import cache, cached_property
from typing import Any

import numpy as np

from jaxrl.data.chat.fixed_templates import Control, FixedTemplate
from jaxrl.data.chat.message_formats import as_text
from jaxrl.data.chat.messages import IMAGE, Message, as_parts, without_marks
from jaxrl.data.chat.template_file import TEMPLATE_ERRORS, TemplateFile
from jaxrl.data.chat.thoughts import CLOSE, HIDDEN, OPEN, as_templates_read
from jaxrl.data.chat.tokenizer import Template, Tokenizer
from jaxrl.data.chat.traits import Traits
from jaxrl.data.chat.wrapping import END, START, any_of, wrapped
from jaxrl.data.images.base import Processor
from jaxrl.engine.arrays import Ints
from jaxrl.errors import InputError, as_input_error

# Llama 3.2's and gpt-oss's templates write today's date, so no run would resume after midnight. This is Llama 3.1's.
TEMPLATE_DATE = date(2024, 7, 26)
TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
BREAK = "\ufdd1"  # a noncharacter, after each piece of a fixed template
PRIVATE = re.compile(f"[{HIDDEN}{BREAK}]")
STRAY = re.compile(f"(?<!</){HIDDEN}|{HIDDEN}(?!think>)")  # any but that of a disguised thought


class ChatTemplate:
    """A Jinja template. With a `processor`, a message has parts where it has images or the template needs them.

    The job's `variables` count as part of it: its traits are found with them, and tokens in them are not kept as text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | TemplateFile,
        processor: Processor | None,
        variables: Mapping[str, Any] = {},
    ) -> None:
        self.tokenizer, self.processor = tokenizer, processor
        self._file = template if isinstance(template, TemplateFile) else None
        source = template if isinstance(template, str) else template.source
        self._variables = {"date_string": TEMPLATE_DATE.strftime("%d %b %Y"), **variables}
        self._source = TODAY.sub(lambda call: repr(TEMPLATE_DATE.strftime(call[2])), source)
        eos_tokens = tokenizer.inner.convert_ids_to_tokens(list(tokenizer.stop_ids()))
        self.traits = Traits(self._render, tokenizer.added, eos_tokens, tokenizer.start)

    def __str__(self) -> str:
        return f"the chat template of {self._file.path if self._file else self.tokenizer.model}"

    def write(self, turns: Sequence[Message], variables: Mapping[str, Any], images: int = 0, untrusted: int = 0) -> str:
        """The text of the turns, in which the first `images` marks are placeholders.

        The last `untrusted` turns are an episode's. In their calls and replies every control token stays text.
        """
        turns, first = self._parted(turns, images), len(turns) - untrusted
        turns = [*protected(turns[:first], self._kept_as_text), *map(self._distrusted, turns[first:])]
        return self._apply(turns, protected(dict(variables), self._kept_as_text)).replace(HIDDEN, "")

    def encode(self, text: str) -> Ints:
        as_text(text, "")  # which refuses half a surrogate pair
        with as_input_error(f"{self} refuses it", ValueError):
            return np.array(self.tokenizer.encode_wrapped(text), np.int32)

    def plain(self, text: str) -> str:
        """What `write` gave, as a message or a file would hold it."""
        return text.translate(dict.fromkeys(map(ord, START + END + BREAK)))

    def written(self, pattern: str) -> re.Pattern[str]:
        """Matches `pattern` where the template wrote it, and not where a message holds it."""
        return re.compile(f"(?<!{START})(?:{pattern})")

    def holds_marker(self, text: str) -> bool:
        return START in text

    def reads(self, variable: str) -> bool:
        """Whether the template may read a variable. A name that transformers keeps for itself is refused."""
        if variable in self._reserved:
            raise InputError(
                f"`chat_template_kwargs` may not set `{variable}`, a name that transformers keeps for itself"
            )
        return bool(re.search(rf"\b{re.escape(variable)}\b", self._source))

    @cached_property
    def controls(self) -> frozenset[str]:
        """Every special token and marker, and the added tags that the template knows, such as `</tool_response>`."""
        source = self._source + self.traits.call_turn + OPEN + CLOSE
        added = self.tokenizer.added.items()
        tags = (token for token, is_special in added if is_special or (token[0] in "<[" and token in source))
        return self._never_tokens.union(tags)

    def _render(self, turns: Sequence[Message], variables: Mapping[str, Any]) -> str:
        return self._apply(self._parted(turns, 0), variables)

    def _parted(self, turns: Sequence[Message], images: int) -> list[Message]:
        if not self.processor:
            return without_marks(turns, images)
        pairs = zip(turns, as_parts(turns, images), strict=True)
        return [turn if self._takes_strings and IMAGE not in parted["content"] else parted for turn, parted in pairs]

    @cached_property
    def _takes_strings(self) -> bool:
        """Whether content may be a string. A template for text takes nothing else, and SmolVLM's only parts."""
        return replace(self.traits, write=self._apply).writes_dialogue

    def _apply(self, turns: Sequence[Message], variables: Mapping[str, Any]) -> str:
        turns, variables = list(map(as_templates_read, turns)), {**self._variables, **variables}
        try:
            text = self.tokenizer.inner.apply_chat_template(
                turns, chat_template=self._source, tokenize=False, **variables
            )
        except TEMPLATE_ERRORS as error:
            line, cause = self._file and self._file.line_of(error), str(error).partition("\n")[0]
            place = f" at {line}" if line else ""
            raise InputError(f"{self} refuses it{place} ({cause})") from error
        processor = self.processor
        return self.written(re.escape(processor.mark)).sub(processor.framed_mark, text) if processor else text

    def _distrusted(self, turn: Message) -> Message:
        if turn["role"] != "assistant":
            return defused(turn, self.controls)
        # The model's own tags stay tokens. A call's name may be written again in the result.
        calls = {key: defused(turn[key], self.controls) for key in turn.keys() & {"tool_calls"}}
        return defused(turn, self._never_tokens) | calls

    @cached_property
    def _reserved(self) -> set[str]:
        inner = self.tokenizer.inner
        taken = {*inspect.signature(inner.apply_chat_template).parameters, *inner.SPECIAL_TOKENS_ATTRIBUTES}
        return (taken | {"messages", "conversations"}) - {"documents"}

    @cached_property
    def _kept_as_text(self) -> re.Pattern[str]:
        return re.compile(any_of(self._never_tokens))

    @cached_property
    def _never_tokens(self) -> frozenset[str]:
        """The markers, and the tokens that the model cannot read as text: images' and those beyond its embeddings."""
        tokenizer = self.tokenizer
        images = self.processor.vision.token_ids if self.processor else ()
        marks = tokenizer.added.keys() & ([self.processor.mark] if self.processor else [])
        unreadable = tokenizer.inner.convert_ids_to_tokens([*images, *range(tokenizer.size, len(tokenizer.inner))])
        return self.traits.markers.union(marks, filter(None, unreadable))


class PiecewiseTemplate(ChatTemplate):
    """One of LLaMA-Factory's templates, whose pieces are tokenised one by one."""

    def __init__(self, tokenizer: Tokenizer, fixed: FixedTemplate, processor: Processor | None) -> None:
        super().__init__(tokenizer, "", processor)
        self._fixed = fixed

    def reads(self, variable: str) -> bool:
        return super().reads(variable) or (variable == "enable_thinking" and self._fixed.reasons)

    def encode(self, text: str) -> Ints:
        pieces = map(super().encode, filter(None, text.split(BREAK)))
        return np.concatenate([np.zeros(0, np.int32), *pieces])

    def _apply(self, turns: Sequence[Message], variables: Mapping[str, Any]) -> str:
        mark = self.processor.framed_mark if self.processor else ""
        pieces = self._fixed.pieces(turns, mark, variables.get("enable_thinking"))
        return "".join((self._token(piece) if isinstance(piece, Control) else piece) + BREAK for piece in pieces)

    def _token(self, control: Control) -> str:
        if (number := self.tokenizer.control_id(control)) is None:
            raise InputError(f"the tokenizer of {self.tokenizer.model} lacks the token {control}")
        return self.tokenizer.inner.convert_ids_to_tokens(number)


def open_template(
    tokenizer: Tokenizer, template: Template, processor: Processor | None, variables: Mapping[str, Any] = {}
) -> ChatTemplate:
    if isinstance(template, FixedTemplate):
        return PiecewiseTemplate(tokenizer, template, processor)
    return ChatTemplate(tokenizer, template, processor, variables)


def protected(value: Any, tokens: re.Pattern[str], dropped: re.Pattern[str] = STRAY) -> Any:
    """The value with the `tokens` in its strings wrapped, to stay text. What is `dropped` first could hide one."""
    if isinstance(value, dict):  # keys too, since the model names a call's arguments
        return {protected(key, tokens, dropped): protected(item, tokens, dropped) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [protected(item, tokens, dropped) for item in value]
    return wrapped(dropped.sub("", value), tokens) if isinstance(value, str) else value


def defused(value: Any, tokens: frozenset[str]) -> Any:
    """The value with each of the `tokens` in its strings cut after its first character.

    Unlike a wrapped token, it stays text under a template that escapes it and a tokenizer that would merge it again.
    """
    return protected(value, _first_characters(tokens), PRIVATE)


@cache
def _first_characters(tokens: frozenset[str]) -> re.Pattern[str]:
    return re.compile(f"(?={any_of({token[0] for token in tokens})})(?={any_of(tokens)}).", re.DOTALL)
