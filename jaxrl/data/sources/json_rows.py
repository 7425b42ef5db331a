"""Rows from JSON lines, a JSON array, or objects one after another. No file is held in memory whole."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TextIO

from jaxrl.data.sources.row import MAX_ROW_CHARACTERS, Row, numbered
from jaxrl.errors import InputError

CHUNK = 2**20
GAP = re.compile(r"[\s\ufeff]*")  # joining files leaves their byte-order marks in the middle
TOO_LONG = f"over {MAX_ROW_CHARACTERS:,} characters"


class _Spelt(float):
    """A float that prints as its file spells it: 1.50, and not 1.5."""

    text: str

    def __str__(self) -> str:
        return self.text


def _number(text: str) -> float:
    if repr(number := float(text)) != text:
        (number := _Spelt(text)).text = text
    return number


DECODER = json.JSONDecoder(strict=False, parse_float=_number)


def read_json(name: str, text: TextIO, head: str) -> Iterator[Row]:
    """Reads the rows in the form that `head`, the text's start, has. Files named .json often hold JSON lines."""
    first_line = re.split("[\r\n]", head, maxsplit=1)[0]
    is_document = head.startswith("[") or first_line.strip() == "{"
    with suppress(ValueError, RecursionError):
        is_document = is_document or DECODER.raw_decode(head)[1] > len(first_line)
    return numbered(name, _Document(name, text).values()) if is_document else _lines(name, text)


def _lines(name: str, text: TextIO) -> Iterator[Row]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS), ""), 1):
        if len(line) == MAX_ROW_CHARACTERS:
            raise InputError(f"{name}, line {number} has {TOO_LONG}. Keep images in files, and one row to a line.")
        if line := line.strip().removeprefix("\ufeff"):
            try:
                yield Row(name, number, DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                yield Row(name, number, problem=f"not valid JSON: {_cause(error)}")


class _Document:
    """Parses JSON a chunk at a time, which `json.load` cannot. An array at the top level gives its items."""

    def __init__(self, name: str, text: TextIO) -> None:
        self._name, self._text, self._buffer, self._place, self._line = name, text, "", 0, 1

    def values(self) -> Iterator[Any]:
        while self._peek():
            if not self._skip("["):
                yield self._value()
                continue
            while not self._skip("]"):
                yield self._value()
                if not self._skip(",") and self._peek() != "]":
                    raise self._invalid("Expecting , or ]", self._place)

    def _peek(self) -> str:
        """Skips spaces, and returns the next character, or "" at the end."""
        while True:
            self._place = GAP.match(self._buffer, self._place).end()  # type: ignore[union-attr]
            if self._place < len(self._buffer) or not self._read_more():
                return self._buffer[self._place : self._place + 1]

    def _skip(self, character: str) -> bool:
        is_there = self._peek() == character
        self._place += is_there
        return is_there

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self._buffer, self._place)
            except (ValueError, RecursionError) as error:
                failure = self._invalid(_cause(error), getattr(error, "pos", self._place))
                if len(self._buffer) - self._place > MAX_ROW_CHARACTERS:
                    raise InputError(f"{failure} Or else that row has {TOO_LONG}.") from None
                if not self._read_more():
                    raise failure from None
            else:
                self._place = end
                return value

    def _read_more(self) -> bool:
        """Doubles the unparsed text, so that a long row is parsed only a few times. False at the end of the file."""
        more = self._text.read(max(CHUNK, len(self._buffer) - self._place))
        self._line += self._buffer.count("\n", 0, self._place)
        self._buffer, self._place = self._buffer[self._place :] + more, 0
        return bool(more)

    def _invalid(self, cause: str, place: int) -> InputError:
        line = self._line + self._buffer.count("\n", 0, place)
        return InputError(f"{self._name} is not valid JSON: {cause}, in line {line}.")


def _cause(error: Exception) -> str:
    return "it is nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", str(error))
