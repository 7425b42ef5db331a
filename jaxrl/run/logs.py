"""The JSON-lines files of a run folder."""

import base64
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxrl.formats.files import write_text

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


def as_lines(records: Iterable[Record]) -> str:
    plain = ({name: _plain(value) for name, value in record.items()} for record in records)
    return "".join(json.dumps(record, ensure_ascii=False, default=_as_text) + "\n" for record in plain)


def _plain(value: Any) -> Any:
    """Python's value in place of NumPy's, and null in place of NaN, which is not JSON."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _as_text(value: object) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)
