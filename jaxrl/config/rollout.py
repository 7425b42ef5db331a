"""The settings of sampling, of vLLM servers, and of episodes with tools or an environment."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from jaxrl.config.fields import Auto, OneOrMany, Section, Text, Texts
from jaxrl.config.user_code import UserFunction

EPISODE_SETTINGS = {
    *("environment_api", "max_turns", "max_turn_tokens", "history", "environment_timeout"),
    *("tool_call_parser", "tool_timeout", "max_tool_output", "tool_concurrency"),
}
SERVER_SETTINGS = {"max_staleness", "server_timeout", "weights_dir"}
SERVER_URL = re.compile(r"(https?://(?:[\w.-]+|\[[\w:.]+\])(?::(\d+))?)(?:/v1)?/?")


def _without_paths(urls: list[str]) -> list[str]:
    """The servers' addresses, each once. Other clients take them with /v1, so that may follow."""
    matches = [match for url in urls if (match := SERVER_URL.fullmatch(url)) and int(match[2] or 0) < 2**16]
    if len(matches) < len(urls):
        raise ValueError("should be an address such as http://127.0.0.1:8000, or a list. A key goes in VLLM_API_KEY")
    return list(dict.fromkeys(match[1] for match in matches))


def _on_a_file_system(folder: str) -> str:
    if "://" in folder:
        raise ValueError("should be a folder on a file system, since a server reads the weights as files")
    return folder


