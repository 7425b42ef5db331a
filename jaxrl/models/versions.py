"""Refuses what the installed transformers lacks or computes otherwise. Ascend's images ship old releases of it."""

import re
from functools import cache
from importlib import metadata

from packaging.version import Version

from jaxrl.errors import InputError, warn_once
from jaxrl.formats.names import HfConfig


class OldTransformers(InputError):
    """The job would run on a newer release of transformers."""


@cache
def installed_transformers() -> Version:
    return Version(metadata.version("transformers"))


def require_transformers(release: str, subject: str) -> None:
    """Refuses a transformers older than `release`. `subject` says what needs it, as in "Reading tool calls"."""
    if (found := installed_transformers()).release < Version(release).release:
        raise OldTransformers(
            f"{subject} needs transformers {release} or later, and {found} is installed. "
            f"Run `pip install 'transformers>={release}'`."
        )


def require_transformers_for(base: object, config: HfConfig, builds: bool) -> None:
    """Checks the release for a model that transformers runs. `builds` is whether that release can build it."""
    text, saved = config.get("text_config"), re.match(r"\d+\.\d+", str(config.get("transformers_version")))
    if isinstance(text, dict) and text.get("use_bidirectional_attention") == "vision":  # the larger Gemma 4s
        require_transformers("5.13", f"{base}, whose images older releases mask wrongly,")
    if saved and not builds:
        require_transformers(saved[0], f"{base}, by its config.json,")
    elif saved and (found := installed_transformers()).release < Version(saved[0]).release:
        warn_once(f"{base} was saved by transformers {saved[0]}, and {found} may read its config.json otherwise.")
