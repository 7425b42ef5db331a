"""Turns a dialogue into the tokens that a policy reads, and the loss mask over them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from jaxrl.config import Config
from jaxrl.data.chat.dialogue import Dialogue
from jaxrl.data.chat.messages import Message
from jaxrl.data.chat.rendering import Renderer
from jaxrl.data.chat.tokenizer import Tokenizer
from jaxrl.data.images.processors import open_processor
from jaxrl.engine.arrays import Ints
from jaxrl.engine.sequences import PromptImages, TokenSequence, common_prefix
from jaxrl.errors import InputError
from jaxrl.models.model import Model

MERGED_TOKENS = 2  # at most this many at the end of a prompt join the completion's first, as "\n" and "\n" do


@dataclass(frozen=True)
class PolicyEncoder:
    renderer: Renderer
    stop_ids: Sequence[int]

    @classmethod
    def of(cls, model: Model, config: Config) -> "PolicyEncoder":
        tokenizer = Tokenizer(model)
        template = tokenizer.template(config.data.chat_template)
        renderer = Renderer(tokenizer, template, open_processor(model), config.data.enable_thinking)
        return cls(renderer, tokenizer.stop_ids(config.rollout.stop_ids, template))

    @property
    def tokenizer(self) -> Tokenizer:
        return self.renderer.tokenizer

    def prompt_images(self, dialogue: Dialogue) -> PromptImages:
        return self.renderer.prompt_images(dialogue)

    def prompt_ids(self, dialogue: Dialogue) -> Ints:
        if self.renderer.is_chat(dialogue):
            return self.renderer.chat(dialogue, dialogue.prompt, add_generation_prompt=True)
        return self.renderer.raw(dialogue, _raw_text(dialogue.prompt))

    def completion_text(self, dialogue: Dialogue, ids: Sequence[int]) -> str:
        """The text of a sampled completion, as a message would hold it."""
        start = self.renderer.completion_start if self.renderer.is_chat(dialogue) else ""
        return self.tokenizer.decode(ids).removeprefix(start)

    def sequence(self, dialogue: Dialogue, completion: list[Message], with_history: bool = False) -> TokenSequence:
        """The prompt and the completion as one sequence.

        The loss mask covers each assistant's turn of the completion, from after its header to its stop token.
        `with_history` adds those of the prompt.
        """
        if not self.renderer.is_chat(dialogue):
            whole = self.renderer.raw(dialogue, _raw_text(dialogue.prompt) + _raw_text(completion))
            ids = self._with_stop_token(whole, len(whole) - 1)
            return TokenSequence(ids, np.arange(len(ids)) >= max(common_prefix(self.prompt_ids(dialogue), ids), 1))

        turns, first = [*dialogue.prompt, *completion], 1 if with_history else len(dialogue.prompt)
        ids = self.renderer.chat(dialogue, turns)
        # OpenAI's format leaves a turn out of the loss with `weight: 0`.
        trained = [
            n for n in range(first, len(turns)) if turns[n]["role"] == "assistant" and turns[n].get("weight") != 0
        ]
        spans = [self._span(dialogue, turns, n, ids) for n in trained]
        if not spans:
            raise InputError("every turn of the assistant in it has weight 0")
        if trained[-1] == len(turns) - 1:
            ids = self._with_stop_token(ids[: spans[-1].stop], spans[-1].start)
            spans[-1] = slice(spans[-1].start, len(ids))
        loss_mask = np.zeros(spans[-1].stop, bool)
        for span in spans:
            loss_mask[span] = True
        return TokenSequence(ids[: len(loss_mask)], loss_mask)

    def _span(self, dialogue: Dialogue, turns: list[Message], number: int, ids: Ints) -> slice:
        """Where the text and the stop token of turn `number` lie in `ids`, which are those of all the `turns`."""
        chat = partial(self.renderer.chat, dialogue)
        before, through = chat(turns[:number], True), chat(turns[: number + 1])
        start, shared = common_prefix(before, ids), common_prefix(through, ids)
        # One further: GLM ends a turn with the next one's header. Qwen3 writes a last turn unlike the rest.
        end = shared + 1 if len(through) - shared <= MERGED_TOKENS else None
        stops = np.flatnonzero(np.isin(ids[start:end], self.stop_ids))
        span = slice(start, start + int(stops[0]) + 1 if stops.size else shared)
        text = turns[number]["content"]
        if number < len(turns) - 1:  # models that think are meant to forget the thoughts of earlier turns
            text = text.rpartition("</think>")[2]
        written, trained = self._bare_text(self.tokenizer.encode_raw(text, controls=False)), self._bare_text(ids[span])
        is_moved = len(before) - start > MERGED_TOKENS and len(chat(turns[:number])) - start > MERGED_TOKENS
        if is_moved or written not in trained:
            raise InputError(
                "the chat template leaves out part of a completion, or writes a turn differently once more follows"
            )
        return span

    def _bare_text(self, ids: Ints) -> str:
        return re.sub(r"\s|</?think>", "", self.tokenizer.decode(ids))

    def _with_stop_token(self, ids: Ints, start: int) -> Ints:
        """Appends EOS unless `ids[start:]` ends with a stop token. A model that is shown none never learns to stop."""
        if len(ids) > max(start, 0) and ids[-1] in self.stop_ids:
            return ids
        if not self.stop_ids:
            raise InputError("the model has no EOS token to end the completion with. Set rollout.stop_ids")
        eos = self.tokenizer.eos_id
        return np.append(ids, np.int32(min(self.stop_ids) if eos is None else eos))


def _raw_text(turns: list[Message]) -> str:
    if len(turns) > 1:
        raise InputError("it has several messages, but data.chat_template is none")
    return turns[0]["content"]
