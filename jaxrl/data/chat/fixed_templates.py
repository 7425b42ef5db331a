"""The chat formats that LLaMA-Factory writes in place of a tokenizer's template. Its adapters were trained on them.

As in LLaMA-Factory, each turn is tokenised apart from the next, and no text is trimmed.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from jaxrl.data.chat.messages import Message
from jaxrl.errors import InputError

CONTROL = r"<[^<>\s]+>"
BOS, EOS, TEXT = "<BOS>", "<EOS>", "{}"
EMPTY_THOUGHT, THOUGHT = "<think>\n\n</think>\n\n", re.compile(r"<think>\n.*?\n</think>\n\n", re.DOTALL)


class Control(str):
    """A control token that the template writes. Any other piece is text, even where it looks like one."""


@dataclass(frozen=True)
class FixedTemplate:
    """A format for each role's turn, with `{}` for the turn's text."""

    user: str  # with the assistant's header
    assistant: str
    system: str | None = None  # with none, its text goes before the first user's, in the format `system_lead`
    system_lead: str = TEXT
    default_system: str = ""
    start: str = ""
    stops: tuple[str, ...] = ()
    images_lead: bool = False  # all come before the start, and not where they are marked
    bracketed: tuple[str, ...] = ()  # its control tokens in square brackets, which other templates write as text
    reasons: bool = False  # whether a turn of the assistant opens with a thought, be it an empty one
    trains_history: bool = False  # as SFT does. The other stages write earlier turns without their thoughts

    def pieces(self, turns: Sequence[Message], mark: str, thinking: bool | None = None) -> Iterator[str]:
        """The conversation as pieces to tokenise one by one. `mark` stands for an image.

        If the template `reasons`, a turn with no thought gets an empty one. With `thinking` off, every thought is an
        empty one, and is part of the prompt.
        """
        has_system = turns[0]["role"] == "system"
        system = "".join(_parts(turns[0], "")) if has_system else ""
        system, turns = system or self.default_system, turns[has_system:]
        if self.images_lead:
            yield from (part for turn in turns for part in _parts(turn, mark) if isinstance(part, Control))
        yield from self._filled(self.start, [])
        if system and self.system:
            yield from self._filled(self.system, [system])
        for number, turn in enumerate(turns):
            if turn["role"] != ("user", "assistant")[number % 2]:
                raise InputError("LLaMA-Factory's templates take alternating turns of the user and the assistant")
            lead = [self.system_lead.replace(TEXT, system)] if system and not self.system and not number else []
            content = [*lead, *_parts(turn, "" if self.images_lead else mark)]
            if self.reasons and number % 2:
                is_history = number < len(turns) - 1 and not self.trains_history
                if content and (is_history or thinking is False):
                    content[0] = _without_thoughts(content[0])
                if not is_history and not re.search("</?think>", "".join(content)):
                    yield EMPTY_THOUGHT
            yield from self._filled(self.assistant if number % 2 else self.user, content)
        if self.reasons and thinking is False and len(turns) % 2:
            yield EMPTY_THOUGHT

    def _filled(self, form: str, content: list[str]) -> Iterator[str]:
        """The form with `content` in it, as control tokens and the runs of text between them."""
        controls = "|".join((CONTROL, *map(re.escape, self.bracketed)))
        before, after = (_split(side, controls) for side in form.partition(TEXT)[::2])
        for is_control, run in groupby((*before, *content, *after), lambda piece: isinstance(piece, Control)):
            pieces = list(run)
            yield from pieces if is_control else filter(None, ["".join(pieces)])


def _parts(turn: Message, mark: str) -> Iterator[str]:
    for part in turn["content"] if isinstance(turn["content"], list) else [{"text": turn["content"]}]:
        yield from [part["text"]] if "text" in part else filter(None, _split(mark, CONTROL))


def _split(text: str, controls: str) -> list[str]:
    """The text as the control tokens that match a pattern, and the runs between them."""
    return [Control(piece) if number % 2 else piece for number, piece in enumerate(re.split(f"({controls})", text))]


def _without_thoughts(piece: str) -> str:
    return piece if isinstance(piece, Control) else THOUGHT.sub("", piece).lstrip("\n")


_CHATML = FixedTemplate(
    user="<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
    assistant="{}<|im_end|>\n",
    system="<|im_start|>system\n{}<|im_end|>\n",
    stops=("<|im_end|>",),
)
_GLM = FixedTemplate(
    user="<|user|>\n{}<|assistant|>",
    assistant="\n{}",
    system="<|system|>\n{}",
    start="[gMASK]<sop>",
    stops=("<|user|>", "<|observation|>"),
    bracketed=("[gMASK]",),
)
_GEMMA = FixedTemplate(
    user="<start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n",
    assistant="{}<end_of_turn>\n",
    system_lead="{}\n\n",
    start=BOS,
    stops=("<end_of_turn>",),
)
_MINISTRAL = FixedTemplate(
    user="[INST]{}[/INST]", assistant="{}" + EOS, system_lead="{}\n\n", start=BOS, bracketed=("[INST]", "[/INST]")
)
_DEEPSEEK = FixedTemplate(
    user="<\uff5cUser\uff5c>{}<\uff5cAssistant\uff5c>", assistant="{}" + EOS, system=TEXT, start=BOS
)
_LLAMA_HEADER = "<|start_header_id|>%s<|end_header_id|>\n\n"
FIXED_TEMPLATES = {
    "qwen": replace(_CHATML, default_system="You are Qwen, created by Alibaba Cloud. You are a helpful assistant."),
    "qwen2_vl": replace(_CHATML, default_system="You are a helpful assistant."),
    **dict.fromkeys(("qwen3", "qwen3_vl", "qwen3_5"), replace(_CHATML, reasons=True)),
    **dict.fromkeys(("qwen3_nothink", "qwen3_vl_nothink", "qwen3_5_nothink", "smollm", "yi"), _CHATML),
    "smollm2": replace(_CHATML, default_system="You are a helpful AI assistant named SmolLM, trained by Hugging Face."),
    "glm4": _GLM,
    "glmz1": replace(_GLM, reasons=True),
    "paligemma": FixedTemplate(user="{}\n", assistant="{}" + EOS, start=BOS, images_lead=True),
    "llama2": FixedTemplate(
        user=BOS + "[INST] {} [/INST]", assistant="{}" + EOS, system_lead="<<SYS>>\n{}\n<</SYS>>\n\n"
    ),
    "llama3": FixedTemplate(
        user=_LLAMA_HEADER % "user" + "{}<|eot_id|>" + _LLAMA_HEADER % "assistant",
        assistant="{}<|eot_id|>",
        system=_LLAMA_HEADER % "system" + "{}<|eot_id|>",
        start=BOS,
        stops=("<|eot_id|>", "<|eom_id|>"),
    ),
    **dict.fromkeys(("gemma", "gemma2", "gemma3"), _GEMMA),
    "mistral": replace(_MINISTRAL, user="[INST] {}[/INST]", assistant=" {}" + EOS),
    "ministral": _MINISTRAL,
    "deepseek3": _DEEPSEEK,
    "deepseekr1": replace(_DEEPSEEK, reasons=True),
    # LLaMA-Factory's `chatml` and `default`. A tokenizer may give those names to templates of its own.
    "plain_chatml": replace(_CHATML, stops=("<|im_end|>", "<|im_start|>")),
    "human_assistant": FixedTemplate(
        user="Human: {}" + EOS + "\nAssistant:", assistant="{}" + EOS + "\n", system="System: {}" + EOS + "\n"
    ),
}
