"""Rows from CSV and TSV. Every cell stays text, but for lists that are written as JSON or as pandas writes them."""

import ast
import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any, TextIO

from jaxrl.data.sources.row import MAX_ROW_CHARACTERS, Row
from jaxrl.errors import InputError, log

warn_once = cache(log.warning)  # a stream reads its files again in each pass

DELIMITERS = {",": ",", "tab": "\t", ";": ";", "|": "|"}
TITLE_LINES = 20  # at most, above the header
LIST_COLUMNS = ("messages", "conversations", "history", "images")
MESSAGES = re.compile(r"""\[?\s*\{\s*["'](role|content|from|value)["']""")

csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))


def read_table(name: str, text: TextIO, head: str, delimiter: str, known: Collection[str]) -> Iterator[Row]:
    """Reads the rows below the header: the line that names most of the `known` columns, which are in lower case."""
    header_line, header, mark = _find_header(name, head, delimiter, known)
    # Spreadsheets quote the cells of a TSV file, and other programs leave its quotes as text.
    quoting: Any = csv.QUOTE_MINIMAL
    if mark == "\t" and not _is_quoted(islice(text, header_line, None), len(header)):
        warn_once(f"the quotes in {name} do not enclose whole cells, so all of them are read as text.")
        quoting = csv.QUOTE_NONE
    is_spaced = len(header) > 1 and all(column.startswith(" ") for column in header[1:])
    text.seek(0)
    lines = islice(text, header_line, None)
    records = csv.reader(lines, delimiter=mark, quoting=quoting, strict=True, skipinitialspace=is_spaced)
    names, number = [column.strip() for column in header], header_line + 1
    try:
        for cells in records:
            if any(map(str.strip, cells)) and cells != header:  # joining files repeats their headers
                yield _row(name, number, names, cells)
            number = header_line + records.line_num + 1
    except csv.Error as error:
        raise InputError(f"{name}, line {number}: {error}. A quote within a quoted cell is written twice.") from None


def _find_header(name: str, head: str, delimiter: str, known: Collection[str]) -> tuple[int, list[str], str]:
    """The header's line number, its cells, and the delimiter that gives those."""
    marks = DELIMITERS.values() if delimiter == "auto" else [DELIMITERS[delimiter]]
    marks = sorted(marks, key=lambda mark: mark != "\t" or ".tsv" not in name.lower())
    lines = [
        (number, next(csv.reader([line.rstrip("\r\n")], delimiter=mark), []), mark)
        for number, line in enumerate(islice(io.StringIO(head, newline=""), TITLE_LINES), 1)
        for mark in marks
    ]
    named = [sum(cell.strip(' "').lower() in known for cell in cells) for _, cells, _ in lines]
    if not any(named):
        advice = "Add one, or declare the file's names in the set's `columns`"
        raise InputError(f"{name} has no header that names a column such as prompt, instruction or text. {advice}.")
    number, header, mark = lines[named.index(max(named))]
    names = [column.strip().lower() for column in header if column.strip()]
    if repeated := [column for column in names if names.count(column) > 1]:
        raise InputError(f"{name}, line {number}: the column {repeated[0]} appears twice.")
    return number, header, mark


def _is_quoted(lines: Iterator[str], columns: int) -> bool:
    with suppress(csv.Error):
        records = csv.reader(lines, delimiter="\t", strict=True)
        # A cell that has swallowed whole rows began with a quote that was only text.
        return not any("\n" in cell and cell.count("\t") >= max(columns - 1, 1) for cells in records for cell in cells)
    return False


def _row(name: str, number: int, header: list[str], cells: list[str]) -> Row:
    if any(cells[len(header) :]) or any(header[len(cells) :]):
        advice = "Quote a cell that holds a delimiter or a line break, or set data.delimiter"
        return Row(name, number, problem=f"it has {len(cells)} cells, and the header {len(header)}. {advice}")
    return Row(name, number, {key: _value(key.lower(), cell) for key, cell in zip(header, cells, strict=False) if key})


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
    for parse in (json.loads, ast.literal_eval) if isinstance(cell, str) and cell.startswith(("[", "{")) else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(parse(cell)))
    return cell
