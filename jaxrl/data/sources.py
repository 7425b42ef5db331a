"""Rows from JSON, JSONL and Parquet files, or from a function. Values stay as typed."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from converters.errors import InputError
from jaxrl.user_code import describe, import_code

SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet")
PARQUET_SIGNATURE = b"PAR1"


@dataclass(frozen=True)
class Row:
    file: str
    number: int  # from 1: the line in JSONL, the item in a JSON array
    content: Any = None
    problem: str | None = None  # why it is a bad row

    def __str__(self) -> str:
        return f"{self.file}, row {self.number}"


def find_files(key: str, sources: Sequence[str]) -> list[Path]:
    files = []
    for path in map(Path, sources):
        if ".py:" in path.name:
            files.append(path)
        elif path.is_dir():
            found = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in SUFFIXES)
            if not found:
                raise InputError(f"{key}: the folder {path} holds no .json, .jsonl or .parquet file.")
            files += found
        elif not path.exists():
            raise InputError(f"{key}: {path} does not exist. Give a JSON, JSONL or Parquet file, or a folder of them.")
        elif path.suffix.lower() in (".csv", ".tsv", ".arrow", ".gz", ".xlsx"):
            raise InputError(f"{key}: {path} is not JSON, JSONL or Parquet, which are the formats that can be read.")
        else:
            files.append(path)
    return files


def read_rows(path: Path) -> Iterator[Row]:
    """The content decides the format: files named .json often hold JSON lines, and the reverse."""
    if ".py:" in path.name:
        yield from _read_function(path)
        return
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    if content.startswith(PARQUET_SIGNATURE):
        yield from _read_parquet(path, content)
        return
    text = _decoded(path, content)
    try:
        document = _parse(text)
    except ValueError as error:
        # A first line that is only the start of a value means one document, and a broken one.
        first_line = text.lstrip().partition("\n")[0].strip()
        if first_line == "{":
            yield from _read_concatenated(path, text)
        elif first_line.startswith("[") and getattr(error, "msg", "") != "Extra data":
            raise InputError(f"{path} is not valid JSON: {error}.") from None
        else:
            yield from _read_lines(path, text)
    else:
        for number, item in enumerate(document if isinstance(document, list) else [document], 1):
            yield Row(str(path), number, item)


def _read_function(path: Path) -> list[Row]:
    source, _, name = str(path).rpartition(":")
    function = getattr(import_code("data", source), name, None)
    if not callable(function):
        raise InputError(f"data: {source} has no function {name}.")
    try:
        return [Row(str(path), number, content) for number, content in enumerate(function(), 1)]
    except Exception as error:
        raise InputError(f"data: {name} raised {describe(error)}") from error


def _read_parquet(path: Path, content: bytes) -> Iterator[Row]:
    import pyarrow  # here, since it takes a while
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content)).iter_batches(256)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield Row(str(path), number, row)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is a damaged Parquet file ({error}). Download or copy it again.") from None


def _decoded(path: Path, content: bytes) -> str:
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not valid {error.encoding.upper()}. Save the file as UTF-8.") from None


def _parse(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _read_lines(path: Path, text: str) -> Iterator[Row]:
    # Not splitlines(), which also splits at characters that JSON allows inside a string.
    for number, line in enumerate(text.split("\n" if "\n" in text else "\r"), 1):
        line = line.strip().removeprefix("\ufeff")  # joining files leaves their marks in the middle
        if line:
            try:
                yield Row(str(path), number, _parse(line))
            except ValueError as error:
                yield Row(str(path), number, problem=f"not valid JSON: {getattr(error, 'msg', error)}")


def _read_concatenated(path: Path, text: str) -> Iterator[Row]:
    """Indented objects one after another, as jq prints them."""
    decoder, start, number = json.JSONDecoder(strict=False), 0, 0
    while start < len(text):
        if text[start].isspace():
            start += 1
            continue
        try:
            content, start = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid JSON: {error}.") from None
        number += 1
        yield Row(str(path), number, content)
