"""An entry of LLaMA-Factory's dataset_info.json, as the settings of a set."""

import difflib
from pathlib import Path
from typing import Any

from jaxrl.errors import InputError
from jaxrl.formats.files import read_json_object

FILE = "dataset_info.json"
COLUMNS = ("prompt", "query", "response", "history", "messages", "system", "tools", "images", "chosen", "rejected")
DEFAULT_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}
RENAMED = {"subset": "subset", "split": "split", "folder": "folder", "num_samples": "sample_rows"}
MODELSCOPE = "modelscope:"


def read_entry(registry: Path, name: str, prefers_modelscope: bool) -> dict[str, Any]:
    registry = registry / FILE if registry.is_dir() else registry
    entries = read_json_object(registry)
    if name not in entries:
        close = "".join(f" Did you mean {each}?" for each in difflib.get_close_matches(name, entries, n=1))
        raise InputError(f"{registry} has no set named {name}.{close}")
    entry = entries[name]
    if not isinstance(entry, dict) or not all(isinstance(entry.get(key, {}), dict) for key in ("columns", "tags")):
        raise InputError(f"{registry}: {name}, and its `columns` and `tags`, should each be an object.")
    if "ms_hub_url" in entry and (prefers_modelscope or "hf_hub_url" not in entry):
        path = f"{MODELSCOPE}{entry['ms_hub_url']}"
    elif "hf_hub_url" in entry:
        path = entry["hf_hub_url"]
    elif "file_name" in entry and not entry.keys() & {"om_hub_url", "script_url", "cloud_file_name"}:
        path = str(registry.absolute().parent / str(entry["file_name"]))
    else:
        raise InputError(f"{registry}: {name} needs a file_name, hf_hub_url or ms_hub_url, and no other source.")
    # As there, once an entry has `columns`, one that it leaves out is not read.
    columns = entry.get("columns", DEFAULT_COLUMNS)
    if columns.get("videos") or columns.get("audios"):
        raise InputError(f"{registry}: {name} has videos or audio, and only text and images can be read.")
    formatting = entry.get("formatting", "alpaca")
    return {
        "path": path,
        "split": None if Path(path).is_absolute() else "train",
        "layout": "sharegpt" if formatting == "openai" else formatting,
        "columns": {column: columns.get(column) or None for column in COLUMNS},
        "tags": {tag: own for tag, own in entry.get("tags", {}).items() if own and tag.endswith("_tag")},
        **{
            ours: entry[theirs]
            for theirs, ours in RENAMED.items()
            if theirs in entry and (ours == "sample_rows" or not Path(path).is_absolute())
        },
    }
