"""One conversation in a chat template. Whatever of it the template leaves out is refused or named."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from jaxrl.data.chat.messages import IMAGE, MARK, Message, as_parts, without_marks
from jaxrl.data.chat.spans import Span, TurnFinder
from jaxrl.data.chat.template import ChatTemplate
from jaxrl.data.chat.thoughts import (
    CLOSE,
    OPEN,
    THOUGHT_KEYS,
    answer_of,
    disguised,
    from_channels,
    in_content,
    thought_of,
    under_key,
)
from jaxrl.data.chat.weights import WEIGHT_KEYS
from jaxrl.errors import InputError

DROPS_THOUGHTS = "leaves out some thoughts, in `<think>` tags or `reasoning_content`, as it does when the model is used"
KEEP_THOUGHTS = ". data.keep_thoughts=true trains those of the turns that are learnt"


@dataclass
class Writer:
    """Writes conversations in a template, and warns once of each thing that it changes or leaves out."""

    template: ChatTemplate
    warn: Callable[[str], None]
    _tried_keys: set[tuple[str, str]] = field(default_factory=set)

    def fitted(self, turns: Sequence[Message], images: int) -> list[Message]:
        """The turns with the roles, thoughts, calls and images in the form that the template takes."""
        turns, traits = [self._fitted(turn) for turn in turns], self.template.traits
        if [turn["role"] for turn in turns[:2]] == ["system", "user"] and traits.system_problem:
            self._warn(f"{traits.system_problem}, so its text goes at the start of the first user turn")
            turns[:2] = [turns[1] | {"content": "\n\n".join(turn["content"] for turn in turns[:2])}]
        if (processor := self.template.processor) and processor.vision.has_prefix:  # there all images lead
            first, *rest = without_marks(turns, images)
            turns = [first | {"content": MARK * images + first["content"]}, *rest]
        return turns

    def text(self, turns: Sequence[Message], variables: Mapping[str, Any], images: int) -> str:
        text = self.template.write(turns, variables, images)
        self._name_the_rest(text, turns, variables, images)
        if self._dropped_thoughts(turns, variables):
            self._warn(DROPS_THOUGHTS)
        return text

    def trained_text(
        self,
        turns: Sequence[Message],
        variables: Mapping[str, Any],
        images: int,
        trained: Sequence[int],
        ends: Sequence[str],
        keep_thoughts: bool,
    ) -> tuple[str, list[Span]]:
        """The conversation's text, and the spans of the `trained` turns, each of which it must hold whole."""
        template, traits = self.template, self.template.traits
        turns = [in_content(x) if n in trained and not traits.reads_thought_key else x for n, x in enumerate(turns)]
        of_assistant = [number for number, turn in enumerate(turns) if turn["role"] == "assistant"]

        @cache
        def through(number: int) -> str:
            turn = disguised(turns[number]) if number in trained and traits.drops_last_thought else turns[number]
            return template.write([*turns[:number], turn], variables, images)

        @cache
        def before(number: int) -> str:
            as_prompt = {**variables, "add_generation_prompt": True}
            return template.write(turns[:number], as_prompt, images) if number else ""

        finder, last = TurnFinder(template, ends, before, through), len(turns) - 1
        text, dropped = through(last), self._dropped_thoughts(turns, variables)
        spans = finder.spans(text, trained, of_assistant)
        # Models that think are meant to forget the thoughts of earlier turns, and with that switch off to have none.
        thinks = variables.get("enable_thinking") is not False
        thinking = [number for number in trained if thinks and (keep_thoughts or number == last)]
        for number in dropped.intersection(thinking) - {last}:
            as_last = finder.spans(through(number), [number], of_assistant)[number]
            text, spans = _spliced(text, spans, number, through(number), as_last)
        parts = [(n, answer_of(turns[n])) for n in trained] + [(n, thought_of(turns[n])) for n in thinking]
        if not all(self._holds(text, spans[number], part) for number, part in parts):
            raise InputError("the chat template leaves out part of a completion, or writes a turn differently")
        self._name_the_rest(text, turns, variables, images)
        if dropped := dropped.difference(thinking):
            self._warn(DROPS_THOUGHTS + (KEEP_THOUGHTS if thinks and dropped.intersection(trained) else ""))
        return text, [spans[number] for number in trained]

    def _fitted(self, turn: Message) -> Message:
        traits = self.template.traits
        if turn["role"] in ("developer", "ipython") and (role := traits.roles.get(turn["role"])):
            self._warn(f"has no role `{turn['role']}`, so such a turn is written with the role `{role}`")
            return turn | {"role": role}
        if turn["role"] != "assistant":
            return turn
        turn = from_channels(turn)
        if CLOSE in turn["content"] and traits.needs_thought_key:
            turn = under_key(turn)
        if "tool_calls" in turn and traits.needs_arguments_as_text:
            turn = turn | {"tool_calls": list(map(_with_arguments_as_text, turn["tool_calls"]))}
        if "tool_calls" in turn and turn["content"] and traits.thinks_beside_calls and not thought_of(turn):
            turn = turn | {"content": "", THOUGHT_KEYS[0]: turn["content"]}
        return turn

    def _holds(self, text: str, span: Span, part: str) -> bool:
        return self._bare(part) in self._bare(text[span.opening : span.stop])

    def _bare(self, text: str) -> str:
        return re.sub(rf"\s|{OPEN}|{CLOSE}", "", self.template.plain(text))

    def _name_the_rest(self, text: str, turns: Sequence[Message], variables: Mapping[str, Any], images: int) -> None:
        if self.template.holds_marker(text):
            way_on = "If the rows are in the chat format already, set data.chat_template=none"
            self.warn(f"a message holds a control token that marks turns or images, and it stays text. {way_on}.")
        for number, turn in enumerate(turns):
            for key in other_keys(turn):
                # A result's `name` only repeats that of its call.
                if (turn["role"], key) not in (("tool", "name"), *self._tried_keys):
                    self._tried_keys.add((turn["role"], key))
                    self._name_if_unread(key, number, turns, variables, images)

    def _dropped_thoughts(self, turns: Sequence[Message], variables: Mapping[str, Any]) -> set[int]:
        """The turns whose thoughts the template leaves out. If it leaves out anything else, the row is refused.

        It writes the conversation with a word of its own for each text, thought and call, and looks for those words.
        """
        stand_ins, words, thoughts = [], {}, {}
        for number, turn in enumerate(turns):
            stand_in, content = dict(turn), turn["content"]
            if answer_of(turn).strip():
                stand_in["content"] = f"TURN{number}X"
                words[stand_in["content"]] = f"the text of its message {number + 1}, of the role `{turn['role']}`"
            if content.startswith("<tool_response>"):  # Qwen3 does not take this for a new question
                stand_in["content"] = f"<tool_response>{stand_in['content']}</tool_response>"
            if thought_of(turn):
                thoughts[number] = word = f"THOUGHT{number}X"
                keyed = {key: word for key in THOUGHT_KEYS if isinstance(turn.get(key), str) and turn[key].strip()}
                stand_in |= keyed or {"content": f"{OPEN}\n{word}\n{CLOSE}\n\n{answer_of(stand_in)}"}
            if calls := turn.get("tool_calls"):
                names = [f"CALL{number}X{place}X" for place in range(len(calls))]
                named = zip(calls, names, strict=True)
                stand_in["tool_calls"] = [x | {"function": x["function"] | {"name": name}} for x, name in named]
                words |= dict.fromkeys(names, f"a tool call of its message {number + 1}")
            stand_ins.append(stand_in)
        if tools := variables.get("tools"):
            first = tools[0] | {"function": tools[0]["function"] | {"name": "TOOLX"}}
            variables, words["TOOLX"] = {**variables, "tools": [first, *tools[1:]]}, "its tools"
        text = self.template.write(stand_ins, variables)
        if missing := [what for word, what in words.items() if word not in text]:
            raise InputError(f"{self.template} would leave out {missing[-1]}")
        return {number for number, word in thoughts.items() if word not in text}

    def _name_if_unread(
        self, key: str, number: int, turns: Sequence[Message], variables: Mapping[str, Any], images: int
    ) -> None:
        without = [*turns[:number], {name: x for name, x in turns[number].items() if name != key}, *turns[number + 1 :]]
        try:
            is_read = len({self.template.write(x, variables, images) for x in (turns, without)}) > 1
        except InputError:
            is_read = True
        if not is_read:
            self._warn(f"does not read `{key}` in a message of the role `{turns[number]['role']}`")

    def _warn(self, message: str) -> None:
        self.warn(f"{self.template} {message}.")


def other_keys(turn: Message) -> list[str]:
    """The keys of a turn beside those of its role, text, calls, thought and weight."""
    thought = [key for key in THOUGHT_KEYS if isinstance(turn.get(key), str) and turn[key].strip() in thought_of(turn)]
    return [key for key in turn if key not in ("role", "content", "tool_calls", *thought, *WEIGHT_KEYS)]


def count_images(turns: Sequence[Message], images: int) -> int:
    """How many of a dialogue's `images` are in these turns, which begin it."""
    return sum(turn["content"].count(IMAGE) for turn in as_parts(turns, images))


def _with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _spliced(text: str, spans: dict[int, Span], number: int, source: str, new: Span) -> tuple[str, dict[int, Span]]:
    """The text with the turn `number` as it stands in `source`, at `new`, and where each turn then is."""
    old = spans[number]
    shift = (new.ending - new.opening) - (old.ending - old.opening)
    moved = {n: Span(*(place + shift for place in span)) if n > number else span for n, span in spans.items()}
    moved[number] = Span(old.opening, old.opening + new.start - new.opening, old.ending + shift, old.stop + shift)
    return text[: old.opening] + source[new.opening : new.ending] + text[old.ending :], moved
