"""A user's class of environments: what it offers, and the instances that wait for another episode."""

import copy
import inspect
from collections import deque
from dataclasses import dataclass
from typing import Any, cast

from jaxrl.config.user_code import Function, instance_problem, without_partials
from jaxrl.config.user_code.loaded import LoadedFunction
from jaxrl.config.user_code.locations import definition_of
from jaxrl.data.chat.layouts import IMAGE_COLUMNS
from jaxrl.data.examples import Example
from jaxrl.errors import InputError, warn_once
from jaxrl.rewards.lazy_image import LazyImage
from jaxrl.rollout.environments.base import EnvironmentFault
from jaxrl.rollout.environments.threads import MainThread, Worker
from jaxrl.rollout.environments.tools import Tool

COLUMN = "environment"  # picks one of several factories
NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
USE_GYM = "If `step` answers each turn, set rollout.environment_api=gym."
USE_TRL = "If its methods are tools, set rollout.environment_api=trl."


@dataclass
class Instance:
    """A user's object, with the worker that makes it and calls its methods."""

    worker: Worker | MainThread
    value: Any = None  # until it is made
    is_reusable: bool = True


class Factory:
    def __init__(self, loaded: LoadedFunction, is_gym: bool, is_picked: bool) -> None:
        """`is_picked` says that it is one of several, which a row's column picks from."""
        self.loaded, self.is_gym, self._is_picked = loaded, is_gym, is_picked
        self.methods: list[Tool] = []
        self.gives_rewards = is_gym
        self.idle = deque[Instance]()
        self._last_made: object = None
        self._reset_keywords = set[str](), True  # a gym function's instances are first seen in an episode
        inner = without_partials(loaded.function)
        if inspect.isclass(inner) and is_gym:
            self.check(inner)
            self._reset_keywords = _keywords_of(cast(Any, inner).reset)
        elif problem := instance_problem(inner):  # one that can be called, which the config took for a function
            raise InputError(f"{loaded.key} {problem}.")

    def check(self, kind: type, made: object = None) -> None:
        """Requires the methods of its form, on an instance if one has been `made`, or else on the class."""
        owner, named = kind if made is None else made, f"{self.loaded.key}: {kind.__name__}{definition_of(kind)}"
        if inspect.isclass(made):
            raise InputError(f"{self.loaded.key}: {self.loaded.name} returned a class. Return an instance of it.")
        if not callable(getattr(owner, "reset", None)):
            raise InputError(f"{named} has no method `reset`, which starts each episode.")
        if self.is_gym and not callable(getattr(owner, "step", None)):
            raise InputError(f"{named} has no method `step`, which the gym form needs. {USE_TRL}")
        if self.is_gym and hasattr(kind, "get_reward"):
            warn_once(f"{named} has `get_reward`, which the gym form does not call. Its rewards come from `step`.")

    def note(self, made: object) -> None:
        """Warns of a factory such as `lambda: shop`. It is not refused, since an instance may have no state."""
        if made is self._last_made:
            warn_once(
                f"{self.loaded.key}: {self.loaded.name} returns the same instance each time, so episodes that run side "
                "by side share its state. Have it make a new one."
            )
        self._last_made = made

    def read_methods(self, made: Any) -> None:
        """Finds the tools of TRL's form, in its order. They are listed on the class, so that no property is read."""
        names = [name for name, _ in inspect.getmembers(type(made), inspect.isfunction) if not name.startswith("_")]
        self.gives_rewards, self._reset_keywords = "get_reward" in names, _keywords_of(made.reset)
        advice = "Every public method is a tool, so start any other's name with _."
        advice += f" {USE_GYM}" if "step" in names else ""
        tools = [name for name in names if name not in ("reset", "get_reward")]
        self.methods = [Tool(self.loaded.key, getattr(made, name), name, advice) for name in tools]
        if "step" in names:
            warn_once(f"{self.loaded.key}: the model is offered {type(made).__name__}.step as a tool. {USE_GYM}")

    def reads_column(self, name: str) -> bool:
        names, takes_all = self._reset_keywords
        return takes_all or name in names or (self._is_picked and name == COLUMN)

    def reset_arguments(self, reset: Function, example: Example, seed: int) -> dict[str, Any]:
        """The columns that `reset` takes, as its own copy, and the seed unless the row has one."""
        names, takes_all = _keywords_of(reset)
        row = example.row.content
        unasked = {COLUMN} - names if self._is_picked else ()
        given = copy.deepcopy({x: row[x] for x in row if (takes_all or x in names) and x not in unasked})
        if given.get("seed") is None and ("seed" in names or (self.is_gym and takes_all)):
            given["seed"] = seed
        if "prompt" in names and "prompt" not in row:  # the data has another layout
            given["prompt"] = copy.deepcopy(example.prompt)
        for name in given.keys() & IMAGE_COLUMNS if example.dialogue.images else ():  # Pillow's, as rewards get them
            images = [file.open() if name in names else LazyImage(file) for file in example.dialogue.images]
            given[name] = images[0] if name == "image" else images
        if missing := [name for name in _required_by(reset) if name not in given]:
            raise EnvironmentFault(
                f"{self.loaded.key}: `reset`{definition_of(reset)} needs `{missing[0]}`, which is not a column of "
                f"{example.row}. Add it to the data, or give the argument a default."
            )
        return given


def _keywords_of(function: Function) -> tuple[set[str], bool]:
    """The names that a function takes, and whether it takes any other too."""
    parameters = inspect.signature(function).parameters.values()
    names = {x.name for x in parameters if x.kind in NAMED}
    return names, any(x.kind is x.VAR_KEYWORD for x in parameters)


def _required_by(function: Function) -> list[str]:
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()  # a decorator may supply some
    return [x.name for x in parameters if x.default is x.empty and x.kind in NAMED]
