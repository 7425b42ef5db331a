"""An entry of LLaMA-Factory's dataset_info.json, as the settings of a set."""

import difflib
from pathlib import Path
from typing import get_args

from pydantic import ValidationError

from jaxrl.config.data import Column, Source
from jaxrl.data.locations import Location, is_folder
from jaxrl.errors import InputError
from jaxrl.formats.files import read_json_object
from jaxrl.formats.stores import fetch, is_url
from jaxrl.models.hub import prefers_modelscope

DATASET_INFO = "dataset_info.json"
DEFAULT_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}
MODELSCOPE = "modelscope:"
OTHER_SOURCES = {"om_hub_url", "script_url"}


def registered_source(registry: Location, source: Source) -> Source:
    """The set that `registry` has under the name `source.path`. The other settings of `source` win over its entry."""
    registry = registry / DATASET_INFO if is_folder(registry) else registry
    copy = registry if isinstance(registry, Path) else fetch(registry.key, registry.url)
    entries, name = read_json_object(copy), source.path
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
    elif (file := entry.get("cloud_file_name", entry.get("file_name"))) and not entry.keys() & OTHER_SOURCES:
        path = file if is_url(file) else str(registry.absolute().parent / str(file))
    else:
        sources = "file_name, cloud_file_name, hf_hub_url or ms_hub_url"
        raise InputError(f"{registry}: {name} needs a {sources}, and no other source.")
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
    } | ({} if Path(path).is_absolute() or is_url(path) else on_hub)
    try:
        return Source.model_validate(settings | source.model_dump(exclude={"path"}, exclude_defaults=True))
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{registry}: in {name}, {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
