"""The `data` section."""

import codecs
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from jaxrl.config.fields import Auto, OneOrMany, Section, Share, Text

Column = Literal[
    "prompt", "query", "response", "history", "messages", "system", "tools", "images", "chosen", "rejected"
]
RoleTag = Literal[
    "role_tag", "content_tag", "user_tag", "assistant_tag", "observation_tag", "function_tag", "system_tag"
]


def _is_a_codec(name: str) -> str:
    try:
        "".encode(name).decode(codecs.lookup(name).name)
    except (LookupError, ValueError):
        raise ValueError("should be a text encoding, such as utf-8, gbk or cp1252") from None
    return name


class Source(Section):
    path: Text
    subset: Text | None = None
    split: Text | None = None
    folder: Text | None = None
    layout: Literal["auto", "alpaca", "sharegpt"] = "auto"
    columns: dict[Column, Text | None] = {}
    tags: dict[RoleTag, Text] = {}
    max_rows: PositiveInt | None = None
    sample_rows: PositiveInt | None = None
    weight: PositiveFloat = 1.0


def _form(entry: Any) -> str:
    return "as settings" if isinstance(entry, dict | Source) else "as a path"


Entry = Annotated[Annotated[Text, Tag("as a path")] | Annotated[Source, Tag("as settings")], Discriminator(_form)]
Sources = Annotated[list[Entry], OneOrMany]


class DataConfig(Section):
    train: Annotated[Sources, Field(min_length=1)]
    eval: Sources | None = None
    eval_size: NonNegativeInt | Share = 0
    dataset_info: Text | None = None
    mix: Literal["join", "interleave_under", "interleave_over"] = "join"
    streaming: bool = False
    encoding: Auto | Annotated[Text, AfterValidator(_is_a_codec)] = "auto"
    delimiter: Auto | Literal[",", ";", "|", "tab"] = "auto"
    chat_template: Text = "auto"
    raw_strings: bool = False
    system: Text | None = None
    enable_thinking: bool | None = None
    max_prompt_tokens: PositiveInt | Auto = "auto"
    max_tokens: PositiveInt | Auto = "auto"
    image_dir: Text | None = None
    max_image_pixels: PositiveInt | Auto = "auto"
    on_bad_row: Literal["skip", "error"] = "skip"

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.eval and self.eval_size:
            raise ValueError("give eval or eval_size, not both")
        if self.streaming and 0 < self.eval_size < 1:
            raise ValueError("eval_size must be a number of rows, since the length of a stream is not known")
        if self.mix == "join" and any(isinstance(each, Source) and each.weight != 1 for each in self.train):
            raise ValueError("a set's weight needs `mix: interleave_under` or `interleave_over`")
        return self
