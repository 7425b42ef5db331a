"""The kinds of value that the sections are made of."""

from typing import Annotated, Literal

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
from jaxrl.errors import redact_url

Auto = Literal["auto"]
Quantization = Literal["nf4", "int8"]
Text = Annotated[str, Field(min_length=1)]
# Whatever records a config dumps it as JSON, and so never gets the parts of an address that may be secret.
Url = Annotated[Text, Field(repr=False), PlainSerializer(redact_url, when_used="json")]
Fraction = Annotated[float, Field(ge=0, le=1)]
Share = Annotated[float, Field(gt=0, lt=1)]
Every = PositiveInt | Share | Literal["epoch"]
OneOrMany = BeforeValidator(lambda value: [value] if isinstance(value, str | dict) else value)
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
