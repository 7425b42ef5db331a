"""The entries of `rewards`. The key that an entry has says which kind it is."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    field_validator,
    model_validator,
)

from jaxrl.config.fields import HidesUrls, Keywords, Quantization, Section, Text, Url, leaves
from jaxrl.config.user_code import UserFunction

# The end of a dotted key. The items of a list go by the list's name.
SECRET_NAME = re.compile(
    r"(\.token|(access|api|auth|bearer|hf)[-_]?token|(api|access|secret)[-_]?keys?|secret|password|authorization)"
    r"(\.\d+)*$",
    re.IGNORECASE,
)
SECRET_HEADER = re.compile(r"^Bearer \S+$|(?i:\bauthorization: *(bearer|basic) +[^\s$])")


def _holds_no_secret(args: dict[str, Any]) -> dict[str, Any]:
    for name, value in leaves("", args):
        if isinstance(value, str) and (SECRET_NAME.search(name) or SECRET_HEADER.search(value)):
            advice = "Let a function read it from the environment, and a judge from its token_env"
            raise ValueError(f"would put {name[1:]} in the run folder. {advice}")
    return args


Arguments = Annotated[Keywords, AfterValidator(_holds_no_secret), HidesUrls, Field(repr=False)]
MATH_TIMEOUT = 1.0  # seconds


class Weighted(Section):
    weight: float = 1.0
    """The factor on this reward in the sum of all rewards. It may be negative."""

    @property
    def is_pairwise(self) -> bool:
        return False


class FunctionReward(Weighted):
    function: UserFunction
    """The Python function that scores completions: `file.py:name`, `package.module:name`, or from Python any
    callable."""
    args: Arguments = {}
    """Further keyword arguments for a `function`, such as `{tolerance: 0.01}`. The run folder records them."""
    column: Text | None = None
    """The column with the ground truth, for `exact_match`, `final_number`, `math` or a `function` of
    [another tool](rewards.md#functions-of-verl-easyr1-and-openrlhf). A dot leads into a column, as in
    `reward_model.ground_truth`. `null` is `answer` for a built-in, and for a function its tool's column."""
    timeout: PositiveFloat = 600.0
    """The time limit, in seconds, on one call of a `function` or one request to a `url`, or on the CPU time that
    `math` takes for one completion."""
    overlap: bool = False
    """When a `function` is called. `false` calls it once with the whole batch, on the main thread. `true` calls it on
    another thread for each prompt's completions, [while the others are sampled](rewards.md#scoring-while-sampling)."""
    pairwise: bool = False
    """Whether a `function` [compares the two completions of a pair](rewards.md#pairwise-functions), and gives each the
    probability that it is the better one. It then gets pairs in evaluation too."""

    @property
    def is_pairwise(self) -> bool:
        return self.pairwise


class BuiltinReward(Weighted):
    builtin: Literal["exact_match", "final_number", "math", "regex", "length"]
    """A built-in reward. `exact_match` compares the completion with a column, and `final_number` compares their final
    numbers. [`math`](rewards.md#maths) asks whether their answers are equivalent. `regex` looks for `pattern`. `length`
    penalises the distance from `tokens`."""
    column: Text | None = None
    pattern: Text | None = None
    """The regular expression that the built-in `regex` looks for, anywhere in a completion."""
    tokens: PositiveInt | None = None
    """The target length of a completion for the built-in `length`, in tokens, with the stop token."""
    timeout: PositiveFloat = MATH_TIMEOUT

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"is not a regular expression: {error}") from None
        return pattern

    @model_validator(mode="after")
    def _has_its_own_setting(self) -> Self:
        setting = {"regex": "pattern", "length": "tokens"}.get(self.builtin, "column")
        for name in ("column", "pattern", "tokens"):
            if name != setting and getattr(self, name):
                raise ValueError(f"{self.builtin} takes `{setting}`, not `{name}`")
        if setting != "column" and not getattr(self, setting):
            raise ValueError(f"{self.builtin} needs `{setting}`")
        if self.builtin != "math" and self.timeout != MATH_TIMEOUT:  # a run folder records the default for each
            raise ValueError(f"{self.builtin} takes no `timeout`")
        return self


class LearnedReward(Weighted):
    reads: Literal["auto", "chat", "plain", "pair", "completion"] = "auto"
    """What a reward `model` or `adapter` reads. `chat` is the conversation in its chat template, `plain` the turns as
    one text, `pair` the prompt and the completion as two segments, and `completion` the completion alone. `auto` is
    `chat` if it has a template and the job's text is not raw, and otherwise `plain`."""
    score_at: Literal["last", "eos"] = "last"
    """The token at which a reward `model` or `adapter` gives its score. `last` is the last token. `eos` is the last
    stop token, before any line break that the template adds."""


