"""A user's function as a tool: the schema that the model is shown, and the check of a call's arguments."""

import inspect
import sys
from collections.abc import Iterable
from typing import Any
from unittest.mock import patch

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from jaxrl.config.user_code import Function, name_of
from jaxrl.config.user_code.locations import definition_of
from jaxrl.errors import InputError

Schema = dict[str, Any]
NEEDS = "A tool needs a type hint for each argument, and a docstring that describes each under `Args:`."


class Tool:
    def __init__(self, key: str, function: Function, method: str | None = None, advice: str = "") -> None:
        """`method` names it on an environment's instance, if it is one of those. `advice` ends an error's message."""
        self.key, self.function, self.method = key, function, method
        unfit = f"{key}: {method or name_of(function)}{definition_of(function)} cannot be a tool"
        if inspect.isclass(function):
            raise InputError(f"{unfit}, since it is a class. If its methods are tools, give it as rollout.environment.")
        if not hasattr(function, "__name__"):
            raise InputError(f"{unfit}, since it is a {type(function).__name__}. Wrap it in a function. {NEEDS}")
        try:
            self.schema = _schema_of(function)
            parameters = inspect.signature(function).parameters.values()
        except Exception as error:  # a hint in quotes is evaluated, and may raise anything
            raise InputError(f"{unfit} ({str(error).rstrip('.!')}). {NEEDS} {advice}".strip()) from None
        if any(x.kind is x.POSITIONAL_ONLY and x.default is x.empty for x in parameters):
            raise InputError(f"{unfit}, since the model gives arguments by name. Remove the `/` from its signature.")
        self.name: str = self.schema["function"]["name"]
        self._validator = Draft202012Validator(_of_arguments(self.schema["function"]["parameters"], parameters))

    def problem_with(self, arguments: object) -> str | None:
        """What the model is told if its arguments do not fit the schema."""
        if not (error := best_match(self._validator.iter_errors(arguments))):
            return None
        where = f"{error.json_path.removeprefix('$').removeprefix('.')}: " if error.absolute_path else ""
        return f"Invalid arguments for {self.name}: {where}{error.message}"


def by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if (first := named.setdefault(tool.name, tool)) is not tool:
            both = " and ".join(f"{x.key}{definition_of(x.function)}" for x in (first, tool))
            raise InputError(f"Two tools are named {tool.name}, in {both}. Rename or remove one.")
    return named


def _schema_of(function: Function) -> Schema:
    from transformers.utils import chat_template_utils

    # It would import torch, which takes a JAX run seconds, only to see whether a hint is a tensor.
    with patch.object(chat_template_utils, "is_torch_available", lambda: sys.modules.get("torch"), create=True):
        return chat_template_utils.get_json_schema(function)


def _of_arguments(shown: Schema, parameters: Iterable[inspect.Parameter]) -> Schema:
    """The schema of the calls that a function takes. transformers shows *args and **kwargs as required arguments."""
    schema: Schema = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}
    for parameter in parameters:
        hinted = shown["properties"].get(parameter.name, {})
        if parameter.kind is parameter.VAR_KEYWORD:
            schema["additionalProperties"] = True  # people hint it both as the dict and as one value
        elif parameter.kind is not parameter.VAR_POSITIONAL:
            nullable = {"nullable": True} if parameter.default is None else {}
            schema["properties"][parameter.name] = _standard(hinted | nullable)
            schema["required"] += [parameter.name] if parameter.default is parameter.empty else []
    return schema


def _standard(shown: Schema) -> Schema:
    """What transformers writes for a type hint, as JSON Schema says it."""
    schema = dict(shown)
    types = [schema["type"]] if isinstance(schema.get("type"), str) else schema.get("type", [])
    if {"image", "audio"}.intersection(types):
        return {}
    if types == ["array"] and not any(isinstance(choice, list) for choice in schema.get("enum", [[]])):
        schema["items"] = schema.get("items", {}) | {"enum": schema.pop("enum")}  # the docstring's `(choices: ...)`
    if "prefixItems" in schema:
        schema["minItems"] = schema["maxItems"] = len(schema["prefixItems"])
    schema |= {key: _standard(schema[key]) for key in ("items", "additionalProperties") if key in schema}
    schema |= {key: list(map(_standard, schema[key])) for key in ("prefixItems", "anyOf") if key in schema}
    return {"if": {"type": "null"}, "else": schema} if schema.get("nullable") else schema
