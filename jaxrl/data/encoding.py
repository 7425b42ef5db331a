"""From a dialogue to the tokens that a policy reads and learns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from converters.errors import InputError
from jaxrl.config import Config
from jaxrl.data.dialogue import Dialogue
from jaxrl.data.messages import Message
from jaxrl.data.processors import open_processor
from jaxrl.data.rendering import Renderer
from jaxrl.data.tokenizer import Tokenizer
from jaxrl.engine import Bools, Ints, Scene, common_prefix
from jaxrl.hub import Model

MERGED_TOKENS = 2  # at most this many at the end of a prompt join the answer's first, as "\n" and "\n" do


class Text(NamedTuple):
    """A prompt with one answer."""

    ids: Ints
    wanted: Bools  # the tokens whose outputs the loss reads


@dataclass(frozen=True)
class PolicyEncoder:
    renderer: Renderer
    stop_ids: Sequence[int]

    @classmethod
    def of(cls, model: Model, config: Config) -> "PolicyEncoder":
        tokenizer = Tokenizer(model)
        renderer = Renderer(tokenizer, tokenizer.template(config.data.chat_template), open_processor(model))
        return cls(renderer, tokenizer.stop_ids(config.rollout.stop_ids))

    @property
    def tokenizer(self) -> Tokenizer:
        return self.renderer.tokenizer

    def scene(self, dialogue: Dialogue) -> Scene:
        return self.renderer.scene(dialogue)

    def prompt(self, dialogue: Dialogue) -> Ints:
        if self.renderer.is_chat(dialogue):
            return self.renderer.chat(dialogue, dialogue.prompt, add_generation_prompt=True)
        return self.renderer.raw(dialogue, _raw_text(dialogue.prompt))

    def text_of(self, dialogue: Dialogue, ids: Sequence[int]) -> str:
        """A sampled answer, as a message would hold it."""
        start = self.renderer.answer_start if self.renderer.is_chat(dialogue) else ""
        return self.tokenizer.decode(ids).removeprefix(start)

    def answer(self, dialogue: Dialogue, answer: list[Message], with_history: bool = False) -> Text:
        """Each of the assistant's turns is wanted, from after its header to its stop token."""
        if not self.renderer.is_chat(dialogue):
            whole = self.renderer.raw(dialogue, _raw_text(dialogue.prompt) + _raw_text(answer))
            ids = self._stopped(whole, len(whole) - 1)
            return Text(ids, np.arange(len(ids)) >= max(common_prefix(self.prompt(dialogue), ids), 1))

        turns, first = [*dialogue.prompt, *answer], 1 if with_history else len(dialogue.prompt)
        ids = self.renderer.chat(dialogue, turns)
        # OpenAI's format leaves a turn out of the loss with `weight: 0`.
        taught = [
            n for n in range(first, len(turns)) if turns[n]["role"] == "assistant" and turns[n].get("weight") != 0
        ]
        spans = [self._span(dialogue, turns[: n + 1], ids) for n in taught]
        if not spans:
            raise InputError("every answer in it has weight 0")
        if taught[-1] == len(turns) - 1:
            ids = self._stopped(ids[: spans[-1].stop], spans[-1].start)
            spans[-1] = slice(spans[-1].start, len(ids))
        wanted = np.zeros(spans[-1].stop, bool)
        for span in spans:
            wanted[span] = True
        return Text(ids[: len(wanted)], wanted)

    def _span(self, dialogue: Dialogue, turns: list[Message], ids: Ints) -> slice:
        """Where the last of `turns` lies in `ids`, which may go on beyond it."""
        before, through = (
            self.renderer.chat(dialogue, turns[:-1], add_generation_prompt=True),
            self.renderer.chat(dialogue, turns),
        )
        start, shared = common_prefix(before, ids), common_prefix(through, ids)
        # One further: GLM ends a turn with the next one's header.
        stops = np.flatnonzero(np.isin(ids[start : shared + (shared == len(through))], self.stop_ids))
        if len(before) - start > MERGED_TOKENS or (not stops.size and len(through) - shared > MERGED_TOKENS):
            raise InputError(
                "the chat template writes a turn differently once more follows, so its answer is not found"
            )
        return slice(start, start + int(stops[0]) + 1 if stops.size else shared)

    def _stopped(self, ids: Ints, start: int) -> Ints:
        """A model that is never shown a stop token never learns to stop."""
        if len(ids) > max(start, 0) and ids[-1] in self.stop_ids:
            return ids
        if not self.stop_ids:
            raise InputError("the model has no EOS token to end the answer with. Set rollout.stop_ids")
        eos = self.tokenizer.eos_id
        return np.append(ids, np.int32(min(self.stop_ids) if eos is None else eos))


def _raw_text(turns: list[Message]) -> str:
    if len(turns) > 1:
        raise InputError("it has several messages, but data.chat_template is none")
    return turns[0]["content"]
