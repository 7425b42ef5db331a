"""The setting that names or holds a user's function."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

FROM_PYTHON = "<python>"  # in a recorded config, where the job had an object that no file holds
Function = Callable[..., Any]


def _is_a_function(value: object) -> object:
    source, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    if not callable(value) and not (source and name.isidentifier()):
        raise ValueError(instance_problem(value) or "should look like my_file.py:name or my_package.module:name")
    return value


def instance_problem(value: object) -> str | None:
    """What to say of an environment's instance, which a user may give in place of its class."""
    if isinstance(value, type) or not hasattr(value, "reset"):
        return None
    return (
        f"is an instance of {type(value).__name__}, and each episode needs one of its own. Give the class, or a "
        "function that makes a new instance"
    )


def as_text(function: str | Function) -> str:
    """The setting as a run folder records it."""
    return function if isinstance(function, str) else f"{FROM_PYTHON}:{name_of(function)}"


# A setting that is `file.py:name`, `package.module:name`, or from Python any callable. `load_function` opens it.
UserFunction = Annotated[str | Function, PlainValidator(_is_a_function), PlainSerializer(as_text, when_used="json")]


def without_partials(function: Function) -> Function:
    return without_partials(function.func) if isinstance(function, partial) else function


def name_of(function: Function) -> str:
    """A callable's name as an identifier: `lambda` for a lambda, and for an object the name of its class."""
    name = getattr(function, "__name__", None) or getattr(without_partials(function), "__name__", None)
    name = "".join(
        x if f"_{x}".isidentifier() else "_" for x in str(name or type(without_partials(function)).__name__).strip("<>")
    )
    return name if name.isidentifier() else f"_{name}"
