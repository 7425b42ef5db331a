"""What the user is told on standard error: the errors that blame the input, and the log."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tqdm import tqdm

BAD_INPUT = 2  # the exit status


class InputError(ValueError):
    """The user's input is at fault. The message names the file, row or key, and the fix."""

    leaves_threads = False  # the user's code may have hung in them, and Python would wait for them at exit


class StepError(InputError):
    """A step failed before it changed anything, so the steps before it can be kept."""


@contextmanager
def as_input_error(problem: str, *kinds: type[Exception], advice: str = "") -> Iterator[None]:
    """Turns an error of these `kinds` into an InputError, which gives the problem, its cause and any advice."""
    try:
        yield
    except kinds as error:
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise InputError(f"{problem} ({cause})" + (f". {advice}." if advice else "")) from error


class _Log:
    """Writes above any progress bar. It is not `logging`, which a user's reward file or script may have turned off."""

    def info(self, message: str) -> None:
        with suppress(OSError):  # a log on a full disk must not keep a run from saving or stopping
            tqdm.write(message, file=sys.stderr)

    def warning(self, message: str) -> None:
        self.info(f"warning: {message}")

    def error(self, message: str) -> None:
        self.info(f"error: {message}")


log = _Log()
