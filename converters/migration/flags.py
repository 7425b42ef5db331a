"""A command line in the style of transformers' argument parser, with our own overrides among it."""

import re
from collections.abc import Sequence
from typing import Any

from jaxrl.config import Config
from jaxrl.errors import InputError

FLAG = re.compile(r"--([A-Za-z][\w-]*)(?:=(.*))?", re.DOTALL)
OVERRIDE = re.compile(r"[A-Za-z_][\w.]*=.*", re.DOTALL)


def parse_flags(words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Splits `words` into the other tool's flags and our overrides.

    A bare flag is true, several values are a list, and a repeated flag takes its last.
    """
    flags, overrides = dict[str, list[str]](), []
    values: list[str] | None = None
    for word in words:
        if flag := FLAG.fullmatch(word):
            values = flags[flag[1].replace("-", "_")] = [] if flag[2] is None else [flag[2]]
        # A flag's first value may hold an equals sign too, but no section of ours stands before it.
        elif OVERRIDE.fullmatch(word) and (values != [] or _is_ours(word)):
            overrides.append(word)
            values = None
        elif values is None:
            raise InputError("A value on the command line follows no flag. Write --flag value, or key.sub=value.")
        else:
            values.append(word)
    return {name: given[0] if len(given) == 1 else given or "true" for name, given in flags.items()}, overrides


def _is_ours(word: str) -> bool:
    return re.split("[.=]", word)[0] in Config.model_fields
