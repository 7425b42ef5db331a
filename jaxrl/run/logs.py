"""A run's JSON-lines logs. They only grow while it trains, and a resume cuts them back to its checkpoint."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxrl.data.chat.messages import MARK, Message
from jaxrl.errors import log
from jaxrl.formats.files import Record, as_lines, flush_to_disk, write_text
from jaxrl.run.figures import has_error

KEPT_CHARACTERS = 750  # at either end of a shortened completion
COUNTS = ("turns", "tool_calls", "tool_errors")  # of an episode


@dataclass(frozen=True)
class Log:
    """A JSON-lines file. Readers pass over a damaged line, and a last line that a kill left unfinished."""

    path: Path
    is_sound: Callable[[Record], bool] = bool

    def append(self, records: Iterable[Record]) -> None:
        size = self.path.stat().st_size if self.path.exists() else 0
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(as_lines(records))
        except OSError:
            with suppress(OSError):  # half a line on a full disk would spoil the next one
                os.truncate(self.path, size)
            raise

    def read(self) -> Iterator[Record]:
        return (record for _, record in self._lines() if record)

    def follow(self) -> Callable[[], Iterator[Record]]:
        """A function that yields the records which were added since its last call."""
        position = 0

        def read_new() -> Iterator[Record]:
            nonlocal position
            for line, record in self._lines(position):
                position += len(line)
                if record:
                    yield record

        return read_new

    def warn_of_damage(self, outcome: str = "left out") -> None:
        if damaged := [number for number, (_, record) in enumerate(self._lines(), 1) if record is None]:
            more = f", as are {len(damaged) - 1} more" if damaged[1:] else ""
            log.warning(f"{self.path}, line {damaged[0]} is damaged and is {outcome}{more}.")

    def keep(self, is_kept: Callable[[Record], bool]) -> None:
        """Removes the other records, and moves damaged lines to a file beside this one."""
        size, last_kept, position, damaged = 0, 0, 0, []
        for line, record in self._lines():
            position += len(line)
            if record is None:
                damaged.append(line)
            elif record and is_kept(record):
                size, last_kept = size + len(line), position
        if damaged:
            aside = self.path.with_suffix(".damaged")
            self.warn_of_damage(f"moved to {aside.name}")
            with aside.open("ab") as file:
                file.writelines(damaged)
        if size == last_kept:
            self.path.touch()
            os.truncate(self.path, size)
        else:
            write_text(self.path, as_lines(filter(is_kept, self.read())))

    def _lines(self, position: int = 0) -> Iterator[tuple[bytes, Record | None]]:
        """Each whole line with its record, which is empty for a blank line and None for a damaged one."""
        if self.path.exists():
            with self.path.open("rb") as file:
                file.seek(position)
                yield from ((line, self._parse(line) if line.strip() else {}) for line in file if line.endswith(b"\n"))

    def _parse(self, line: bytes) -> Record | None:
        with suppress(ValueError, RecursionError):
            if isinstance(record := json.loads(line), dict) and self.is_sound(record):
                return record
        return None


class MetricsLog(Log):
    """metrics.jsonl. A step's line waits in a file of its own for the figures of that step's evaluation."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, _is_metrics)

    @property
    def _pending(self) -> Log:
        return Log(self.path.with_suffix(".pending"), _is_metrics)

    def hold(self, row: Record) -> None:
        """Puts the line on the disk, where a resume finds it, until `release`."""
        write_text(self._pending.path, as_lines([row]))

    def release(self, evaluation: Record | None = None) -> None:
        """Appends the line that is held, if any."""
        if self._pending.path.exists():
            self.append([row | (evaluation or {}) for row in self._pending.read()])
            flush_to_disk(self.path)
            self._pending.path.unlink()

    def add_evaluation(self, step: int, evaluation: Record) -> None:
        if not self._pending.path.exists():  # a resume makes up for the evaluation of its checkpoint's step
            for row in [row for row in self.read() if row["step"] == step]:
                self.hold(row)
            self.keep(lambda row: row["step"] != step)
        self.release(evaluation)

    def cut(self, step: int) -> None:
        """Leaves the lines up to `step`, with one that a kill left waiting."""
        self.keep(lambda row: row["step"] <= step)
        logged = {row["step"] for row in self.read()}
        if any(row["step"] == step and step not in logged for row in self._pending.read()):
            self.release()
        self._pending.path.unlink(missing_ok=True)


def shortened(text: str) -> str:
    """A long completion without its middle. Its end stays, since the answer is usually there."""
    if (extra := len(text) - 2 * KEPT_CHARACTERS) < 100:
        return text
    return f"{text[:KEPT_CHARACTERS]}\n[... {extra:,} characters left out ...]\n{text[-KEPT_CHARACTERS:]}"


def shortened_message(message: Message) -> Message:
    """A message with each long text in it shortened. The marks of its images stay."""

    def short(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: short(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(short, value))
        return shortened(value) if isinstance(value, str) else value

    if message["role"] == "assistant":
        return short(message)
    return message | {"content": MARK.join(map(shortened, message["content"].split(MARK)))}


def is_sample(record: Record) -> bool:
    """Whether a record is one of samples.jsonl or eval_samples.jsonl: a completion, or a row's loss."""
    prompt, figures = (
        record.get("prompt"),
        ("kl", "length", "eos", "weight", "sample", *COUNTS, *filter(has_error, record)),
    )
    has_prompt = isinstance(prompt, str) or (_is_list_of(prompt, dict) and bool(prompt))
    has_result = isinstance(record.get("completion"), str) or "loss" in record
    has_types = all(_is_figure(record.get(name)) for name in figures) and _is_list_of(record.get("thumbnails", []), str)
    return isinstance(record.get("step"), int) and has_prompt and has_result and has_types and _has_sound_turns(record)


def is_bad_row(record: Record) -> bool:
    return isinstance(record.get("file"), str) and isinstance(record.get("row"), int)


def _has_sound_turns(record: Record) -> bool:
    episodes = (x for x in (record, record.get("best"), record.get("worst")) if isinstance(x, dict) and "messages" in x)
    return all(_is_list_of(x["messages"], dict) and all(map(_is_message, x["messages"])) for x in episodes)


def _is_message(message: Record) -> bool:
    has_texts = isinstance(message.get("role"), str) and isinstance(message.get("content"), str)
    return has_texts and _is_list_of(message.get("tool_calls", []), dict) and _is_figure(message.get("reward"))


def _is_metrics(record: Record) -> bool:
    return isinstance(record.get("step"), int) and "seconds" in record and all(map(_is_figure, record.values()))


def _is_figure(value: Any) -> bool:
    return isinstance(value, int | float | None)


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)
