"""The kinds of value that the sections are made of."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    PlainSerializer,
    PositiveInt,
)

from jaxrl.config.yaml_text import Unquoted
from jaxrl.errors import HIDDEN, InputError, redact_url

Auto = Literal["auto"]
Quantization = Literal["nf4", "int8"]
Text = Annotated[str, Field(min_length=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, lt=1)]
Every = PositiveInt | Share | Literal["epoch"]
OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str | dict) or callable(value) else value)
Texts = Annotated[list[Text], OneOrMany]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class Ramp(Section):
    """A value that goes in a straight line from `start` at the first step to `end` at the last."""

    start: NonNegativeFloat
    end: NonNegativeFloat


# A list holds a value for each epoch; its last one repeats.
Schedule = NonNegativeFloat | Annotated[list[NonNegativeFloat], Field(min_length=1)] | Ramp


def _stays_positive(beta: Schedule) -> Schedule:
    values = [beta.start, beta.end] if isinstance(beta, Ramp) else beta if isinstance(beta, list) else [beta]
    if min(values) == 0:
        raise ValueError("should stay above 0: at 0 the preferences teach nothing")
    return beta


def _is_a_codec(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError("should be a text encoding, such as utf-8, gbk or cp1252") from None
    return name


Encoding = Annotated[Text, AfterValidator(_is_a_codec)]
PositiveSchedule = Annotated[Schedule, AfterValidator(_stays_positive)]


def _typed(value: object) -> object:
    if isinstance(value, dict):
        return {name: _typed(child) for name, child in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    return value.value() if isinstance(value, Unquoted) else value


# Keyword arguments for other people's code. No schema gives their types, so 3 is a number and "3" is text.
Keywords = Annotated[dict[Text, JsonValue], BeforeValidator(_typed)]

# A web address, or another with a user or a query. The marks that close a sentence or a quotation are no part of it.
ADDRESS = re.compile(r"(?:https?://|\b\w+://(?=\S*[@?]))\S*[^\s.,:;)\]}'\"`]", re.IGNORECASE)
HIDDEN_ADDRESS = re.compile(rf"\b\w+://\S*{HIDDEN}")


def leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Each value inside nested dicts and lists, by its dotted key below `key`."""
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(f"{key}.{name}", item)
    else:
        yield key, value


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {_redacted(key): _redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_redacted, value))
    return ADDRESS.sub(lambda url: redact_url(url[0]), value) if isinstance(value, str) else value


def require_whole_urls(key: str, value: Any) -> None:
    """Refuses a setting that was read back from a record, and so lacks part of a URL."""
    for name, text in leaves(key, value):
        if HIDDEN_ADDRESS.search(name):
            raise InputError(f"{key} was recorded with part of a URL hidden in a name. Write the whole name again.")
        if isinstance(text, str) and (found := HIDDEN_ADDRESS.search(text)):
            whole = "address" if found[0] == text else "text"
            raise InputError(
                f"{name} was recorded with {found[0]}, since the rest of that address may be secret. "
                f"Give the whole {whole} again: add '{name}={whole.upper()}' to the command."
            )


# Whatever records a config dumps it as JSON, and so never gets the parts of an address that may be secret.
HidesUrls = PlainSerializer(_redacted, when_used="json")
Url = Annotated[Text, Field(repr=False), PlainSerializer(redact_url, when_used="json")]
