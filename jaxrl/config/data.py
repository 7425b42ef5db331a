"""The `data` section."""

from typing import Annotated, Any, Literal, Self

from pydantic import Discriminator, Field, NonNegativeInt, PositiveFloat, PositiveInt, Tag, model_validator

from jaxrl.config.fields import Auto, Encoding, Keywords, OneOrMany, Section, Share, Text
from jaxrl.config.user_code import FROM_PYTHON

AUTO_TOKENS = {"max_prompt_tokens": 512, "max_tokens": 2048}  # beside the images'
# How a row becomes a prompt. A trained model records them, so that `jaxrl generate` and `jaxrl score` ask it alike.
PROMPT_SETTINGS = {"chat_template", "chat_template_kwargs", "enable_thinking", "raw_strings", "system"}
Column = Literal[
    "prompt", "query", "response", "history", "messages", "system", "tools", "images", "chosen", "rejected", "kto_tag"
]
RoleTag = Literal[
    "role_tag", "content_tag", "user_tag", "assistant_tag", "observation_tag", "function_tag", "system_tag"
]


def is_template_file(chat_template: str) -> bool:
    """Whether a value of data.chat_template is a path. Its form alone tells, so no file can pass for a name."""
    return "/" in chat_template or chat_template.lower().endswith((".jinja", ".jinja2", ".j2", ".json", ".txt"))


class Source(Section):
    """One set of `data.train` or `data.eval`."""

    path: Text
    """Where the set is: a file, a folder or a glob, which may be on an [object store](hubs.md#object-stores), a hub
    id, `modelscope:owner/name`, `file.py:function`, or a name in `data.dataset_info`."""
    subset: Text | None = None
    """The subset to read: the name of a hub set's config, or a subfolder of a local set. `null` reads the default."""
    split: Text | None = None
    """The split to read: a hub set's split, or a word in a folder's file names. `null` reads all of a folder. Of a hub
    set it reads `train`, or `test` for `data.eval`."""
    folder: Text | None = None
    """The folder within the set that holds its files. `null` is the top of the set."""
    layout: Literal["auto", "alpaca", "sharegpt", "text"] = "auto"
    """The layout of the rows. `auto` finds it from each row's keys. `alpaca`, `sharegpt` and `text` read only that
    layout's columns; for `text`, `columns.response` names the column of the text."""
    columns: dict[Column, Text | None] = {}
    """The set's names for its columns, under the keys `prompt`, `query`, `response`, `history`, `messages`, `system`,
    `tools`, `images`, `chosen`, `rejected` and `kto_tag`. A name of `null` leaves that column out."""
    tags: dict[RoleTag, Text] = {}
    """The set's names for a message's keys, under `role_tag` and `content_tag`, and for its roles, under `user_tag`,
    `assistant_tag`, `observation_tag`, `function_tag` and `system_tag`."""
    max_rows: PositiveInt | None = None
    """The most rows to take, from the start of the set. `null` takes all."""
    sample_rows: PositiveInt | None = None
    """The number of rows to draw at random, with repeats if the set has fewer. `max_rows` applies to the result. `null`
    keeps the set as it is."""
    weight: PositiveFloat = 1.0
    """How often a row is drawn from this set, relative to the other sets' weights, when `data.mix` interleaves them."""

    @property
    def name(self) -> str:
        """What messages call the set."""
        return self.path

    @property
    def is_from_python(self) -> bool:
        """Whether its rows are an argument of `train` or `evaluate`, which a file or a run folder cannot hold."""
        return self.path.startswith(FROM_PYTHON)

    @model_validator(mode="after")
    def _columns_have_a_layout(self) -> Self:
        needs_prompt = self.layout == "auto" and self.columns.keys() & {"query", "response", "history"}
        if needs_prompt and "prompt" not in self.columns:
            raise ValueError("columns must name `prompt` too, or give a `layout`")
        return self


class MemorySource(Source):
    """A set that Python hands over. A record of the config has its settings, and not its rows."""

    rows: Any = Field(exclude=True, repr=False)

    @property
    def name(self) -> str:
        """The argument that held it."""
        return self.path.rpartition(":")[2]

    def __eq__(self, other: object) -> bool:
        return self is other  # data frames compare cell by cell


BY_FORM = Discriminator(lambda entry: "as settings" if isinstance(entry, dict | Source) else "as a path")
Entry = Annotated[Annotated[Text, Tag("as a path")] | Annotated[Source, Tag("as settings")], BY_FORM]
Sources = Annotated[list[Entry], OneOrMany]


