"""From rows to tokenised prompts. A row that cannot be one is named and counted, never cut or guessed at."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from converters.errors import InputError
from jaxrl.config import DataConfig
from jaxrl.data.sources import Row, read_rows
from jaxrl.data.tokenizer import Message, Tokenizer
from jaxrl.engine import Ints

MAX_BAD_SHARE = 0.25
# Some templates, Qwen's among them, silently leave out a message of any other role.
ROLES = ("system", "user", "assistant", "tool", "developer", "ipython")
MEDIA_COLUMNS = ("image", "images", "video", "videos", "audio", "audios")


@dataclass(frozen=True)
class Example:
    row: Row
    prompt: str | list[Message]
    ids: Ints

    @property
    def columns(self) -> dict[str, Any]:
        """The rest of the row, for reward functions."""
        return {name: value for name, value in self.row.content.items() if name != "prompt"}


@dataclass(frozen=True)
class Dataset:
    examples: list[Example]
    bad_rows: list[Row]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for example in self.examples:
            digest.update(example.ids.tobytes() + json.dumps(example.columns, sort_keys=True).encode())
        return digest.hexdigest()


def as_messages(prompt: str | list[Message]) -> list[Message]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def read_dataset(key: str, files: Sequence[Path], config: DataConfig, tokenizer: Tokenizer) -> Dataset:
    template = None if config.chat_template == "none" else tokenizer.template(config.chat_template)
    dataset = Dataset([], [])
    for row in (row for file in files for row in read_rows(file)):
        try:
            prompt = _prompt_of(row)
            ids = _encode(prompt, template, tokenizer)
            if len(ids) > config.max_prompt_tokens:
                raise InputError(f"{len(ids)} tokens is above data.max_prompt_tokens ({config.max_prompt_tokens})")
            dataset.examples.append(Example(row, prompt, np.array(ids, np.int32)))
        except InputError as error:
            if config.on_bad_row == "error":
                raise InputError(f"{row}: {error}. Mend the row, or set data.on_bad_row=skip.") from None
            dataset.bad_rows.append(replace(row, content=None, problem=str(error)))

    bad, total = len(dataset.bad_rows), len(dataset.bad_rows) + len(dataset.examples)
    if not total:
        raise InputError(f"{key}: there are no rows in {', '.join(map(str, files))}.")
    if bad > MAX_BAD_SHARE * total:
        first = "".join(f"\n  {row}: {row.problem}" for row in dataset.bad_rows[:3])
        raise InputError(f"{key}: {bad} of {total} rows are bad; at most {MAX_BAD_SHARE:.0%} may be skipped.{first}")
    return dataset


def _prompt_of(row: Row) -> str | list[Message]:
    if row.problem:
        raise InputError(row.problem)
    if not isinstance(row.content, dict):
        raise InputError('a row should be an object such as {"prompt": "Hello"}')
    if "prompt" not in row.content:
        raise InputError(f"it has no key `prompt` (found: {', '.join(row.content) or 'none'})")
    for column in MEDIA_COLUMNS:
        if row.content.get(column):
            raise InputError(f"it has `{column}`, which a text model would not see")
    prompt = row.content["prompt"]
    if not isinstance(prompt, list):
        prompt = _text_of(prompt, "`prompt` should be text or a list of messages")
        if not prompt.strip():
            raise InputError("`prompt` is empty")
        return prompt
    if not prompt or not all(isinstance(turn, dict) and isinstance(turn.get("role"), str) for turn in prompt):
        raise InputError("`prompt` should be text, or a list of messages that each have `role` and `content`")
    for turn in prompt:
        if turn["role"] not in ROLES:
            raise InputError(f"the role {turn['role']!r} is not one of {', '.join(ROLES)}")
    if prompt[-1]["role"] == "assistant":
        raise InputError("`prompt` ends with the assistant's turn, so there is nothing to answer")
    return [turn | {"content": _content_of(turn)} for turn in prompt]


def _content_of(message: Message) -> str:
    content, problem = message.get("content"), "a message's `content` should be text"
    if content is None and message.get("tool_calls"):
        return ""
    if isinstance(content, list):
        return "".join(_text_of(part.get("text") if isinstance(part, dict) else part, problem) for part in content)
    return _text_of(content, problem)


def _text_of(value: object, problem: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise InputError(problem)
    try:
        return str(value).encode().decode()
    except UnicodeEncodeError:
        raise InputError("its text holds half of a surrogate pair, probably a cut emoji") from None


def _encode(prompt: str | list[Message], template: str | None, tokenizer: Tokenizer) -> list[int]:
    if template:
        ids = tokenizer.encode_chat(as_messages(prompt), template, add_generation_prompt=True)
    elif isinstance(prompt, str):
        ids = tokenizer.encode_raw(prompt)
    else:
        raise InputError("`prompt` is a list of messages, but data.chat_template is none")
    if not ids:
        raise InputError("`prompt` has no tokens")
    return ids