class RolloutConfig(Section):
    max_new_tokens: PositiveInt = 64
    """The most tokens in a completion, its stop token included. In an [episode](agents.md#limits) it limits all that
    follows the prompt, the results of tools and the observations too."""
    temperature: NonNegativeFloat = 1.0
    """The sampling temperature. Every log-prob is taken at it too, the reference's included. 0 always takes the
    likeliest token, which `jaxrl generate` allows and training does not."""
    top_k: NonNegativeInt = 0
    """The number of likeliest tokens that are sampled from, or 0 for all. Log-probs stay those of the whole vocabulary,
    which biases the KL estimate."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of the probability, from the likeliest token down, that is sampled from, or 1 for all. Log-probs stay
    those of the whole vocabulary, which biases the KL estimate."""
    stop_ids: list[NonNegativeInt] = []
    """Token ids that end a completion, beside every EOS id of the tokenizer, `config.json` and
    `generation_config.json`."""
    stop: Texts = []
    """Strings that end a completion as an EOS token does. It keeps the token that completes the string."""
    missing_eos_penalty: NonNegativeFloat = 0.0
    """The amount that is taken from the score of a completion that the length limit cut."""
    overlong_buffer: NonNegativeInt = 0
    """The last tokens of `rollout.max_new_tokens`, over which DAPO's [overlong penalty](grpo.md#the-overlong-penalty)
    grows from 0 to `rollout.overlong_penalty`. 0 turns it off."""
    overlong_penalty: NonNegativeFloat = 1.0
    """The amount that is taken from the score of a completion that uses all of `rollout.overlong_buffer`."""
    batch_size: PositiveInt | Auto = "auto"
    """The slots of each device: the most completions that it decodes at one time, while the others wait. `auto` fits it
    to the memory. It does not change what is sampled. With `rollout.server`, it is the most requests that each server
    has at one time, and `auto` is 512."""

    server: Annotated[Texts, BeforeValidator(lambda x: [] if x is None else x), AfterValidator(_without_paths)] = []
    """The address of a [vLLM server](vllm.md) that samples in place of the engine, such as `http://127.0.0.1:8000`, or
    a list of several."""
    max_staleness: NonNegativeInt = 0
    """The most steps by which a server's sampling [runs ahead](vllm.md#overlap) of training. 0 is synchronous."""
    server_timeout: PositiveFloat = 600.0
    """The seconds for which a server may be [down or stalled](vllm.md#when-a-server-fails). If no other is left, the
    run then saves and stops."""
    weights_dir: Annotated[Text, AfterValidator(_on_a_file_system)] | None = None
    """The folder through which weights reach the servers, which must see it at the same path. `null` uses the run
    folder."""

    tools: Annotated[list[UserFunction], OneOrMany] = []
    """The functions that the model may [call](agents.md), each as `file.py:name`, `package.module:name`, or from Python
    any function."""
    environment: UserFunction | dict[str, UserFunction] | None = None
    """The class or factory of an [environment](agents.md#environments), named as a tool is. With a mapping of several,
    a row's `environment` column picks one."""
    environment_api: Literal["trl", "gym"] = "trl"
    """The form of `rollout.environment`. With `trl` its public methods are tools. With `gym` its `step` answers each
    turn."""
    max_turns: PositiveInt = 8
    """The most turns that the model takes in an episode. The calls of the last one are not run."""
    max_turn_tokens: PositiveInt | None = None
    """The most tokens in one turn of an episode. With `null`, only `rollout.max_new_tokens` limits it."""
    history: Literal["auto", "append", "rerender"] = "auto"
    """What the model reads of its [earlier turns](agents.md#templates-that-rewrite-earlier-turns). `append` keeps them
    as they were sampled. `rerender` writes them anew with the chat template, and trains a new sequence wherever that
    changes them. `auto` appends, and warns if the template would change them."""
    tool_call_parser: Literal["auto", "hermes", "qwen3_xml", "llama3_json", "glm45", "openai"] = "auto"
    """The [format](agents.md#formats-of-calls) in which the model writes calls, by vLLM's name for it: `hermes`,
    `qwen3_xml`, `llama3_json`, `glm45` or `openai`. `auto` is the one that the chat template writes."""
    tool_timeout: PositiveFloat = 60.0
    """The seconds after which a call of a tool is given up, and the model is shown an error."""
    environment_timeout: PositiveFloat = 600.0
    """The seconds after which the run stops if an environment's constructor, `reset`, `step`, `get_reward` or `close`
    has not returned."""
    max_tool_output: PositiveInt = 10_000
    """The most characters of a tool's result that the model is shown. A note takes the place of a longer one's
    middle."""
    tool_concurrency: PositiveInt = 256
    """The most calls of tools and environments that run at one time. With 1 they run on the main thread, as in TRL,
    which suits code that sets a signal, redirects `stdout` or shares a connection."""

    @property
    def has_episodes(self) -> bool:
        """Whether something answers the model's turns."""
        return bool(self.tools or self.environment)

    @property
    def has_observations(self) -> bool:
        """Whether an environment of the gym form answers the turns that have no call."""
        return bool(self.environment) and self.environment_api == "gym"

    def check_episodes(self) -> None:
        """Raises a ValueError for a setting that nothing would use. Python may give the tools after the settings."""
        if self.environment_api == "gym" and not self.environment:
            raise ValueError("rollout.environment_api is gym, and there is no rollout.environment")
        if not self.has_episodes and (idle := self.model_dump(include=EPISODE_SETTINGS, exclude_defaults=True)):
            raise ValueError(f"rollout.{next(iter(idle))} applies only with rollout.tools or rollout.environment")

    def without_server(self) -> Self:
        return self.model_copy(update={x: type(self).model_fields[x].default for x in ("server", *SERVER_SETTINGS)})

    @model_validator(mode="after")
    def _overlap_is_possible(self) -> Self:
        if self.max_staleness and not self.server:
            raise ValueError("max_staleness needs rollout.server, since the engine cannot sample while it trains")
        if self.max_staleness and self.tool_concurrency == 1:
            raise ValueError(
                "tool_concurrency is 1, which runs tools on the main thread, and with max_staleness that thread trains "
                "meanwhile. Set max_staleness to 0, or raise tool_concurrency"
            )
        return self

    @model_validator(mode="after")
    def _a_turn_fits(self) -> Self:
        if (self.max_turn_tokens or 0) > self.max_new_tokens:
            raise ValueError(
                f"max_turn_tokens is above max_new_tokens ({self.max_new_tokens}), which limits all of an episode's "
                "turns together. Raise max_new_tokens"
            )
        return self

    @model_validator(mode="after")
    def _the_penalty_has_a_buffer(self) -> Self:
        if self.overlong_buffer > self.max_new_tokens:
            raise ValueError(f"overlong_buffer is a part of max_new_tokens, so it is at most {self.max_new_tokens}")
        if self.overlong_penalty not in (0, 1) and not self.overlong_buffer:
            raise ValueError("overlong_penalty needs an overlong_buffer above 0")
        return self
