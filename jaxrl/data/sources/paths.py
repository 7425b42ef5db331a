"""Finds where each set of data.train or data.eval is: in which files, on a hub, or in dataset_info.json."""

import os
import re
from pathlib import Path

from jaxrl.config.data import DataConfig, Source
from jaxrl.data.sources.dataset_info import DATASET_INFO, MODELSCOPE, registered_source
from jaxrl.errors import InputError

DATA_FILE = re.compile(r"\.((nd)?jsonl?|[ct]sv|parquet|arrow)(\.gz)?$", re.IGNORECASE)
NOT_DATA = (DATASET_INFO, "dataset_infos.json", "dataset_dict.json", "state.json")
HUB_ID = re.compile(rf"({MODELSCOPE})?\w[\w.-]*/\w[\w.-]*")
HELD_OUT_SPLITS = ("test", "validation", "valid", "val", "dev", "eval")


def find_sources(key: str, config: DataConfig) -> list[Source]:
    """The settings of each set under `key`, data.train or data.eval. It refuses a missing file, and reads no rows."""
    entries = getattr(config, key.removeprefix("data."))
    sources = [Source(path=entry) if isinstance(entry, str) else entry for entry in entries]
    if config.dataset_info:
        sources = [registered_source(Path(config.dataset_info), source) for source in sources]
    for source in sources:
        if not is_on_hub(source):
            find_files(key, source)
    return sources


def is_on_hub(source: Source) -> bool:
    path = source.path
    return bool(HUB_ID.fullmatch(path)) and not DATA_FILE.search(path) and not os.path.exists(path)  # noqa: PTH110


def find_files(key: str, source: Source) -> list[Path]:
    path = Path(source.path, source.folder or "")
    if ".py:" in path.name or os.path.isfile(path):  # noqa: PTH113  (Path.is_file can raise)
        if source.split not in (None, "train"):
            raise InputError(f"{key}: {path} is one file, with no split {source.split}. Use data.eval_size instead.")
        return [path]
    if not os.path.isdir(path):  # noqa: PTH112
        raise InputError(f"{key}: {path} does not exist. Give a data file, a folder of them, or a hub id.")
    path = path / source.subset if source.subset else path
    for pattern in ("[!.]*", "[!.]*/[!.]*"):  # the hub and `save_to_disk` keep them one folder down
        if files := [file for file in path.glob(pattern) if DATA_FILE.search(file.name) and file.name not in NOT_DATA]:
            return _files_of_split(key, path, sorted(files), source.split)
    raise InputError(f"{key}: the folder {path} holds no JSON, JSONL, CSV, TSV, Parquet or Arrow file.")


def _files_of_split(key: str, folder: Path, files: list[Path], split: str | None) -> list[Path]:
    def named(*splits: str) -> list[Path]:
        pattern = rf"(?<![a-z])({'|'.join(map(re.escape, splits))})(?![a-z])"
        return [file for file in files if re.search(pattern, str(file.relative_to(folder)), re.IGNORECASE)]

    if not split and named("train") and named(*HELD_OUT_SPLITS):
        raise InputError(f"{key}: {folder} holds several splits. Name one: {key}={{path: {folder}, split: train}}")
    if not split or (split == "train" and not named("train", *HELD_OUT_SPLITS)):
        return files
    if not (found := named(split)):
        raise InputError(f"{key}: no file in {folder} is named after the split {split}.")
    return found
