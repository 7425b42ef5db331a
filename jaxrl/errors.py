"""The error that blames the input, kept in the lowest layer so that every reader can raise it."""

BAD_INPUT = 2  # the exit status


class InputError(ValueError):
    """The user's input is at fault. The message names the file, row or key, and the fix."""

    leaves_threads = False  # the user's code may have hung in them, and Python would wait for them at exit


class StepError(InputError):
    """A step failed before it changed anything, so the steps before it can be kept."""
