"""Finds where each set of data.train or data.eval is: in which files, on a hub, or in dataset_info.json."""

import os
import re
from itertools import chain, product
from pathlib import Path

from jaxrl.config.data import DataConfig, MemorySource, Source
from jaxrl.data.locations import Location, files_in, is_file, is_folder, location_of, split_glob
from jaxrl.data.sources.dataset_info import DATASET_INFO, MODELSCOPE, registered_source
from jaxrl.data.sources.memory_rows import require_rows
from jaxrl.errors import InputError, warn_once

DATA_FILE = re.compile(r"\.((nd)?jsonl?|[ct]sv|parquet|arrow)(\.gz)?$", re.IGNORECASE)
WORKBOOK = re.compile(r"\.xls[xm]$", re.IGNORECASE)
# What lies beside the rows of a set, and is not worth a warning.
COMPANION = re.compile(r"(^~\$.*|\.(md|py|pyc|ya?ml|lock|jpe?g|png|webp|gif|bmp|tiff?|avif|ppm)|^LICEN[CS]E.*)$", re.I)
NOT_DATA = (DATASET_INFO, "dataset_infos.json", "dataset_dict.json", "state.json")
HUB_ID = re.compile(rf"({MODELSCOPE})?\w[\w.-]*/\w[\w.-]*")
HELD_OUT_SPLITS = ("test", "validation", "valid", "val", "dev", "eval")


def find_sources(key: str, config: DataConfig) -> list[Source]:
    """The settings of each set under `key`, data.train or data.eval. It refuses a missing file, and reads no rows."""
    location_of("data.image_dir", config.image_dir or "")  # a run would record it, even if no row names an image
    entries = getattr(config, key.removeprefix("data."))
    sources = [Source(path=entry) if isinstance(entry, str) else entry for entry in entries]
    return [_found(key, source, config) for source in sources]


def _found(key: str, source: Source, config: DataConfig) -> Source:
    if isinstance(source, MemorySource):
        require_rows(source.name, source.rows)
        return source
    if source.is_from_python:
        raise InputError(
            f"{key} is required: this config leaves those rows to Python. Give them as the argument "
            f"`{'eval_data' if key == 'data.eval' else 'data'}`, or save them and add '{key}=FILE' to the command."
        )
    if config.dataset_info:
        source = registered_source(location_of("data.dataset_info", config.dataset_info), source)
    if not is_on_hub(source):
        find_files(key, source)
    return source


def is_on_hub(source: Source) -> bool:
    path = source.path
    is_file_name = DATA_FILE.search(path) or WORKBOOK.search(path)
    return bool(HUB_ID.fullmatch(path)) and not is_file_name and not os.path.exists(path)  # noqa: PTH110


def is_function(path: Location) -> bool:
    return isinstance(path, Path) and ".py:" in path.name


def path_of(key: str, source: Source) -> Location:
    return location_of(key, source.path) / (source.folder or "")


def data_files(key: str, config: DataConfig) -> list[Location]:
    """The files of all the sets under `key`, but for those on a hub."""
    sources = [
        source for source in find_sources(key, config) if not (is_on_hub(source) or isinstance(source, MemorySource))
    ]
    return [file for source in sources for file in find_files(key, source) if not is_function(file)]


def find_files(key: str, source: Source) -> list[Location]:
    path = path_of(key, source)
    folder, pattern = split_glob(key, path)
    if is_function(path) or is_file(path):
        if source.split not in (None, "train") and not WORKBOOK.search(path.name):
            raise InputError(f"{key}: {path} is one file, with no split {source.split}. Use data.eval_size instead.")
        return [path]
    if is_folder(path):
        path = path / (source.subset or "")
        files = _files_of_folder(key, path)
    elif not pattern:
        raise InputError(f"{key}: {path} does not exist. Give a data file, a folder of them, or a hub id.")
    elif not (files := _without_companions(files_in(folder, pattern))):
        raise InputError(f"{key}: no data file matches {path}.")
    return [files[name] for name in of_split(f"{key}: {path}", "file", list(files), source.split)]


def _files_of_folder(key: str, path: Location) -> dict[str, Location]:
    # The hub and `save_to_disk` keep their files one folder down. The third level is only looked at, to warn of it.
    levels = [_without_companions(files_in(path, pattern)) for pattern in ("*", "*/*", "*/*/*")]
    # A workbook beside other files is most often what those were saved from.
    for kind, level in product((DATA_FILE, WORKBOOK), levels[:2]):
        if files := {name: file for name, file in level.items() if kind.search(file.name)}:
            if others := sorted(set(chain(*levels)) - files.keys()):
                names = ", ".join(map(repr, others[:3]))
                warn_once(
                    f"{len(others)} of the files in {path} are not read, such as {names}. List any that hold rows."
                )
            return files
    raise InputError(f"{key}: the folder {path} holds no JSON, JSONL, CSV, TSV, XLSX, Parquet or Arrow file.")


def _without_companions(files: dict[str, Location]) -> dict[str, Location]:
    return {name: x for name, x in files.items() if x.name not in NOT_DATA and not COMPANION.search(x.name)}


def of_split(holder: str, kind: str, names: list[str], split: str | None) -> list[str]:
    """Those of a folder's files or a workbook's sheets that are named after the split. `kind` says which they are."""

    def named(*splits: str) -> list[str]:
        pattern = rf"(?<![a-z])({'|'.join(map(re.escape, splits))})(?![a-z])"
        return [name for name in names if re.search(pattern, name, re.IGNORECASE)]

    if not split and named("train") and named(*HELD_OUT_SPLITS):
        raise InputError(f"{holder} holds several splits. Name one, as in {{path: ..., split: train}}")
    if not split or (split == "train" and not named("train", *HELD_OUT_SPLITS)):
        return names
    if not (found := named(split)):
        raise InputError(f"{holder} has no {kind} that is named after the split {split}.")
    if others := sorted(set(names) - {*found, *named("train", *HELD_OUT_SPLITS)}):
        warn_once(f"{holder} has {kind}s that are not named after the split {split}, and are not read: {others[:3]}.")
    return found
