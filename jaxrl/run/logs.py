"""The JSON-lines files of a run folder."""

import base64
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxrl.formats.files import flush_to_disk, write_text

Record = dict[str, Any]


@dataclass(frozen=True)
class Log:
    path: Path

    def append(self, records: Iterable[Record]) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(as_lines(records))

    def read(self) -> Iterator[Record]:
        if self.path.exists():
            with self.path.open("rb") as file:
                # A kill can leave the last line unfinished.
                yield from (json.loads(line) for line in file if line.endswith(b"\n") and line.strip())

    def replace(self, records: Iterable[Record]) -> None:
        write_text(self.path, as_lines(records))

    def sync(self) -> None:
        flush_to_disk(self.path)


def as_lines(records: Iterable[Record]) -> str:
    return "".join(json.dumps(_plain(record), ensure_ascii=False, default=_as_text) + "\n" for record in records)


def _plain(record: Record) -> Record:
    """Python's own values in place of NumPy's, and null in place of NaN, which is not JSON."""
    values = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in record.items()}
    return {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in values.items()}


def _as_text(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