class ModelReward(LearnedReward):
    model: Text
    """The hub id, folder or URL of a reward model."""
    base: Text | None = None
    """The hub id, folder or URL of the base model, where the reward `model` is an adapter. `null` uses the base that
    the adapter names."""
    revision: Text | None = None
    """The branch, tag or commit of a reward `model` on the hub. `null` is the default branch."""
    label: Text | None = None
    """The label whose probability is the reward, where the reward `model` has several. `null` suits a model with one
    score."""
    quantization: Quantization | None = None
    """The format in which the weights of a reward `model` of a known family are held: `nf4`, `int8`, or `null` for no
    quantisation. An `adapter` shares the policy's base, and so its format."""


class AdapterReward(LearnedReward):
    adapter: Text
    """The hub id, folder or URL of a reward adapter, which goes onto the policy's base."""


class Service(Section):
    """The settings that a reward server shares with a judge."""

    example_url: ClassVar[str] = "http://127.0.0.1:8000/v1/score/evaluation"

    url: Url
    """The http or https address of a [reward server](rewards.md#servers)."""
    token_env: Text | None = None
    """The name of the environment variable that holds a reward server's bearer token. `null` sends no token."""
    timeout: PositiveFloat = 120.0
    retries: NonNegativeInt = 5
    """How many times a request to a reward server is repeated after a timeout, a failed connection, or status 408, 429
    or 5xx."""

    @field_validator("url")
    @classmethod
    def _is_an_address_and_no_more(cls, url: str) -> str:
        try:
            parts = urlsplit(url)
            is_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
        except ValueError:
            is_address = False
        if not is_address:
            raise ValueError(f"should look like {cls.example_url}")
        if "@" in parts.netloc:
            raise ValueError("holds a user's name or a password. Name the variable that holds a token in token_env")
        return url

    @field_validator("token_env")
    @classmethod
    def _names_a_variable(cls, name: str | None) -> str | None:
        if name and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError("should be the name of an environment variable, such as API_KEY, and not its value")
        return name


class UrlReward(Service, Weighted):
    special_tokens: bool = True
    """Whether the texts that go to a reward server keep their control tokens, such as those of the chat template."""
    concurrency: PositiveInt = 1
    """The most requests that are sent to a reward server at one time. Raise it for a server that answers several at
    once. Time in the server's queue counts towards each one's `timeout`."""


class JudgeConfig(Service):
    example_url = "http://127.0.0.1:8001/v1"

    url: Url
    """The base address of an OpenAI-style API, such as `http://127.0.0.1:8001/v1`."""
    token_env: Text | None = None
    """The name of the environment variable that holds the judge's API key. `null` sends none."""
    timeout: PositiveFloat = 300.0
    """The time limit, in seconds, on one request to the judge."""
    retries: NonNegativeInt = 5
    """How many times a request to the judge is repeated after a timeout, a failed connection, or status 408, 429 or
    5xx."""
    model: Text
    """The name by which the server knows the judge's model."""
    prompt: Text
    """The [rubric](judges.md#the-rubric): a text file, or the text itself. `{{answer}}` in it stands for a row's column
    `answer`."""
    pairwise: bool = False
    """`false` scores each completion alone. `true` [compares the two of a pair](judges.md#pairwise-judges) in both
    orders, to train XPO and online DPO, or for the [win rate](judges.md#the-win-rate) of any model."""
    max_score: PositiveFloat = 10.0
    """The top of the judge's scale, which starts at 0. The reward is the verdict divided by this. A pairwise judge has
    no scale."""
    concurrency: PositiveInt = 16
    """The most requests that are sent to the judge at one time."""
    args: Arguments = {}
    """Further fields of each request, such as `{max_tokens: 2048}`. `temperature` is 0 unless it is given here, and a
    field that is `null` is left out."""


class JudgeReward(Weighted):
    judge: JudgeConfig
    """A language model that [judges completions](judges.md) by a rubric. Its settings are under `rewards.N.judge`."""

    @property
    def is_pairwise(self) -> bool:
        return self.judge.pairwise


KINDS = ("function", "builtin", "model", "adapter", "url", "judge")


def _kind(reward: Any) -> str | None:
    keys = dict(reward) if isinstance(reward, dict | Section) else {}
    kinds = [kind for kind in KINDS if kind in keys]
    return f"{kinds[0]} reward" if len(kinds) == 1 else None


RewardConfig = Annotated[
    Annotated[FunctionReward, Tag("function reward")]
    | Annotated[BuiltinReward, Tag("builtin reward")]
    | Annotated[ModelReward, Tag("model reward")]
    | Annotated[AdapterReward, Tag("adapter reward")]
    | Annotated[UrlReward, Tag("url reward")]
    | Annotated[JudgeReward, Tag("judge reward")],
    Discriminator(
        _kind, custom_error_type="reward_kind", custom_error_message=f"should have one of the keys {', '.join(KINDS)}"
    ),
]
