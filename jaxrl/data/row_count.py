"""Counts the rows of a job, with no tokenizer."""

import re
from itertools import islice

from jaxrl.config.data import DataConfig
from jaxrl.config.schedules import count_of
from jaxrl.data.chat.image_marks import column_cells
from jaxrl.data.datasets import CHECKED_WHOLE, SAMPLE
from jaxrl.data.sources.mixing import open_rows, stream_rows

IN_A_MESSAGE = re.compile(r"'type': '(?:input_)?image")


def count_rows(config: DataConfig, takes_images: bool) -> tuple[int, int]:
    """Those to train on, bad ones included, or 0 for a stream. And the most images in one of those looked at."""
    if config.streaming:
        count, some = 0, islice(stream_rows("data.train", config), SAMPLE)
    else:
        rows = open_rows("data.train", config)
        count = max(len(rows) - count_of(config.eval_size, len(rows)), 0)
        some = islice(map(rows.__getitem__, range(0, len(rows), len(rows) // CHECKED_WHOLE + 1)), None)
    fields = (row.fields for row in some if isinstance(row.fields, dict)) if takes_images else ()
    # An image may also lie in a message of its own row.
    return count, max((len(column_cells(x)) or len(IN_A_MESSAGE.findall(repr(x))) for x in fields), default=0)
