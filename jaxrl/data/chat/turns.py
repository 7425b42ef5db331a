"""The ids between the turns of an episode: the end of the model's turn, the replies to it, and the next header."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from jaxrl.data.chat.encoding import PolicyEncoder
from jaxrl.data.chat.message_formats import as_text
from jaxrl.data.chat.messages import MARK, Dialogue, Message, as_parts, assistant, user
from jaxrl.data.chat.template import ChatTemplate, defused
from jaxrl.data.chat.thoughts import THOUGHT_KEYS, in_content, thought_of
from jaxrl.data.chat.tools import Call
from jaxrl.data.chat.traits import AGAIN, ARGUMENT, NAME, QUESTION, REPLY, RESULT, THOUGHT, TOOLS, Traits
from jaxrl.data.chat.wrapping import END, any_of
from jaxrl.data.images.files import ImageFile
from jaxrl.engine.arrays import Ints
from jaxrl.errors import InputError, as_input_error

END_OF_CALL = "<|eom_id|>"  # Llama 3 may end a call with it, where its template writes <|eot_id|>
ASKED, ASKED_WITH_TOOLS = Dialogue([user(QUESTION)]), Dialogue([user(QUESTION)], tools=TOOLS)
TOOL_REPLY = {"role": "tool", "name": NAME, "content": RESULT}


class TurnEncoder:
    """Encodes what tools and environments reply to the model. Control tokens in a reply stay text."""

    def __init__(self, encoder: PolicyEncoder) -> None:
        self._encoder, self._tokenizer = encoder, encoder.tokenizer

    def between(
        self, dialogue: Dialogue, sampled: Ints, turn: Message, replies: list[Message], images: tuple[ImageFile, ...]
    ) -> Ints:
        """The ids that follow the `sampled` turn, up to the next one. The replies have a mark for each of `images`."""
        dialogue = replace(dialogue, images=self._readable(images), objects={})
        if not self._encoder.is_chat(dialogue):
            return self._raw(replies, dialogue)
        template, text = self._after_turn(dialogue, replies)
        return self._with_images(self._unwritten(template, text, sampled), dialogue)

    def rerendered(self, dialogue: Dialogue, messages: list[Message], images: tuple[ImageFile, ...]) -> Ints:
        """The prompt of the next turn, written anew from the episode's `messages` and their `images`."""
        if not self._encoder.is_chat(dialogue):
            later = self._raw(messages, replace(dialogue, images=self._readable(images)))
            return np.concatenate([self._encoder.prompt_ids(dialogue), later])
        prompt = _without_spare_marks(dialogue) if images else dialogue.prompt
        dialogue = replace(dialogue, prompt=prompt, images=(*dialogue.images, *self._readable(images)))
        template, text = self._written(dialogue, messages)
        return self._with_images(template.encode(text), dialogue)

    @cached_property
    def hides_tools(self) -> bool:
        """Whether a prompt would not show the tools' schemas."""
        return not (self._encoder.template and self._encoder.writer(has_tools=True).template.traits.shows_tools)

    @cached_property
    def rewrites_after_tool(self) -> bool:
        """Whether the template may write a turn otherwise once a tool's result follows it."""
        return self._rewrites(ASKED_WITH_TOOLS, _calling([NAME], ARGUMENT), TOOL_REPLY)

    @cached_property
    def rewrites_after_user(self) -> bool:
        """Whether the template may write a turn otherwise once a new turn of the user follows it."""
        return self._rewrites(ASKED, assistant(REPLY), user(AGAIN))

    def check(self, has_tools: bool, has_observations: bool, rerenders: bool = False) -> None:
        """Refuses a template that cannot write the results of a job's tools, or its environment's observations."""
        template = self._encoder.writer(has_tools).template if self._encoder.template else None
        if rerenders and has_tools and template and not template.traits.call_turn:
            raise InputError(f"{template} leaves out tool calls, so rollout.history cannot be rerender.")
        replies = [("a tool's result", TOOL_REPLY)] * has_tools + [("an observation", user(AGAIN))] * has_observations
        for what, reply in replies if template else ():
            with as_input_error(f"The model cannot be shown {what}", InputError):
                self._after_turn(ASKED_WITH_TOOLS if has_tools else ASKED, [reply])

    def _after_turn(self, dialogue: Dialogue, replies: list[Message]) -> tuple[ChatTemplate, str]:
        """The text from the end of the assistant's turn on. A short conversation stands in for the history.

        It is written with two different last words in that turn, and the place where they differ is the turn's end.
        """
        asked = replace(dialogue, prompt=[user(QUESTION)], completions=(dialogue.prompt,))
        stand_ins = [reply | {"content": f"{RESULT}{n}X"} for n, reply in enumerate(replies)]
        names = [reply.get("name", NAME) for reply in replies if reply["role"] == "tool"]
        refusal = None
        for count in dict.fromkeys((len(names), min(len(names), 1), 0)):  # some templates write one call, or none
            try:
                template, text = self._written(asked, [_calling(names[:count], "A"), *replies])
                other = self._written(replace(asked, images=()), [_calling(names[:count], "B"), *stand_ins])[1]
            except InputError as error:
                refusal = refusal or error
                continue
            start = len(os.path.commonprefix([text, other])) + 1  # noqa: RUF071  (not paths)
            if other[start - 1 : start] != "B" or not all(reply["content"] in other[start:] for reply in stand_ins):
                continue
            ends = re.compile(any_of(filter(None, (*template.traits.ends, template.traits.history_end))))
            if end := ends.search(other, start, other.index(stand_ins[0]["content"], start)):
                return template, text[end.start() :]
            if not count:
                return template, text[start:]
        template = self._encoder.writer(bool(names) or dialogue.has_tools).template
        cause = refusal or f"{template} leaves out a message of the role `{replies[0]['role']}` after the model's turn"
        raise InputError(f"{cause}. Set data.chat_template to a .jinja file that writes it.")

    def _unwritten(self, template: ChatTemplate, text: str, sampled: Ints) -> Ints:
        """The ids of the text after a turn, without the ending that the model has written itself."""
        traits, tail = template.traits, self._tokenizer.decode(sampled[-16:], controls=True)
        if not text.startswith(tuple(template.controls)):  # the turn ends in plain words, as at a stop string
            ending = os.path.commonprefix([text, traits.between_rounds])  # noqa: RUF071
            written = next(n for n in range(len(ending), -1, -1) if tail.endswith(ending[:n]))
            return template.encode(END + text[written:])
        ids = template.encode(text)
        first, last = self._tokenizer.inner.convert_ids_to_tokens([ids[0], sampled[-1]])
        has_ended = traits.end and last in (traits.end, END_OF_CALL) and first in (traits.end, traits.history_end)
        return ids[1:] if last == first or has_ended else ids

    def _written(self, dialogue: Dialogue, messages: list[Message], prompts: bool = True) -> tuple[ChatTemplate, str]:
        """The text of the dialogue's prompt and an episode's messages, in the template that the prompt takes."""
        dialogue = replace(dialogue, completions=(*dialogue.completions, messages))
        messages = list(_fitted(messages, self._encoder.writer(dialogue.has_tools).template.traits))
        writer, prompt, variables = self._encoder.prepared(dialogue, dialogue.prompt)
        turns = [*prompt, *writer.fitted(messages, 0)]
        variables["add_generation_prompt"] = prompts
        return writer.template, writer.template.write(turns, variables, len(dialogue.images), len(messages))

    def _rewrites(self, dialogue: Dialogue, turn: Message, reply: Message) -> bool:
        if not self._encoder.template:
            return False
        traits = self._encoder.writer(dialogue.has_tools).template.traits
        reasoned = turn | {THOUGHT_KEYS[0]: THOUGHT}
        for given in (turn, reasoned if traits.reads_thought_key else in_content(reasoned)):
            try:
                template, shorter = self._written(dialogue, [given], prompts=False)
                longer = self._written(dialogue, [given, reply])[1]
            except InputError:  # `check` says so
                return False
            shorter = template.plain(shorter).removesuffix(template.plain(traits.after_last_turn))
            if not template.plain(longer).startswith(shorter.rstrip()):
                return True
        return reply["role"] == "user" and THOUGHT not in longer  # DeepSeek-R1's drops even the last turn's

    def _raw(self, messages: list[Message], dialogue: Dialogue) -> Ints:
        processor = self._encoder.processor
        texts = as_text("".join(message["content"] for message in messages), "").split(MARK, len(dialogue.images))
        text = (processor.framed_mark if processor else "").join(defused(texts, self._raw_controls))
        return self._with_images(self._tokenizer.encode_continuation(text), dialogue)

    @cached_property
    def _raw_controls(self) -> frozenset[str]:
        """A prompt may be raw text in the template's format, so the template's tags count too."""
        encoder = self._encoder
        if encoder.template:
            return encoder.writer(has_tools=False).template.controls
        return ChatTemplate(self._tokenizer, "{{ '' }}", encoder.processor).controls

    def _readable(self, images: tuple[ImageFile, ...]) -> tuple[ImageFile, ...]:
        processor = self._encoder.processor
        if images and (not processor or processor.vision.has_prefix):
            reads = "images only in its prompt" if processor else "only text"
            raise InputError(f"it holds an image, and {self._tokenizer.model} reads {reads}")
        return images

    def _with_images(self, ids: Ints, dialogue: Dialogue) -> Ints:
        return self._encoder.with_images(ids, dialogue, len(dialogue.images))[0]


