"""The chat formats that LLaMA-Factory writes in place of a tokenizer's template. Its adapters were trained on them.

As in LLaMA-Factory, each turn is tokenised apart from the next, and no text is trimmed.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from jaxrl.data.chat.messages import Message
from jaxrl.errors import InputError

CONTROL = re.compile(r"(<[^<>\s]+>|\[gMASK\])")
BOS, EOS, TEXT = "<BOS>", "<EOS>", "{}"


class Control(str):
    """A control token that the template writes. Any other piece is text, even where it looks like one."""


@dataclass(frozen=True)
class FixedTemplate:
    """A format for each role's turn, with `{}` for the turn's text."""

    user: str  # with the assistant's header
    assistant: str
    system: str | None = None  # with none, its text and `system_joint` go before the first user's
    system_joint: str = ""
    default_system: str = ""
    start: str = ""
    stops: tuple[str, ...] = ()
    images_lead: bool = False  # all come before the start, and not where they are marked

    def pieces(self, turns: Sequence[Message], mark: str, thinking: bool | None = None) -> Iterator[str]:
        """The conversation as pieces to tokenise one by one. `mark` stands for an image."""
        has_system = turns[0]["role"] == "system"
        system = "".join(_parts(turns[0], "")) if has_system else ""
        system, turns = system or self.default_system, turns[has_system:]
        if self.images_lead:
            yield from (part for turn in turns for part in _parts(turn, mark) if isinstance(part, Control))
        yield from _filled(self.start, [])
        if system and self.system:
            yield from _filled(self.system, [system])
        for number, turn in enumerate(turns):
            if turn["role"] != ("user", "assistant")[number % 2]:
                raise InputError("LLaMA-Factory's templates take alternating turns of the user and the assistant")
            lead = [system + self.system_joint] if system and not self.system and not number else []
            content = [*lead, *_parts(turn, "" if self.images_lead else mark)]
            yield from _filled(self.assistant if number % 2 else self.user, content)


def _parts(turn: Message, mark: str) -> Iterator[str]:
    for part in turn["content"] if isinstance(turn["content"], list) else [{"text": turn["content"]}]:
        yield from [part["text"]] if "text" in part else map(Control, CONTROL.findall(mark))


def _filled(form: str, content: list[str]) -> Iterator[str]:
    """The form with `content` in it, as control tokens and the runs of text between them."""
    before, after = (
        [Control(piece) if number % 2 else piece for number, piece in enumerate(CONTROL.split(side))]
        for side in form.partition(TEXT)[::2]
    )
    for is_control, run in groupby((*before, *content, *after), lambda piece: isinstance(piece, Control)):
        pieces = list(run)
        yield from pieces if is_control else filter(None, ["".join(pieces)])


_QWEN = FixedTemplate(
    user="<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n",
    assistant="{}<|im_end|>\n",
    system="<|im_start|>system\n{}<|im_end|>\n",
    default_system="You are Qwen, created by Alibaba Cloud. You are a helpful assistant.",
    stops=("<|im_end|>",),
)
_LLAMA_HEADER = "<|start_header_id|>%s<|end_header_id|>\n\n"
FIXED_TEMPLATES = {
    "qwen": _QWEN,
    "qwen2_vl": replace(_QWEN, default_system="You are a helpful assistant."),
    "glm4": FixedTemplate(
        user="<|user|>\n{}<|assistant|>",
        assistant="\n{}",
        system="<|system|>\n{}",
        start="[gMASK]<sop>",
        stops=("<|user|>", "<|observation|>"),
    ),
    "paligemma": FixedTemplate(user="{}\n", assistant="{}" + EOS, start=BOS, images_lead=True),
    "llama3": FixedTemplate(
        user=_LLAMA_HEADER % "user" + "{}<|eot_id|>" + _LLAMA_HEADER % "assistant",
        assistant="{}<|eot_id|>",
        system=_LLAMA_HEADER % "system" + "{}<|eot_id|>",
        start=BOS,
        stops=("<|eot_id|>", "<|eom_id|>"),
    ),
    "gemma": FixedTemplate(
        user="<start_of_turn>user\n{}<end_of_turn>\n<start_of_turn>model\n",
        assistant="{}<end_of_turn>\n",
        system_joint="\n\n",
        start=BOS,
        stops=("<end_of_turn>",),
    ),
}
