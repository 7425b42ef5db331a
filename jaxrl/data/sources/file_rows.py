"""Rows from a file of any format, or from a function. The content decides the format, and values stay as typed."""

import io
import json
import re
import zlib
from collections.abc import Collection, Iterator
from typing import Any

from jaxrl.config.data import DataConfig, Source
from jaxrl.config.user_code.importing import import_function
from jaxrl.config.user_code.locations import describe
from jaxrl.data.locations import Location
from jaxrl.data.sources.json_rows import read_json
from jaxrl.data.sources.limits import bounded_lines, excess_of, open_gzip
from jaxrl.data.sources.paths import is_function
from jaxrl.data.sources.row import Restorers, Row
from jaxrl.data.sources.table_rows import read_table
from jaxrl.errors import InputError, as_input_error

JSON_NAME = re.compile(r"\.(nd)?jsonl?(\.gz)?$", re.IGNORECASE)
TABLE_NAME = re.compile(r"\.[ct]sv(\.gz)?$", re.IGNORECASE)
ARROW, ZIP, GZIP = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff"), b"PK\x03\x04", b"\x1f\x8b"
OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an .xls workbook, or one with a password",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh91AY": "compressed with bzip2",
    b"version https://git-lfs": "a Git LFS pointer",
}
HEAD = 2**18  # characters from which the form of a text file is found


def read_rows(
    path: Location, source: Source, config: DataConfig, known: Collection[str], restorers: Restorers
) -> Iterator[Row]:
    """Reads a file, or calls `file.py:function`. `known` are the columns by which a table's header is found."""
    if is_function(path):
        yield from _read_function(path)
        return
    with as_input_error(f"{path} is damaged or unreadable", OSError, EOFError, zlib.error), path.open("rb") as raw:
        file: Any = open_gzip(str(path), raw) if raw.peek().startswith(GZIP) else raw
        start = file.read(32)
        file.seek(0)
        if kind := next((kind for signature, kind in OTHER_FORMATS.items() if start.startswith(signature)), None):
            formats = "JSON, JSONL, CSV, TSV, XLSX, Parquet or Arrow"
            raise InputError(f"{path} is {kind}. Give {formats}, with gzip or without.")
        # These two readers are imported only when they are needed, since their libraries are slow to import.
        if start.startswith(ZIP):
            from jaxrl.data.sources.sheet_rows import read_workbook

            yield from read_workbook(str(path), file, source, known)
            return
        if start.startswith(ARROW):
            from jaxrl.data.sources.arrow_rows import read_arrow

            yield from read_arrow(str(path), file, start, restorers)
            return
        encoding: str = json.detect_encoding(start)
        if encoding == "utf-8" and config.encoding != "auto":  # a byte-order mark wins, so that sets may differ
            encoding = config.encoding
        with io.TextIOWrapper(file, encoding, newline="") as text:
            yield from _read_text(path, text, config.delimiter, known)


def _read_text(path: Location, text: io.TextIOWrapper, delimiter: str, known: Collection[str]) -> Iterator[Row]:
    try:
        head = text.read(HEAD)
        text.seek(0)
        content = head.lstrip().lstrip("\ufeff")
        is_json = content.startswith(("{", "[")) and not TABLE_NAME.search(path.name)
        if is_json or JSON_NAME.search(path.name) or not content or re.match(r'\[?\s*\{\s*"', content):
            yield from read_json(str(path), text, content)
        else:
            yield from read_table(str(path), text, head, delimiter, known)
    except UnicodeError:
        text.seek(0)
        text.reconfigure(errors="replace")
        line = next((number for number, line in enumerate(bounded_lines(str(path), text), 1) if "\ufffd" in line), 1)
        advice = "Save the file as UTF-8, or name its encoding in data.encoding, such as gbk or cp1252"
        raise InputError(f"{path}, line {line}: not valid {text.encoding.upper()}. {advice}.") from None


def _read_function(path: Location) -> Iterator[Row]:
    function, name, _ = import_function("data", str(path))
    try:
        for number, content in enumerate(function(), 1):
            problem = excess_of(content)
            yield Row(str(path), number, None if problem else content, problem)
    except Exception as error:
        raise InputError(f"data: {name} raised {describe(error)}") from error