class DataConfig(Section):
    train: Sources = []
    """The training data: a file, a folder, a glob, a store's URL, a hub id, `file.py:function`, or a set's settings
    (`data.train.N.*`). A list of these gives several sets. It is required, unless `rollout.environment`
    [gives the prompts](data.md#episodes)."""
    eval: Sources | None = None
    """The held-out data, in any form that `data.train` takes. With `null`, only `data.eval_size` holds rows out."""
    eval_size: NonNegativeInt | Share = 0
    """The number of rows to hold out of `data.train`, in place of `data.eval`. Below 1 it is a share of the rows, and 0
    holds out none. In a job without `data.train`, it is the number of held-out episodes."""
    dataset_info: Text | None = None
    """The path of LLaMA-Factory's `dataset_info.json`, or of its folder. `data.train` and `data.eval` are then names in
    it. With `null` they are paths."""
    mix: Literal["join", "interleave_under", "interleave_over"] = "join"
    """How [several training sets](data.md#several-sets) are combined. `join` concatenates them. `interleave_under`
    draws each row's set by weight until one set has run out, and `interleave_over` until each has."""
    streaming: bool = False
    """Whether rows are read as the steps need them, and not all before the run. `true` needs `train.steps`."""
    encoding: Auto | Encoding = "auto"
    """The encoding of text files that have no byte-order mark: a Python codec, such as `gbk` or `cp1252`, or `auto` for
    UTF-8."""
    delimiter: Auto | Literal[",", ";", "|", "tab"] = "auto"
    """The delimiter of CSV and TSV files: a comma, a semicolon, a vertical bar or `tab`. `auto` finds it from the
    header."""
    chat_template: Text = "auto"
    """The chat template. `auto` is the tokenizer's, and `none` gives raw text. A value with a slash, or that ends
    in `.jinja`, `.jinja2`, `.j2`, `.json` or `.txt`, is a [file](chat-templates.md#a-template-from-a-file). Any other
    names one of the tokenizer's additional templates, or one of [LLaMA-Factory's](from-llama-factory.md#templates)."""
    raw_strings: bool = False
    """Whether a `prompt` that is a string is raw text, with no chat template, as in TRL. With `false` it is a user's
    turn."""
    system: Text | None = None
    """The system prompt for rows that have none. `null` leaves that to the chat template."""
    enable_thinking: bool | None = None
    """Whether the model thinks first, for a chat template that takes this switch, as Qwen3's does. `null` keeps the
    template's default. A row's `chat_template_kwargs` overrides it."""
    chat_template_kwargs: Keywords = {}
    """Further variables for the chat template, such as `{reasoning_effort: low}`. A row's column of this name overrides
    them."""
    keep_thoughts: bool = False
    """Whether the thoughts of a conversation's earlier turns are trained under a chat template that
    [drops them](chat-templates.md#thoughts), as Qwen3's does. With `false` the tokens are the template's."""
    max_prompt_tokens: PositiveInt | Auto = "auto"
    """The most tokens in a prompt, with its template. A longer row is bad, and is never cut. `auto` is 512 plus the
    images' tokens for the algorithms that sample, and no limit for the others."""
    max_tokens: PositiveInt | Auto = "auto"
    """The most tokens in a prompt and its completion together, for the algorithms that sample nothing. A longer row is
    bad, and is never cut. `auto` is 2,048 plus the images' tokens."""
    image_dir: Text | None = None
    """The folder or store's URL that relative paths of images start from. `null` is the data file's folder. The
    working folder is tried next."""
    max_image_pixels: PositiveInt | Auto = "auto"
    """The most pixels that the vision encoder gets of one [image](vision.md#size). `auto` is the model's limit, but 768
    x 768 for Qwen's models."""
    on_bad_row: Literal["skip", "error"] = "skip"
    """What a [bad row](data.md#bad-rows) does. `skip` leaves it out and lists it in `bad_rows.jsonl`. `error` stops the
    run."""
    accept_changes: bool = False
    """Whether a resume goes on with rows that [have changed](data.md#when-the-rows-change). With `false`, only bad rows
    may be mended. The run does not record it, so it holds for one start."""

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.eval and self.eval_size:
            raise ValueError("give eval or eval_size, not both")
        if self.streaming and 0 < self.eval_size < 1:
            raise ValueError("eval_size must be a number of rows, since the length of a stream is not known")
        if self.mix == "join" and any(isinstance(entry, Source) and entry.weight != 1 for entry in self.train):
            raise ValueError("a set's weight needs `mix: interleave_under` or `interleave_over`")
        return self
