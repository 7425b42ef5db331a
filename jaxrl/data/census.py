"""Counts the rows of a job, with no tokenizer."""

from jaxrl.config import DataConfig
from jaxrl.data.pictures import column_cells
from jaxrl.data.sources import find_files, read_rows


def count_rows(config: DataConfig, sees: bool) -> tuple[int, int]:
    """Those to train on, bad ones included, and the most pictures in one."""
    rows = [row for file in find_files("data.train", config.train) for row in read_rows(file)]
    pictures = max(len(column_cells(row.content)) for row in rows) if sees else 0
    return len(rows) - config.eval_size, pictures
