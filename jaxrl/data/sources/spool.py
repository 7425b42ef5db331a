"""A store for the rows of a file, which moves to the disk as it grows."""

import hashlib
import pickle
import tempfile
import weakref
import zlib
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from jaxrl.data.sources.digests import ADDRESS, row_digest
from jaxrl.data.sources.row import Row
from jaxrl.errors import as_input_error

IN_MEMORY = 2**26  # bytes of one spool, above which it moves to a temporary file


class Spool(Sequence[Row]):
    """A copy of some rows for random access, which later edits to their files cannot change.

    Rows from a function may hold objects, whose repr does not say what is in them.
    """

    def __init__(self, name: str, rows: Iterable[Row], may_hold_objects: bool = False) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends, digest = array("q", [0]), hashlib.sha256()
        self.row_digests = array("I")  # 0 for a row that is bad as it is read
        self.holds_objects = False
        with as_input_error(f"{name} cannot be indexed", OSError, advice="Set TMPDIR, or data.streaming=true"):
            for row in rows:
                text = ascii(row.content)
                if has_objects := may_hold_objects and bool(ADDRESS.search(text)):
                    text, self.holds_objects = ADDRESS.sub("", text), True
                digest.update(encoded := text.encode())
                own = row_digest(row.content) if has_objects else zlib.crc32(encoded) or 1
                self.row_digests.append(0 if row.problem else own)
                try:
                    packed = pickle.dumps((row.file, row.number, row.content, row.problem))
                except (pickle.PicklingError, TypeError, AttributeError, RecursionError, OSError) as error:
                    problem = f"it holds a value that cannot be stored ({error})"  # it is from a function
                    packed = pickle.dumps((row.file, row.number, None, problem))
                self._ends.append(self._ends[-1] + self._file.write(packed))
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        self._file.seek(self._ends[index])
        return Row(*pickle.loads(self._file.read(self._ends[index + 1] - self._ends[index])))
