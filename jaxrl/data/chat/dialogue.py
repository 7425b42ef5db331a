"""The one form that rows of every layout are read into."""

from dataclasses import dataclass
from typing import Any

from jaxrl.data.chat.messages import Message
from jaxrl.data.images.files import ImageFile


@dataclass(frozen=True)
class Dialogue:
    """A prompt and its completions, as messages."""

    prompt: list[Message]  # it ends before the assistant's turn
    completions: tuple[list[Message], ...] = ()  # none, one, or the chosen and the rejected
    teaches_history: bool = False  # whether SFT learns the assistant's turns in the prompt too
    is_raw: bool = False  # text with no turns, which takes no template
    tools: list[Any] | None = None
    margin: float | None = None
    enable_thinking: bool | None = None
    images: tuple[ImageFile, ...] = ()  # the prompt has a mark for each

    @property
    def has_tools(self) -> bool:
        turns = (turn for messages in (self.prompt, *self.completions) for turn in messages)
        return bool(self.tools) or any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns)
