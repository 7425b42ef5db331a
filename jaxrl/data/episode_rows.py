"""Reads the rows of a job with tools or an environment. Its prompts show the tools, and `reset` may give the rest."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from jaxrl.data.chat.layouts import is_absent, read_dialogue
from jaxrl.data.chat.messages import PROMPT, Dialogue
from jaxrl.data.sources.columns import LAYOUTS
from jaxrl.data.sources.row import Row
from jaxrl.errors import warn_once

PROMPT_COLUMNS = (*LAYOUTS, "chosen")


class BlankRow(Row):
    def __str__(self) -> str:
        return "an episode without data"


def blank_rows(count: int) -> list[Row]:
    return [BlankRow("rollout.environment", number, {}) for number in range(1, count + 1)]


def has_prompt(row: Row) -> bool:
    return not all(is_absent(cell := row.fields.get(column)) or cell == [] for column in PROMPT_COLUMNS)


@dataclass(frozen=True)
class EpisodeRows:
    schemas: Callable[[dict[str, Any]], list[dict[str, Any]] | None]  # of a row's tools
    has_environment: bool

    def dialogue(self, row: Row) -> Dialogue:
        if not isinstance(row.fields, dict):
            return read_dialogue(row.fields)  # which says what a row should be
        fields = row.fields | {"prompt": ""} if self.has_environment and not has_prompt(row) else row.fields
        if not (tools := self.schemas(row.content)):
            return read_dialogue(fields, may_be_empty=self.has_environment)
        dialogue = read_dialogue(fields | {"tools": None}, may_be_empty=self.has_environment)
        if dialogue.tools or fields.get("tools"):
            warn_once("the rows have tools of their own. Prompts show those that the job can run, in their place.")
        return replace(dialogue, tools=tools, parts={**dialogue.parts, "tools": PROMPT})
