"""Turns a dialogue into the tokens that a policy reads, and the loss mask over them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import chain, takewhile
from typing import Any

import numpy as np

from jaxrl.config import Config
from jaxrl.data.chat.fixed_templates import FixedTemplate
from jaxrl.data.chat.grounding import grounded
from jaxrl.data.chat.messages import MARK, Dialogue, Message
from jaxrl.data.chat.rendered import is_rendered, without_second_template
from jaxrl.data.chat.spans import masked_ids
from jaxrl.data.chat.template import ChatTemplate, open_template
from jaxrl.data.chat.template_file import TemplateFile
from jaxrl.data.chat.thoughts import in_content
from jaxrl.data.chat.tokenizer import Template, Tokenizer
from jaxrl.data.chat.transcript import Writer, count_images, other_keys
from jaxrl.data.chat.weights import is_trained
from jaxrl.data.images.base import Processor
from jaxrl.data.images.processors import open_processor
from jaxrl.engine.arrays import Indices, Ints
from jaxrl.engine.sequences import PromptImages, TokenSequence, common_prefix
from jaxrl.errors import InputError, log
from jaxrl.models.model import Model

NOTHING_TRAINED = "every turn of the assistant in it has weight 0"
THINKING = "enable_thinking"


@dataclass
class Renderer:
    """A tokenizer with a chat template and an image processor. With no processor, the images are left out."""

    tokenizer: Tokenizer
    template: Template | None
    stop_ids: Sequence[int]
    processor: Processor | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template, under those of a row
    may_hide_tools: bool = field(default=False, kw_only=True)  # or a row is refused whose tools the template hides

    @cached_property
    def _warn_once(self) -> Callable[[str], None]:
        return cache(log.warning)

    @cached_property
    def _writer(self) -> Writer:
        assert self.template
        return Writer(self._open(self.template), self._warn_once)

    @cached_property
    def _tool_writer(self) -> Writer:
        template = self._open(self.tokenizer.template())  # type: ignore[arg-type]
        log.warning(f"{template} is used for rows with tools, since the one that data.chat_template names has none.")
        return Writer(template, self._warn_once)

    def _open(self, template: Template) -> ChatTemplate:
        # The switch for thoughts goes with each row instead, so that the traits show how the template writes one.
        variables = {name: value for name, value in self.variables.items() if name != THINKING}
        return open_template(self.tokenizer, template, self.processor, variables)

    def writer(self, has_tools: bool) -> Writer:
        return self._tool_writer if isinstance(self.template, FixedTemplate) and has_tools else self._writer

    def is_chat(self, dialogue: Dialogue) -> bool:
        return bool(self.template) and not dialogue.is_raw

    def fitted(self, dialogue: Dialogue) -> Dialogue:
        """The dialogue with nothing in it that the template would write a second time."""
        return without_second_template(self._writer.template, dialogue, self._warn_once) if self.template else dialogue

    def chat(self, dialogue: Dialogue, turns: Sequence[Message], add_generation_prompt: bool = False) -> Ints:
        """The ids of `turns` in the template. They begin the dialogue, and may end before some of its images."""
        writer, turns, variables = self.prepared(dialogue, turns)
        variables["add_generation_prompt"] = add_generation_prompt
        ids = writer.template.encode(writer.text(turns, variables, len(dialogue.images)))
        return self.with_images(ids, dialogue, count_images(turns, len(dialogue.images)))[0]

    def raw(self, dialogue: Dialogue, text: str, controls: bool = True) -> Ints:
        count, mark = len(dialogue.images), self.processor.framed_mark if self.processor else ""
        if self.processor and count and not controls:
            raise InputError("a vision model reads images in its chat template. Set its `reads` to chat")
        keys = {key for turn in chain(dialogue.prompt, *dialogue.completions) for key in other_keys(turn)}
        for name in (
            *keys,
            *dialogue.variables,
            *["tools"] * bool(dialogue.tools),
            *["objects"] * bool(dialogue.objects),
        ):
            self._warn_once(f"raw text takes no chat template, so `{name}` is not read.")
        ids = self.tokenizer.encode_raw(text.replace(MARK, mark, count), controls, self._takes_start(text))
        return self.with_images(ids, dialogue, count)[0]

    def prompt_ids(self, dialogue: Dialogue) -> Ints:
        if self.is_chat(dialogue):
            return self.chat(dialogue, dialogue.prompt, add_generation_prompt=True)
        return self.raw(dialogue, _raw_text(dialogue.prompt))

    def prompt_images(self, dialogue: Dialogue) -> PromptImages:
        if not self.processor:
            return PromptImages()
        if any(map(self.processor.scales_down, dialogue.images)):
            self._warn_once(self.processor.scaling_notice())
        images = tuple(map(self.processor.image, dialogue.images))
        if not self.processor.vision.has_prefix:
            return PromptImages(images)
        # The prefix ends before the assistant's first turn, so that no token attends to one that it must predict.
        first = list(takewhile(lambda turn: turn["role"] != "assistant", dialogue.prompt))
        ids = self.chat(dialogue, first, True) if self.is_chat(dialogue) else self.raw(dialogue, first[0]["content"])
        return PromptImages(images, len(ids))

    def prepared(self, dialogue: Dialogue, turns: Sequence[Message]) -> tuple[Writer, list[Message], dict[str, Any]]:
        """The writer for a dialogue, and the turns and variables as that takes them."""
        writer = self.writer(dialogue.has_tools)
        variables = {**self.variables, **dialogue.variables}
        for name in variables:
            # LLaMA-Factory's jobs all set that switch, and so its presence says nothing.
            if not writer.template.reads(name) and (name != THINKING or name in dialogue.variables):
                self._warn_once(f"{writer.template} does not read the variable `{name}`.")
        variables = {name: x for name, x in variables.items() if name == THINKING or name in dialogue.variables}
        if dialogue.objects:
            turns = grounded(turns, dialogue, self.processor, self.tokenizer.model.base.config.get("model_type", ""))
        tools = None if self.may_hide_tools and not writer.template.traits.shows_tools else dialogue.tools
        return writer, writer.fitted(turns, len(dialogue.images)), variables | {"tools": tools}

    def _takes_start(self, text: str) -> bool:
        """Whether a raw text gets the tokenizer's BOS. One that a template without BOS has rendered does not."""
        if not self.template or self.tokenizer.inner.bos_token in self._writer.template.traits.markers:
            return True
        return not is_rendered(self._writer.template, text)

    def with_images(self, ids: Ints, dialogue: Dialogue, count: int) -> tuple[Ints, Indices]:
        """The ids with all the tokens of an image for each of the `count` placeholders, and what each id became."""
        lengths = np.ones(len(ids), np.intp)
        if not self.processor:
            return ids, lengths
        if count and (refusal := self.processor.refusal):
            raise InputError(f"it has an image, and {self.tokenizer.model} {refusal}")
        places = np.flatnonzero(np.isin(ids, self.processor.vision.token_ids))
        if len(places) != count:
            raise InputError(f"its tokens hold {len(places)} placeholders for {count} images. Check the chat template")
        encode = partial(self.tokenizer.inner.encode, add_special_tokens=False)
        images = [self.processor.ids(image, encode) for image in dialogue.images[:count]]
        lengths[places] = list(map(len, images))
        first, *rest = np.split(ids, places)
        pieces = (piece for image, after in zip(images, rest, strict=True) for piece in (image, after[1:]))
        return np.concatenate([first, *pieces], dtype=np.int32), lengths


