"""The entries of `rewards`. The key that an entry has says which kind it is."""

import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Discriminator, NonNegativeInt, PositiveFloat, PositiveInt, Tag, field_validator, model_validator

from jaxrl.config.fields import Quantization, Section, Text

SECRET_IN_QUERY = re.compile(r"(key|token|secret|password|sig|signature|code|auth)=", re.IGNORECASE)


class Weighted(Section):
    weight: float = 1.0
    """The rewards are summed by weight."""


class FunctionReward(Weighted):
    function: Text
    """`file.py:name` or `package.module:name`."""
    timeout: PositiveFloat = 600.0
    """Seconds, for a function's call and for a server's request."""

    @field_validator("function")
    @classmethod
    def _names_a_function(cls, function: str) -> str:
        source, _, name = function.rpartition(":")
        if not source or not name.isidentifier():
            raise ValueError("should look like my_rewards.py:my_function or my_package.module:my_function")
        return function


class BuiltinReward(Weighted):
    builtin: Literal["exact_match", "final_number", "regex", "length"]
    """`exact_match`, `final_number`, `regex` or `length`."""
    column: Text | None = None
    """For `exact_match` and `final_number`."""
    pattern: Text | None = None
    """For `regex`."""
    tokens: PositiveInt | None = None
    """For `length`."""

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
        own = {"regex": "pattern", "length": "tokens"}.get(self.builtin, "column")
        for name in ("column", "pattern", "tokens"):
            if name != own and getattr(self, name):
                raise ValueError(f"{self.builtin} takes `{own}`, not `{name}`")
        if own != "column" and not getattr(self, own):
            raise ValueError(f"{self.builtin} needs `{own}`")
        return self


class LearnedReward(Weighted):
    reads: Literal["auto", "chat", "plain", "pair", "completion"] = "auto"
    """For a model or adapter: `chat`, `plain`, `pair` or `completion`."""
    score_at: Literal["last", "eos"] = "last"
    """Or `eos`."""


class ModelReward(LearnedReward):
    model: Text
    """A reward model's hub id or folder."""
    base: Text | None = None
    """Where `model` is an adapter: its base, in place of the one that it names."""
    revision: Text | None = None
    """A model's hub revision."""
    label: Text | None = None
    """For a model with several labels."""
    quantization: Quantization | None = None
    """`nf4` or `int8`, for a model of a known family. An adapter has its base's."""


class AdapterReward(LearnedReward):
    adapter: Text
    """A reward adapter for the policy's base."""


class UrlReward(Weighted):
    url: Text
    """A reward server."""
    token_env: Text | None = None
    """The environment variable with a server's bearer token."""
    timeout: PositiveFloat = 120.0
    retries: NonNegativeInt = 5
    """For each request."""
    special_tokens: bool = True
    """Whether a server's texts have control tokens."""

    @field_validator("url")
    @classmethod
    def _is_an_address_and_no_more(cls, url: str) -> str:
        try:
            parts = urlsplit(url)
            is_address = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_address = False
        if not is_address:
            raise ValueError("should look like http://127.0.0.1:8000/v1/score/evaluation")
        if "@" in parts.netloc or SECRET_IN_QUERY.search(parts.query):
            raise ValueError("holds a secret, which the run folder would record. Name its variable in token_env")
        return url

    @field_validator("token_env")
    @classmethod
    def _names_a_variable(cls, name: str | None) -> str | None:
        if name and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
            raise ValueError("should be the name of an environment variable, such as API_KEY, and not its value")
        return name


KINDS = ("function", "builtin", "model", "adapter", "url")


def _kind(reward: Any) -> str | None:
    keys = dict(reward) if isinstance(reward, dict | Section) else {}
    kinds = [kind for kind in KINDS if kind in keys]
    return f"{kinds[0]} reward" if len(kinds) == 1 else None


RewardConfig = Annotated[
    Annotated[FunctionReward, Tag("function reward")]
    | Annotated[BuiltinReward, Tag("builtin reward")]
    | Annotated[ModelReward, Tag("model reward")]
    | Annotated[AdapterReward, Tag("adapter reward")]
    | Annotated[UrlReward, Tag("url reward")],
    Discriminator(
        _kind, custom_error_type="reward_kind", custom_error_message=f"should have one of the keys {', '.join(KINDS)}"
    ),
]
