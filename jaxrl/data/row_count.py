"""Counts the rows of a job, with no tokenizer."""

import re
from collections.abc import Iterator
from itertools import islice

from jaxrl.config.data import DataConfig
from jaxrl.config.schedules import count_of
from jaxrl.data.chat.image_marks import column_cells
from jaxrl.data.datasets import CHECKED_WHOLE, SAMPLE
from jaxrl.data.sources.mixing import open_rows, stream_rows
from jaxrl.data.sources.row import Row

IN_A_MESSAGE = re.compile(r"'type': '(?:input_)?image")


def count_rows(config: DataConfig, takes_images: bool) -> tuple[int, int]:
    """The number of training rows, bad ones included or 0 for a stream, and the most images in a sampled row."""
    sample: Iterator[Row]
    if config.streaming:
        count, sample = 0, islice(stream_rows("data.train", config), SAMPLE)
    else:
        rows = open_rows("data.train", config)
        count = max(len(rows) - count_of(config.eval_size, len(rows)), 0)
        sample = map(rows.__getitem__, range(0, len(rows), len(rows) // CHECKED_WHOLE + 1))
    return count, max((_count_images(row.fields) for row in sample), default=0) if takes_images else 0


def _count_images(fields: object) -> int:
    """The number of images in a row's column, or else in its messages."""
    return (len(column_cells(fields)) or len(IN_A_MESSAGE.findall(repr(fields)))) if isinstance(fields, dict) else 0
