"""Rows from CSV and TSV. Every cell stays text, but for lists that are written as JSON or as pandas writes them."""

import ast
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, TextIO

from jaxrl.data.sources.limits import (
    MAX_ROW_CHARACTERS,
    TOO_LONG,
    TOO_MANY,
    bounded_lines,
    has_too_many_values,
    is_too_deep,
)
from jaxrl.data.sources.row import Row
from jaxrl.errors import InputError, warn_once

DELIMITERS = {",": ",", "tab": "\t", ";": ";", "|": "|"}
TITLE_LINES = 20  # at most, above the header
LIST_COLUMNS = ("messages", "conversations", "history", "images")
MESSAGES = re.compile(r"""\[?\s*\{\s*["'](role|content|from|value)["']""")
NO_HEADER = (
    "has no header that names a column such as prompt, instruction or text. "
    "Add one, or declare the file's names in the set's `columns`."
)
PYTHON_STRING = re.compile(r"""'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?""", re.DOTALL)
MAX_PYTHON_SYNTAX = 2**17  # characters of a cell outside its strings. Python's parser takes up to a kilobyte for each

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))


class Header:
    """The header of a table, which makes rows of the lines below it. It names whatever is not read."""

    def __init__(self, file: str, number: int, cells: list[str], above: list[list[str]]) -> None:
        self._file, self._cells, self.names = file, cells, [cell.strip() for cell in cells]
        if repeated := [name for name, count in Counter(map(str.lower, self.names)).items() if name and count > 1]:
            raise InputError(f"{file}, line {number}: the column {repeated[0]} appears twice.")
        self._unnamed = [column for column, name in enumerate(self.names) if not name]
        titles = [text for line in above if (text := " ".join(line).strip()) and not text.startswith("sep=")]
        if titles:
            warn_once(f"the header of {file} is line {number}. What is above it is not read: {titles[0][:60]!r}.")

    def row(self, number: int, cells: list[str]) -> Row | None:
        if cells == self._cells:  # as where files were joined
            warn_once(f"{self._file} repeats its header, which is not read as a row.")
            return None
        if self._unnamed or len(cells) > len(self.names):
            for column in (*self._unnamed, *range(len(self.names), len(cells))):
                if column < len(cells) and cells[column].strip():
                    warn_once(f"column {column + 1} of {self._file} has no name, so its cells are not read.")
        content = {key: _value(key.lower(), cell) for key, cell in zip(self.names, cells, strict=False) if key}
        return Row(self._file, number, content)


def count_known(cells: list[str], known: Collection[str]) -> int:
    """How many of the `known` columns, which are in lower case, a line names. The header names most."""
    return sum(cell.strip().strip('"').lower() in known for cell in cells)


def read_table(name: str, text: TextIO, head: str, delimiter: str, known: Collection[str]) -> Iterator[Row]:
    """Reads the rows below the header."""
    header, header_line, cells, mark = _find_header(name, head, delimiter, known)
    # Spreadsheets quote the cells of a TSV file, and other programs leave its quotes as text.
    quoting: Any = csv.QUOTE_MINIMAL
    if mark == "\t" and not _is_quoted(_records(name, text, header_line, delimiter=mark), len(cells)):
        warn_once(f"the quotes in {name} do not enclose whole cells, so all of them are read as text.")
        quoting = csv.QUOTE_NONE
    is_spaced = len(cells) > 1 and all(column.startswith(" ") for column in cells[1:])
    records = _records(name, text, header_line, delimiter=mark, quoting=quoting, skipinitialspace=is_spaced)
    width = len(header.names)
    try:
        for number, cells in records:
            if not any(map(str.strip, cells)):
                continue
            if any(cells[width:]) or any(header.names[len(cells) :]):
                advice = "Quote a cell that holds a delimiter or a line break, or set data.delimiter"
                yield Row(name, number, problem=f"it has {len(cells)} cells, and the header {width}. {advice}")
            elif row := header.row(number, cells):
                yield row
    except csv.Error as error:
        raise InputError(f"{name}, {error}. A quote within a quoted cell is written twice.") from None


def _records(name: str, text: TextIO, header_line: int, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The first line and the cells of each record below the header."""
    number, characters = header_line + 1, 0

    def lines() -> Iterator[str]:
        nonlocal characters
        for line in islice(bounded_lines(name, text), header_line, None):
            if (characters := characters + len(line)) > MAX_ROW_CHARACTERS:
                raise csv.Error(f"its row has {TOO_LONG}")
            if has_too_many_values(line, dialect["delimiter"]):
                raise InputError(f"{name}, line {number} has {TOO_MANY}. Keep one row to a line.")
            yield line

    text.seek(0)
    records = csv.reader(lines(), strict=True, **dialect)
    try:
        for cells in records:
            yield number, cells
            number, characters = header_line + records.line_num + 1, 0
    except csv.Error as error:
        raise csv.Error(f"line {number}: {error}") from None


def _find_header(name: str, head: str, delimiter: str, known: Collection[str]) -> tuple[Header, int, list[str], str]:
    """The header, its line number, its cells, and the delimiter that gives those."""
    marks = DELIMITERS.values() if delimiter == "auto" else [DELIMITERS[delimiter]]
    marks = sorted(marks, key=lambda mark: mark != "\t" or ".tsv" not in name.lower())
    lines = [
        (number, next(csv.reader([line.rstrip("\r\n")], delimiter=mark), []), mark)
        for number, line in enumerate(islice(io.StringIO(head, newline=""), TITLE_LINES), 1)
        for mark in marks
    ]
    named = [count_known(cells, known) for _, cells, _ in lines]
    if not any(named):
        raise InputError(f"{name} {NO_HEADER}")
    number, cells, mark = lines[named.index(max(named))]
    above = [line[1] for line in lines if line[0] < number and line[2] == mark]
    return Header(name, number, cells, above), number, cells, mark


def _is_quoted(records: Iterator[tuple[int, list[str]]], columns: int) -> bool:
    with suppress(csv.Error):
        # A cell that has swallowed whole rows began with a quote that was only text.
        cells = (cell for _, record in records for cell in record)
        return not any("\n" in cell and cell.count("\t") >= max(columns - 1, 1) for cell in cells)
    return False


def _value(column: str, cell: str) -> Any:
    if column == "label" and cell.lower() in ("true", "false"):
        return cell.lower() == "true"
    if column in LIST_COLUMNS:
        return parse_cell(cell) or None
    value = parse_cell(cell) if MESSAGES.match(cell) else cell
    for turn in value if isinstance(value, list) else [value]:
        if not (isinstance(turn, dict) and (turn.keys() >= {"role", "content"} or turn.keys() >= {"from", "value"})):
            return cell or None
    return value


def parse_cell(cell: Any) -> Any:
    """The list or object that a cell spells in JSON or in Python, or else the cell itself."""
    if not isinstance(cell, str) or not cell.startswith(("[", "{")) or has_too_many_values(cell):
        return cell
    for parse in (json.loads, _parse_python):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = json.loads(json.dumps(parse(cell)))
            return cell if is_too_deep([value]) else value
    return cell


def _parse_python(cell: str) -> Any:
    if len(cell) > MAX_PYTHON_SYNTAX and len(PYTHON_STRING.sub("s", cell, MAX_PYTHON_SYNTAX)) > MAX_PYTHON_SYNTAX:
        raise ValueError
    return ast.literal_eval(cell)
