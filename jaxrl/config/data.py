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
    """As for `data.train`. `modelscope:owner/name` is a set on ModelScope."""
    subset: Text | None = None
    """A hub set's config, or a subfolder."""
    split: Text | None = None
    """Of a hub set, or the word in a folder's file names. A hub set's default is `train`, and for `data.eval`
    `test`."""
    folder: Text | None = None
    """A folder within the set."""
    layout: Literal["auto", "alpaca", "sharegpt", "text"] = "auto"
    """`alpaca`, `sharegpt` or `text` reads that layout's columns only. Plain text is in `response`."""
    columns: dict[Column, Text | None] = {}
    """From `prompt`, `query`, `response`, `history`, `messages`, `system`, `tools`, `images`, `chosen` and `rejected`
    to the set's own names. `null` leaves one out."""
    tags: dict[RoleTag, Text] = {}
    """The set's own `role_tag`, `content_tag`, `user_tag`, `assistant_tag`, `observation_tag`, `function_tag` and
    `system_tag`."""
    max_rows: PositiveInt | None = None
    """The first so many."""
    sample_rows: PositiveInt | None = None
    """So many at random, repeating rows if the set has fewer. It comes before `max_rows`."""
    weight: PositiveFloat = 1.0
    """Its share when sets are interleaved."""

    @model_validator(mode="after")
    def _columns_have_a_layout(self) -> Self:
        if (
            self.layout == "auto"
            and "prompt" not in self.columns
            and self.columns.keys() & {"query", "response", "history"}
        ):
            raise ValueError("columns must name `prompt` too, or give a `layout`")
        return self


def _form(entry: Any) -> str:
    return "as settings" if isinstance(entry, dict | Source) else "as a path"


Entry = Annotated[Annotated[Text, Tag("as a path")] | Annotated[Source, Tag("as settings")], Discriminator(_form)]
Sources = Annotated[list[Entry], OneOrMany]


class DataConfig(Section):
    train: Annotated[Sources, Field(min_length=1)]
    """A file, a folder, a hub id, `file.py:function`, or a set's settings, which the next table lists. Or a list of
    these."""
    eval: Sources | None = None
    """Held-out rows, in the same forms."""
    eval_size: NonNegativeInt | Share = 0
    """Or the number of rows to hold out of `data.train`. Below 1, it is a share of them."""
    dataset_info: Text | None = None
    """LLaMA-Factory's `dataset_info.json`. `data.train` and `data.eval` are then names in it."""
    mix: Literal["join", "interleave_under", "interleave_over"] = "join"
    """Or `interleave_under` or `interleave_over`; see [several sets](data.md#several-sets)."""
    streaming: bool = False
    """Reads rows as they are needed, and keeps none. It needs `train.steps`."""
    encoding: Auto | Annotated[Text, AfterValidator(_is_a_codec)] = "auto"
    """Of text files with no byte-order mark, such as `gbk`. `auto` is UTF-8."""
    delimiter: Auto | Literal[",", ";", "|", "tab"] = "auto"
    """Of tables: a comma, a semicolon, a vertical bar or `tab`."""
    chat_template: Text = "auto"
    """The tokenizer's template, the name of one of its additional ones or of
    [LLaMA-Factory's](from-llama-factory.md#templates), or `none` for raw text."""
    raw_strings: bool = False
    """As in TRL: a `prompt` that is a string is raw text, and only messages take the template."""
    system: Text | None = None
    """The system turn of rows that have none."""
    enable_thinking: bool | None = None
    """`true` or `false`, for a template that takes it, as Qwen3's does. A row's `chat_template_kwargs` may set its
    own."""
    max_prompt_tokens: PositiveInt | Auto = "auto"
    """With the template. `auto` is 512 beside the images' for the algorithms that sample, and no limit for the
    others."""
    max_tokens: PositiveInt | Auto = "auto"
    """A prompt with its answer, for `sft`, `reward` and `dpo`. `auto` is 2,048 beside the images'. A row above either
    limit is bad; it is never cut."""
    image_dir: Text | None = None
    """Where images' relative paths start."""
    max_image_pixels: PositiveInt | Auto = "auto"
    """The most that a tower gets of one [image](vision.md#size). `auto` is the model's own limit, but 768 x 768 for
    Qwen's."""
    on_bad_row: Literal["skip", "error"] = "skip"
    """Or `error`."""

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.eval and self.eval_size:
            raise ValueError("give eval or eval_size, not both")
        if self.streaming and 0 < self.eval_size < 1:
            raise ValueError("eval_size must be a number of rows, since the length of a stream is not known")
        if self.mix == "join" and any(isinstance(each, Source) and each.weight != 1 for each in self.train):
            raise ValueError("a set's weight needs `mix: interleave_under` or `interleave_over`")
        return self
