"""The checksums of a checkpoint's files. The ranks share that work, and each uses several threads."""

import os
import re
import zlib
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from jaxrl.formats.files import flush_to_disk
from jaxrl.formats.stores import in_threads

Checksums = dict[str, int]  # by a file's name within its checkpoint
OnRanks = Callable[[Callable[[int, int], Any]], Future[list[Any]]]  # as `Engine.on_ranks`

WRITER = re.compile(r"\w+/(?:rank-|ocdbt\.process_)(\d+)")  # a shard's name has the rank that wrote it


def alone(task: Callable[[int, int], Any]) -> Future[list[Any]]:
    """Stands in for the ranks where there is no engine."""
    (done := Future[list[Any]]()).set_result([task(0, 1)])
    return done


def file_names(folder: Path) -> list[str]:
    """Every file below a folder. Unlike `rglob`, it bears a folder that another thread or rank renames meanwhile."""
    return sorted(Path(top, name).relative_to(folder).as_posix() for top, _, names in os.walk(folder) for name in names)


def checksums_of(folder: Path, names: Collection[str]) -> Checksums:
    """The CRC-32 of each of these files that exists."""
    present = [name for name in names if (folder / name).is_file()]
    return dict(zip(present, in_threads(_checksum, (folder / name for name in present)), strict=True))


def checksum_own_shards(folder: Path, rank: int, ranks: int) -> Checksums:
    """A rank's task after a save. It reads only what it has just written, which its host may still have in memory."""
    own = [name for name in file_names(folder) if (writer := WRITER.match(name)) and int(writer[1]) % ranks == rank]
    in_threads(flush_to_disk, (folder / name for name in own))
    return checksums_of(folder, own)


def checksum_share(folder: Path, names: Sequence[str], rank: int, ranks: int) -> Checksums:
    """A rank's task before a restore. The files are dealt out by size, since other ranks may have written them."""
    sizes = {name: (folder / name).stat().st_size for name in names if (folder / name).is_file()}
    return checksums_of(folder, sorted(sizes, key=sizes.__getitem__, reverse=True)[rank::ranks])


def _checksum(path: Path) -> int:
    """A file's CRC-32. Orbax itself restores a flipped bit without noticing."""
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
