"""Refuses what the installed transformers lacks or computes otherwise. Ascend's images ship old releases of it."""

from functools import cache
from importlib import metadata

from packaging.version import Version

from jaxrl.errors import InputError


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
