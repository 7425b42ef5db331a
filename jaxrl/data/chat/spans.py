"""Where the assistant's turns lie in the text of a conversation, and so which tokens are trained."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from jaxrl.data.chat.template import ChatTemplate
from jaxrl.data.chat.wrapping import any_of
from jaxrl.engine.arrays import Bools, Ints
from jaxrl.engine.sequences import common_prefix
from jaxrl.errors import InputError

REWRITTEN = "the chat template writes a turn differently once more follows, so its tokens cannot be told"


class Span(NamedTuple):
    """A turn of the assistant, in characters."""

    opening: int  # after its header
    start: int  # after all that a prompt holds, which may open a thought
    ending: int  # before the token that ends it
    stop: int  # after that token


@dataclass(frozen=True)
class TurnFinder:
    """Finds turns by the texts of the conversation's own beginnings, or where those differ by the template's markers.

    They differ under a template that thinks in the last turns only, or that moves the tools to the last question.
    """

    template: ChatTemplate
    ends: Sequence[str]  # the tokens at which sampling stops
    before: Callable[[int], str]  # the prompt for the turn with this number
    through: Callable[[int], str]  # the conversation that ends with it

    def spans(self, text: str, wanted: Sequence[int], of_assistant: Sequence[int]) -> dict[int, Span]:
        """The spans of the `wanted` turns in `text`, which are among those `of_assistant`."""
        spans, cursor, found = {}, 0, -1
        for number in wanted:
            # A search by markers starts at the end of the turn before.
            passed = () if text.startswith(self.before(number)) else (x for x in of_assistant if found < x < number)
            for turn in (*passed, number):
                opening, start = self._start(text, self.before(turn), cursor)
                span = Span(opening, start, *self._end(text, self.through(turn), start))
                cursor = span.ending
            spans[number], found = span, number
        return spans

    def _start(self, text: str, prompt: str, cursor: int) -> tuple[int, int]:
        traits = self.template.traits
        markers = list(self.template.written(any_of(list(traits.markers))).finditer(prompt))
        header, place, passed = traits.header, prompt.rfind(traits.header), 0
        if markers and (not header or place < 0 or place + len(header) < markers[-1].end()):
            # Some write no header after the tools' results. The turn follows the marker that closes the last of them.
            header, place, cursor = markers[-1][0], markers[-1].start(), 0
            passed = sum(marker[0] == header for marker in markers) - 1
        opened = prompt[place + len(header) :] if place >= 0 else ""
        if text.startswith(prompt):
            return len(prompt) - len(opened), len(prompt)
        headers = self.template.written(re.escape(header)).finditer(text, cursor)
        if not header or not (found := next(islice(headers, passed, None), None)):
            raise InputError(REWRITTEN)
        return found.end(), found.end() + len(opened) * text.startswith(opened, found.end())

    def _end(self, text: str, through: str, start: int) -> tuple[int, int]:
        traits, ends = self.template.traits, self.template.written(any_of(self.ends))
        if text.startswith(through):
            # GLM ends a turn with the next one's header.
            found = ends.search(text, start, len(through)) or ends.match(text, len(through))
            return found.span() if found else (len(through), len(through))
        # Within one turn, gpt-oss ends its thought as it ends an earlier turn, and goes on with a header.
        of_history = f"|{re.escape(traits.history_end)}(?!{re.escape(traits.header)})" if traits.history_end else ""
        if not (found := self.template.written(any_of(self.ends) + of_history).search(text, start)):
            raise InputError(REWRITTEN)
        return found.span()


def masked_ids(template: ChatTemplate, text: str, spans: Sequence[Span]) -> tuple[Ints, Bools]:
    """The ids of the text, and a mask of those in the spans. A token that a span only ends or starts in is in it."""
    ids = template.encode(text)
    loss_mask, character, token = np.zeros(len(ids), bool), 0, 0
    for span in spans:
        first, stop = (
            token + common_prefix(template.encode(text[character:place]), ids[token:])
            if place < len(text)
            else len(ids)
            for place in (span.start, span.stop)
        )
        loss_mask[first:stop] = True
        if span.ending < span.stop:  # what follows an added token is tokenised apart from what is before it
            character, token = span.ending, stop - 1
    return ids, loss_mask