def _calling(names: Sequence[str], word: str) -> Message:
    """A turn that ends with `word`: as the argument of the last of its calls, or with no `names` as its text."""
    calls = [_call(name, {"key": word} if n == len(names) else {}) for n, name in enumerate(names, 1)]
    return assistant("") | {"tool_calls": calls} if calls else assistant(word)


def _call(name: str, arguments: dict[str, str]) -> Call:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _fitted(messages: list[Message], traits: Traits) -> Iterator[Message]:
    """An episode's messages as the template takes them. Each result has a call, and the two share an id."""
    results = 0
    for message, following in zip(messages, [*messages[1:], user("")], strict=True):
        calls = message.get("tool_calls", [])
        if message["role"] == "tool":
            results += 1
            role = "observation" if traits.names_calls_in_header else "tool"
            yield {"tool_call_id": f"call{results:05}"} | message | {"role": role}
        elif traits.names_calls_in_header:
            yield from [message] if message["content"] or not calls else []
            for function in (call["function"] for call in calls):
                yield assistant(json.dumps(function["arguments"], ensure_ascii=False)) | {"metadata": function["name"]}
        elif calls or (following["role"] == "tool" and traits.call_turn and not traits.takes_lone_result):
            calls = calls or [_call(following.get("name", NAME), {})]
            if traits.thinks_beside_calls:  # gpt-oss's refuses both a thought and text
                message = assistant("\n".join(filter(None, (thought_of(message), message["content"]))))
            yield message | {"tool_calls": [{"id": f"call{n:05}"} | x for n, x in enumerate(calls, results + 1)]}
        else:
            yield message


def _without_spare_marks(dialogue: Dialogue) -> list[Message]:
    """The prompt, in which a mark that is only text will not take the place of a later image's."""
    disguise = MARK.replace(">", END + ">")
    return [
        turn | {"content": "".join(x["text"].replace(MARK, disguise) if "text" in x else MARK for x in turn["content"])}
        for turn in as_parts(dialogue.prompt, len(dialogue.images))
    ]
