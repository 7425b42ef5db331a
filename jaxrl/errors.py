"""What the user is told on standard error: the errors that blame the input, and the log."""

import errno
import os
import re
import sys
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TextIO

from tqdm import tqdm

BAD_INPUT = 2  # the exit status
HIDDEN = "<hidden>"  # in place of the parts of a URL that may be secret
URL = re.compile(r"https?:/\S*[^\s.,:;)\]}'\"`/]/*", re.IGNORECASE)  # a Path leaves one of its two slashes
URL_PARTS = re.compile(r"(?P<scheme>\w+:/+)(?P<user>[^/?#]*@)?(?P<host>[\w.-]+|\[[\w:.]+\])(?P<port>:\d+)?(?P<rest>.*)")
# Nothing tells a key from any other word, so only a path that is made of these words is shown.
PLAIN_PATH = re.compile(r"(/(v\d|api|scores?|evaluation|evaluate|rewards?|get_reward|predict|classify))*/?")


class InputError(ValueError):
    """The user's input is at fault. The message names the file, row or key, and the fix."""

    leaves_threads = False  # the user's code may have hung in them, and Python would wait for them at exit

    def __str__(self) -> str:
        return _safe_to_show(super().__str__())  # a script that does not catch it prints it


@contextmanager
def as_input_error(problem: str, *kinds: type[Exception], advice: str = "") -> Iterator[None]:
    """Turns an error of these `kinds` into an InputError, which gives the problem, its cause and any advice."""
    try:
        yield
    except kinds as error:
        cause = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        raise InputError(f"{problem} ({cause})" + (f". {advice}." if advice else "")) from error


def printable(text: str) -> str:
    """`text` on one line, with each character that a terminal would act on or hide spelled out, as in `\\x1b`."""
    if text.isprintable():
        return text
    return "".join(x if x.isprintable() or unicodedata.category(x) == "Zs" else repr(x)[1:-1] for x in text)


def redact_url(url: str) -> str:
    """`url` as it may be shown or recorded: its scheme, host and port, and the rest only if that holds no secret."""
    parts = URL_PARTS.fullmatch(url)
    if not parts or (parts["rest"] and parts["rest"][0] not in "/?#"):  # such as a password with a slash in it
        return f"{url.partition(':')[0]}://{HIDDEN}"
    rest = parts["rest"] if PLAIN_PATH.fullmatch(parts["rest"]) and not parts["user"] else f"/{HIDDEN}"
    return f"{parts['scheme']}{parts['host']}{parts['port'] or ''}{rest}"


def without_secrets(text: str) -> str:
    """`text` with each URL in it redacted."""
    return URL.sub(lambda url: redact_url(url[0]), text)


def _safe_to_show(message: str) -> str:
    return "\n".join(map(printable, without_secrets(message).split("\n")))


class _Log:
    """Writes above any progress bar, with no escape code and no secret of a URL.

    It is not `logging`, which a user's reward file or script may have turned off.
    """

    def info(self, message: str) -> None:
        _write(message, sys.stderr)

    def warning(self, message: str) -> None:
        self.info(f"warning: {message}")

    def error(self, message: str) -> None:
        self.info(f"error: {message}")

    def result(self, message: str) -> None:
        """Writes to standard output."""
        _write(message, sys.stdout)


def _write(message: str, stream: TextIO | None) -> None:
    """Never fails: a full disk or a closed terminal must not keep a run from saving or stopping."""
    if stream is None:  # it was closed before Python started
        return
    try:
        tqdm.write(_safe_to_show(message), file=stream)
        stream.flush()
    except OSError as error:
        if error.errno in (errno.EIO, errno.EPIPE):  # the reader is gone, and Python's last flush would fail too
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), stream.fileno())


log = _Log()
warn_once = cache(log.warning)  # for what is read again, as a stream's files and images are in each pass
