"""Turns a dialogue into the tokens that a policy or a reward model reads, and the loss mask over them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import takewhile

import numpy as np

from jaxrl.config import Config
from jaxrl.config.rewards import LearnedReward
from jaxrl.data.chat.fixed_templates import FIXED_TEMPLATES, TEXT, FixedTemplate
from jaxrl.data.chat.messages import MARK, Dialogue, Message, as_parts, assistant, user, without_marks
from jaxrl.data.chat.tokenizer import TEMPLATE_ERRORS, Tokenizer
from jaxrl.data.images.processors import Processor, open_processor
from jaxrl.engine.arrays import Ints
from jaxrl.engine.sequences import PromptImages, TokenSequence, common_prefix
from jaxrl.errors import InputError, log
from jaxrl.models.model import Model

# What a template does is found by trying it on these.
SYSTEM, QUESTION, REPLY = {"role": "system", "content": "INSTRUCTIONS"}, user("QUESTION"), assistant("REPLY")
MERGED_TOKENS = 2  # at most this many at the end of a prompt join the completion's first, as "\n" and "\n" do


@dataclass
class Renderer:
    """A tokenizer with a chat template and an image processor. With no processor, the images are left out."""

    tokenizer: Tokenizer
    template: str | FixedTemplate | None
    stop_ids: Sequence[int]
    processor: Processor | None = None
    enable_thinking: bool | None = None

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
        variables = {"tools": dialogue.tools, "add_generation_prompt": add_generation_prompt}
        variables |= {} if thinking is None else {"enable_thinking": thinking}
        if isinstance(self.template, FixedTemplate):
            mark = self.processor.mark if self.processor else ""
            ids = self.tokenizer.encode_pieces(self.template.pieces(turns, mark, thinking))
        else:
            ids = self.tokenizer.encode_chat(turns, self.template, variables)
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
        return self.raw(dialogue, _raw_text(dialogue.prompt))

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


class PolicyEncoder(Renderer):
    """Encodes for a model that writes completions, or learns to."""

    @classmethod
    def of(cls, model: Model, config: Config) -> "PolicyEncoder":
        tokenizer = Tokenizer(model)
        template = tokenizer.template(config.data.chat_template)
        stop_ids = tokenizer.stop_ids(config.rollout.stop_ids, template)
        return cls(tokenizer, template, stop_ids, open_processor(model), config.data.enable_thinking)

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

    def completion_text(self, dialogue: Dialogue, ids: Sequence[int]) -> str:
        """The text of a sampled completion, as a message would hold it."""
        start = self.completion_start if self.is_chat(dialogue) else ""
        return self.tokenizer.decode(ids).removeprefix(start)

    def sequence(self, dialogue: Dialogue, completion: list[Message], with_history: bool = False) -> TokenSequence:
        """The prompt and the completion as one sequence.

        The loss mask covers each assistant's turn of the completion, from after its header to its stop token.
        `with_history` adds those of the prompt.
        """
        if not self.is_chat(dialogue):
            whole = self.raw(dialogue, _raw_text(dialogue.prompt) + _raw_text(completion))
            ids = self._with_stop_token(whole, len(whole) - 1)
            return TokenSequence(ids, np.arange(len(ids)) >= max(common_prefix(self.prompt_ids(dialogue), ids), 1))

        turns, first = [*dialogue.prompt, *completion], 1 if with_history else len(dialogue.prompt)
        ids = self.chat(dialogue, turns)
        of_assistant = [n for n in range(first, len(turns)) if turns[n]["role"] == "assistant"]
        trained = [n for n in of_assistant if turns[n].get("weight") != 0]  # OpenAI's way to leave a turn out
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
        chat = partial(self.chat, dialogue)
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
            problem = "leaves out part of a completion, or writes a turn differently once more follows"
            raise InputError(f"the chat template {problem}")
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


class ScoreEncoder(Renderer):
    """Encodes for a reward model: in its training, as a reward and in `jaxrl score`."""

    def __init__(self, model: Model, tokenizer: Tokenizer, settings: LearnedReward, chat_template: str) -> None:
        """`chat_template` is the job's, which says whether text is raw. The one that trained the model wins over it."""
        # LLaMA-Factory's reward models do not record their template, and share the policy's.
        is_shared = chat_template == "none" or (chat_template in FIXED_TEMPLATES and model.has_value_head)
        chat_template = model.chat_template or (chat_template if is_shared else "auto")
        has_template = tokenizer.inner.chat_template or chat_template in FIXED_TEMPLATES
        self._is_raw, self._score_at = chat_template == "none", settings.score_at
        self.reads: str = settings.reads
        if self.reads == "auto":
            self.reads = "chat" if has_template and not self._is_raw else "plain"
        if self.reads == "chat" and not has_template:
            raise InputError(f"{model} has no chat template. Set its `reads` to plain.")
        template = tokenizer.template("auto" if self._is_raw else chat_template) if self.reads == "chat" else None
        processor = open_processor(model) if self.reads != "completion" else None
        super().__init__(tokenizer, template, tokenizer.stop_ids((), template), processor)
        self._needs_ending = model.has_value_head or settings.score_at == "eos"
        # transformers trains and reads a head at the last token that is not the pad id. LLaMA-Factory does not.
        self._skipped_id = None if model.has_value_head else model.base.config.get("pad_token_id")

    def texts(self, dialogue: Dialogue, completion: list[Message]) -> list[str]:
        """The text for a model that reads no template, or with `reads: pair` its two texts."""
        joint = "" if self._is_raw or dialogue.is_raw else "\n\n"
        asked = dialogue.prompt if self.processor else without_marks(dialogue.prompt, len(dialogue.images))
        prompt, reply = ("\n\n".join(turn["content"] for turn in turns) for turns in (asked, completion))
        return {"pair": [prompt, reply], "completion": [reply]}.get(self.reads, [prompt + joint + reply])

    def has_controls(self, dialogue: Dialogue) -> bool:
        """Whether a control token that is typed in the text counts as one."""
        return self._is_raw or dialogue.is_raw

    def ids(self, dialogue: Dialogue, completion: list[Message]) -> Ints:
        """The ids that a decoder reads. Its score is its head's value at the last of them."""
        if self.is_chat(dialogue):
            ids = self.chat(dialogue, [*dialogue.prompt, *completion])
            adds_eos = self._needs_ending
            if adds_eos:  # unless a stop token follows the prompt. GLM ends no turn: its stop token is a user's header
                adds_eos = not np.isin(ids[common_prefix(self.prompt_ids(dialogue), ids) :], self.stop_ids).any()
        else:
            text = "\n\n".join(self.texts(dialogue, completion))
            ids = self.raw(dialogue, text, self.has_controls(dialogue))
            adds_eos = self.tokenizer.eos_id not in ids[-1:]  # TRL's reward training ends every plain text with EOS
        if adds_eos and self.tokenizer.eos_id is not None:
            ids = np.append(ids, np.int32(self.tokenizer.eos_id))
        ends = np.flatnonzero(np.isin(ids, self.stop_ids) if self._score_at == "eos" else ids != self._skipped_id)
        return ids[: ends[-1] + 1] if ends.size else ids

    def sequence(self, dialogue: Dialogue, completion: list[Message]) -> TokenSequence:
        """The sequence to train on. It ends with a dummy token, whose output is the value at the last real one."""
        ids = np.append(self.ids(dialogue, completion), np.int32(0))
        return TokenSequence(ids, np.arange(len(ids)) == len(ids) - 1)


def _raw_text(turns: list[Message]) -> str:
    if len(turns) > 1:
        raise InputError("it has several messages, but data.chat_template is none")
    return turns[0]["content"]
