"""Finds where each set of data.train or data.eval is: in which files, on a hub, or in dataset_info.json."""

import difflib
import os
import re
from pathlib import Path
from typing import get_args

from pydantic import ValidationError

from jaxrl.config.data import Column, DataConfig, Source
from jaxrl.errors import InputError
from jaxrl.formats.files import read_json_object
from jaxrl.models.hub import prefers_modelscope

DATASET_INFO = "dataset_info.json"  # LLaMA-Factory's
DEFAULT_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}
MODELSCOPE = "modelscope:"
DATA_FILE = re.compile(r"\.((nd)?jsonl?|[ct]sv|parquet|arrow)(\.gz)?$", re.IGNORECASE)
NOT_DATA = (DATASET_INFO, "dataset_infos.json", "dataset_dict.json", "state.json")
HUB_ID = re.compile(rf"({MODELSCOPE})?\w[\w.-]*/\w[\w.-]*")
HELD_OUT_SPLITS = ("test", "validation", "valid", "val", "dev", "eval")


def find_sources(key: str, config: DataConfig) -> list[Source]:
    """The settings of each set under `key`, data.train or data.eval. It refuses a missing file, and reads no rows."""
    entries = getattr(config, key.removeprefix("data."))
    sources = [Source(path=entry) if isinstance(entry, str) else entry for entry in entries]
    if config.dataset_info:
        sources = [_registered_source(Path(config.dataset_info), source) for source in sources]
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


def _registered_source(registry: Path, source: Source) -> Source:
    """The set that `registry` has under the name `source.path`. The other settings of `source` win over its entry."""
    registry = registry / DATASET_INFO if registry.is_dir() else registry
    entries, name = read_json_object(registry), source.path
    if name not in entries:
        hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, entries, n=1))
        raise InputError(f"{registry} has no set named {name}.{hint}")
    entry = entries[name]
    if not isinstance(entry, dict) or not all(isinstance(entry.get(key, {}), dict) for key in ("columns", "tags")):
        raise InputError(f"{registry}: {name}, and its `columns` and `tags`, should each be an object.")
    if "ms_hub_url" in entry and (prefers_modelscope() or "hf_hub_url" not in entry):
        path = f"{MODELSCOPE}{entry['ms_hub_url']}"
    elif "hf_hub_url" in entry:
        path = entry["hf_hub_url"]
    elif "file_name" in entry and not entry.keys() & {"om_hub_url", "script_url", "cloud_file_name"}:
        path = str(registry.absolute().parent / str(entry["file_name"]))
    else:
        raise InputError(f"{registry}: {name} needs a file_name, hf_hub_url or ms_hub_url, and no other source.")
    # As in LLaMA-Factory, once an entry has `columns`, one that it leaves out is not read.
    columns = entry.get("columns", DEFAULT_COLUMNS)
    if columns.get("videos") or columns.get("audios"):
        raise InputError(f"{registry}: {name} has videos or audio, and only text and images can be read.")
    formatting = entry.get("formatting", "alpaca")
    on_hub = {"subset": entry.get("subset"), "split": entry.get("split", "train"), "folder": entry.get("folder")}
    settings = {
        "path": path,
        "layout": "sharegpt" if formatting == "openai" else formatting,
        "columns": {column: columns.get(column) or None for column in get_args(Column)},
        "tags": {tag: value for tag, value in entry.get("tags", {}).items() if value and tag.endswith("_tag")},
        "sample_rows": entry.get("num_samples"),
    } | ({} if Path(path).is_absolute() else on_hub)
    try:
        return Source.model_validate(settings | source.model_dump(exclude={"path"}, exclude_defaults=True))
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{registry}: in {name}, {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
