"""Rows from Parquet and Arrow files, a bounded number of bytes at a time."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, BinaryIO

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from jaxrl.data.sources.arrow_values import ArrowValues, leaves
from jaxrl.data.sources.limits import MAX_DEPTH, MAX_ROW_CHARACTERS, MAX_ROW_VALUES, TOO_DEEP, TOO_MANY, is_too_deep
from jaxrl.data.sources.row import Restorers, Row
from jaxrl.errors import InputError, as_input_error

PARQUET, ARROW_FILE = b"PAR1", b"ARROW1"
BATCH_ROWS = 256
TOO_LARGE = f"over {MAX_ROW_CHARACTERS:,} bytes or {TOO_MANY.removeprefix('over ')}"
# A column of a row group that shrinks so much is one huge value, or a few. Its pages would be unpacked whole.
MAX_PACKED_COLUMN, MAX_COLUMN_EXPANSION = 2**30, 1000


def read_arrow(name: str, file: BinaryIO, start: bytes, restorers: Restorers) -> Iterator[Row]:
    """Reads a file that starts with the bytes `start`."""
    problem = f"{name} is a damaged {'Parquet' if start.startswith(PARQUET) else 'Arrow'} file"
    errors = (pyarrow.ArrowException, OSError, UnicodeError, OverflowError)
    with (
        as_input_error(problem, *errors, advice="Download or copy it again"),
        as_input_error(f"{name} does not fit in memory", MemoryError, advice="Write it with fewer rows in a group"),
    ):
        read, number = partial(_batches, name, file, start), 0
        if (first := next(read(None), None)) is None:
            return
        if repeated := [column for column, count in Counter(first.schema.names).items() if count > 1]:
            raise InputError(f"{name}: the column {repeated[0]!r} appears twice.")
        may_be_deep = _depth(first.schema) > MAX_DEPTH
        if first.num_columns:
            restorers[name] = ArrowValues(name, first.schema, read)
        del first
        for batch in read(None):
            for first in range(0, len(batch), BATCH_ROWS):
                for content in _contents(name, batch[first : first + BATCH_ROWS]):
                    number += 1
                    if content is None or (may_be_deep and is_too_deep(content)):
                        yield Row(name, number, problem=TOO_DEEP if content else f"it has {TOO_LARGE}")
                    else:
                        yield Row(name, number, content)


def _batches(name: str, file: BinaryIO, start: bytes, columns: list[str] | None) -> Iterator[Any]:
    file.seek(0)
    if start.startswith(PARQUET):
        batches = _parquet_batches(name, file, columns)
    elif start.startswith(ARROW_FILE):
        reader = pyarrow.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pyarrow.ipc.open_stream(file)
    for batch in batches:
        batch.validate(full=True)  # or a damaged offset would crash the process
        yield batch


def _parquet_batches(name: str, file: BinaryIO, columns: list[str] | None) -> Iterator[Any]:
    # With a buffer, a row group is read page by page.
    parquet = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        chunks = [group.column(column) for column in range(group.num_columns)]
        size = sum(chunk.total_uncompressed_size for chunk in chunks) / max(group.num_rows, 1)
        values = sum(chunk.num_values for chunk in chunks) / max(group.num_rows, 1)
        is_bomb = any(
            chunk.total_uncompressed_size > max(MAX_PACKED_COLUMN, MAX_COLUMN_EXPANSION * chunk.total_compressed_size)
            for chunk in chunks
        )
        if size > MAX_ROW_CHARACTERS or values > MAX_ROW_VALUES or is_bomb:
            raise InputError(f"{name}: row group {index + 1} has rows of {TOO_LARGE}. Keep images in files.")
        # Any row may repeat the largest value of a dictionary, which the sizes above count once.
        largest = max(size, 8 * values, *map(_dictionary_bytes, chunks), 1)
        rows = int(min(max(4 * MAX_ROW_CHARACTERS // largest, 1), BATCH_ROWS))
        yield from parquet.iter_batches(rows, [index], columns, use_threads=False)


def _dictionary_bytes(chunk: Any) -> float:
    if not chunk.has_dictionary_page:
        return 0
    packed_share = (chunk.data_page_offset - chunk.dictionary_page_offset) / max(chunk.total_compressed_size, 1)
    return packed_share * chunk.total_uncompressed_size


def _contents(name: str, batch: Any) -> Iterator[dict[str, Any] | None]:
    """The rows of a batch, with None for one that is too large."""
    arrays = [array for column in batch.columns for _, array in leaves(column, ())]
    if sum(map(_bytes, arrays)) <= MAX_ROW_CHARACTERS and sum(map(len, arrays)) <= MAX_ROW_VALUES:
        with as_input_error(f"{name} holds a value that cannot be read", ValueError):
            rows = batch.to_pylist()
        yield from rows
    elif len(batch) == 1:
        yield None
    else:
        yield from _contents(name, batch[: len(batch) // 2])
        yield from _contents(name, batch[len(batch) // 2 :])


def _bytes(array: Any) -> int:
    if pyarrow.types.is_dictionary(array.type):
        if array.type.value_type not in (pyarrow.string(), pyarrow.large_string(), pyarrow.binary()):
            return array.indices.nbytes
        return pyarrow.compute.binary_length(array.dictionary).take(array.indices).sum().as_py() or 0
    is_view = array.type in (pyarrow.string_view(), pyarrow.binary_view())  # a slice counts the whole array's buffers
    return array.cast(pyarrow.large_binary()).nbytes if is_view else array.nbytes


def _depth(fields: Any) -> int:
    depth, level = 0, [field.type for field in fields]
    while level:
        depth, level = depth + 1, [kind.field(index).type for kind in level for index in range(kind.num_fields)]
    return depth
