"""The error that blames the input, kept in the lowest layer so that every reader can raise it."""

from collections.abc import Iterator
from contextlib import contextmanager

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
