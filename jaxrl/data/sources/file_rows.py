"""Rows from a file of any format, or from a function. The content decides the format, and values stay as typed."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from jaxrl.config.data import DataConfig
from jaxrl.config.user_code import describe, import_function
from jaxrl.data.sources.json_rows import read_json
from jaxrl.data.sources.row import MAX_DEPTH, Row, is_too_deep, numbered
from jaxrl.data.sources.table_rows import read_table
from jaxrl.errors import InputError, as_input_error

JSON_NAME = re.compile(r"\.(nd)?jsonl?(\.gz)?$", re.IGNORECASE)
TABLE_NAME = re.compile(r"\.[ct]sv(\.gz)?$", re.IGNORECASE)
PARQUET, ARROW_FILE, ARROW_STREAM, GZIP = b"PAR1", b"ARROW1", b"\xff\xff\xff\xff", b"\x1f\x8b"
OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"version https://git-lfs": "a Git LFS pointer",
}
HEAD = 2**18  # characters from which the form of a text file is found


def read_rows(path: Path, config: DataConfig, known: Collection[str]) -> Iterator[Row]:
    """Reads a file, or calls `file.py:function`. `known` are the columns by which a table's header is found."""
    for row in _read_function(path) if ".py:" in path.name else _read_file(path, config, known):
        is_flat = not is_too_deep(row.content)
        yield row if is_flat else Row(row.file, row.number, problem=f"it is nested over {MAX_DEPTH} levels deep")


def _read_file(path: Path, config: DataConfig, known: Collection[str]) -> Iterator[Row]:
    with as_input_error(f"{path} is damaged or unreadable", OSError, EOFError, zlib.error), path.open("rb") as raw:
        file: Any = gzip.open(raw) if raw.peek().startswith(GZIP) else raw  # noqa: SIM115
        start = file.read(32)
        file.seek(0)
        if kind := next((kind for signature, kind in OTHER_FORMATS.items() if start.startswith(signature)), None):
            raise InputError(f"{path} is {kind}. Give JSON, JSONL, CSV, TSV, Parquet or Arrow, with gzip or without.")
        if start.startswith((PARQUET, ARROW_FILE, ARROW_STREAM)):
            yield from numbered(str(path), _read_arrow(path, file, start))
            return
        encoding: str = json.detect_encoding(start)
        if encoding == "utf-8" and config.encoding != "auto":  # a byte-order mark wins, so that sets may differ
            encoding = config.encoding
        with io.TextIOWrapper(file, encoding, newline="") as text:
            yield from _read_text(path, text, config.delimiter, known)


def _read_text(path: Path, text: io.TextIOWrapper, delimiter: str, known: Collection[str]) -> Iterator[Row]:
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
        line = next((number for number, line in enumerate(text, 1) if "\ufffd" in line), 1)
        advice = "Save the file as UTF-8, or name its encoding in data.encoding, such as gbk or cp1252"
        raise InputError(f"{path}, line {line}: not valid {text.encoding.upper()}. {advice}.") from None


def _read_function(path: Path) -> Iterator[Row]:
    function, name, _ = import_function("data", str(path))
    try:
        yield from numbered(str(path), function())
    except Exception as error:
        raise InputError(f"data: {name} raised {describe(error)}") from error


def _read_arrow(path: Path, file: Any, start: bytes) -> Iterator[dict[str, Any]]:
    import pyarrow.parquet  # here, since its import is slow

    problem = f"{path} is a damaged {'Parquet' if start.startswith(PARQUET) else 'Arrow'} file"
    errors = (pyarrow.ArrowException, OSError, ValueError, OverflowError)
    with as_input_error(problem, *errors, advice="Download or copy it again"):
        if start.startswith(PARQUET):
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(256)
        elif start.startswith(ARROW_FILE):
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
        for batch in batches:
            batch.validate(full=True)  # or a damaged offset would crash the process
            for first in range(0, len(batch), 256):
                yield from batch[first : first + 256].to_pylist()
