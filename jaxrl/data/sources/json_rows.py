"""Rows from JSON lines, a JSON array, or objects one after another. No file is held in memory whole."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TextIO

from jaxrl.data.sources.limits import (
    MAX_DEPTH,
    MAX_ROW_CHARACTERS,
    TOO_DEEP,
    TOO_LONG,
    TOO_MANY,
    bounded_lines,
    has_too_many_values,
    is_too_deep,
)
from jaxrl.data.sources.row import Row
from jaxrl.errors import InputError

CHUNK = 2**20
GAP = re.compile(r"[\s\ufeff]*")  # joining files leaves their byte-order marks in the middle


class _Spelt(float):
    """A float that prints as its file spells it: 1.50, and not 1.5."""

    text: str

    def __str__(self) -> str:
        return self.text


def _number(text: str) -> float:
    if repr(number := float(text)) != text:
        (number := _Spelt(text)).text = text
    return number


class _RepeatedKey(Exception):
    pass


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        for key, value in pairs:
            if found[key] is not value and found[key] != value:
                raise _RepeatedKey(f"an object in it has the key {key[:60]!r} twice, with different values")
    return found


DECODER = json.JSONDecoder(strict=False, parse_float=_number)
_CHECKING_DECODER = json.JSONDecoder(strict=False, parse_float=_number, object_pairs_hook=_object)


def _parse(name: str, number: int, text: str, start: int = 0) -> tuple[Row, int]:
    """The row that starts at `start` of the text, and where it ends."""
    problem = None
    try:
        content, end = _CHECKING_DECODER.raw_decode(text, start)
    except _RepeatedKey as repeated:
        (content, end), problem = DECODER.raw_decode(text, start), str(repeated)
    if text.count("{", start, end) + text.count("[", start, end) >= MAX_DEPTH and is_too_deep(content):
        content, problem = None, TOO_DEEP
    return Row(name, number, content, problem), end


def read_json(name: str, text: TextIO, head: str) -> Iterator[Row]:
    """Reads the rows in the form that `head`, the text's start, has. Files named .json often hold JSON lines."""
    first_line = re.split("[\r\n]", head, maxsplit=1)[0]
    is_document = head.startswith("[") or first_line.strip() == "{"
    with suppress(ValueError, RecursionError):
        is_document = is_document or DECODER.raw_decode(head)[1] > len(first_line)
    return _document(name, text) if is_document else _lines(name, text)


def _lines(name: str, text: TextIO) -> Iterator[Row]:
    for number, line in enumerate(bounded_lines(name, text), 1):
        if has_too_many_values(line):
            yield Row(name, number, problem=f"it has {TOO_MANY}")
        elif line := line.strip().removeprefix("\ufeff").lstrip():
            try:
                row, end = _parse(name, number, line)
                yield row if end == len(line) else Row(name, number, problem="not valid JSON: Extra data")
            except (ValueError, RecursionError) as error:
                yield Row(name, number, problem=f"not valid JSON: {_cause(error)}")


def _document(name: str, text: TextIO) -> Iterator[Row]:
    """Parses JSON a chunk at a time, which `json.load` cannot. An array at the top level gives its items."""
    buffer, place, line, number, in_array = "", 0, 1, 1, False
    while True:
        place = _past_spaces(buffer, place)
        if buffer.startswith("]" if in_array else "[", place):
            place, in_array = place + 1, not in_array
            continue
        try:
            row, end = _parse(name, number, buffer, place)
            end = _past_spaces(buffer, end)
            if in_array and not buffer.startswith((",", "]"), end):
                raise json.JSONDecodeError("Expecting , or ]", buffer, end)
        except (ValueError, RecursionError) as error:  # most often, the chunk ends within the row
            faulty_line = line + buffer.count("\n", 0, getattr(error, "pos", place))
            failure, unparsed = f"{name} is not valid JSON: {_cause(error)}, in line {faulty_line}.", buffer[place:]
            if len(unparsed) >= MAX_ROW_CHARACTERS:
                raise InputError(f"{failure} Or else that row has {TOO_LONG}.") from None
            # Doubling the unparsed text means that a long row is parsed only a few times.
            if not (more := text.read(min(max(CHUNK, len(unparsed)), MAX_ROW_CHARACTERS - len(unparsed)))):
                if unparsed or in_array:
                    raise InputError(failure) from None
                return
            buffer, place, line = unparsed + more, 0, line + buffer.count("\n", 0, place)
            if has_too_many_values(buffer):
                raise InputError(f"{failure} Or else that row has {TOO_MANY}.") from None
        else:
            place, number = end + (in_array and buffer[end] == ","), number + 1
            yield row


def _past_spaces(text: str, place: int) -> int:
    return GAP.match(text, place).end()  # type: ignore[union-attr]


def _cause(error: Exception) -> str:
    return "it is nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", str(error))