@dataclass
class PolicyEncoder(Renderer):
    """Encodes for a model that writes completions, or learns to."""

    keep_thoughts: bool = False

    @classmethod
    def of(cls, model: Model, config: Config) -> "PolicyEncoder":
        tokenizer, data = Tokenizer(model), config.data
        template = tokenizer.template(data.chat_template, trains_history=config.algorithm.rows == "demonstrations")
        thinking = {} if data.enable_thinking is None else {THINKING: data.enable_thinking}
        stop_ids, variables = (
            tokenizer.stop_ids(config.rollout.stop_ids, template),
            thinking | data.chat_template_kwargs,
        )
        encoder = cls(tokenizer, template, stop_ids, open_processor(model), variables, data.keep_thoughts)
        encoder.may_hide_tools = config.rollout.has_episodes  # such a job is warned, and its prompts may describe them
        if template:
            for name in variables:  # here, so that a name which is refused does not fail row by row
                encoder._writer.template.reads(name)
            traits = encoder._writer.template.traits
            ends = tokenizer.inner.convert_tokens_to_ids(list(traits.ends))
            encoder.stop_ids = tuple(sorted({*stop_ids, *ends}))
            if isinstance(template, TemplateFile) and traits.writes_replies and not ends:
                log.warning(
                    f"{encoder._writer.template} ends a turn with no special token of {model}, so only EOS ends a "
                    "completion. End the assistant's turn with {{ eos_token }}, or put its ending in rollout.stop."
                )
        return encoder

    @cached_property
    def end_of_turn(self) -> str | None:
        """The token with which the template ends the assistant's turn."""
        return self._writer.template.traits.end if self.template else None

    def completion_text(self, dialogue: Dialogue, ids: Sequence[int]) -> str:
        """What the model wrote, without the tokens that mark turns, as a message would hold it."""
        text = self.tokenizer.decode([token for token in ids if token not in self._marker_ids], controls=True)
        if not self.is_chat(dialogue):
            return text
        return text.removeprefix(self._writer.template.plain(self._writer.template.traits.completion_start))

    @cached_property
    def _marker_ids(self) -> frozenset[int]:
        inner, traits = self.tokenizer.inner, self._writer.template.traits if self.template else None
        markers = list(traits.markers - traits.inner_markers) if traits else []
        # A stop id of the user's may be a word.
        stops = (token for token in self.stop_ids if inner.convert_ids_to_tokens(token) in self.tokenizer.added)
        # These two stand for no text.
        blank = inner.bos_token, getattr(inner.backend_tokenizer.model, "unk_token", None) or inner.unk_token
        return frozenset((*inner.convert_tokens_to_ids([*markers, *filter(None, blank)]), *stops))

    def sequence(self, dialogue: Dialogue, completion: list[Message], with_history: bool = False) -> TokenSequence:
        """The prompt and the completion as one sequence.

        The loss mask covers each assistant's turn of the completion, from after its header to its stop token.
        `with_history` adds those of the prompt.
        """
        if not self.is_chat(dialogue):
            return self._raw_sequence(dialogue, completion)
        given = [*dialogue.prompt, *completion]
        first = 0 if with_history else len(dialogue.prompt)
        # Counted from the end, since a system turn may join the next.
        from_end = [n - len(given) for n, turn in enumerate(given) if is_trained(turn, n >= first)]
        if -len(given) in from_end:
            self._warn_once("a conversation opens with the assistant's turn, which has no prompt and is not trained.")
            from_end.pop(0)
        if not from_end:
            raise InputError(NOTHING_TRAINED)
        (writer, turns, variables), images = self.prepared(dialogue, given), len(dialogue.images)
        stops = self.tokenizer.inner.convert_ids_to_tokens(list(self.stop_ids))
        ends = list(writer.template.traits.markers.intersection(stops))
        trained = [len(turns) + number for number in from_end]
        text, spans = writer.trained_text(turns, variables, images, trained, ends, self.keep_thoughts)
        ids, loss_mask = masked_ids(writer.template, text, spans)
        ids, lengths = self.with_images(ids, dialogue, count_images(turns, images))
        loss_mask = np.trim_zeros(np.repeat(loss_mask, lengths), "b")
        if not loss_mask.any():
            raise InputError("it has no completion to learn: the chat template writes no token for it")
        ids = self._with_stop_token(ids[: len(loss_mask)]) if from_end[-1] == -1 else ids[: len(loss_mask)]
        return TokenSequence(ids, np.pad(loss_mask, (0, len(ids) - len(loss_mask)), constant_values=True))

    def _raw_sequence(self, dialogue: Dialogue, completion: list[Message]) -> TokenSequence:
        text = _raw_text(dialogue.prompt) + _raw_text(completion)
        if not is_trained(completion[0]):
            raise InputError(NOTHING_TRAINED)
        stops = tuple(self.tokenizer.inner.convert_ids_to_tokens(list(self.stop_ids)))
        text = text.rstrip() if text.rstrip().endswith(stops) else text  # a template ends with a line break
        is_turn = self.end_of_turn and is_rendered(self._writer.template, text)
        ids = self._with_stop_token(self.raw(dialogue, text), self.end_of_turn if is_turn else None)
        return TokenSequence(ids, np.arange(len(ids)) >= max(common_prefix(self.prompt_ids(dialogue), ids), 1))

    def _with_stop_token(self, ids: Ints, token: str | None = None) -> Ints:
        """Appends `token` or EOS, unless the ids end with a stop token. A model that is shown none never stops."""
        if len(ids) and ids[-1] in self.stop_ids:
            return ids
        if not self.stop_ids:
            raise InputError("the model has no EOS token to end the completion with. Set rollout.stop_ids")
        eos = self.tokenizer.inner.convert_tokens_to_ids(token) if token else self.tokenizer.eos_id
        return np.append(ids, np.int32(min(self.stop_ids) if eos is None else eos))


def _raw_text(turns: list[Message]) -> str:
    if len(turns) > 1:
        raise InputError("it has several messages, but data.chat_template is none")
    if "tool_calls" in turns[0]:
        raise InputError("it has a tool call, but data.chat_template is none")
    return in_content(turns[0])["content"]
