"""A store for the rows of a file, which moves to the disk as it grows."""

import hashlib
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from jaxrl.data.sources.row import Row
from jaxrl.errors import as_input_error

IN_MEMORY = 2**26  # bytes of one spool, above which it moves to a temporary file


class Spool(Sequence[Row]):
    """A copy of some rows for random access, which later edits to their files cannot change."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends, digest = array("q", [0]), hashlib.sha256()
        for row in rows:
            digest.update(ascii(row.content).encode())
            try:
                packed = pickle.dumps((row.file, row.number, row.content, row.problem))
            except (pickle.PicklingError, TypeError, AttributeError) as error:  # from a function
                packed = pickle.dumps((row.file, row.number, None, f"it holds a value that cannot be stored ({error})"))
            with as_input_error(f"{row.file} cannot be indexed", OSError, advice="Set TMPDIR, or data.streaming=true"):
                self._ends.append(self._ends[-1] + self._file.write(packed))
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        self._file.seek(self._ends[index])
        return Row(*pickle.loads(self._file.read(self._ends[index + 1] - self._ends[index])))
