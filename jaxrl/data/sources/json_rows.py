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
    return numbered(name, _document(name, text)) if is_document else _lines(name, text)


def _lines(name: str, text: TextIO) -> Iterator[Row]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS), ""), 1):
        if len(line) == MAX_ROW_CHARACTERS:
            raise InputError(f"{name}, line {number} has {TOO_LONG}. Keep images in files, and one row to a line.")
        if line := line.strip().removeprefix("\ufeff"):
            try:
                yield Row(name, number, DECODER.decode(line))
            except (ValueError, RecursionError) as error:
                yield Row(name, number, problem=f"not valid JSON: {_cause(error)}")


def _document(name: str, text: TextIO) -> Iterator[Any]:
    """Parses JSON a chunk at a time, which `json.load` cannot. An array at the top level gives its items."""
    buffer, place, line, in_array = "", 0, 1, False
    while True:
        place = _past_spaces(buffer, place)
        if buffer.startswith("]" if in_array else "[", place):
            place, in_array = place + 1, not in_array
            continue
        try:
            value, end = DECODER.raw_decode(buffer, place)
            end = _past_spaces(buffer, end)
            if in_array and not buffer.startswith((",", "]"), end):
                raise json.JSONDecodeError("Expecting , or ]", buffer, end)
        except (ValueError, RecursionError) as error:  # most often, the chunk ends within the row
            faulty_line = line + buffer.count("\n", 0, getattr(error, "pos", place))
            failure, unparsed = f"{name} is not valid JSON: {_cause(error)}, in line {faulty_line}.", buffer[place:]
            if len(unparsed) > MAX_ROW_CHARACTERS:
                raise InputError(f"{failure} Or else that row has {TOO_LONG}.") from None
            # Doubling the unparsed text means that a long row is parsed only a few times.
            if not (more := text.read(max(CHUNK, len(unparsed)))):
                if unparsed or in_array:
                    raise InputError(failure) from None
                return
            buffer, place, line = unparsed + more, 0, line + buffer.count("\n", 0, place)
        else:
            place = end + (in_array and buffer[end] == ",")
            yield value


def _past_spaces(text: str, place: int) -> int:
    return GAP.match(text, place).end()  # type: ignore[union-attr]


def _cause(error: Exception) -> str:
    return "it is nested too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", str(error))
