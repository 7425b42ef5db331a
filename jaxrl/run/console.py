"""Sends the package's log to standard error, above any progress bar."""

import logging
import sys
from contextlib import suppress

from tqdm import tqdm


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        with suppress(OSError):  # a log on a full disk must not keep a run from saving or stopping
            tqdm.write(level + record.getMessage(), file=sys.stderr)


def log_to_console(*packages: str) -> None:
    for logger in map(logging.getLogger, packages):
        logger.handlers, logger.propagate = [_Console()], False
        logger.setLevel(logging.INFO)
